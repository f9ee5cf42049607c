"""Training, evaluation and the analyses on a real GPU, in each reduced precision."""

import os
import shutil
import subprocess
import sys

import pytest
import torch
from helpers import ROOT, RUN, TRAIN, read, stage

import common


def exercise(work):
    if torch.cuda.device_count() > 1:
        torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc_per_node", 2]
        flags = [*TRAIN, "--objective", "blip", "--work", work, "--out", f"{work}/two"]
        subprocess.run([*map(str, [*torchrun, ROOT / "03_train.py", *flags])], check=True)
    assert torch.cuda.is_available()
    for precision in ("bf16", "fp16"):
        for objective, model in (("clip", "RN-tiny"), ("blip", "ViT-tiny")):
            flags = ["--precision", precision, "--objective", objective, "--model", model, "--recompute", "blocks"]
            stage(3, *TRAIN, *flags, "--epochs", 1, "--work", work, "--out", f"{work}/{objective}-{precision}")
        stage(4, f"{work}/clip-{precision}", "--precision", precision, "--final-only", "--work", work)
    stage(4, RUN, "--final-only", "--precision", "fp32", "--work", work)
    for analysis in ("embeddings", "sae", "cka", "circuits"):
        stage(
            5,
            analysis,
            RUN,
            "--projection",
            "pca",
            "--epochs",
            2,
            "--classes",
            "held-out",
            "--steps",
            2,
            "--work",
            work,
        )


@pytest.mark.skipif(not shutil.which("nvidia-smi"), reason="there is no GPU")
def test_the_gpu_agrees_with_the_cpu(work, run):
    environment = {"CUDA_VISIBLE_DEVICES": os.environ["TESTS_CUDA_VISIBLE_DEVICES"], "PYTHONPATH": str(ROOT)}
    subprocess.run([sys.executable, __file__, work], env=os.environ | environment, check=True)
    assert read(work / "clip-bf16" / "eval.json")["precision"] == "bf16"
    scores, cka = read(run / "eval.json")["domains"], read(run / "analysis" / "cka.json")["pairs"][0]["score"]
    stage(4, RUN, "--final-only", "--work", work)
    stage(5, "cka", RUN, "--classes", "held-out", "--work", work)
    assert read(run / "eval.json")["domains"] == scores
    assert read(run / "analysis" / "cka.json")["pairs"][0]["score"] == pytest.approx(cka, abs=1e-3)


if __name__ == "__main__":
    common.PROMPTS = common.PROMPTS[:2]  # as in the tests
    exercise(sys.argv[1])
