# Needs only Python 3.15. Each target installs what it uses into $(VENV).
PYTHON ?= python3
VENV ?= .venv
PORT ?= 8000
BIN := $(VENV)/bin
PYTEST := $(BIN)/pytest --dist worksteal

.PHONY: demo test test-slow test-all lint bench stress chaos fuzz interruptions

demo: $(VENV)/.base
	$(BIN)/python manage.py migrate --verbosity 0
	$(BIN)/python manage.py demo_account
	$(BIN)/python manage.py runserver $(PORT)

test: $(VENV)/.test
	$(PYTEST) -n 3 -m "not slow" --ignore tests/e2e $(ARGS)

test-slow: $(VENV)/.test $(VENV)/.slow
	$(PYTEST) -n 6 -m slow $(ARGS)

test-all: test test-slow

lint: $(VENV)/.test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

bench: $(VENV)/.bench
	$(BIN)/python -m benchmarks $(ARGS)

stress: $(VENV)/.stress
	$(BIN)/python -m tests.stress $(ARGS)

chaos: $(VENV)/.test $(VENV)/.slow
	$(BIN)/python -m tests.chaos $(ARGS)

fuzz: $(VENV)/.test
	$(BIN)/python -c "import tests.fuzz; tests.fuzz.main()" $(ARGS)

interruptions: $(VENV)/.base
	$(BIN)/python -m tests.interruptions signals $(ARGS)
	$(BIN)/python -m tests.interruptions pools $(ARGS)

$(VENV)/.base: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --editable .
	touch $@

$(VENV)/.%: $(VENV)/.base
	$(BIN)/python -m pip install --quiet --group $*
	touch $@
