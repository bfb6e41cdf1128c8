# Each target installs what it needs into $(VENV). PYTHON= overrides the interpreter that scripts/find_python finds.
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test lint docs bench coverage

demo: $(VENV)/installed-package
	$(BIN)/umifit fit $(if $(DATA),"$(DATA)") --out demo $(ARGS)

test: $(VENV)/installed-test
	$(BIN)/python -m pytest -n auto --maxprocesses 4 $(ARGS)

lint: $(VENV)/installed-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

# Runs every tutorial. Open build/html/index.html.
docs: $(VENV)/installed-docs
	$(BIN)/sphinx-build --fail-on-warning --fresh-env --quiet --conf-dir docs --doctree-dir build/doctrees . build/html

bench: $(VENV)/installed-test
	$(BIN)/python benchmarks/sweep.py $(ARGS)

# Kernels are measured in the process that tests/test_uncompiled.py starts.
coverage: $(VENV)/installed-test
	$(BIN)/coverage run -m pytest -n auto --maxprocesses 4 $(ARGS)
	$(BIN)/coverage combine --quiet
	$(BIN)/coverage report

# The default environment is replaced when the Python version changes. One that the user names is never cleared.
$(VENV)/created: .python-version
	@python=$(if $(PYTHON),"$(PYTHON)",$$(scripts/find_python)) && \
		"$$python" -m venv $(if $(filter .venv,$(VENV)),--clear) $(VENV)
	@touch $@

$(VENV)/installed-%: pyproject.toml $(VENV)/created
	$(BIN)/python -m pip install --quiet --editable $(if $(filter package,$*),.,".[dask,mudata]" --group $*)
	@touch $@
