PYTHON ?= python3
BIN := .venv/bin
PROTOS := $(wildcard proto/ftcluster/*/*.proto)
NATIVE := $(shell find $(wildcard cuda_ops/csrc tests benchmarks) -type f \
	\( -name '*.h' -o -name '*.cc' -o -name '*.cu' -o -name '*.cuh' \) -not -path '*/node_modules/*')
STUBS_TO ?= proto
# Two at a time, and a file's tests together, since they share daemons.
PYTEST := $(BIN)/pytest --numprocesses 2 --dist loadfile

.PHONY: install run test test-slow lint format stubs

install: .venv/installed

.venv/installed: pyproject.toml constraints.txt $(shell find cuda_ops -name CMakeLists.txt) \
		$(filter cuda_ops/%,$(NATIVE))
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

.venv-triton/installed: tests/triton/requirements.txt
	$(PYTHON) -m venv .venv-triton
	.venv-triton/bin/pip install --quiet --requirement $<
	touch $@

# A machine with a GPU and no CUDA toolkit gets NVIDIA's compiler from PyPI, which has only CUDA 13's.
PYPI_NVCC := build/nvcc/nvidia/cu13/bin/nvcc
ifeq ($(CUDACXX)$(shell command -v nvcc),)
DRIVER := $(shell nvidia-smi --query-gpu=driver_version --format=csv,noheader 2>/dev/null \
	| grep -Eo -m1 '^[0-9]+')
ifneq ($(DRIVER),)
ifeq ($(shell test $(DRIVER) -ge 580 && echo yes),yes)
export CUDACXX := $(CURDIR)/$(PYPI_NVCC)
.venv/installed: $(PYPI_NVCC)
else
$(warning NVIDIA's driver $(DRIVER) is too old for CUDA 13, so this install serves on CPUs only. \
	Update it to 580 or later, or put CUDA 12's nvcc on the PATH. See docs/gpu.md)
endif
endif
endif

# Every driver for CUDA 13 runs the code of both. 13.0's headers clash with glibc 2.42 and later.
GLIBC_MINOR = $(word 3,$(subst ., ,$(shell getconf GNU_LIBC_VERSION)))
NVCC_VERSION ?= $(if $(shell test $(GLIBC_MINOR) -ge 42 && echo yes),13.2,13.0)

# nvcc looks for its libraries in lib64, and the wheels put them in lib.
$(PYPI_NVCC):
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --target build/nvcc \
		'cuda-toolkit[nvcc,cccl,crt,cudart,nvvm]==$(NVCC_VERSION).*'
	ln -sfn lib $(@D)/../lib64

run: install
	@PATH="$(CURDIR)/$(BIN):$$PATH" exec examples/quickstart.sh

test: install
	$(PYTEST) -m 'not slow'

test-slow: install .venv-triton/installed
	$(PYTEST) -m slow

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/clang-format --dry-run --Werror $(NATIVE)
	rm -rf build/stubs && mkdir -p build/stubs && $(MAKE) stubs STUBS_TO=build/stubs
	cd build/stubs && find . -type f | xargs -I{} diff -u ../../proto/{} {}

format: install
	$(BIN)/ruff check --fix .
	$(BIN)/ruff format .
	$(BIN)/clang-format -i $(NATIVE)

stubs:
	PATH="$(CURDIR)/$(BIN):$$PATH" python -m grpc_tools.protoc -Iproto $(PROTOS) \
		$(foreach kind,python grpc_python mypy mypy_grpc,--$(kind)_out=$(STUBS_TO))
