# Every target sets up what it needs in .venv, from the pins in requirements/.

PYTHON ?= python3
SWEEP ?= tfra
VENV := .venv
HARNESS := $(VENV)/bin/harness

# Quoted for the shell, so that a glob reaches the harness as it was typed.
quote = '$(subst ','\'',$(1))'
SELECTION = $(foreach name,$(CELL),--cell $(call quote,$(name))) \
	$(foreach name,$(SUITE),--suite $(call quote,$(name)))

# The Kubernetes client is large, so it comes only with EXTRA=kubernetes or --backend kubernetes.
PLAIN_ARGS = $(strip $(subst ",,$(subst ',,$(subst =, ,$(ARGS)))))
EXTRA = $(if $(findstring --backend kubernetes,$(PLAIN_ARGS)),kubernetes)
PINS = $(or $(EXTRA),run)

.PHONY: help install test-matrix sweep check-gpu wheels rehearse-gpu lift-guards compare-horovod bench
.PHONY: test test-all test-fast test-slurm lint format pins declared schema commands

help: ## List the targets
	@awk -F ':.*## ' '/^[a-z-]+:.*## / { printf "  make %-16s %s\n", $$1, $$2 }' $(MAKEFILE_LIST)
	@echo
	@echo "CELL= and SUITE= take globs. ARGS= passes anything else, as in:"
	@echo "  make test-matrix CELL='cpu-*' SUITE=horovod-keras ARGS='--runtime venv -k elastic'"

install: $(VENV)/$(PINS).installed ## Install .venv/bin/harness; EXTRA=kubernetes adds that client

test-matrix: $(VENV)/$(PINS).installed ## Run the default suites in the default cells
	@$(HARNESS) run $(SELECTION) $(ARGS)

sweep: $(VENV)/$(PINS).installed ## Run the sweep named in SWEEP= (default: tfra)
	@$(HARNESS) sweep $(call quote,$(SWEEP)) $(SELECTION) $(ARGS)

check-gpu: $(VENV)/run.installed ## Prove the GPU path here, in five minutes; WHEELS= needs no network
	@$(VENV)/bin/python tests/gpu/check.py $(ARGS)

wheels: ## Download into WHEELS= all that `make install` needs, with the same EXTRA=
	@test -n $(call quote,$(WHEELS)) || { echo "Name a folder: make wheels WHEELS=DIR" >&2; exit 2; }
	$(PYTHON) -m pip download --quiet --dest $(call quote,$(WHEELS)) --only-binary :all: \
		--requirement requirements/$(PINS).txt $$(grep -o 'hatchling==[0-9.]*' pyproject.toml) editables

lift-guards: $(VENV)/dev.installed ## Run upstream's GPU-only tests on a CPU, and check their skips
	@$(VENV)/bin/pytest --verbose tests/upstream/test_gpu_only.py $(ARGS)

compare-horovod: $(VENV)/dev.installed ## Hold the horovod profile and example against Horovod's own CI
	@$(VENV)/bin/pytest --verbose -rP $(wildcard tests/upstream/test_horovod_*.py) $(ARGS)

rehearse-gpu: $(VENV)/dev.installed ## Build and probe the GPU images without a GPU or a registry
	@echo "The build logs are in harness-results/rehearsal/*/builds."
	@$(VENV)/bin/pytest --verbose -rP tests/rehearsal $(ARGS)

bench: $(VENV)/dev.installed ## Measure the harness against its baselines; ARGS= names rows
	@$(VENV)/bin/python -m benchmarks $(ARGS)

PYTEST = $(VENV)/bin/pytest --quiet -rfEs --numprocesses 3 --dist loadgroup

test: $(VENV)/dev.installed ## Run the unit tests and a few with real ranks, in under five minutes
	@$(PYTEST) -m 'not slow' $(ARGS)

test-all: $(VENV)/dev.installed ## Run all of the harness's own tests
	@$(PYTEST) $(ARGS)

test-fast: $(VENV)/dev.installed ## Run only the tests that start no ranks, in under a minute
	@$(VENV)/bin/pytest --quiet tests/unit $(ARGS)

DEBIAN ?= trixie

test-slurm: $(VENV)/dev.installed ## Run the Slurm tests on Debian 13's Slurm 24.11; needs root
	@home=$$(mktemp -d) && mkdir "$$home/shared" && export DEBIAN=$(call quote,$(DEBIAN)) && \
	trap '.ci/slurm-cluster stop "$$home/slurm"; rm -rf "$$home"' EXIT && trap exit INT TERM && \
	SHARE=$$home/shared .ci/slurm-cluster start "$$home/slurm" >/dev/null && \
	"$$home/slurm/bin/sinfo" --version && \
	HARNESS_TESTS_SLURM=$$home/slurm $(VENV)/bin/pytest --quiet -rfEs -k slurm tests/integration \
		--basetemp "$$home/shared/tests" $(ARGS)

# Biome lints the JavaScript, and checks its format. It has no dependencies, so this pins it all.
BIOME_VERSION := 2.6.9
BIOME := $(VENV)/biome-$(BIOME_VERSION)/node_modules/.bin/biome

lint: $(VENV)/dev.installed $(BIOME) ## Run ruff, mypy, the import rules, shellcheck and Biome
	$(VENV)/bin/ruff check
	$(VENV)/bin/ruff format --check
	$(VENV)/bin/mypy
	$(VENV)/bin/lint-imports
	$(VENV)/bin/shellcheck --external-sources $$(git ls-files '*.sh' .ci buildkite/harness)
	$(BIOME) check --error-on-warnings

# Without the Kubernetes client its tests skip, and mypy cannot check the code that uses it.
test-all lint: $(VENV)/kubernetes.installed

format: $(VENV)/dev.installed $(BIOME) ## Format the Python and the JavaScript
	$(VENV)/bin/ruff format
	$(BIOME) check --write --linter-enabled=false

pins: $(VENV)/run.installed ## Pin the dependencies in pyproject.toml afresh
	$(COMPILE) --output-file requirements/run.txt
	$(COMPILE) --output-file requirements/dev.txt --extra dev
	$(COMPILE) --output-file requirements/kubernetes.txt --extra kubernetes \
		--constraint requirements/dev.txt

declared: $(VENV)/run.installed ## Record what the frameworks' new releases declare, for `check`
	PYTHONPATH=. $(VENV)/bin/uv run --no-project --isolated --with 'pip>=26' --with packaging \
		requirements/declared.py harness/pins/releases.json

schema: $(VENV)/run.installed ## Write harness.schema.json from the models in harness/config
	$(VENV)/bin/python -m harness.config.json_schema harness.schema.json

commands: $(VENV)/run.installed ## Write docs/reference/commands.md from the command line's help
	$(VENV)/bin/python -m harness.cli.reference docs/reference/commands.md

COMPILE = $(VENV)/bin/uv pip compile pyproject.toml --quiet --universal --python-version 3.10 \
	--no-header --no-annotate

BOOTSTRAP = WHEELS=$(call quote,$(WHEELS)) $(PYTHON) requirements/bootstrap.py $(VENV)

test-matrix sweep: IF_NOT_INSTALLED = || { $(PYTHON) requirements/not_installed.py $(ARGS); exit 3; }

$(VENV)/bin/uv:
	@$(BOOTSTRAP) $(IF_NOT_INSTALLED)

$(BIOME): | $(VENV)/bin/uv
	@command -v npm >/dev/null || { echo "Biome is installed with npm. Install Node.js." >&2; exit 2; }
	npm install --no-save --no-audit --no-fund --prefix $(VENV)/biome-$(BIOME_VERSION) \
		@biomejs/biome@$(BIOME_VERSION)

$(VENV)/%.installed: requirements/%.txt pyproject.toml | $(VENV)/bin/uv
	@$(BOOTSTRAP) $< $(IF_NOT_INSTALLED)
	@touch $@
