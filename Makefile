PYTHON ?= python3
VENV ?= .venv
WHEEL_PYTHON ?= $(shell $(PYTHON) -c 'import sysconfig; print(sysconfig.get_python_version())')
BIN := $(VENV)/bin
PIP := $(BIN)/pip install --quiet --constraint constraints.txt
# Compiles the C++ that has changed since the last time, if any has.
COMPILE := $(BIN)/python setup.py --quiet build_ext --inplace

# The CUDA module is of no use without NVIDIA's driver, so it is then skipped unless asked for.
ifndef FLEETPS_CUDA
export FLEETPS_CUDA := $(shell \
	$(PYTHON) -c 'import ctypes; ctypes.CDLL("libcuda.so.1")' 2>/dev/null || echo 0)
endif

.PHONY: run test test-gpu test-matrix test-install test-models test-cluster soak simulate lint bench wheel clean

run: $(VENV)/.examples
	$(COMPILE)
	FLEETPS_SERVERS=2 $(BIN)/torchrun --standalone --local-addr 127.0.0.1 --nproc-per-node 2 \
		examples/mmoe/train.py $(ARGS)

# The tests wait a good deal, so three of them at a time keep two cores busy.
test: $(VENV)/.test
	$(COMPILE)
	$(BIN)/pytest --numprocesses 3 --dist worksteal $(ARGS)

test-gpu: $(VENV)/.test
	$(BIN)/python .ci/gpu $(ARGS)

test-matrix:
	.ci/matrix $(ARGS)

test-install:
	.ci/installs

# Those libraries hold numpy and others back, so they get a venv of their own.
test-models:
	$(MAKE) $(VENV)/models/.models VENV=$(VENV)/models
	$(VENV)/models/bin/python setup.py --quiet build_ext --inplace
	$(VENV)/models/bin/pytest tests/models tests/api/test_frameworks.py $(ARGS)

# Ray holds other packages back too.
test-cluster:
	$(MAKE) $(VENV)/cluster/.cluster VENV=$(VENV)/cluster
	$(VENV)/cluster/bin/python setup.py --quiet build_ext --inplace
	.ci/cluster $(VENV)/cluster $(ARGS)

soak: $(VENV)/.test
	$(COMPILE)
	$(BIN)/pytest --capture=no tests/soak.py $(ARGS)

simulate: $(VENV)/.test
	$(COMPILE)
	cd tests && $(abspath $(BIN))/python -m simulator.many_seeds $(or $(ARGS),1000 1001000)

lint: $(VENV)/.test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

bench: $(VENV)/.bench
	$(COMPILE)
	$(BIN)/python benchmarks/run.py $(ARGS)

wheel:
	.ci/wheel $(WHEEL_PYTHON) dist

clean:
	rm -rf $(VENV) build dist src/*.egg-info src/fleetps/*.so

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

# Installs the extra of that name. The build's tools stay in the venv, where COMPILE needs them.
EXTRAS := $(addprefix $(VENV)/.,examples test bench models cluster)
$(EXTRAS): $(VENV)/.%: pyproject.toml constraints.txt | $(BIN)/pip
	$(PIP) torch 'setuptools>=77' 'pybind11>=2.13' ninja
	$(PIP) --no-build-isolation --editable '.[$*]'
	touch $@
