PYTHON ?= python3
BIN := .venv/bin
PORT ?= 8000
APPLICATIONS := $(patsubst %,.venv/apps/%/installed,0.6 1.0 1.1 1.2 newest)
SERVERS := .venv/servers/langgraph/installed .venv/servers/aegra/installed
MONGOD := $(if $(shell command -v mongod),,.venv/mongodb/bin/mongod)
# What the tests in tests/bounds.txt import, in the versions of constraints.txt.
TEST_TOOLS = $(shell grep -E '^(aiosmtpd|axe-playwright-python|hypothesis|playwright|pytest.*)==' constraints.txt)

.PHONY: demo test test-all test-bounds wheel lint format faults bench bench-growth

demo: .venv/installed
	$(BIN)/timetravel demo --port $(PORT)

# The everyday tests, which need no Postgres or Redis. tests/conftest.py describes the tiers.
test: .venv/installed-dev
	$(BIN)/pytest -n auto --dist worksteal -m "not slow" $(ARGS)

# Many of the slow tests wait for servers, so a third worker pays even on two cores.
test-all: .venv/installed-dev $(APPLICATIONS) $(SERVERS) $(MONGOD)
	$(BIN)/pytest -n 3 --dist worksteal $(ARGS)

# The wheel, with the lowest version of each dependency that it declares, and with the newest. The
# tests run from a copy, where the checkout's package cannot stand in for the installed one.
test-bounds: test-bounds-lowest test-bounds-newest

test-bounds-lowest: RESOLVE = --resolution lowest-direct
test-bounds-newest: .venv/pythons/3.13/bin/python
test-bounds-%: wheel
	$(BIN)/uv venv --quiet --clear --python '$(or $(filter %/python,$^),$(BIN)/python)' .venv/bounds/$*
	$(BIN)/uv pip install --quiet --python .venv/bounds/$* $(RESOLVE) .venv/dist/*.whl \
		--requirement pyproject.toml --extra apprise --extra mongodb --extra oidc $(TEST_TOOLS)
	@$(BIN)/uv pip freeze --quiet --python .venv/bounds/$* | grep -E '^(django|langgraph)=='
	mkdir .venv/bounds/$*/suite && tar -c --exclude __pycache__ tests docs pyproject.toml | tar -x -C .venv/bounds/$*/suite
	cd .venv/bounds/$*/suite && env -u PYTHONDONTWRITEBYTECODE \
		../bin/pytest -q -o django_find_project=false @tests/bounds.txt $(ARGS)

wheel: .venv/installed-dev
	$(BIN)/uv build --quiet --wheel --clear --out-dir .venv/dist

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

# A Python of another version: one that is installed, or else conda-forge's.
.PRECIOUS: .venv/pythons/%/bin/python
.venv/pythons/%/bin/python: | .venv/installed-dev
	if found=$$($(BIN)/uv python find --system $* 2>/dev/null); then \
		mkdir -p $(@D) && ln -s "$$found" $@; \
	else micromamba create -q -y -p $(abspath $(@D)/..) -c conda-forge python=$*; fi

# An application's environment for each LangGraph version, on the oldest Python or on a new one.
.venv/apps/0.6/installed .venv/apps/1.0/installed: | .venv/pythons/3.10/bin/python
.venv/apps/1.2/installed .venv/apps/newest/installed: | .venv/pythons/3.13/bin/python
.venv/apps/%/installed: tests/versions/requirements/%.txt | .venv/installed-dev
	$(BIN)/uv venv --quiet --clear --python '$(or $(filter %/python,$|),$(PYTHON))' $(@D)
	$(BIN)/uv pip install --quiet --compile-bytecode --python $(@D) --requirement $< \
		--excludes $(<D)/excluded.txt
	@touch $@

# `langgraph dev` and Aegra, which the tests of server sources start.
.venv/servers/aegra/installed: | .venv/pythons/3.13/bin/python
.venv/servers/%/installed: tests/support/served/%.txt | .venv/installed-dev
	$(BIN)/uv venv --quiet --clear --python '$(or $(filter %/python,$|),$(PYTHON))' $(@D)
	$(BIN)/uv pip install --quiet --python $(@D) --requirement $<
	@touch $@

# Debian has no MongoDB, so it comes from conda-forge.
.venv/mongodb/bin/mongod: | $(BIN)/python
	micromamba create -q -y -p $(abspath .venv/mongodb) -c conda-forge 'mongodb>=8'
