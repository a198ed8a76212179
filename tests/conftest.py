import gc
import os
import signal

from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=50)
settings.load_profile("seeded")

for name in [name for name in os.environ if name.startswith("FUSETUNE_") and not name.startswith("FUSETUNE_TEST_")]:
    del os.environ[name]
# A shell's background job ignores Ctrl-C, and the processes that tests interrupt would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)
os.environ.setdefault("OMP_WAIT_POLICY", "passive")  # tests share the cores, so idle threads must not spin

pytest_plugins = ["support.on_device"]


def pytest_collection_finish():
    gc.freeze()  # otherwise every full collection walks torch and thousands of tests
