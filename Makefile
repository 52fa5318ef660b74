# Each target sets up what it needs, in a virtual environment inside this folder.
PYTHON ?= python3
VENV = .venv
DEMO_VENV = .venv-demo
WHEELS ?= .whl
OUT ?= gpu-results
GPU_SECONDS ?= 600

.PHONY: demo test test-full differential lint site gpu gpu-checks gpu-timings gpu-setup wheels

demo: $(DEMO_VENV)/demo-ready
	$(DEMO_VENV)/bin/convfy demo

# Idle OpenMP threads would spin on the cores that the other test processes need.
TEST = OMP_WAIT_POLICY=PASSIVE $(VENV)/bin/pytest -q --numprocesses=auto --maxprocesses=4 --dist=worksteal

test: $(VENV)/ready
	$(TEST)

test-full: $(VENV)/ready
	$(TEST) --full

differential: $(VENV)/ready
	OMP_NUM_THREADS=1 $(VENV)/bin/pytest -q -rP --full --numprocesses=auto --cases=20000 \
		tests/kernels/test_differential.py

lint: $(VENV)/ready
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy
	$(VENV)/bin/lint-imports

site: $(VENV)/ready
	$(VENV)/bin/python -m tools.site
	$(VENV)/bin/zensical build --clean --strict

gpu: gpu-checks gpu-timings

# These use the packages that the machine has, and take the rest from WHEELS, with no network.
# JAX would claim most of the GPU's memory in every process.
gpu-checks gpu-timings: export PYTHONPATH = $(CURDIR)/src:$(CURDIR)/.gpu-site
gpu-checks gpu-timings: export XLA_PYTHON_CLIENT_PREALLOCATE = false

# pytest-benchmark, where it is installed, warns beside xdist, and warnings are errors here.
gpu-checks: gpu-setup
	OMP_NUM_THREADS=1 timeout $(GPU_SECONDS) $(PYTHON) -m pytest -q --full -p no:benchmark \
		--numprocesses=auto --maxprocesses=16 --dist=worksteal --junitxml=$(OUT)/checks.xml \
		tests/kernels/test_triton.py tests/kernels/test_gpu.py

gpu-timings: gpu-setup
	timeout $(GPU_SECONDS) $(PYTHON) benchmarks/gpu.py $(OUT)/timings.json

gpu-setup:
	$(PYTHON) -c "import sys, torch; torch.cuda.is_available() or sys.exit('torch finds no GPU')"
	$(PYTHON) -m pip install --quiet --no-index --no-deps --upgrade --target .gpu-site $(WHEELS)/*.whl
	mkdir -p $(OUT)

# The pure-Python packages that `make gpu` needs. Run this where there is a network.
wheels:
	$(PYTHON) -m pip download --quiet --no-deps --dest $(WHEELS) \
		array-api-compat liger-kernel optax absl-py pytest pytest-xdist execnet iniconfig pluggy pygments

$(DEMO_VENV)/demo-ready: pyproject.toml
	$(PYTHON) -m venv $(DEMO_VENV)
	$(DEMO_VENV)/bin/pip install --quiet --editable .
	touch $@

# pip would write the bytecode on one core. Some packages hold templates that do not compile.
$(VENV)/ready: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(VENV)/bin/pip install --quiet "pip>=25.1"
	$(VENV)/bin/pip install --quiet --no-compile --editable . --group dev
	-$(VENV)/bin/python -m compileall -qq -j0 -x /tests/ $(VENV)/lib
	touch $@
