PYTHON ?= python3
BIN := .venv/bin
# The tests start hundreds of processes. Without bytecode files, each would compile the package again.
unexport PYTHONDONTWRITEBYTECODE

# Old releases of torch live here, as CPU builds from conda-forge.
ENVIRONMENTS ?= .environments
PYTEST := -m pytest --numprocesses 2 --dist loadfile
TEST_TOOLS := expecttest hypothesis pytest pytest-timeout pytest-xdist
# The files with a marker. Old environments cannot import the other files, so `-m` alone would not do.
marked = $(shell grep -rl --include='test_*.py' 'mark\.$(1)' tests)

.PHONY: demo test test-unit test-browser test-docs test-torch-2.7 test-floor test-triton test-training test-vllm test-setup optimized-python lint format docs

demo: .venv/installed
	$(BIN)/msprobe-lite demo

# Many of these tests wait for other processes, so three workers are faster than two, even on two cores.
test: .venv/installed .venv/upstream/installed
	OMP_NUM_THREADS=1 $(BIN)/python $(PYTEST) --numprocesses 3
	OMP_NUM_THREADS=1 CUDA_VISIBLE_DEVICES= $(BIN)/python $(PYTEST) tests/npu_sim

test-unit: .venv/installed
	OMP_NUM_THREADS=1 $(BIN)/python $(PYTEST) -m unit

test-browser: .venv/browser/installed
	OMP_NUM_THREADS=1 $(BIN)/python $(PYTEST) tests/browser

# With SLOW=1, it also runs the examples that take long.
test-docs: .venv/docs/installed .venv/tutorial/installed
	PYTHONPATH=.venv/docs $(BIN)/python -m mkdocs build
	PYTHONPATH=$(abspath .venv/tutorial) OMP_NUM_THREADS=1 CUDA_VISIBLE_DEVICES= \
		$(BIN)/python $(PYTEST) --dist worksteal tests/docs/test_examples.py

test-torch-2.7: $(ENVIRONMENTS)/torch-2.7/installed
	OMP_NUM_THREADS=1 $(<D)/bin/python $(PYTEST) -m 'all_torch_versions and not newest_torch_only' \
		$(call marked,all_torch_versions)

test-floor: $(ENVIRONMENTS)/floor/installed
	OMP_NUM_THREADS=1 $(<D)/bin/python $(PYTEST) -m '(all_torch_versions or oldest_dependencies) and not newest_torch_only' \
		$(sort $(call marked,all_torch_versions) $(call marked,oldest_dependencies))

# Without a GPU, a launch runs in Triton's interpreter. 3.2 is the release that Triton-Ascend is built on.
test-triton: .venv/triton-3.2.0/installed .venv/triton-3.9.0/installed
	for folder in $(^D); do \
		PYTHONPATH=$$folder TRITON_INTERPRET=1 OMP_NUM_THREADS=1 $(BIN)/python $(PYTEST) --dist load -m triton $(call marked,triton) || exit; \
	done

test-training: .venv/training/installed
	PYTHONPATH=$(<D) $(BIN)/python benchmarks/training.py --quick

# The first script makes an environment with vLLM's CPU build.
test-vllm:
	$(PYTHON) benchmarks/vllm_serving.py --quick --environment $(ENVIRONMENTS)/vllm
	$(ENVIRONMENTS)/vllm/bin/python benchmarks/vllm_kernels.py

# Installs what the test targets need, so that `--jobs` can do it side by side. test-vllm installs its own.
test-setup: $(ENVIRONMENTS)/floor/installed $(ENVIRONMENTS)/torch-2.7/installed \
	$(foreach name,upstream browser docs tutorial training triton-3.2.0 triton-3.9.0,.venv/$(name)/installed)

# CI passes this as PYTHON. `make test` takes about a tenth less time than without profile-guided optimization.
optimized-python: $(ENVIRONMENTS)/python/installed

lint: .venv/installed
	$(BIN)/ruff format --check .
	$(BIN)/ruff check .
	$(BIN)/mypy
	$(BIN)/lint-imports

format: .venv/installed
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .

docs: .venv/docs/installed
	$(BIN)/python scripts/operators_page.py
	PYTHONPATH=$(<D) $(BIN)/python -m mkdocs build

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

# mindstudio-probe's clients, for the tests that run them. Nothing here is on our own path.
.venv/upstream/installed: tests/upstream-libraries.txt | .venv/installed
	rm -rf .venv/upstream
	$(BIN)/pip install --quiet --no-compile --no-warn-conflicts --target .venv/upstream/libraries --requirement $<
	$(BIN)/pip install --quiet --no-deps --target .venv/upstream/1.0.3 mindstudio-probe==1.0.3
	$(BIN)/pip install --quiet --no-deps --target .venv/upstream/8.1.2 mindstudio-probe==8.1.2
	touch $@

# Playwright drives the system's Chromium, and axe-core checks accessibility. apt-get installs what the system lacks.
.venv/browser/installed: | .venv/installed
	missing="$$({ command -v chromium || command -v chromium-browser || command -v google-chrome; } >/dev/null || echo chromium) $$(command -v npm >/dev/null || echo npm)"; \
	[ "$$missing" = " " ] || $$([ $$(id -u) = 0 ] || echo sudo) sh -c "apt-get update -qq && apt-get install -qq --yes --no-install-recommends $$missing"
	$(BIN)/pip install --quiet playwright
	npm install --silent --no-audit --no-fund --prefix $(@D) axe-core@4.14.1
	touch $@

.venv/docs/installed: | .venv/installed
	$(BIN)/pip install --quiet --no-compile --upgrade --target $(@D) mkdocs==1.6.1
	touch $@

# The tutorial's model comes from Hugging Face. transformers stays off the path of the other tests.
.venv/tutorial/installed: | .venv/installed
	$(BIN)/pip install --quiet --no-compile --no-warn-conflicts --upgrade --target $(@D) transformers==5.27.1
	touch $@

# Triton stays off the path of the other tests. The interpreter of 3.2 needs an older NumPy.
.venv/triton-%/installed: | .venv/installed
	$(BIN)/pip install --quiet --no-deps --no-compile --upgrade --target $(@D) triton==$* 'numpy<2.3'
	touch $@

# megatron-core and DeepSpeed stay off the path of the other tests too.
.venv/training/installed: benchmarks/training_jobs/requirements.txt | .venv/installed
	$(BIN)/pip install --quiet --no-deps --no-compile --upgrade --target $(@D) --requirement $<
	touch $@

# Makes the target's folder anew. The arguments are the versions of Python and, if wanted, of torch.
define create_environment
	@command -v micromamba >/dev/null || { echo "This target needs micromamba. Install it, and put it on PATH." >&2; exit 1; }
	rm -rf $(@D)
	micromamba create --quiet --yes --prefix $(abspath $(@D)) --override-channels --channel conda-forge \
		python=$(1) $(if $(2),'pytorch=$(2)=cpu_generic*' packaging pip tomli)
endef

$(ENVIRONMENTS)/python/installed:
	$(call create_environment,3.11)
	touch $@

$(ENVIRONMENTS)/torch-2.7/installed: pyproject.toml
	$(call create_environment,3.11,2.7.1)
	$(@D)/bin/pip install --quiet --no-compile $(TEST_TOOLS) --editable .
	touch $@

$(ENVIRONMENTS)/floor/installed: pyproject.toml scripts/floors.py
	$(call create_environment,3.10,2.1.2)
	$(@D)/bin/python scripts/floors.py > $(@D)/floors.txt
	$(@D)/bin/pip install --quiet --no-compile $(TEST_TOOLS) --requirement $(@D)/floors.txt --editable .
	touch $@
