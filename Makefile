PYTHON ?= python3
VENV ?= .venv
DATA ?= data
BIN := $(VENV)/bin
PYTEST := -m pytest --numprocesses 2 --dist worksteal
RUN_GRID := no-at,fgsm-rs,fgsm-rs+qub-static,n-fgsm,n-fgsm+qub-static,fgsm-pgi,fgsm-pgi+qub-static,pgd-at,pgd-at+qub-static

.PHONY: run test test-slow test-cuda lint docs reference gpu-check install

run: install
	$(BIN)/python -m bench.run --protocol digits --grid $(RUN_GRID) --launcher local

test: install
	$(BIN)/python $(PYTEST) -m 'not cuda and not slow'

test-slow: install
	$(BIN)/python $(PYTEST) -m 'slow and not cuda'

test-cuda: install
	@if $(BIN)/python -c 'import torch; exit(not torch.cuda.is_available())'; then \
		echo 'The CUDA tests run on a real card.'; \
		$(BIN)/python $(PYTEST) -m cuda; \
	else \
		echo 'Torch finds no card, so the CUDA tests run on the stand-in.'; \
		$(BIN)/python -m tests.cuda_stand_in $(PYTEST) -m cuda; \
	fi

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

docs: install
	$(BIN)/python -m pip install --quiet --editable '.[docs]'
	$(BIN)/mkdocs build --strict

reference: install
	for archive in results/reference/*/runs.tar.gz; do tar -xzf $$archive -C $$(dirname $$archive) || exit; done
	$(BIN)/python -m bench.report --results results/reference

# It installs nothing, since a GPU machine often has its own torch and no network.
gpu-check:
	$(or $(wildcard $(BIN)/python),$(PYTHON)) -m tests.gpu_check --data "$(DATA)" $(if $(REHEARSE),--rehearse) $(if $(LIMIT),--limit $(LIMIT)) $(PIECES)

install: $(VENV)/installed

$(VENV)/installed: setup.cfg
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --editable '.[dev,robustbench]'
	touch $@
