PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint format docs

demo: .venv/installed
	$(BIN)/msprobe-lite demo

test: .venv/installed .venv/upstream/installed
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist loadfile

lint: .venv/installed
	$(BIN)/ruff format --check .
	$(BIN)/ruff check .
	$(BIN)/mypy
	$(BIN)/lint-imports

format: .venv/installed
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .

docs: .venv/installed
	$(BIN)/python scripts/operators_page.py

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

# mindstudio-probe's clients, for the tests that run them. Nothing here is on our own path.
.venv/upstream/installed: tests/upstream-libraries.txt | .venv/installed
	rm -rf .venv/upstream
	$(BIN)/pip install --quiet --no-warn-conflicts --target .venv/upstream/libraries --requirement $<
	$(BIN)/pip install --quiet --no-deps --target .venv/upstream/1.0.3 mindstudio-probe==1.0.3
	$(BIN)/pip install --quiet --no-deps --target .venv/upstream/8.1.2 mindstudio-probe==8.1.2
	touch $@
