PYTHON ?= python3
BIN := .venv/bin

# lifelines asks for an older pandas than users get, and works with the newer.
COX_ORACLE := lifelines autograd autograd-gamma

# The tests start many processes. Only the modules that they import are compiled, and only once.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test lint pytest

demo: .venv/installed
	$(BIN)/fedsift run

test: lint pytest

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

pytest: .venv/installed-dev
	$(BIN)/pytest --numprocesses 3 --dist worksteal $(TESTS)

$(BIN)/python:
	$(PYTHON) -m venv .venv

# The light install's libraries, and then this checkout's code in place of a copy of it.
.venv/installed: light/pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --no-compile ./light
	$(BIN)/python -m pip install --quiet --no-deps --editable .
	touch $@

.venv/installed-dev: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --no-compile --editable '.[dev]'
	$(BIN)/python -m pip install --quiet --no-compile --no-deps $(COX_ORACLE)
	touch $@ .venv/installed
