PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test

demo: .venv/installed
	$(BIN)/skipscope compare mlp-100 highway-100 residual-100 residual-bn-100 --data digits --html demo/report.html
	$(BIN)/skipscope repair examples/train.py:make_model --data digits --optimizer adam --lr 1e-3 --dry-run --html demo/repair.html

test: .venv/installed-test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/python -m compileall -q src  # or, with PYTHONDONTWRITEBYTECODE, each subprocess compiles it
	OMP_NUM_THREADS=1 $(BIN)/pytest -q -n 2 --dist worksteal

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable .
	touch $@

.venv/installed-test: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable '.[test]'
	touch $@ .venv/installed
