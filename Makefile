PYTHON ?= python3
PEER_BASE_PYTHON ?= python3.14
BIN := .venv/bin
FORMULA := claims ~ region + fuel + bs(age, df=5) + log(power) + offset(log(exposure))

.PHONY: demo test lint docs bench peers

demo: .venv/core
	$(BIN)/python examples/make_data.py demo-data
	$(BIN)/bigglm fit "$(FORMULA)" demo-data/policies --family poisson -o frequency.bigglm

test: .venv/test
	$(BIN)/python -m pytest --numprocesses 2 --dist loadfile

lint: .venv/test .venv/lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# A full rebuild, because an incremental one repeats no warnings and keeps deleted pages.
docs: .venv/docs
	rm -rf build/docs build/doctrees docs/reference/generated
	$(BIN)/python -m sphinx --fail-on-warning --quiet --doctree-dir build/doctrees docs build/docs

bench: .venv/test peers
	$(BIN)/python benchmarks/race.py

peers: .venv-peers/installed

# fereg has no build for Python 3.15, so the peers have an environment of their own.
.venv-peers/installed: benchmarks/peers.txt
	$(PEER_BASE_PYTHON) -m venv .venv-peers
	.venv-peers/bin/python -m pip install --quiet --requirement $<
	touch $@

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/core: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable .
	touch $@

.venv/test .venv/lint .venv/docs: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[$(@F)]"
	touch $@
