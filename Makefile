PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.installed
PORT ?= 8000
MINUTES ?= 0
MARKS ?= not thorough

.PHONY: demo test lint test-notebooks test-thorough gpu export docs serve lab

demo: $(READY)
	$(BIN)/shortcutloc localize

# pytest comes last, so that its count ends the output. Its two workers share cores, so idle threads must not spin.
test: $(READY)
	@before=$$(mktemp -d) && cp -R shortcutloc "$$before" && $(BIN)/nbdev-export \
		&& diff -r -x __pycache__ "$$before/shortcutloc" shortcutloc; status=$$?; rm -rf "$$before"; \
		[ $$status = 0 ] || { echo "The package was behind the notebooks. It is exported now: commit it."; exit 1; }
	@$(MAKE) --no-print-directory -j 2 lint test-notebooks
	OMP_WAIT_POLICY=PASSIVE $(BIN)/pytest -n 2 --dist worksteal -m "$(MARKS)"

lint: $(READY)
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/lint-imports
	$(BIN)/mypy

test-notebooks: $(READY)
	SHORTCUTLOC_OFFLINE=1 OMP_NUM_THREADS=1 $(BIN)/nbdev-test --n-workers 2

test-thorough: $(READY)
	OMP_WAIT_POLICY=PASSIVE $(BIN)/pytest -n 2 --dist worksteal -m thorough

# MINUTES=9 stops after that long, and the same command goes on.
gpu: $(READY)
	$(BIN)/python studies/gpu.py --minutes $(MINUTES)
	$(BIN)/nbdev-test nbs/guides --file-re '(results|speed).ipynb' --save
	$(BIN)/nbdev-clean --fname nbs/guides

export: $(READY)
	$(BIN)/ruff format
	$(BIN)/nbdev-clean
	$(BIN)/nbdev-export

# The Reference and the glossary are drawn anew from the declarations. Without Quarto on the PATH, nbdev would try to download and install it.
docs: $(READY)
	@command -v quarto >/dev/null || { echo "Install Quarto first: https://quarto.org/docs/get-started/"; exit 1; }
	$(BIN)/nbdev-test nbs/guides --file-re '(reference|glossary).ipynb' --save
	$(BIN)/nbdev-clean --fname nbs/guides
	PATH="$(CURDIR)/$(BIN):$$PATH" nbdev-readme
	PATH="$(CURDIR)/$(BIN):$$PATH" nbdev-docs --n-workers 1

# The site's search needs a server.
serve:
	@test -f _docs/index.html || $(MAKE) docs
	$(PYTHON) -m http.server --bind 127.0.0.1 --directory _docs $(PORT)

lab: $(READY)
	$(BIN)/jupyter lab --ip 127.0.0.1 --notebook-dir . nbs/guides/tutorial.ipynb

$(READY): settings.ini setup.py pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet $(PIP_FLAGS) -e ".[dev]"
	touch $@
