"""Usage: clipstudy TARGET [VARIABLE=VALUE ...]   a Make target: quick, reproduce, plan ... (`clipstudy help`)
       clipstudy STAGE [FLAGS ...]             a script: {stages}

Both work in the current folder, with the interpreter that clipstudy is installed in. On several GPUs:

    torchrun --nproc_per_node 4 -m clipstudy train --base cc3m --domains all
"""

import os
import shutil
import sys
from pathlib import Path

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
    package, arguments = Path(__file__).resolve().parent, sys.argv[1:]
    scripts = package / "scripts" if (package / "scripts").is_dir() else package.parent  # the latter: a checkout
    if not arguments or arguments[0] in ("-h", "--help"):
        print(__doc__.format(stages=", ".join(STAGES)))
        return
    name, rest = arguments[0].replace("_", "-"), arguments[1:]
    # `report` is a target too, which it is when given variables, or when there is only Make's demo to report on.
    variables = "=" in rest[0] and not rest[0].startswith("-") if rest else not Path("work/manifests").is_dir()
    if name in STAGES and not (name == "report" and variables):
        os.execv(sys.executable, [sys.executable, str(scripts / STAGES[name]), *rest])
    if name in ("setup", "test", "check", "bench"):
        sys.exit(f"error: `make {name}` is for a clone of the repository")
    if not shutil.which("make"):
        sys.exit(f"error: `clipstudy {name}` needs GNU Make: install it, or run the stages one by one")
    os.execvp(
        "make", ["make", "-f", str(scripts / "Makefile"), f"SRC={scripts}/", f"PYTHON={sys.executable}", *arguments]
    )


if __name__ == "__main__":
    main()
