# The targets. Every one that concerns a study goes, with the variables of the command line, through
# runner/__main__.py to `make` in runner/targets.py, and `reproduce` from there to `run_experiments`.
# The studies and their experiments are tables in study.py. Written for GNU Make 3.81 and later.

define help_text
make reproduce     every experiment of the study, then the report
make EXPERIMENT    quick main upper diversity allow overlap towers bases objectives features quickdraw
make compare       train under each recipe of RECIPES=FILE, and report their paired differences
make plan          runs done and to do, missing datasets, disk and GPU-hours
make data          download the public datasets, or draw the demo world
make inspect       one page on the dataset, its names, its copies and its mixtures; no training
make splits        manifests and mixtures; no training
make jobs          each pending run's command, one a line
make report        the report on whatever exists
make accept        keep the trained runs, though the code now trains otherwise
make prune         delete the snapshots that have been scored
make doctor        try the stages on this machine, and measure its speed for `make plan`
make setup [CUDA=cu126] | test | check | bench

STUDY=demo (default) | small | paper DATA=DIR | lite DATA=DIR | custom DOMAINS_ROOT=DIR NATURAL=D HELD_OUT=A,B
WORK SEEDS FOLDS BUDGET TEST_DOMAINS EXPERIMENTS MODEL OBJECTIVE EPOCHS BATCH LR JOBS GPUS LAUNCH: docs/make.md
endef

here := $(dir $(lastword $(MAKEFILE_LIST)))
PYTHON =
CUDA =
python = $(or $(PYTHON),$(here).venv/bin/python)
installed = $(if $(PYTHON),,$(here).venv/.installed)

# A variable reaches the runner as it was typed: names and paths are text, and a $ in them is not Make's.
# `given` names those of the command line, and `variables` quotes each for the shell.
given := $(foreach v,$(filter-out PYTHON CUDA,$(.VARIABLES)),$(if $(filter command,$(origin $v)),$v))
variables = $(foreach v,$(given),'$v=$(subst ','\'',$(value $v))')
unexport $(given)
MAKEOVERRIDES =

chores = help setup test check bench
goals = $(filter-out $(chores),$(MAKECMDGOALS))
.PHONY: $(chores) $(goals) runner again

help:
	@:$(info $(help_text))

$(goals): runner
	@:
runner: | $(installed)
	@PYTHONPATH='$(here)'$${PYTHONPATH:+:$$PYTHONPATH} exec $(python) -m runner make $(goals) $(variables)

test: | $(installed)
	$(python) -m pytest
check: | $(installed)
	$(python) -m ruff check . && $(python) -m ruff format --check . && $(python) -m mypy
bench: | $(installed)
	$(python) bench/speed.py $(BENCH_FLAGS)

# A .venv whose Python has gone, or has become another version, no longer finds its packages.
stale = $(shell $(python) -c 'import pip' >/dev/null 2>&1 || echo yes)
setup: $(installed)
$(here).venv/.installed: $(here)requirements.txt $(if $(CUDA)$(stale),again)
	@python3 -c 'import sys; sys.version_info < (3, 11) and sys.exit("error: python3 must be 3.11 or later")'
	python3 -m venv --upgrade-deps $(if $(stale),--clear) $(here).venv
	$(if $(CUDA),$(python) -m pip install --force-reinstall --index-url https://download.pytorch.org/whl/$(CUDA) $$(grep ^torch $<))
	$(python) -m pip install -r $<
	$(python) -m pip install --no-deps --no-build-isolation --editable $(here)
	@touch $@
