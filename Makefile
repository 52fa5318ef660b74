# Each target sets up what it needs, in a virtual environment inside this folder.
PYTHON ?= python3
VENV = .venv
DEMO_VENV = .venv-demo

.PHONY: demo test lint

demo: $(DEMO_VENV)/demo-ready
	$(DEMO_VENV)/bin/convfy demo

# Idle OpenMP threads would spin on the cores that the other test processes need.
test: $(VENV)/ready
	OMP_WAIT_POLICY=PASSIVE $(VENV)/bin/pytest -q --numprocesses=auto --maxprocesses=4 --dist=worksteal

lint: $(VENV)/ready
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy

$(DEMO_VENV)/demo-ready: pyproject.toml
	$(PYTHON) -m venv $(DEMO_VENV)
	$(DEMO_VENV)/bin/pip install --quiet --editable .
	touch $@

$(VENV)/ready: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(VENV)/bin/pip install --quiet "pip>=25.1"
	$(VENV)/bin/pip install --quiet --editable . --group dev
	touch $@
