"""The conformance suite: wherever PyTorch's formula works, a kernel gives the same result or a clear error."""

import warnings

import pytest
import torch

from fusetune_core.errors import FusetuneWarning
from support.conformance import NAMES, USERS, VARIANTS, Subject


@pytest.fixture(autouse=True)
def _no_fallback():
    """A kernel that fell back on PyTorch would pass everything."""
    with warnings.catch_warnings():
        warnings.simplefilter("error", FusetuneWarning)
        yield
    torch.compiler.reset()


@pytest.fixture(params=[*NAMES, *(pytest.param(name, marks=pytest.mark.full) for name in VARIANTS)])
def subject(request):
    """Each kernel. With the fixture `under` it is each implementation of the built-in ones."""
    if "under" not in request.fixturenames:
        return Subject(request.param)
    role = request.node.callspec.params["under"]
    if request.param in USERS and role != "cpu":
        pytest.skip("this kernel has only an implementation for the CPU")
    return Subject(request.param, request.getfixturevalue("under").device)


@pytest.fixture
def trainable(subject):
    if not subject.differentiable:
        pytest.skip("it updates its arguments, and has no gradient")
    return subject
