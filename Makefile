PYTHON ?= python3
VENV := $(CURDIR)/.venv
export PATH := $(VENV)/bin:$(PATH)

.PHONY: demo test test-install

demo: .venv/demo-installed
	rm -rf raytuner-results/demo
	python -m raytuner.run examples/llama/cpu.yaml --cpu --out raytuner-results/demo

test: .venv/dev-installed
	ruff check .
	ruff format --check .
	mypy
	pytest -n 2 --dist loadgroup

test-install: .venv/dev-installed
	bash tests/check_install.sh

.venv/bin/python:
	$(PYTHON) -m venv .venv

.venv/demo-installed: pyproject.toml requirements-demo.txt | .venv/bin/python
	.venv/bin/pip install --quiet -r requirements-demo.txt -e .
	touch $@

.venv/dev-installed: requirements-dev.txt .venv/demo-installed
	.venv/bin/pip install --quiet -r requirements-dev.txt
	touch $@

include frameworks.mk
