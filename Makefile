# The experiments, and every dependency between files. `make help` lists the targets and variables.
# Written for GNU Make 3.81 and later.

# ---- Helpers ------------------------------------------------------------------------------------------------------

empty :=
space := $(empty) $(empty)
comma := ,
quote = '$(subst ','\'',$1)'
joined = $(subst $(space),$1,$(strip $2))
words_of = $(subst $(comma), ,$1)
flag = $(if $2,$1 $2)

# Names and paths are text: a $ in them is not Make's. Some shells leave the ~ of DATA=~/x to us.
at_home = $(if $(filter ~/%,$(firstword $1)),$(subst |~/,$(HOME)/,|$1),$1)
$(foreach v,SRC PYTHON DATA DOMAINS_ROOT BASE_SOURCE NATURAL HELD_OUT TEST_DOMAINS,\
  $(if $(filter command,$(origin $v)),$(eval override $v := $$(call at_home,$$(value $v)))))

SRC := $(dir $(lastword $(MAKEFILE_LIST)))
PYTHON =
PY = $(if $(PYTHON),$(call quote,$(PYTHON)),$(SRC).venv/bin/python)
SETUP = $(if $(PYTHON),,$(SRC).venv/.installed)
script = $(if $(filter ./,$(SRC)),$1,$(call quote,$(SRC)$1))
BOOKS = $(call quote,$(or $(PYTHON),python3)) $(call script,study.py)

# ---- Studies ------------------------------------------------------------------------------------------------------

# The paper. Training settings that are left empty take 03_train.py's defaults, which are the paper's.
STUDY = demo
WORK = work
DATA = data
DOMAINS_ROOT = $(DATA)/domainnet
DOMAINS = clipart infograph painting quickdraw real sketch
NATURAL = real
TEST_DOMAINS = $(filter-out $(natural),$(DOMAINS))
EXPERIMENTS = $(ALL_EXPERIMENTS)
SEEDS = 0 1 2
MODEL = RN50
BASE = imagenet-captions
TOWERS = ViT-S-32 swin_tiny_patch4_window7_224
WEB_BASES = cc3m cc12m
FEATURES_BASE = cc12m
FOCUS = $(filter clipart sketch,$(tests))
VARIANT_SETUPS = $(SETUPS)
SUPERVISED_DOMAINS = $(tests)
ALLOWS = 0.05 0.1 0.2 0.4 0.6 0.8
SKETCH_ADDED_TO = natural-only leave-out cg-high
SKETCH_CLASSES = 165 99 82 33 16 3 1
# The domains that join the natural and the test domain, in the diversity sweep.
ADDED.sketch = quickdraw painting infograph clipart clipart+quickdraw clipart+painting clipart+infograph \
  clipart+painting+quickdraw clipart+infograph+painting
ADDED.clipart = sketch quickdraw painting infograph quickdraw+sketch infograph+sketch painting+sketch \
  painting+quickdraw+sketch infograph+painting+sketch
FLAGS.embeddings = --projection umap
GPUS = 1
LAUNCH_ONE = $(LAUNCH)
# These are set here so that a variable of the same name in the environment cannot change a study.
$(foreach v,LAUNCH HELD_OUT BASE_SOURCE EPOCHS BATCH LR WARMUP SUPERVISED_LR SAMPLES_PER_S \
  BUILD_FLAGS TRAIN_FLAGS EVAL_FLAGS BENCH_FLAGS SMALL DRAWN MOVED IMAGENET THREADS,$(eval $v =))

ifeq ($(STUDY),paper)
  MOVED = --data-root $(call quote,$(DATA))
  IMAGENET := $(shell test -d $(call quote,$(DATA)/imagenet/val) && echo yes)
else ifeq ($(STUDY),demo)
  WORK = work/demo
  DATA = $(WORK)/data
  DRAWN = $(DATA)/domainnet/NOTICE.txt
  HELD_OUT = anchor,crown,flower,scissors,star,umbrella
  TEST_DOMAINS = sketch clipart
  SEEDS = 0
  MODEL = RN-tiny
  TOWERS = ViT-tiny Swin-micro
  EPOCHS = 12
  BATCH = 64
  LR = 1.5e-3
  WARMUP = 20
  SUPERVISED_LR = 0.05
  SMALL = --beta2 0.98 --crop 0 --precision fp32 --snapshot-every 2
  FOCUS = $(firstword $(tests))
  VARIANT_SETUPS = cg-high
  SUPERVISED_DOMAINS = $(FOCUS)
  ALLOWS = 0.2
  SKETCH_ADDED_TO = cg-high
  SKETCH_CLASSES = 1
  ADDED.sketch = quickdraw clipart+painting
  ADDED.clipart = quickdraw painting+sketch
  FLAGS.embeddings = --projection pca
  FLAGS.sae = --epochs 100 --sae-batch 256 --lr 1e-3
  FLAGS.circuits = --images 10 --batch-size 100 --classes $(HELD_OUT),airplane,bishop,cloud,clover
  # Tiny models gain little from threads, so one runs on each core.
  JOBS := $(shell n=$$(nproc 2>/dev/null || getconf _NPROCESSORS_ONLN); echo $$((n < 8 ? n : 8)))
  MAKEFLAGS += -j$(JOBS)
  THREADS = OMP_NUM_THREADS=1
else ifeq ($(STUDY),custom)
  ifeq ($(origin DOMAINS_ROOT),file)
    $(error STUDY=custom needs DOMAINS_ROOT=<folder>, NATURAL=<domain> and HELD_OUT=<class>,<class>)
  endif
  WORK = work/custom
  DOMAINS := $(shell $(BOOKS) domains $(call quote,$(DOMAINS_ROOT)))
  EXPERIMENTS = main upper allow objectives features
  SEEDS = 0
  BASE = none
  FEATURES_BASE = $(BASE)
  FOCUS = $(tests)
  FLAGS.embeddings =
else
  $(error STUDY is demo, paper or custom, not "$(STUDY)")
endif

ifneq ($(words $(WORK))$(strip $(foreach c,% : ; = ' " \ * ? & < > | ` ( ),$(findstring $c,$(WORK)))),1)
  $(error WORK must be a path without spaces or symbols, which Make cannot handle; a symbolic link will do)
endif
natural := $(shell $(BOOKS) match $(call quote,$(NATURAL)) $(DOMAINS))
tests := $(shell $(BOOKS) match $(call quote,$(TEST_DOMAINS)) $(filter-out $(natural),$(DOMAINS)))
ifeq ($(strip $(DOMAINS)),)
  $(error $(DOMAINS_ROOT) does not hold <domain>/<class>/<image> folders: check DOMAINS_ROOT)
else ifneq ($(words $(natural)),1)
  $(error NATURAL must be one of: $(DOMAINS))
else ifneq ($(and $(BASE_SOURCE),$(filter none imagenet-captions,$(BASE))),)
  $(error BASE_SOURCE needs a name for the base set: add BASE=<name>)
else ifeq ($(tests),)
  $(error TEST_DOMAINS must be some of: $(filter-out $(natural),$(DOMAINS)))
endif

# ---- Experiments --------------------------------------------------------------------------------------------------

ALL_EXPERIMENTS = main upper diversity allow overlap towers bases objectives features quickdraw
SETUPS = natural-only leave-out cg-low cg-high

# A mixture is a list of words: its domains joined by +, then any of test-D, allowX, aligned, insketch and keepN.
mix = $(if $(filter-out $(natural) $1,$(DOMAINS)),$(call joined,+,$(sort $(natural) $1)),all)
natural-only = $(natural)
leave-out = $(call mix,$(filter-out $1,$(DOMAINS))) test-$1
cg-low = $(call mix,$1) test-$1
cg-high = all test-$1

# $(call runs,MIXTURE[,ANALYSES[,MODEL[,OBJECTIVE[,BASE]]]]) adds one run per seed to the experiment $e.
runs = $(call seeded,$1,$2,$(or $3,$(MODEL)),$(or $4,clip),$(or $5,$(BASE)))
seeded = $(foreach seed,$(if $(filter-out $(BASE),$(filter $(WEB_BASES),$5)),$(firstword $(seeds)),$(seeds)),$(eval $(add_run)))
seeds = $(call words_of,$(SEEDS))
variants = $(foreach t,$1,$(foreach s,$(VARIANT_SETUPS),$(call runs,$(call $s,$t),,$2,$3,$4)))
both_cg = $(foreach s,cg-low cg-high,$(call runs,$(call $s,$1) allow$2))

quick = $(foreach s,$(SETUPS),$(call runs,$(call $s,$(firstword $(tests)))))
main = $(foreach t,$(tests),$(foreach s,$(SETUPS),$(call runs,$(call $s,$t),$(if $(filter Swin% swin%,$(MODEL)),,cka))))
upper = $(foreach t,$(tests),$(call both_cg,$t,1))
diversity = $(foreach t,$(FOCUS),$(foreach added,$(ADDED.$t),$(call runs,$(call mix,$t $(subst +, ,$(added))) test-$t)))
allow = $(foreach t,$(FOCUS),$(foreach share,$(ALLOWS),$(call both_cg,$t,$(share))))
overlap = $(foreach s,$(SKETCH_ADDED_TO),$(call runs,$(call $s,sketch) insketch)) \
  $(foreach n,$(SKETCH_CLASSES),$(call runs,$(call cg-high,sketch) insketch keep$n))
towers = $(foreach tower,$(TOWERS),$(call variants,$(FOCUS),$(tower)))
bases = $(foreach base,$(WEB_BASES),$(call variants,$(FOCUS),,,$(base)))
objectives = $(foreach loss,siglip blip,$(call variants,$(FOCUS),,$(loss))) \
  $(call variants,$(SUPERVISED_DOMAINS),,supervised)
features = $(foreach t,$(FOCUS),$(foreach s,leave-out cg-high,$(call runs,$(call $s,$t),sae,,,$(FEATURES_BASE))))
quickdraw = $(call runs,$(call cg-high,quickdraw),embeddings) \
  $(call runs,$(call cg-high,quickdraw) aligned,embeddings cka circuits)

# ---- From experiments to runs -------------------------------------------------------------------------------------

mixture_flags = --domains $(subst +,$(comma),$(firstword $1)) $(foreach w,$(wordlist 2,9,$1),$(or \
  $(patsubst test-%,--test-domain %,$(filter test-%,$w)),$(patsubst allow%,--allow %,$(filter allow%,$w)),\
  $(patsubst keep%,--keep-classes %,$(filter keep%,$w)),$(if $(filter aligned,$w),--captions aligned,--imagenet-sketch)))
part = $(or $(patsubst $1%,%,$(filter $1%,$(wordlist 2,9,$2))),-)
mixture_row = $(subst +,$(comma),$(firstword $1)) $(call part,test-,$1) $(call part,allow,$1) \
  $(if $(filter aligned,$1),aligned,-) $(if $(filter insketch,$1),yes,-) $(call part,keep,$1)
settings = $(call flag,--epochs,$(EPOCHS)) $(call flag,--batch-size,$(BATCH)) $(SMALL) $(if \
  $(filter supervised,$1),$(call flag,--lr,$(SUPERVISED_LR)),$(call flag,--lr,$(LR)) $(call flag,--warmup,$(WARMUP))) \
  $(TRAIN_FLAGS)

# Named as 03_train.py names it, so a run that experiments share is one target. Only CKA is repeated for each seed.
name = $(subst /,-,$3)_$4_$5_$(call joined,_,$1)_seed$(seed)
group = $(if $(filter insketch,$1),insketch,plain)
define add_run
runs.$e += $(name)
results.$e += $(addprefix $(WORK)/runs/$(name)/,eval.json $(patsubst %,analysis/%.json,\
  $(if $(filter $(firstword $(seeds)),$(seed)),$2,$(filter cka,$2))))
books.$e += $e,$(subst /,-,$3),$4,$5,$(call joined,_,$1),$(seed)
mixtures.$(group) += $(call joined,_,$1)
row.$(call joined,_,$1) := $(call mixture_row,$1)
train.$(name) := $(strip --base $5 $(call mixture_flags,$1) --model $3 --objective $4 --seed $(seed) $(call settings,$4))
manifests.$(name) := $(patsubst %,$(WORK)/manifests/%/manifest.json,\
  domains $(filter-out base-none,base-$5) $(if $(filter insketch,$1),imagenet-sketch))
splits.$(name) := $(WORK)/splits/$(group).tsv $(patsubst %,$(WORK)/splits/base-%.audit.json,$(filter-out none,$5))
endef

# `all`, with nothing withheld, is there for training by hand.
mixtures.plain := all
row.all := $(call mixture_row,all)
mixtures.insketch :=
asked := $(filter quick $(ALL_EXPERIMENTS),$(MAKECMDGOALS))
planned := $(filter $(call words_of,$(EXPERIMENTS)) $(asked),$(ALL_EXPERIMENTS))
wanted := $(if $(filter reproduce splits,$(MAKECMDGOALS)),$(planned)) $(asked)
$(foreach e,quick $(ALL_EXPERIMENTS),$(eval runs.$e :=)$(eval results.$e :=)$(eval books.$e :=))
$(strip $(foreach e,$(filter quick,$(asked)) $(planned),$($e)))
all_of = $(foreach e,$2,$($1.$e))
all_runs := $(sort $(call all_of,runs,quick $(planned)))
$(foreach e,$(filter-out $(ALL_EXPERIMENTS),$(call words_of,$(EXPERIMENTS))),$(error $e is not one of: $(ALL_EXPERIMENTS)))
$(foreach e,$(asked),$(if $(runs.$e),,$(error $e has no runs with these domains: it needs DomainNet's clipart or sketch)))

# ---- Targets ------------------------------------------------------------------------------------------------------

.PHONY: help setup reproduce quick $(ALL_EXPERIMENTS) data datasets splits report plan jobs prune test check bench FORCE
.SUFFIXES:

define HELP
make reproduce     every experiment, then the report       make quick   one test domain's main figure
make EXPERIMENT    $(ALL_EXPERIMENTS)
make plan          runs done and to do, missing datasets, disk and GPU-hours (SAMPLES_PER_S=...)
make data          download the public datasets, or draw the demo world
make splits        manifests, mixtures and audits; no training
make jobs          each pending run's command, one a line
make report        the report on whatever exists
make prune         delete the snapshots that have been scored
make setup | test | check | bench

STUDY=demo (default) | paper DATA=DIR | custom DOMAINS_ROOT=DIR NATURAL=D HELD_OUT=A,B [BASE=NAME BASE_SOURCE=PATH]
WORK SEEDS TEST_DOMAINS EXPERIMENTS GPUS LAUNCH MODEL EPOCHS BATCH LR WARMUP PYTHON: see docs/make.md
endef
help:
	@:$(info $(HELP))

REPORT = $(WORK)/report/index.html
HERE = --work $(WORK) $(MOVED)
stage = $(strip $(THREADS) $2 $(or $3,$(PY)) $(call script,$1))
TORCHRUN = $(if $(filter-out 0 1,$(GPUS)),$(PY) -m torch.distributed.run --standalone --nproc_per_node $(GPUS))
LEDGER = --work $(WORK) --data $(call quote,$(DATA)) --domains-root $(call quote,$(DOMAINS_ROOT)) \
  $(if $(BASE_SOURCE),--base $(BASE) --base-source $(call quote,$(BASE_SOURCE))) $(call all_of,books,$(planned))

reproduce quick $(ALL_EXPERIMENTS): $(REPORT)
	@echo "Report: $(REPORT)"

splits: $(foreach run,$(all_runs),$(splits.$(run)))

data: | $(SETUP)
	$(call stage,00_get_data.py) $(if $(DRAWN),demo,domainnet imagenet-captions) --out $(call quote,$(DATA))

datasets: $(DRAWN)
	@$(BOOKS) require --experiments '$(subst quick ,main ,$(wanted) )' $(LEDGER)

plan:
	@$(BOOKS) plan $(call flag,--samples-per-s,$(SAMPLES_PER_S)) $(call flag,--epochs,$(EPOCHS)) $(if $(DRAWN),--drawn) $(LEDGER)

jobs:
	@:$(foreach run,$(all_runs),$(if $(wildcard $(WORK)/runs/$(run)/model.pt),,\
	  $(info $(call stage,03_train.py,,$(TORCHRUN)) $(train.$(run)) $(strip $(HERE)))))

prune:
	@$(BOOKS) prune --work $(WORK)

setup: $(SETUP)

test: | $(SETUP)
	$(PY) -m pytest

check: | $(SETUP)
	$(PY) -m ruff check .
	$(PY) -m ruff format --check .
	$(PY) -m mypy

bench: | $(SETUP)
	$(PY) bench/speed.py $(BENCH_FLAGS)

ifeq ($(PYTHON),)
$(SETUP): $(SRC)requirements.txt
	python3 -m venv $(SRC).venv
	$(PY) -m pip install -r $<
	@touch $@
endif

# ---- Files --------------------------------------------------------------------------------------------------------

# Make does not notice a changed variable, so each file's arguments are noted once it is made. If they differ
# later, its stage runs again; 03_train.py then stops and names the difference. The scripts are no prerequisites:
# editing a comment must not retrain a study.
note = $(WORK)/.make/$(subst /,-,$(patsubst $(WORK)/%,%,$1))
same = $(and $(findstring |$1|,|$2|),$(findstring |$2|,|$1|))
changed = $(if $(wildcard $1),$(if $(call same,$(shell cat $(call note,$1) 2>/dev/null),$(strip $2)),,FORCE))
remember = @mkdir -p $(WORK)/.make && printf '%s\n' $(call quote,$(strip $1)) > $(call note,$@)
# The stages leave an unchanged file alone, so Make is told that it is newer than what it was made from.
freshen = $(if $(filter-out FORCE,$?),@touch $@)

ifneq ($(DRAWN),)
$(DRAWN): | $(SETUP)
	$(call stage,00_get_data.py) demo --out $(DATA)
endif

at = $(call quote,$(DATA)/$1)
build.domains = domains --root $(call quote,$(DOMAINS_ROOT)) --natural=$(natural) \
  $(if $(HELD_OUT),--held-out=$(call quote,$(HELD_OUT)))
build.base-imagenet-captions = base --name imagenet-captions --images $(call at,imagenet/train) \
  --source $(call at,imagenet-captions/imagenet_captions.json)
build.imagenet-val = imagenet-val --source $(call at,imagenet/val)
build.imagenet-sketch = imagenet-sketch --source $(call at,imagenet-sketch) \
  --mapping $(call at,imagenet-captions/in_to_dn_mapping.json)
build_base = base --name $1 $(if $(filter $(WEB_BASES),$1),--drop-unreadable) \
  --source $(if $(and $(BASE_SOURCE),$(filter $(BASE),$1)),$(call quote,$(BASE_SOURCE)),$(call at,$1))
build = $(or $(build.$1),$(call build_base,$(1:base-%=%))) $(BUILD_FLAGS)
portable = $(subst '$(subst ','\'',$(DATA))/,'DATA/,$(call build,$1))

define manifest_rule
$(WORK)/manifests/$1/manifest.json: $$(call changed,$(WORK)/manifests/$1/manifest.json,$$(call portable,$1)) | datasets $(SETUP)
	$$(call stage,01_build_captions.py) $$(call build,$1) --protect-runs --work $(WORK)
	$$(call remember,$$(call portable,$1))
endef

define base_rule
$(WORK)/splits/base-$1.audit.json: $(WORK)/manifests/base-$1/manifest.json $(WORK)/manifests/domains/manifest.json
	$$(call stage,02_make_splits.py) --base $1 --work $(WORK)
	$$(freshen)
endef

define splits_rule
$(WORK)/splits/$1.tsv: $(2:%=$(WORK)/manifests/%/manifest.json) $(call changed,$(WORK)/splits/$1.tsv,$(sort $(mixtures.$1)))
	@mkdir -p $$(@D) && printf '%s\t%s\t%s\t%s\t%s\t%s\n' domains test_domain allow captions imagenet_sketch keep_classes \
	  $(foreach m,$(sort $(mixtures.$1)),$(row.$m)) > $$@.part
	$$(call stage,02_make_splits.py) --table $$@.part --work $(WORK)
	@mv $$@.part $$@
	$$(call remember,$(sort $(mixtures.$1)))
endef

# A run that is already trained is only being checked, which needs no GPU.
EVAL = $(if $(IMAGENET),--imagenet) $(EVAL_FLAGS)
define run_rule
$2/model.pt: $(manifests.$1) $$(call changed,$2/model.pt,$$(train.$1)) | $(splits.$1)
	$$(if $$(wildcard $$@),$$(call stage,03_train.py),$$(call stage,03_train.py,$$(LAUNCH),$$(TORCHRUN))) $$(train.$1) $$(HERE)
	$$(call remember,$$(train.$1))
	$$(freshen)
$2/eval.json: $2/model.pt $(if $(IMAGENET),$(WORK)/manifests/imagenet-val/manifest.json) $$(call changed,$2/eval.json,$$(EVAL))
	$$(call stage,04_eval.py,$$(LAUNCH_ONE)) $2 $$(EVAL) $$(HERE)
	$$(call remember,$$(EVAL))
	$$(freshen)
endef

define analysis_rule
$1: $3/model.pt $$(call changed,$1,$$(FLAGS.$2))
	$$(call stage,05_analyze.py,$(if $(filter circuits,$2),$$(LAUNCH),$$(LAUNCH_ONE)),$(if \
	  $(filter circuits,$2),$$(TORCHRUN))) $2 $3 $$(FLAGS.$2) $$(HERE)
	$$(call remember,$$(FLAGS.$2))
	$$(freshen)
endef

base_sets := $(filter-out none,$(sort $(BASE) $(WEB_BASES) $(FEATURES_BASE)))
analyses := $(filter-out %/eval.json,$(sort $(call all_of,results,$(planned))))
$(foreach m,domains imagenet-val imagenet-sketch $(base_sets:%=base-%),$(eval $(call manifest_rule,$m)))
$(foreach base,$(base_sets),$(eval $(call base_rule,$(base))))
$(eval $(call splits_rule,plain,domains))
$(eval $(call splits_rule,insketch,domains imagenet-sketch))
$(foreach run,$(all_runs),$(eval $(call run_rule,$(run),$(WORK)/runs/$(run))))
$(foreach a,$(analyses),$(eval $(call analysis_rule,$a,$(basename $(notdir $a)),$(patsubst %/analysis/,%,$(dir $a)))))

define write_report
@$(BOOKS) record $(LEDGER)
$(call stage,06_report.py) $(HERE) $(if $(filter paper,$(STUDY)),--published)
endef

$(REPORT): $(call all_of,results,$(wanted))
	$(write_report)
	$(freshen)

report: | $(SETUP)
	$(write_report)
