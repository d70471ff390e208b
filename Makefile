PYTHON ?= python3
export PATH := $(CURDIR)/.venv/bin:$(PATH)

.PHONY: install demo test lint unit kernels packaging vllm e2e bench format generate

# .venv with the project and all that its tests need, then the programs that they run.
install: .venv/installed
	@scripts/install-programs.sh

.venv/installed: pyproject.toml constraints.txt
	test -x .venv/bin/pip || $(PYTHON) -m venv .venv
	.venv/bin/pip install --constraint constraints.txt --editable '.[dev]'
	touch $@

# Asks the voice assistant a question aloud, and writes its answer to a WAV file.
demo: install
	.venv/bin/python examples/demo.py

# docs/testing.md describes the tiers.
test: install
	@scripts/test.sh style types chart workflows unit kernels packaging vllm e2e

lint: install
	@scripts/test.sh style types chart workflows

unit kernels packaging vllm e2e: install
	@scripts/test.sh $@

# A hop between stages, beside Ray Serve, Dynamo and a bare ring. docs/performance.md has the rest.
bench: install
	.venv/bin/python -m benchmarks.hops

format: .venv/installed
	.venv/bin/ruff check --fix-only
	.venv/bin/ruff format

# Rewrites the files that are made from the resource models, such as the CRDs.
generate: .venv/installed
	.venv/bin/python -m crds.generator
