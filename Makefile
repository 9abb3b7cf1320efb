PYTHON ?= python3
BIN := .venv/bin
PROTOS := $(wildcard proto/ftcluster/*/*.proto)
NATIVE := $(shell find $(wildcard cuda_ops/csrc tests benchmarks) -type f \
	\( -name '*.h' -o -name '*.cc' -o -name '*.cu' -o -name '*.cuh' \) -not -path '*/node_modules/*')
STUBS_TO ?= proto
WHEEL_TO ?= dist
# Two at a time, and a file's tests together, since they share daemons.
PYTEST := pytest --numprocesses 2 --dist loadfile

.PHONY: install wheel run test test-slow test-lowest lint format stubs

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

.venv-wheel/installed:
	$(PYTHON) -m venv .venv-wheel
	.venv-wheel/bin/pip install --quiet 'auditwheel>=6.4' patchelf
	touch $@

# Without a CUDA toolkit, a wheel or a machine with a GPU gets NVIDIA's compiler from PyPI, which has
# only CUDA 13's.
PYPI_NVCC := build/nvcc/nvidia/cu13/bin/nvcc
ifeq ($(CUDACXX)$(shell command -v nvcc),)
DRIVER := $(shell nvidia-smi --query-gpu=driver_version --format=csv,noheader 2>/dev/null \
	| grep -Eo -m1 '^[0-9]+')
ifneq ($(filter wheel,$(MAKECMDGOALS)),)
export CUDACXX := $(CURDIR)/$(PYPI_NVCC)
wheel: $(PYPI_NVCC)
else ifneq ($(DRIVER),)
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

# auditwheel tags it with the oldest glibc that it runs on. libtvm_ffi.so comes with apache-tvm-ffi.
wheel: .venv-wheel/installed
	rm -rf build/wheel
	.venv-wheel/bin/pip wheel --quiet --no-deps --wheel-dir build/wheel .
	PATH="$(CURDIR)/.venv-wheel/bin:$$PATH" auditwheel repair --exclude libtvm_ffi.so \
		--wheel-dir $(WHEEL_TO) build/wheel/*.whl

run: install
	@PATH="$(CURDIR)/$(BIN):$$PATH" exec examples/quickstart.sh

test: install
	$(BIN)/$(PYTEST) -m 'not slow'

test-slow: install .venv-triton/installed
	$(BIN)/$(PYTEST) -m slow

# The quick tests, or those in TESTS, on the lowest versions that pyproject.toml allows. The packages
# in KEEP stay as they are in .venv, from which .venv-lowest borrows all that it lacks.
FLOORS = $(shell sed -nE 's/^  "([^>]+)>=([0-9.]+).*/\1==\2/p' pyproject.toml)
test-lowest: install
	$(PYTHON) -m venv --clear .venv-lowest
	echo "import site; site.addsitedir('$$(echo "$(CURDIR)"/.venv/lib/*/site-packages)')" \
		> $$(echo .venv-lowest/lib/*/site-packages)/venv.pth
	.venv-lowest/bin/pip install --quiet --no-compile --no-warn-conflicts --editable . \
		$(filter-out $(KEEP:%=%==%),$(FLOORS))
	.venv-lowest/bin/python -m $(PYTEST) $(or $(TESTS),-m 'not slow')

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
