# Each target sets up what it needs, in a virtual environment inside this folder.
PYTHON ?= python3

.PHONY: demo test lint

demo: .venv-demo/ready
	.venv-demo/bin/convfy demo

# Idle OpenMP threads would spin on the cores that the other test processes need.
test: .venv/ready
	OMP_WAIT_POLICY=PASSIVE .venv/bin/pytest -q --numprocesses=auto --maxprocesses=4 --dist=worksteal

lint: .venv/ready
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy

.venv-demo/ready: pyproject.toml
	$(PYTHON) -m venv .venv-demo
	.venv-demo/bin/pip install --quiet --editable .
	touch $@

.venv/ready: pyproject.toml
	$(PYTHON) -m venv .venv
	.venv/bin/pip install --quiet "pip>=25.1"
	.venv/bin/pip install --quiet --editable . --group dev
	touch $@
