"""Does our trainer reach the accuracy of open_clip's? Three seeds each, on PACS's CG high mixture for sketch.

python bench/parity.py /datasets/pacs
"""

import concurrent.futures
import os
import statistics
import tempfile
from pathlib import Path

from scipy import stats
from speed import python

from clipstudy import cli, files, hardware

SEEDS = (0, 1, 2)
MIXTURE = ["--domains", "all", "--test-domain", "sketch"]
SETTINGS = ["--model=RN-tiny", "--epochs=10", "--batch-size=64", "--lr=1.5e-3", "--warmup=20", "--precision=fp32"]
SETTINGS += ["--beta2=0.999", "--eps=1e-8", "--workers=0"]
PEER = "import sys, common; from open_clip_train.main import main; main(sys.argv[1:])"  # common registers RN-tiny


def scores(work: Path, ours: bool, seed: int) -> dict[str, float]:
    out = work / f"{ours}{seed}"
    if ours:
        python("03_train.py", "--base=none", *MIXTURE, *SETTINGS, "--seed", seed, "--work", work, "--out", out)
        python("04_eval.py", out, "--final-only", "--work", work)
    else:
        data = ["--train-data", work / "train.tsv", "--dataset-type=csv", "--logs", work, "--name", f"peer{seed}"]
        python("-c", PEER, *data, *SETTINGS, "--seed", seed, "--wd=0.2", "--device=cpu", "--save-frequency=10")
        weights = work / f"peer{seed}" / "checkpoints" / "epoch_10.pt"
        python("04_eval.py", "--model=RN-tiny", "--pretrained", weights, "--out", out, "--work", work)
    domains = files.read_json(out / "eval.json")["domains"]
    found = {f"sketch, {group}": domains["sketch"][group]["balanced_top1"] for group in ("held_out", "seen")}
    return found | {
        f"{domain}, all": domains[domain]["all"]["balanced_top1"] for domain in domains if domain != "sketch"
    }


def main() -> None:
    parser = cli.new_parser(__doc__)
    parser.add_argument("pacs", type=Path)
    root = parser.parse_args().pacs.resolve()
    os.environ["OMP_NUM_THREADS"] = "1"
    with tempfile.TemporaryDirectory() as folder, concurrent.futures.ThreadPoolExecutor(hardware.cores()) as pool:
        work = Path(folder)
        dataset = ["--root", root, "--natural=photo", "--held-out=elephant,guitar"]
        python("01_build_captions.py", "domains", *dataset, "--work", work)
        python("02_make_splits.py", *MIXTURE, "--export-tsv", work / "train.tsv", "--work", work)
        jobs = [[pool.submit(scores, work, ours, seed) for seed in SEEDS] for ours in (True, False)]
        sides = [[job.result() for job in side] for side in jobs]
    print("| Balanced top-1 (%), mean ± deviation | Ours | open_clip | Welch's p |\n|---|---|---|---|")
    for name in sides[0][0]:
        values = [[100 * run[name] for run in side] for side in sides]
        cells = " | ".join(f"{statistics.mean(side):.1f} ± {statistics.stdev(side):.1f}" for side in values)
        print(f"| {name.replace('_', ' ')} | {cells} | {stats.ttest_ind(*values, equal_var=False).pvalue:.2f} |")


if __name__ == "__main__":
    main()
