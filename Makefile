# Each target makes its own virtual environment. To choose the interpreter: make test PYTHON=python3.15
PYTHON ?= python3
VENV ?= .venv
TESTS ?=

# With an NVIDIA driver, the demo and the benchmarks get JAX's CUDA build.
CUDA_EXTRA := $(shell nvidia-smi -L >/dev/null 2>&1 && echo ,cuda)
$(VENV)-demo/ready $(VENV)-bench/ready: EXTRAS = $(CUDA_EXTRA)

.PHONY: demo test test-cuda test-cuda-image lint docs gallery wheel bench

demo: $(VENV)-demo/ready
	$(VENV)-demo/bin/python examples/demo.py
	$(VENV)-demo/bin/python examples/phase_transition.py

test: $(VENV)-test/ready
	$(VENV)-test/bin/python -m pytest -n auto --maxprocesses 8 --dist worksteal $(TESTS)

# Compiles for an H100, and needs no GPU.
test-cuda: $(VENV)-test-cuda/ready
	JAX_PLATFORMS=cpu $(VENV)-test-cuda/bin/python -m pytest -n 2 -m cuda tests/backends

# CUDA images lag behind the supported versions, so hdjax runs there from PYTHONPATH.
test-cuda-image:
	python3.12 -m venv $(VENV)-cuda-image
	$(VENV)-cuda-image/bin/pip install --quiet jax==0.11.2 absl-py filelock narwhals
	PYTHONPATH=. $(VENV)-cuda-image/bin/python tests/cuda_image.py

lint: $(VENV)-lint/ready
	$(VENV)-lint/bin/ruff check .
	$(VENV)-lint/bin/ruff format --check .
	$(VENV)-lint/bin/mypy

docs: $(VENV)-docs/ready
	$(VENV)-docs/bin/python -m mkdocs build

gallery: $(VENV)-demo/ready
	cd docs/gallery && for script in ../../examples/*.py; do \
		"$(abspath $(VENV)-demo)/bin/python" $$script || exit; done

# Python's -I keeps the checkout off the path.
wheel:
	rm -rf dist
	$(PYTHON) -m venv --clear $(VENV)-wheel
	$(VENV)-wheel/bin/pip wheel --quiet --no-deps --wheel-dir dist .
	$(VENV)-wheel/bin/pip install --quiet --no-compile dist/*.whl
	$(VENV)-wheel/bin/python -I tests/installed.py

bench: $(VENV)-bench/ready
	$(VENV)-bench/bin/python -m benchmarks $(ARGS)

.PRECIOUS: $(VENV)-%/ready
$(VENV)-%/ready: pyproject.toml
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet --editable ".[$*$(EXTRAS)]"
	touch $@
