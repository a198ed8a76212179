"""What the tuner's packages exported in release 0.1.0 can still be imported."""

import subprocess
import sys

import pytest

from fusetune import measure, select, store
from fusetune.aot.worker import PrecompilingWorker
from fusetune.stats.verdict import Comparisons
from fusetune_core.records import Round


def test_a_moved_package_imports_first_in_a_process():
    code = "from fusetune.execute import Outcome, Report, Settings, tune_problems as f; print(f.__module__)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "fusetune.sweep.local\n"


def test_renamed_exports():
    assert (measure.Bench, select.Standings, store.round_json) == (PrecompilingWorker, Comparisons, Round.to_json)
    with pytest.raises(AttributeError, match="has no attribute 'Absent'"):
        _ = measure.Absent
