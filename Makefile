BIN = .venv/bin
# The file name contains the Python version, so that a virtual environment of another version is recreated.
ENVIRONMENT = .venv/python-$(shell cat .python-version)

.PHONY: demo test lint

demo: .venv/installed
	$(BIN)/advsweep run

# Bytecode caching is enabled because the tests start many Python processes, which would each compile the source.
test: .venv/installed-dev
	PYTHONDONTWRITEBYTECODE= $(BIN)/pytest -q --numprocesses=auto --maxprocesses=4 --dist=loadfile --no-loadscope-reorder

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(ENVIRONMENT):
	@interpreter=$$(PYTHON="$(PYTHON)" sh .ci/find-python) && "$$interpreter" -m venv --clear .venv
	@touch $@

.venv/installed: pyproject.toml $(ENVIRONMENT)
	$(BIN)/pip install --quiet --editable .
	touch $@

.venv/installed-dev: pyproject.toml $(ENVIRONMENT)
	$(BIN)/pip install --quiet --editable '.[test,lint]'
	touch $@ .venv/installed
