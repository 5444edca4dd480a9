# Each target installs its dependencies into .venv. uv finds or downloads the PYTHON version.
PYTHON ?= $(shell cat .python-version)
BIN := .venv/bin
UV := .uv/bin/uv

.PHONY: demo test test-all lint bench gallery

demo: .venv/has-demo
	$(BIN)/python jobs/make_samples.py
	$(BIN)/kmeans-dask run jobs/photo-archive.toml

test: .venv/has-test
	$(BIN)/pytest -q -n auto --maxprocesses 8 -m "not slow"

test-all: .venv/has-test
	$(BIN)/pytest -q

lint: .venv/has-test .venv/has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/has-bench
	$(BIN)/python -m benchmarks $(SUITES)

gallery: .venv/has-bench
	$(BIN)/python docs/gallery/make.py

# pip's resolver does not terminate on the boto3 and pydantic ranges of the test extra; uv's does.
.venv/has-%: pyproject.toml .venv/pyvenv.cfg
	$(UV) pip install --quiet --python $(BIN)/python --compile-bytecode --editable ".[$*]"
	touch $@

.venv/pyvenv.cfg: .python-version $(UV)
	$(UV) venv --quiet --clear --seed --python $(PYTHON) .venv

# Run outside the checkout, where pyenv does not require the version in .python-version.
$(UV):
	cd / && python3 -m venv "$(CURDIR)/.uv"
	.uv/bin/pip install --quiet --disable-pip-version-check uv
