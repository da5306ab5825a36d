PYTHON ?= python3
TORCH ?= torch==2.13.0
VENV ?= .venv
BIN = $(VENV)/bin
LAUNCHERS = .venv-launchers

.PHONY: demo test test-gpu test-kernels test-launchers lint bench coverage coverage-compiled test-torch

demo: $(VENV)/.ready
	$(BIN)/precaudit demo

test: $(VENV)/.ready
	$(BIN)/python -m pytest -q -n 2
	$(BIN)/python -m pytest -q -n 2 --cuda

# On the GPU if there is one, and otherwise on the stand-in. Each part runs even after another has failed.
test-gpu: $(VENV)/.ready
	$(BIN)/python -m pytest -q -n 2 --cuda; tests=$$?; $(BIN)/python -m benchmarks.gpu; pairs=$$?; \
	$(BIN)/python -m benchmarks.cuda && exit $$((tests || pairs))

# Real Triton kernels and a C++ extension, in an environment of their own. The oldest Triton is tested with
# make test-kernels TRITON="triton==3.6.0 'numpy<2.4'"
TRITON ?= --upgrade triton
test-kernels:
	$(MAKE) .venv-kernels/.ready VENV=.venv-kernels
	.venv-kernels/bin/pip install -q $(TRITON) ninja
	PATH="$(CURDIR)/.venv-kernels/bin:$$PATH" python -m pytest -q tests/kernels

# Lightning and DeepSpeed have an environment of their own, since other libraries act on finding them.
test-launchers: $(LAUNCHERS)/.ready
	$(LAUNCHERS)/bin/python -m pytest -q tests/launchers/test_frameworks.py

$(LAUNCHERS)/.ready: pyproject.toml
	$(PYTHON) -m venv $(LAUNCHERS)
	$(LAUNCHERS)/bin/pip install -q "$(TORCH)" -e ".[dev]" lightning ninja wheel
	DS_ACCELERATOR=cpu $(LAUNCHERS)/bin/pip install -q --no-build-isolation "$(TORCH)" deepspeed
	touch $@

bench: $(VENV)/.ready
	$(BIN)/python -m pytest -q benchmarks/test_speed.py --benchmark-quiet --tb=line --show-capture=no

coverage: $(VENV)/.ready
	$(BIN)/python tests/torch_db.py --variants fp32 bf16
	$(BIN)/python tests/torch_db.py --variants fp16 inference sampled --samples 8

coverage-compiled: $(VENV)/.ready
	$(BIN)/python tests/compiled_survey.py architectures
	$(BIN)/python tests/compiled_survey.py ops --every 12

# make test-torch VERSION=2.11.0
test-torch:
	$(if $(VERSION),,$(error name a release, as in make test-torch VERSION=2.11.0))
	$(MAKE) test VENV=.venv-torch$(VERSION) TORCH=torch==$(VERSION)

lint: $(VENV)/.ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(VENV)/.ready: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install -q "$(TORCH)" -e ".[dev]"
	touch $@
