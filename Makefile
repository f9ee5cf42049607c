# The targets, and the dependencies between files. `make help` lists them. Written for GNU Make 3.81 and later.
# The studies and experiments are tables in study.py, which also has each study's defaults for its variables.

# ---- Variables ----------------------------------------------------------------------------------------------------

# How the stages are started. They are set here so that the environment cannot change them.
SRC := $(dir $(lastword $(MAKEFILE_LIST)))
PYTHON =
GPUS = 1
CUDA =
LAUNCH =
LAUNCH_ONE = $(LAUNCH)
BENCH_FLAGS =
export VERBOSE =

# Names and paths are text: a $ in them is not Make's.
text_variables = SRC PYTHON DATA DOMAINS_ROOT BASE_SOURCE NATURAL HELD_OUT TEST_DOMAINS RECIPES \
  LAYOUT TABLE CLASS_NAMES TERMS
given = $(filter command override,$(origin $1))
$(foreach v,$(text_variables),$(if $(filter command,$(origin $v)),$(eval override $v := $$(value $v))))

quote = '$(subst ','\'',$1)'
path = $(if $(filter ~/%,$(firstword $1)),~/$(call quote,$(subst |~/,,|$1)),$(call quote,$1))
scripts = $(if $(filter ./,$(SRC)),,$(call path,$(SRC)))
python = $(if $(PYTHON),$(call path,$(PYTHON)),$(SRC).venv/bin/python)
installed = $(if $(PYTHON),,$(SRC).venv/.installed)
torchrun = $(python) $(if $(filter-out 0 1,$(GPUS)),-m torch.distributed.run --standalone --nproc_per_node $(GPUS))

# study.py and steps.py need nothing installed. They get every variable of the command line.
bare_python = $(call path,$(or $(PYTHON),python3))
given_variables := $(foreach v,$(sort $(.VARIABLES)),$(if $(call given,$v),$v))
variables := $(foreach v,$(given_variables),$(call quote,$v=$($v)))
request = $(call quote,$(MAKECMDGOALS)) $(variables)

# ---- What was asked for -------------------------------------------------------------------------------------------

# steps.py answers with the lists of files used below, and the flags of each. To see them:
#     python3 steps.py describe main STUDY=paper
hash := \#
bar := |
define newline


endef
$(eval $(subst |,$(newline),$(shell $(bare_python) $(scripts)steps.py describe $(request))))
ifneq ($(origin described),file)
  $(error the study cannot be planned: see the message above)
endif
MAKEFLAGS += $(parallel)

# ---- Targets ------------------------------------------------------------------------------------------------------

.PHONY: help setup reproduce $(experiments) data datasets splits inspect report plan jobs prune doctor test check bench FORCE
.SUFFIXES:

define help_text
make reproduce     every experiment, then the report
make EXPERIMENT    $(experiments)
make compare       train under each recipe of RECIPES=FILE, and report their paired differences
make plan          runs done and to do, missing datasets, disk and GPU-hours (SAMPLES_PER_S=...)
make data          download the public datasets, or draw the demo world
make inspect       one page on the dataset, its names, its duplicates and the setups that it allows; no training
make splits        manifests, mixtures and audits; no training
make jobs          each pending run's command, one a line
make report        the report on whatever exists
make prune         delete the snapshots that have been scored
make doctor        try this machine's devices, processes and loaders, and measure its speed for `make plan`
make setup [CUDA=cu126] | test | check | bench

STUDY=demo (default) | paper DATA=DIR | lite DATA=DIR | custom DOMAINS_ROOT=DIR NATURAL=D HELD_OUT=A,B [BASE=NAME BASE_SOURCE=PATH]
WORK SEEDS FOLDS BUDGET TEST_DOMAINS EXPERIMENTS MODEL OBJECTIVE EPOCHS BATCH LR WARMUP JOBS GPUS LAUNCH: docs/make.md
endef
help:
	@:$(info $(help_text))

reproduce $(experiments): $(report)
	@echo "Report: $(report)"

splits: $(mixtures) $(base_audits)

inspect: $(work)/manifests/domains/manifest.json
	$(python) $(scripts)preview.py $(flags.inspect) $(here)

data: | $(installed)
	$(python) $(scripts)00_get_data.py $(downloads) --out $(data)

datasets: $(fetch)
	@$(bare_python) $(scripts)study.py require --experiments '$(wanted)' $(variables)

plan prune:
	@$(bare_python) $(scripts)study.py $@ $(variables)

jobs:
	@:$(foreach run,$(untrained),$(info $(strip $(threads) $(torchrun)) $(scripts)03_train.py $(flags.$(run)) $(here) $(device)))

report: | $(installed)
	@$(bare_python) $(scripts)steps.py record $(request)
	$(python) $(scripts)06_report.py $(flags.$(report)) $(here)

doctor: | $(installed)
	$(python) $(scripts)doctor.py --processes $(GPUS) --work $(work) $(device) $(flags.doctor)

setup: $(installed)

test: | $(installed)
	$(python) -m pytest

check: | $(installed)
	$(python) -m ruff check .
	$(python) -m ruff format --check .
	$(python) -m mypy

bench: | $(installed)
	$(python) bench/speed.py $(BENCH_FLAGS)

ifeq ($(PYTHON),)
$(installed): $(SRC)requirements.txt $(if $(CUDA),FORCE)
	python3 -m venv $(SRC).venv
ifneq ($(CUDA),)
	$(python) -m pip install --force-reinstall --index-url https://download.pytorch.org/whl/$(CUDA) $$(grep ^torch $<)
endif
	$(python) -m pip install -r $<
	@touch $@
endif

# ---- Files --------------------------------------------------------------------------------------------------------

# $(call step,LAUNCHER) COMMAND makes $@. It logs the output, shows the progress, and notes the flags that were used.
step = @$(bare_python) $(scripts)steps.py run $@ $(call quote,$(strip $(threads) $1))
export STEP_PROGRESS = $(progress)
export STEP_MACHINE = $(machine)
export STEP_NOTE = $(note.$@)
export STEP_GAP = $(gap.$@)

# Files that were made with other flags, or that have lost something that was made with them.
$(outdated): FORCE

$(manifests): | datasets $(installed)
	$(step) $(python) $(scripts)01_build_captions.py $(flags.$@) --protect-runs --work $(work)

$(mixtures): $(mixture_manifests)
	@mkdir -p $(@D) && printf $(mixture_table) > $@.part
	$(step) $(python) $(scripts)02_make_splits.py --table $@.part $(flags.$@) --work $(work)
	@mv $@.part $@

# With BUDGET=fit, the runs' names depend on the dataset's sizes. Make starts again once it has remade an included file.
ifneq ($(budgets),)
include $(work)/.make/counted
$(work)/.make/counted: $(budgets)
	@touch $@
$(budgets): $(work)/manifests/domains/manifest.json
	$(step) $(python) $(scripts)02_make_splits.py $(flags.$@) --work $(work)
endif

$(base_audits): $(work)/splits/%.audit.json: $(work)/manifests/%/manifest.json $(work)/manifests/domains/manifest.json
	$(step) $(python) $(scripts)02_make_splits.py $(flags.$@) --work $(work)

# A run that is already trained is only being checked, which needs no GPU.
trainer = $(if $(wildcard $@),$(call step) $(python),$(call step,$(LAUNCH)) $(torchrun))
$(models): | $(mixtures) $(base_audits)
	$(trainer) $(scripts)03_train.py $(flags.$@) $(here) $(device)

$(scores): %/eval.json: %/model.pt $(imagenet)
	$(call step,$(LAUNCH_ONE)) $(python) $(scripts)04_eval.py $* $(flags.$@) $(here) $(device)

.SECONDEXPANSION:
run_folder = $(patsubst %/analysis,%,$(@D))

$(analyses): $$(run_folder)/model.pt
	$(call step,$(LAUNCH_ONE)) $(python) $(scripts)05_analyze.py $(basename $(@F)) $(run_folder) $(flags.$@) $(here) $(device)

# Circuits alone are shared out among a run's GPUs.
$(circuits): $$(run_folder)/model.pt
	$(call step,$(LAUNCH)) $(torchrun) $(scripts)05_analyze.py circuits $(run_folder) $(flags.$@) $(here) $(device)

$(report): $(scores) $(analyses) $(circuits) $(mixtures) $(base_audits)
	@$(bare_python) $(scripts)steps.py record $(request)
	$(step) $(python) $(scripts)06_report.py $(flags.$@) $(here)
