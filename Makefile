PYTHON ?= python3
BIN := .venv/bin
PORT ?= 8000
OLD_READERS := .venv/old/0.6.11/installed .venv/old/1.0.5/installed
SERVERS := .venv/servers/langgraph/installed .venv/servers/aegra/installed
# Aegra needs Python 3.12 or newer. This is a path, or a request that uv understands.
SERVER_PYTHON ?= >=3.12

.PHONY: demo test test-all lint format faults bench bench-growth

demo: .venv/installed
	$(BIN)/timetravel demo --port $(PORT)

# The everyday tests, which need no Postgres or Redis. tests/conftest.py describes the tiers.
test: .venv/installed-dev
	$(BIN)/pytest -n auto --dist worksteal -m "not slow" $(ARGS)

# Many of the slow tests wait for servers, so a third worker pays even on two cores.
test-all: .venv/installed-dev $(OLD_READERS) $(SERVERS)
	$(BIN)/pytest -n 3 --dist worksteal $(ARGS)

bench: .venv/installed-dev
	$(BIN)/python bench/speed.py $(ARGS)

bench-growth: .venv/installed-dev
	$(BIN)/python bench/growth.py $(ARGS)

faults: .venv/installed
	$(BIN)/python -m bench.faults $(ARGS)

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/djlint templates --check
	$(BIN)/djlint templates --lint
	@! grep -rnE '^.{121}' templates || { echo "These lines are over 120 characters."; exit 1; }
	$(BIN)/mypy
	$(BIN)/lint-imports
	TIMETRAVEL_HOME=.venv/lint-home TIMETRAVEL_DATABASE_URL=sqlite://:memory: \
		$(BIN)/python manage.py makemigrations --check --dry-run

# djLint exits with 1 when it has changed a file.
format: .venv/installed-dev
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .
	$(BIN)/djlint templates --reformat --quiet || $(BIN)/djlint templates --check

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or newer is needed. Try: make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable '.[demo]'
	@touch $@

.venv/installed-dev: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable '.[dev]'
	@touch $@ .venv/installed

# Older LangGraph versions, which must go on reading a store that timetravel has written to.
.venv/old/%/installed: tests/corpus/requirements/%.txt
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet --requirement $<
	@touch $@

# `langgraph dev` and Aegra, which the tests of server sources start.
.venv/servers/aegra/installed: private override PYTHON = $(SERVER_PYTHON)
.venv/servers/%/installed: tests/support/served/%.txt | .venv/installed-dev
	$(BIN)/uv venv --quiet --clear --python '$(PYTHON)' $(@D)
	$(BIN)/uv pip install --quiet --python $(@D) --requirement $<
	@touch $@
