PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready
LOWEST := .cache/lowest
# A file's tests share servers. Sorted by their number of tests, the slowest files would come last.
PYTEST := $(BIN)/python -m pytest --dist loadfile --no-loadscope-reorder

.PHONY: setup demo test test-lowest lint lock

setup: $(READY)

$(READY): pyproject.toml requirements.lock
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --requirement requirements.lock
	$(BIN)/python -m pip install --quiet --no-deps --editable .
	$(BIN)/python -m compileall -q app
	touch $@

demo: $(READY)
	$(BIN)/python examples/demo.py

# More processes than CI has cores, since many tests wait for a server.
test: $(READY)
	$(PYTEST) --numprocesses 4

# Needs uv. The tests on the oldest release of each dependency that pyproject.toml allows.
test-lowest:
	uv venv --clear --seed --quiet --python $(PYTHON) $(LOWEST)
	uv pip compile pyproject.toml --resolution lowest-direct --python $(LOWEST) --quiet --output-file $(LOWEST)/versions.txt
	uv pip install --python $(LOWEST) --quiet --constraint $(LOWEST)/versions.txt --group dev --editable .
	$(LOWEST)/bin/python -m pytest $(TESTS)

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/deptry app

# Needs uv. The lock holds names and versions only, so it works with any package index.
lock:
	uv pip compile pyproject.toml --group dev --universal --python-version 3.11 \
		--no-header --no-annotate --quiet --output-file requirements.lock
