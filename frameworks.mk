# The slow tests against the real frameworks. They need no GPU, but a C++ compiler for DeepSpeed.
PYTHON ?= python3
TRAINERS := .venv-frameworks
PARSERS := .venv-parsers

.PHONY: test-frameworks

test-frameworks: $(TRAINERS)/installed $(PARSERS)/installed
	RAYTUNER_PARSERS_PYTHON=$(CURDIR)/$(PARSERS)/bin/python $(TRAINERS)/bin/pytest tests/frameworks/real --timeout 1200

$(TRAINERS)/installed: pyproject.toml requirements-demo.txt requirements-frameworks.txt
	$(PYTHON) -m venv $(TRAINERS)
	$(TRAINERS)/bin/pip install --quiet -r requirements-demo.txt
	$(TRAINERS)/bin/pip install --quiet -r requirements-frameworks.txt -e .
	touch $@

# megatron-core has wheels only for Python 3.12 and later, but its parser is plain Python.
$(PARSERS)/installed: requirements-frameworks-parsers.txt requirements-frameworks-sources.txt
	$(PYTHON) -m venv $(PARSERS)
	$(PARSERS)/bin/pip install --quiet -r requirements-frameworks-parsers.txt
	$(PARSERS)/bin/pip install --quiet --no-deps -r requirements-frameworks-sources.txt
	$(PARSERS)/bin/pip install --quiet --no-deps --upgrade --ignore-requires-python --python-version 3.12 \
		--target $(PARSERS)/megatron megatron-core==0.21.0
	echo $(CURDIR)/$(PARSERS)/megatron > "$$(echo $(PARSERS)/lib/python*/site-packages)/megatron.pth"
	touch $@
