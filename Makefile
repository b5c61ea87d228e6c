PYTHON ?= python3
BIN := .venv/bin

# Dagster reads dagster.yaml, which turns its telemetry off, from its home.
export DAGSTER_HOME := $(CURDIR)/.dagster

# A third worker uses the time in which others wait for servers.
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 3 --dist loadfile --no-loadscope-reorder

.PHONY: install demo test lint quick thorough ui workers bench

install: .venv/installed .dagster/dagster.yaml

demo: install
	$(BIN)/detection-assets run

# Side by side, because mypy takes over a minute on one core.
test: install
	$(MAKE) --jobs 2 lint quick

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

quick: install
	$(PYTEST) -m 'not thorough'

thorough: install
	$(PYTEST) -m thorough

ui: install
	$(BIN)/detection-assets ui

# For a project with `executor: celery`. Ctrl-C stops all three.
workers: install
	redis-server --bind 127.0.0.1 --save '' --loglevel warning & \
	$(BIN)/detection-assets worker --queue dagster & \
	$(BIN)/detection-assets worker --queue gpu & \
	wait

bench: install .peers/installed
	$(BIN)/python -m benchmarks.accuracy --peer-python .peers/bin/python

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

# The peers have an environment of their own, because Ultralytics is AGPL.
.peers/installed: benchmarks/peers.txt
	$(PYTHON) -m venv .peers
	.peers/bin/python -m pip install --quiet --requirement $<
	touch $@

.dagster/dagster.yaml: dagster.yaml
	mkdir -p .dagster
	cp $< $@
