PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# The releases that the tests run with by default. gpuaug itself takes any torch from 2.11 on.
TORCH := torch==2.14.1 torchvision==0.29.1
COLAB := 'torch==2.11.*' 'torchvision==0.26.*' 'triton==3.6.*' 'numpy==2.1.*' 'numba==0.61.*' \
	'pillow==11.3.*'
# In their own order, since by default the few slow tests come last and leave a core idle.
PYTEST := -m pytest -q -n 2 --dist loadfile --no-loadscope-reorder
# Compiling all of torch at install takes minutes, so modules are compiled as they are first used.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-gpu lint bench card test-colab test-newest

demo: $(VENV)/.base
	$(BIN)/python examples/demo.py

test: $(VENV)/.dev
	$(BIN)/python $(PYTEST)

# Every GPU test, on the card or else on the stand-in. `make test` runs a choice of them.
test-gpu: $(VENV)/.dev
	$(BIN)/python $(PYTEST) -m gpu

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(VENV)/.base
	$(BIN)/pip install -q $(TORCH) -e '.[bench]'
	$(BIN)/python -m benchmarks

# Everything that needs a GPU, in under eight minutes. It installs nothing, so it needs no network.
card:
	$(or $(wildcard $(BIN)/python),$(PYTHON)) -m benchmarks.card

$(VENV)/.base: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install -q --no-compile $(TORCH) -e .
	touch $@

$(VENV)/.dev: $(VENV)/.base
	$(BIN)/pip install -q --no-compile $(TORCH) -e '.[dev]'
	touch $@

# Colab's versions of these go in first. Installing gpuaug must then leave each of them as it is.
test-colab: PYTHON = python3.13
test-colab:
	$(PYTHON) -m venv .venv-colab
	.venv-colab/bin/pip install -q $(COLAB) 'opencv-python-headless==4.*'
	.venv-colab/bin/pip freeze --exclude-editable > .venv-colab/before.txt
	.venv-colab/bin/pip install -q -e .
	.venv-colab/bin/pip freeze > .venv-colab/after.txt
	! grep -vxFf .venv-colab/after.txt .venv-colab/before.txt
	.venv-colab/bin/pip install -q $(COLAB) 'opencv-python-headless==4.*' -e '.[dev]'
	.venv-colab/bin/python $(PYTEST)
	.venv-colab/bin/pip install -q $(COLAB) 'opencv-python-headless==5.*'
	.venv-colab/bin/python $(PYTEST)

test-newest:
	$(PYTHON) -m venv .venv-newest
	.venv-newest/bin/pip install -q --upgrade torch torchvision
	.venv-newest/bin/pip install -q -e '.[dev]'
	.venv-newest/bin/python $(PYTEST)
