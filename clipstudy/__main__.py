"""Usage: clipstudy TARGET [VARIABLE=VALUE ...]   as with Make: reproduce, quick, main, plan, report ...
       clipstudy STAGE [FLAGS ...]             a script: {stages}

Both work in the current folder, with the interpreter that clipstudy is installed in. On several GPUs:

    torchrun --nproc_per_node 4 -m clipstudy train --base cc3m --domains all
"""

import os
import sys
from pathlib import Path

# In a clone, the scripts lie beside this package. A wheel has them in a folder inside it.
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


def main() -> None:
    arguments = sys.argv[1:]
    if not arguments or arguments[0] in ("help", "-h", "--help"):
        print(__doc__.format(stages=", ".join(STAGES)))
        return
    name, rest = arguments[0].replace("_", "-"), arguments[1:]
    # `report` is a target too, unless it is given flags, or there is a folder of runs made by hand to report on.
    is_target = name == "report" and not (rest[0].startswith("-") if rest else Path("work/manifests").is_dir())
    if name in STAGES and not is_target:
        os.execv(sys.executable, [sys.executable, str(SCRIPTS / STAGES[name]), *rest])

    search_path = os.pathsep.join(filter(None, [str(SCRIPTS), os.environ.get("PYTHONPATH")]))
    # -P keeps a file in the current folder, such as a user's own results.py, from replacing one of ours.
    os.execve(
        sys.executable, [sys.executable, "-P", "-m", "runner", *arguments], os.environ | {"PYTHONPATH": search_path}
    )


if __name__ == "__main__":
    main()
