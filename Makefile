# The front door. Each target first installs what it lacks.
PYTHON ?= python3
VENV := .venv/bin
SOURCES = $(shell find $(1) -name '*.[ch]')
export BEVEL_DATA ?= $(wildcard $(CURDIR)/../shared/data)

.PHONY: build demo python test test-c test-emulated test-python test-large bench lint format clean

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

test: test-c test-emulated test-python

test-c:
	@tools/require.sh build test
	for preset in test asan tsan; do \
	    cmake --preset $$preset --log-level WARNING && cmake --build --preset $$preset && \
	    ctest --preset $$preset || exit; \
	done

test-emulated: build
	@tools/require.sh emulate
	cmake --preset aarch64 --log-level WARNING
	cmake --build build --target bevel_standalone
	cmake --build build/aarch64 --target bevel_standalone
	tests/emulate/run.sh

test-python: build python
	$(VENV)/pytest -m "not large"

test-large: python
	$(VENV)/pytest -m large

bench: build python
	$(VENV)/python -m bench $(FAMILY) $(ARGS)

lint: python
	@tools/require.sh build test emulate lint
	cmake --preset test --log-level WARNING
	cmake --preset aarch64 --log-level WARNING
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
