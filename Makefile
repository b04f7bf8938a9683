# The front door. Each target first installs what it lacks.
PYTHON ?= python3
VENV := .venv/bin
SOURCES = $(shell find $(1) -name '*.[ch]' -o -name '*.cl' -o -name '*.cpp')
export BEVEL_DATA ?= $(wildcard $(CURDIR)/../shared/data)

.PHONY: build strict-build arm-build demo python
.PHONY: test test-c test-emulated test-python test-large bench lint format clean

build:
	@tools/require.sh build
	cmake --preset release
	cmake --build build

demo: build
	build/examples/demo

.venv/ready: requirements-dev.txt
	@tools/require.sh python
	$(PYTHON) -m venv .venv
	$(VENV)/pip install --quiet --no-compile -r requirements-dev.txt
	$(VENV)/pip install --quiet --no-compile --no-deps torchrec==1.9.2
	touch $@

python: .venv/ready
	PATH="$(CURDIR)/$(VENV):$$PATH" pip install --quiet --no-deps --no-build-isolation \
	    --config-settings build-dir=build/python \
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

test: test-python test-emulated test-c

test-c: strict-build
	ctest --preset test
	for preset in asan tsan; do \
	    cmake --preset $$preset --log-level WARNING && cmake --build --preset $$preset && \
	    ctest --preset $$preset || exit; \
	done

test-emulated: strict-build arm-build
	tests/emulate/run.sh

test-python: python strict-build
	$(VENV)/pytest -m "not large"

test-large: python
	$(VENV)/pytest -m large

bench: build python
	$(VENV)/python -m bench $(FAMILY) $(ARGS)

lint: python strict-build arm-build
	@tools/require.sh lint
	clang-format --dry-run --Werror $(call SOURCES,cli examples include python src tests)
	$(VENV)/python tools/tidy.py
	$(VENV)/ruff format --check .
	$(VENV)/ruff check .
	$(VENV)/mypy

format: .venv/ready
	@tools/require.sh lint
	clang-format -i $(call SOURCES,cli examples include python src tests)
	$(VENV)/ruff format .

clean:
	rm -rf build
