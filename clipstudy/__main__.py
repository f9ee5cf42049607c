"""Run a study or a single stage, in the current folder.

    clipstudy TARGET [VARIABLE=VALUE ...]    does what `make TARGET` does: reproduce, quick, main, plan, report ...
    clipstudy STAGE [FLAGS ...]              runs one script. Add --help to see its flags

The stages are {stages}.

Examples:

    clipstudy reproduce STUDY=small
    torchrun --nproc_per_node 4 -m clipstudy train --base cc3m --domains all
"""

import os
import sys
from pathlib import Path

# In a clone, the scripts lie beside this package. A wheel has them in a folder inside the package.
PACKAGE = Path(__file__).resolve().parent
SCRIPTS = PACKAGE / "scripts" if (PACKAGE / "scripts").is_dir() else PACKAGE.parent

STAGES = {
    "get-data": "00_get_data.py",
    "build-captions": "01_build_captions.py",
    "make-splits": "02_make_splits.py",
    "train": "03_train.py",
    "eval": "04_eval.py",
    "analyze": "05_analyze.py",
    "report": "06_report.py",
}


def means_a_stage(name: str, arguments: list[str]) -> bool:
    """Say whether a command names a stage's script, and not a target of the runner."""
    if name != "report":
        return name in STAGES
    # `report` is both. The script takes flags, and the target takes variables.
    if arguments:
        return arguments[0].startswith("-")
    return Path("work/manifests").is_dir()  # stages that were run by hand write here by default


def main() -> None:
    words = sys.argv[1:]
    if not words or words[0] in ("help", "-h", "--help"):
        print(__doc__.format(stages=", ".join(STAGES)))
        return

    name = words[0].replace("_", "-")
    if means_a_stage(name, words[1:]):
        os.execv(sys.executable, [sys.executable, str(SCRIPTS / STAGES[name]), *words[1:]])

    search_path = [str(SCRIPTS), os.environ.get("PYTHONPATH")]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, search_path))}
    # -P keeps a file in the current folder, such as a user's own results.py, from replacing one of ours.
    os.execve(sys.executable, [sys.executable, "-P", "-m", "runner", *words], environment)


if __name__ == "__main__":
    main()
