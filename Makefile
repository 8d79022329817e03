PYTHON ?= python3
BIN := .venv/bin

.PHONY: test test-portable test-lowest lint demo bench docs check-install check-models gpu

$(BIN)/python:
	$(PYTHON) -m venv .venv

# Each marker file records that the extra of its name is installed.
.venv/%.installed: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable '.[$*]'
	touch $@

test: .venv/dev.installed
	$(BIN)/pytest -q -n auto --maxprocesses 4

# For any system. It uses PYTHON, which needs the conformance, dask, safetensors and scipy extras.
test-portable:
	$(PYTHON) -m pytest -q $(ARGS)

# The same on the oldest versions that pyproject.toml allows. Add torch to EXTRAS to test that too.
EXTRAS ?= conformance dask safetensors scipy
test-lowest:
	$(PYTHON) -m venv --clear .venv-lowest
	$(PYTHON) tools/lowest_versions.py $(EXTRAS) > .venv-lowest/requirements.txt
	.venv-lowest/bin/python -m pip install --quiet --requirement .venv-lowest/requirements.txt --editable .
	$(MAKE) test-portable PYTHON=.venv-lowest/bin/python

lint: .venv/dev.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

demo: .venv/dask.installed
	$(BIN)/python examples/demo.py

bench: .venv/dev.installed
	$(BIN)/python -m benchmarks $(ARGS)

# This uses the Python that has your GPU libraries, not .venv.
gpu:
	$(PYTHON) tools/check_gpu.py

docs: .venv/dev.installed
	$(BIN)/python tools/write_reference.py > docs/reference.md
	$(BIN)/python tools/write_numpy_page.py > docs/numpy.md
	$(BIN)/python tools/write_torch_lists.py
	$(BIN)/mkdocs build

check-install: .venv/dev.installed
	$(BIN)/python tools/check_install.py

# This downloads about 750 MB of weights.
check-models: .venv/dev.installed
	$(BIN)/pytest -q -s tools/check_models.py
