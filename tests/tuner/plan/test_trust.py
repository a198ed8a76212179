"""Launches from someone else reach only the code that the user named."""

import sys

import pytest

from fusetune.plan.trust import Refused, Trust
from fusetune_core.errors import InputError
from support.pushing import launch


@pytest.fixture
def installed(tmp_path, monkeypatch):
    """The package `mylib`, which must never be imported here."""
    (tmp_path / "mylib/ops").mkdir(parents=True)
    for name in ("mylib/__init__.py", "mylib/ops/__init__.py", "mylib/ops/rows.py", "mylib/other.py", "train.py"):
        (tmp_path / name).write_text("raise SystemExit('imported')")
    monkeypatch.syspath_prepend(tmp_path)
    yield tmp_path
    assert "mylib" not in sys.modules


def test_a_trusted_launch_gets_this_machines_file(installed):
    trust = Trust(["mylib.ops", str(installed / "train.py")])
    helper = {"function": {"module": "mylib.ops", "attribute": "f", "file": "/elsewhere/x.py", "script": True}}
    accepted = trust.accepted(launch("mylib.ops.rows", f={"tuple": [helper]}))
    assert accepted["file"] == str(installed / "mylib/ops/rows.py")
    assert accepted["arguments"]["f"]["tuple"][0]["function"]["file"] == str(installed / "mylib/ops/__init__.py")
    assert trust.accepted(launch("train", script=True))["file"] == str(installed / "train.py")


@pytest.mark.parametrize(
    ("given", "why"),
    [
        (launch("mylib.other"), "add --trust mylib$"),
        (launch("mylib.opsx"), "add --trust mylib$"),
        (launch("json", "train.py"), "add --trust json$"),
        (launch("job", script=True), "add --trust PATH/TO/job.py"),
        (launch("mylib.ops", f={"function": launch("json")}), "add --trust json$"),
        (launch("mylib.ops.gone"), "has no module"),
        (launch("mylib.ops./tmp/x"), "damaged"),
        (launch(["mylib.ops"]), "damaged"),
        (launch("mylib.ops") | {"tensors": [{}]}, "damaged"),
        ({}, "damaged"),
    ],
)
def test_any_other_is_refused(installed, given, why):
    with pytest.raises(Refused, match=why):
        Trust(["mylib.ops", str(installed / "train.py")]).accepted(given)


@pytest.mark.parametrize("name", ["absent", "absent.py", ".", "a/b"])
def test_trusting_what_is_not_there_is_an_error(name):
    with pytest.raises(InputError, match="--trust"):
        Trust([name])
