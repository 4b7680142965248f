PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed
PIP := $(BIN)/python -m pip --disable-pip-version-check

.PHONY: benchmark install demo test test-slow lint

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

benchmark: $(INSTALLED)
	$(PIP) install --quiet --constraint constraints.txt --editable ".[benchmark]"
	$(BIN)/python -m benchmarks

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
