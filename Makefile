# `make help` lists the targets. The studies and their experiments are tables in study.py.
# This file only installs the packages and starts the runner, runner/__main__.py, which does the rest.
# It works with GNU Make 3.81, the version that macOS has, and later.

define help_text
Run a study:
  make reproduce    run every experiment of the study, then write the report
  make EXPERIMENT   run one experiment, then write the report. The experiments are: quick, main, upper,
                    diversity, allow, overlap, towers, bases, objectives, features, quickdraw, probes
  make compare      train with each recipe (a set of training flags) in RECIPES=FILE, and compare the results
  make report       write the report from the results that exist

Look and prepare, without training the study:
  make plan         show the runs that are done and to do, missing datasets, disk space and GPU-hours
  make script       print the study as plain shell commands
  make jobs         print the command of each unfinished run, one on each line, for a cluster
  make data         download the public datasets, or draw the demo world
  make inspect      write a page about the dataset: its names, duplicate images and training mixtures
  make splits       check and caption the images, and choose the training images of each mixture
  make doctor       test the stages on this machine, and measure its speed for `make plan`

Look after a study:
  make accept       keep the trained runs, although the training code has changed
  make prune        delete the checkpoints of earlier epochs that have been evaluated

Install and develop:
  make setup        install the packages into .venv. Other targets do this when it is needed.
                    CUDA=cpu takes a much smaller torch, without GPU support; CUDA=cu126 is for older drivers
  make test         run the tests
  make check        check the code's style and types
  make bench        measure speed and memory

Choose the study:
  STUDY=demo              drawn images; nothing to download (the default)
  STUDY=small             real images and small models, for a laptop
  STUDY=lite DATA=DIR     DomainNet at 64 pixels
  STUDY=paper DATA=DIR    the paper's datasets and models
  STUDY=custom DOMAINS_ROOT=DIR NATURAL=DOMAIN HELD_OUT=CLASS,CLASS    your own dataset

MIRROR=URL downloads the datasets from your own server: see docs/install.md.
docs/make.md explains the other variables, such as WORK, SEEDS, FOLDS, BUDGET, TEST_DOMAINS, EXPERIMENTS,
MODEL, OBJECTIVE, EPOCHS, BATCH, LR, JOBS, GPUS and LAUNCH.
endef

here := $(dir $(lastword $(MAKEFILE_LIST)))

# PYTHON=PATH uses an interpreter that already has the packages. Nothing is installed then.
PYTHON =
CUDA =
python = $(or $(PYTHON),$(here).venv/bin/python)
installed = $(if $(PYTHON),,$(here).venv/.installed)

# Pass each variable of the command line to the runner exactly as it was typed, even if it holds a $ or a quote.
# `given` has the variables' names, and `variables` has each NAME=VALUE, quoted for the shell.
given := $(foreach v,$(filter-out PYTHON CUDA,$(.VARIABLES)),$(if $(filter command,$(origin $v)),$v))
variables = $(foreach v,$(given),'$v=$(subst ','\'',$(value $v))')
# Make would expand the variables when it puts them into a command's environment, so keep them out of it.
unexport $(given)
MAKEOVERRIDES =

# This file handles the chores. All other targets go to the runner together, in one call.
chores = help setup test check bench
goals = $(filter-out $(chores),$(MAKECMDGOALS))
.PHONY: $(chores) $(goals) runner again

help:
	@:$(info $(help_text))

$(goals): runner
	@:
# -P keeps a file in the current folder, such as a user's own results.py, from replacing one of ours.
runner: | $(installed)
	@PYTHONPATH='$(here)'$${PYTHONPATH:+:$$PYTHONPATH} exec $(python) -P -m runner make $(goals) $(variables)

test: | $(installed)
	$(python) -m pytest
check: | $(installed)
	$(python) -m ruff check . && $(python) -m ruff format --check . && $(python) -m mypy
bench: | $(installed)
	$(python) bench/speed.py $(BENCH_FLAGS)

# Setup runs again when the lists of packages change, when CUDA names another build of torch, and when .venv is broken.
# A .venv breaks when its Python is removed or upgraded: it then no longer finds its packages.
other_build = $(filter-out $(shell cat $(here).venv/.torch-build 2>/dev/null),$(CUDA))
broken = $(shell $(python) -c 'import pip' >/dev/null 2>&1 || echo yes)
setup: $(installed)
$(here).venv/.installed: $(here)requirements.txt $(here)pyproject.toml $(if $(other_build)$(broken),again)
	@sh $(here)runner/install.sh $(CUDA)
