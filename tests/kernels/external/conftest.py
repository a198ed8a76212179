import sys

import pytest
import torch

import fusetune_kernels as fk


@pytest.fixture(autouse=True)
def _fresh_runtime(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    torch.manual_seed(0)
    yield
    fk.load_configs(None)
