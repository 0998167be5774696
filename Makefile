PYTHON ?= python3
BIN := .venv/bin
SEEDS ?= 10000
FIRST_SEED ?= 0
MINUTES ?= 20

.PHONY: install demo quick test lint mooncake-libraries simulate soak

install: .venv/.installed

.venv/.installed: pyproject.toml constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

demo: install
	$(BIN)/kvrelay demo

quick: install
	$(BIN)/pytest --numprocesses 2 --dist loadfile --quick

test: lint mooncake-libraries
	$(BIN)/pytest --numprocesses 2 --dist loadfile

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

mooncake-libraries: install
	scripts/install-system-packages $(BIN)/python

simulate: install
	$(BIN)/python -m tests.sim --seeds $(SEEDS) --first $(FIRST_SEED)

soak: mooncake-libraries
	$(BIN)/python -m benchmarks soak --minutes $(MINUTES)
