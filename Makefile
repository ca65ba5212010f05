PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready

.PHONY: demo test lint install lock

demo: $(READY)
	@exec $(BIN)/tailgauge demo $(ARGS)

test: $(READY)
	OPENBLAS_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist loadfile $(ARGS)

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

install: $(READY)

$(READY): requirements.lock pyproject.toml
	@$(PYTHON) -c 'import sys; sys.exit(0 if sys.version_info >= (3, 11) else \
		"tailgauge needs Python 3.11 or later. Try: make PYTHON=python3.12")'
	@# Debian ships ensurepip apart from Python, but any pip can seed the environment.
	$(PYTHON) -m venv .venv || $(PYTHON) -m pip --python $(BIN)/python install --quiet pip
	@echo "Installing the locked dependencies into .venv. This takes a minute or two, once."
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --require-hashes -r requirements.lock
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --no-deps --no-build-isolation -e .
	@touch $@

# Needs uv. Add ARGS=--upgrade to move to newer releases.
lock:
	uv pip compile --quiet --universal --python-version 3.11 --generate-hashes --no-annotate \
		--custom-compile-command "make lock" pyproject.toml --group dev -o requirements.lock $(ARGS)
