# The slow tests against the real frameworks. They need no GPU, but a C++ compiler for DeepSpeed and Megatron-LM.
PYTHON ?= python3
TRAINERS := .venv-frameworks
PARSERS := .venv-parsers
MEGATRON := .venv-megatron
# These need other releases of transformers. Each has an environment that is laid over that of TRAINERS.
OVERLAYS := transformers-4.51 transformers-4.57 llamafactory swift axolotl
REQUIREMENTS := tests/frameworks/real/requirements

.PHONY: demo-megatron test-frameworks

demo-megatron: .venv/demo-installed $(MEGATRON)/installed
	rm -rf raytuner-results/megatron
	mkdir -p raytuner-results/megatron
	cd raytuner-results/megatron && PATH="$(CURDIR)/$(MEGATRON)/bin:$$PATH" bash "$(CURDIR)/examples/megatron/tune.sh"

test-frameworks: $(TRAINERS)/installed $(PARSERS)/installed $(MEGATRON)/installed $(OVERLAYS:%=.venv-%/overlaid)
	RAYTUNER_PARSERS_PYTHON=$(CURDIR)/$(PARSERS)/bin/python $(TRAINERS)/bin/pytest tests/frameworks/real --timeout 1200

$(TRAINERS)/installed: pyproject.toml requirements-demo.txt $(REQUIREMENTS)/trainers.txt
	$(PYTHON) -m venv $(TRAINERS)
	$(TRAINERS)/bin/pip install --quiet -r requirements-demo.txt
	$(TRAINERS)/bin/pip install --quiet -r $(REQUIREMENTS)/trainers.txt -e .
	touch $@

$(MEGATRON)/installed: examples/megatron/install.sh examples/megatron/requirements.txt
	bash examples/megatron/install.sh $(PYTHON) $(MEGATRON)
	touch $@

.venv-%/overlaid: $(REQUIREMENTS)/%.txt $(TRAINERS)/installed
	bash tests/frameworks/real/overlay.sh $(PYTHON) $(TRAINERS) $*
	touch $@

# megatron-core has wheels only for Python 3.12 and later, but its parser is plain Python.
$(PARSERS)/installed: $(REQUIREMENTS)/parsers.txt $(REQUIREMENTS)/parser-sources.txt
	$(PYTHON) -m venv $(PARSERS)
	$(PARSERS)/bin/pip install --quiet -r $(REQUIREMENTS)/parsers.txt
	$(PARSERS)/bin/pip install --quiet --no-deps -r $(REQUIREMENTS)/parser-sources.txt
	$(PARSERS)/bin/pip install --quiet --no-deps --upgrade --ignore-requires-python --python-version 3.12 \
		--target $(PARSERS)/megatron megatron-core==0.21.0
	echo $(CURDIR)/$(PARSERS)/megatron > "$$(echo $(PARSERS)/lib/python*/site-packages)/megatron.pth"
	touch $@
