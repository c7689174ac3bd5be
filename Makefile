PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# The notebooks that the book shows, but for the tour.
REDRAWN := $(filter-out tour,$(shell sed -n 's|.*file: notebooks/||p' _toc.yml))

# The install compiles nothing, to save time. Each module must then be compiled when it is first
# imported, and not again in every worker and kernel.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: book test lab

## Train the tour, redraw the other chapters from their records, and build the HTML.
book: $(VENV)/.installed
	$(BIN)/adapterbook run tour --fresh
	$(if $(REDRAWN),$(BIN)/adapterbook run $(REDRAWN))
	$(BIN)/adapterbook build

## Lint, types and tests. The tests run every notebook at smoke scale, under nbval.
test: $(VENV)/.installed
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/pytest -n 2 --dist worksteal

## Open the notebooks in JupyterLab.
lab: $(VENV)/.installed
	$(BIN)/jupyter lab notebooks

$(VENV)/.installed: pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and \
		"adapterbook needs Python 3.11 or later. Name one: make PYTHON=python3.11")'
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --disable-pip-version-check --no-compile \
		-c constraints.txt -e ".[book,diffusion,dev]"
	touch $@
