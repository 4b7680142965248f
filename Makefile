PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed
PIP := $(BIN)/python -m pip --disable-pip-version-check

.PHONY: gpu-check gpu-wheels benchmark quality install demo test test-slow test-checkout lint

install: $(INSTALLED)

# pip 24.1 and later refuse the metadata of the omegaconf that fairseq pins.
$(INSTALLED): setup.py constraints.txt fairseq_moe/compat/startup.py
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(PIP) install --quiet pip==24.0
	$(PIP) install --constraint constraints.txt --editable ".[test]"
	touch $@

demo: $(INSTALLED)
	$(BIN)/fairseq-moe demo

test: $(INSTALLED)
	$(BIN)/python -m pytest

test-slow: $(INSTALLED)
	$(BIN)/python -m pytest -m slow

# The tests on the fairseq in the folder FAIRSEQ, such as a clone of its main. pip builds in place,
# so it gets a copy. Main needs scikit-learn too.
CHECKOUT := $(CURDIR)/.venv/checkout

test-checkout: $(INSTALLED)
	@test -f "$(FAIRSEQ)/fairseq/trainer.py" || { echo "Give FAIRSEQ=a/clone/of/fairseq."; exit 1; }
	rm -rf "$(CHECKOUT)" && mkdir "$(CHECKOUT)" && cp -R "$(FAIRSEQ)/." "$(CHECKOUT)/source"
	$(PIP) install --quiet --target "$(CHECKOUT)/site" --constraint constraints.txt scikit-learn
	$(PIP) install --quiet --target "$(CHECKOUT)/site" --no-deps --no-build-isolation "$(CHECKOUT)/source"
	PYTHONPATH="$(CHECKOUT)/site" $(BIN)/python -m pytest $(OPTIONS)

benchmark: $(INSTALLED)
	$(PIP) install --quiet --constraint constraints.txt --editable ".[benchmark]"
	$(BIN)/python -m benchmarks

# Downloads Multi30k, unless OPTIONS has `--corpus FOLDER`.
quality: $(INSTALLED)
	$(BIN)/python -m benchmarks.quality multi30k_en_de $(OPTIONS)
	$(BIN)/python -m benchmarks.quality multi30k_multilingual $(OPTIONS)

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# The GPU check borrows the torch of $(PYTHON). On a node with no network, bring the wheels/ that
# `make gpu-wheels` made on a machine with the same Python.
GPU_PYTHON := .venv-gpu/bin/python

.venv-gpu/.installed: setup.py fairseq_moe/compat/startup.py
	$(PYTHON) -m venv .venv-gpu
	$(PYTHON) -c 'import torch; print(torch.__path__[0][:-6])' \
		> "$$(echo .venv-gpu/lib/python*/site-packages)/borrowed.pth"
ifeq ($(wildcard wheels/*.whl),)
	$(GPU_PYTHON) -m pip install --quiet pip==24.0
	$(GPU_PYTHON) -m pip install ".[gpu-check]"
else
	$(GPU_PYTHON) -m pip install --no-index wheels/pip-*.whl
	$(GPU_PYTHON) -m pip install --no-index --no-deps wheels/*.whl
endif
	touch $@

gpu-wheels: .venv-gpu/.installed
	$(GPU_PYTHON) -m pip wheel --no-deps --wheel-dir wheels . \
		$$($(GPU_PYTHON) -m pip freeze --all --local --exclude fairseq-moe)

gpu-check: .venv-gpu/.installed
	$(GPU_PYTHON) -m benchmarks.gpu_check $(OPTIONS)
