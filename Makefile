# Each target sets up its own virtual environment, from pinned versions.

PYTHON ?= python3
BIN := .venv/bin
LOCK := $(BIN)/python -m uv pip compile pyproject.toml --universal --python-version 3.11 \
	--no-header --no-annotate --quiet

.PHONY: demo test lint lock reference

demo: .venv/installed
	$(BIN)/eshkol-port demo

test: .venv/installed
	$(BIN)/pytest -n 2 --dist worksteal

lint: .venv/tools-installed
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

reference: .venv/installed
	rm -rf docs/reference
	$(BIN)/python -m eshkol_port.manual.reference docs/reference
	$(BIN)/python -m eshkol_onnx_ops.manual docs/onnx.md

lock: .venv/tools-installed
	$(LOCK) --group ci -o requirements/ci.txt
	$(LOCK) --group test -c requirements/ci.txt -o requirements/test.txt

.venv/installed: pyproject.toml requirements/test.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or later is needed: make PYTHON=python3.11")'
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --disable-pip-version-check -r requirements/test.txt
	$(BIN)/pip install --quiet --disable-pip-version-check --no-deps --no-build-isolation -e .
	$(BIN)/python -m compileall -q eshkol_port exporters importers lang plugins qllm
	touch $@

.venv/tools-installed: .venv/installed requirements/ci.txt
	$(BIN)/pip install --quiet --disable-pip-version-check -r requirements/ci.txt
	touch $@
