# The front door. Each target first installs what it lacks.
PYTHON ?= python3
VENV := .venv/bin
SOURCES = $(shell find $(1) -name '*.[ch]' -o -name '*.cl' -o -name '*.cpp')
export BEVEL_DATA ?= $(wildcard $(CURDIR)/../shared/data)

# The package's build lies beside build/ so that ccache finds their objects the same.
export CMAKE_C_COMPILER_LAUNCHER := $(shell command -v ccache)
export CCACHE_BASEDIR := $(CURDIR)
export CCACHE_DIR ?= $(CURDIR)/build/ccache
export CC # or scikit-build-core would call the same compiler by another name
# Many tests start a Python, which would compile torch's sources anew each time.
export PYTHONPYCACHEPREFIX ?= $(CURDIR)/build/bytecode
unexport PYTHONDONTWRITEBYTECODE

.PHONY: build strict-build sanitized-builds arm-build doubles demo python
.PHONY: test test-c test-emulated test-gpu test-python test-large test-install
.PHONY: wheels test-ports quick-ports musl-build windows-build macos-build
.PHONY: gpu-check record bench lint format clean

build:
	@tools/require.sh build
	cmake --preset release
	cmake --build build

demo: build
	build/examples/demo build
	build/bevel score build/model.safetensors build/batch.safetensors >build/scores.txt
	build/examples/build_network build/network.safetensors
	build/bevel run build/network.safetensors --shape batch=8

.venv/ready: requirements-dev.txt
	@tools/require.sh python
	$(PYTHON) -m venv .venv
	$(VENV)/pip install --quiet --no-compile -r requirements-dev.txt
	$(VENV)/pip install --quiet --no-compile --no-deps torchrec==1.9.2
	touch $@

.venv/bench-ready: requirements-bench.txt .venv/ready
	$(VENV)/pip install --quiet --no-compile -r requirements-bench.txt
	touch $@

python: .venv/ready
	PATH="$(CURDIR)/$(VENV):$$PATH" pip install --quiet --no-deps --no-build-isolation \
	    --config-settings build-dir=build-python \
	    --config-settings cmake.define.BEVEL_WERROR=ON \
	    --config-settings cmake.define.CMAKE_EXPORT_COMPILE_COMMANDS=ON .

# These are targets of their own so that `make -j` builds each once.
strict-build:
	@tools/require.sh build test
	cmake --preset test --log-level WARNING
	cmake --build build --target all bevel_standalone

arm-build:
	@tools/require.sh build emulate
	cmake --preset aarch64 --log-level WARNING
	cmake --build build/aarch64 --target bevel_standalone bevel_static

sanitized-builds: strict-build
	for preset in asan tsan; do \
	    cmake --preset $$preset --log-level WARNING && cmake --build --preset $$preset || exit; \
	done

doubles: .venv/ready
	@tools/require.sh build gpu lint
	tests/gpu/build_doubles.sh

test: test-python test-gpu test-emulated test-c

test-c: strict-build sanitized-builds
	for preset in test asan tsan; do ctest --preset $$preset || exit; done

test-emulated: strict-build arm-build
	tests/emulate/run.sh

test-gpu: strict-build sanitized-builds doubles
	DRIVER_BUILDS="build build/asan" tests/gpu/run.sh

test-python: strict-build python doubles
	POCL_CACHE_DIR=$(CURDIR)/build/pocl $(VENV)/pytest -m "not large"

gpu-check:
	tools/gpu_check.sh $(or $(wildcard $(CURDIR)/$(VENV)/python),$(PYTHON))

test-large: python
	$(VENV)/pytest -m large

test-install: build python
	@tools/require.sh test
	$(VENV)/pytest tests/install

# ---- Other systems ----

PORTS := $(CURDIR)/build/ports-venv
PORT_TARGETS := $(PORTS)/ready wheels test-ports musl-build windows-build macos-build
$(PORT_TARGETS): export PATH := $(PORTS)/bin:$(PATH)
$(PORT_TARGETS): export PYTHONPATH :=
# Without a locale Python sets one for the wheels, and ccache would not find their objects the same.
$(PORT_TARGETS): export LANG := C.UTF-8
$(PORT_TARGETS): export ZIG := $(PORTS)/ziglang/zig
$(PORT_TARGETS): export ZIG_GLOBAL_CACHE_DIR := $(CURDIR)/build/zig
$(PORT_TARGETS): export ZIG_LOCAL_CACHE_DIR := $(CURDIR)/build/zig

$(PORTS)/ready: requirements-ports.txt
	@tools/require.sh build python
	$(PYTHON) -m venv $(PORTS)
	$(PORTS)/bin/pip install --quiet --no-compile -r requirements-ports.txt
	ln -sfn $(PORTS)/lib/python*/site-packages/ziglang $(PORTS)/ziglang
	touch $@

build/test-sources/ready:
	@tools/require.sh ports
	tests/ports/fetch.sh $(@D)
	touch $@

wheels: $(PORTS)/ready
	@tools/require.sh build wheels
	MAKEFLAGS= tools/wheels.sh
	MAKEFLAGS= pytest tests/ports/test_wheels.py

macos-build: OPTIONS := -DCMAKE_C_FLAGS_RELEASE=-O0 # since it never runs
musl-build windows-build macos-build: %-build: $(PORTS)/ready build/test-sources/ready
	@tools/require.sh build cross ports
	cmake --preset $* --log-level WARNING $(OPTIONS) \
	    -DBEVEL_TESTS=ON -DBEVEL_TEST_SOURCES=$(CURDIR)/build/test-sources
	MAKEFLAGS= cmake --build build/$* -- --quiet -k 0

test-ports: wheels musl-build windows-build macos-build
	MAKEFLAGS= pytest tests/ports/test_systems.py

quick-ports: strict-build
	@tools/require.sh cross
	tests/ports/quick.sh

# ---- Records, benchmarks and style ----

record: build python
	$(VENV)/python tests/compatibility/record.py $(ARGS)

bench: build python .venv/bench-ready
	$(VENV)/python -m bench $(FAMILY) $(ARGS)

lint: python strict-build arm-build doubles
	@tools/require.sh lint
	clang-format --dry-run --Werror $(call SOURCES,cases cli examples include python src tests)
	$(VENV)/python tools/tidy.py
	$(VENV)/ruff format --check .
	$(VENV)/ruff check .
	$(VENV)/mypy

format: .venv/ready
	@tools/require.sh lint
	clang-format -i $(call SOURCES,cases cli examples include python src tests)
	$(VENV)/ruff format .

clean:
	rm -rf build build-python wheelhouse
