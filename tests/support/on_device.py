"""The pytest options that `make gpu-check` uses."""

import random
import re

_outcomes = None


def pytest_addoption(parser):
    parser.addoption("--on-device", action="store_true", help="only the tests that run the kernels on this device")
    parser.addoption(
        "--part", metavar="I/N", help="one of N shares of the tests, which are shuffled the same way in each"
    )
    parser.addoption("--outcomes", metavar="FILE", help="append a line as each test is planned, and as it ends")


def pytest_ignore_collect(collection_path, config):
    """A file that never uses the fixture `under` is not imported: it may need Numba, which a GPU node may lack."""
    if config.getoption("--on-device") and collection_path.match("test_*.py"):
        return not re.search(r"def \w+\([^)]*\bunder\b", collection_path.read_text(encoding="utf-8")) or None
    return None


def _note(word, *names):
    if _outcomes:
        with open(_outcomes, "a") as file:
            file.writelines(f"{word} {name}\n" for name in names)


def _role(item):
    return item.callspec.params.get("under") if hasattr(item, "callspec") else None


def pytest_collection_finish(session):
    """After `-k` and `-m` have had their say, so that the parts are even."""
    global _outcomes
    config, items = session.config, session.items
    if config.getoption("--on-device"):
        from support.implementations import HAS_GPU

        items[:] = [item for item in items if _role(item) in ("triton" if HAS_GPU else "cpu", "torch")]
    if config.getoption("--part"):
        part, parts = map(int, config.getoption("--part").split("/"))
        random.Random(0).shuffle(items)  # a run that is cut short has then sampled every kernel
        items[:] = items[part - 1 :: parts]
    _outcomes = config.getoption("--outcomes")
    _note("planned", *(item.nodeid for item in items))


def pytest_runtest_logreport(report):
    if report.when == "call" or not report.passed:
        _note(report.outcome, report.nodeid)
