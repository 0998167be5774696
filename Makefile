PYTHON ?= python3
BIN := .venv/bin
SEEDS ?= 10000
FIRST_SEED ?= 0
MINUTES ?= 20
ENGINES ?= vllm sglang

.PHONY: install demo quick test lint mooncake-libraries simulate soak compare-quantizers test-engines test-deploy

install: .venv/.installed

.venv/.installed: pyproject.toml constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable '.[dev]'
	@# Tests read real chat templates from this wheel. They run none of its code, so they need nothing that it needs.
	$(BIN)/python -m pip install --quiet --no-deps --upgrade --target .venv/chat-templates trl==1.21.0
	$(BIN)/python -m pip install --quiet --no-deps --upgrade --target .venv/triton triton==3.7.1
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

compare-quantizers: install .engines/quantizers/.built
	$(BIN)/python -m benchmarks quantizers

test-engines: $(ENGINES:%=.engines/%/.built)
	scripts/install-system-packages .engines/$(firstword $(ENGINES))/bin/python
	set -e; for engine in $(ENGINES); do \
		PATH="$(CURDIR)/.engines/$$engine/bin:$$PATH" python -m pytest tests/engines/$$engine; \
	done

test-deploy: mooncake-libraries .deploy-tools/.installed
	PATH="$(CURDIR)/.deploy-tools/bin:$$PATH" $(BIN)/pytest tests/deploy

.deploy-tools/.installed: scripts/install-deploy-tools
	PYTHON=$(PYTHON) scripts/install-deploy-tools .deploy-tools
	touch $@

.engines/%/.built: pyproject.toml scripts/engine-environment $(wildcard tests/engines/*.txt tests/engines/*/*.txt) | .engines/uv/bin/uv
	rm -rf .engines/$*
	PATH="$(CURDIR)/.engines/uv/bin:$$PATH" PYTHON=$(PYTHON) scripts/engine-environment $* .engines/$*
	touch $@

.engines/uv/bin/uv:
	$(PYTHON) -m venv .engines/uv
	.engines/uv/bin/pip install --quiet uv
