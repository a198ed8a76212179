PYTHON ?= python3
# The version that CI tests. `make TORCH=torch ...` takes the newest.
TORCH ?= torch==2.13.0
VENV ?= .venv
BIN := $(VENV)/bin
ROOTS := $(CURDIR)/kernels:$(CURDIR)/tuner:$(CURDIR)/server:$(CURDIR)/dashboards
LAUNCH_TESTS := tests/tuner/measure/test_launcher.py tests/tuner/aot/test_compile.py tests/tuner/measure/test_cuda.py

.PHONY: demo test test-full test-oldest-triton lint gpu-check
.NOTPARALLEL: # the targets share one environment

# Ray installs a `tune` of its own over ours. Our two scripts are the same but for their names.
RESTORE_TUNE := cp $(BIN)/fusetune $(BIN)/tune

demo: $(VENV)/.installed
	$(BIN)/python examples/demo.py

# The tests start hundreds of processes. Under PYTHONDONTWRITEBYTECODE each would compile our source again.
test: $(VENV)/.installed-test
	$(BIN)/python -m compileall -q kernels tuner server dashboards tests/support
	$(BIN)/pytest -n 2 --dist loadfile $(ARGS)

test-full: $(VENV)/.installed-test
	$(BIN)/pytest -m full $(ARGS)

# Triton 3.6's interpreter needs a NumPy older than 2.4.
test-oldest-triton: $(VENV)/.installed-test
	test -d $(VENV)/oldest/triton || $(BIN)/pip install --quiet --no-deps --target $(VENV)/oldest triton==3.6.0 "numpy<2.4"
	PYTHONPATH=$(abspath $(VENV))/oldest $(BIN)/pytest $(or $(ARGS),$(LAUNCH_TESTS) tests/kernels/backends/test_compiled.py -k 'not sm_80 and not sm_100 and not gfx942')

lint: $(VENV)/.installed-test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# A GPU node often has its own torch and no network, so this installs nothing if $(PYTHON) has what it needs.
gpu-check:
	@if $(PYTHON) benchmarks/gpu_check.py --ready; then \
		PYTHONPATH="$(ROOTS)$${PYTHONPATH:+:$$PYTHONPATH}" $(PYTHON) benchmarks/gpu_check.py $(ARGS); \
	else \
		$(MAKE) $(VENV)/.installed-test && $(BIN)/python benchmarks/gpu_check.py $(ARGS); \
	fi

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "fusetune needs Python 3.11 or later: set PYTHON=")'
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet "$(TORCH)" --editable .
	$(RESTORE_TUNE)
	@touch $@

$(VENV)/.installed-test: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet "$(TORCH)" --editable ".[test]"
	$(RESTORE_TUNE)
	@touch $@ $(VENV)/.installed
