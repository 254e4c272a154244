PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check --constraint constraints.txt $(PIP_FLAGS)

.PHONY: demo test lint pytest test-slow sanitize

demo: $(VENV)/.installed
	$(BIN)/engine generate HuggingFaceTB/SmolLM2-135M-Instruct --chat --temperature 0 --max-tokens 120 \
		--prompt "Why is the sky blue?"

test: lint pytest

# Each of the two test processes gets one thread: waiting for a core that the other holds is slow.
# They start many more, which need not each compile our modules again.
pytest: $(VENV)/.installed-dev
	OMP_NUM_THREADS=1 PYTHONDONTWRITEBYTECODE= $(BIN)/pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder -m "not slow"

test-slow: $(VENV)/.installed-dev
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 -m slow

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

# Needs a GPU and the CUDA toolkit. The bindings probe for driver functions, and each miss would be an error.
SANITIZE := PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --report-api-errors no --error-exitcode 1
PACKED_TESTS := $(addprefix tests/kernels/test_,triton_integers.py triton_decoded.py aqlm_gpu.py gguf_gpu.py)
sanitize: $(VENV)/.installed-dev
	$(SANITIZE) --tool memcheck $(BIN)/pytest -m gpu -k cuda-bfloat16 $(PACKED_TESTS)
	$(SANITIZE) --tool racecheck --kernel-name regex='_matmul|multiply' $(BIN)/pytest -m gpu -k cuda-bfloat16 $(PACKED_TESTS)

# The pip that comes with Python 3.11 takes almost twice as long to install the rest.
$(BIN)/python:
	$(PYTHON) -m venv $(VENV)
	$(INSTALL) --upgrade pip

$(VENV)/.installed: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) --editable .
	touch $@

$(VENV)/.installed-dev: pyproject.toml constraints.txt tests/formats/makers.txt | $(BIN)/python
	$(INSTALL) --editable ".[dev]" --editable examples/on_demand --editable examples/rounded
	$(INSTALL) --no-deps --requirement tests/formats/makers.txt
	touch $@ $(VENV)/.installed
