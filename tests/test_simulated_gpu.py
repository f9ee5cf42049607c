"""The stages' CUDA branches, on the GPU of simulated_gpu.py."""

import random

import open_clip
import pytest
import torch
from helpers import RUN, STAGES, TRAIN, read, stage
from simulated_gpu import GPU, simulated_gpu
from test_train import log

import common

train = STAGES[3]
ALONE = ["--workers", 0]


def within(function, gpu):
    return [wait[-4:] for wait in gpu.waits if function in wait]


@pytest.mark.parametrize(
    "fault",
    [
        lambda x: x + torch.ones(2),
        lambda x: x.numpy(),
        lambda x: torch.ones(2)[x.long()],
        lambda x: torch.nn.Linear(2, 2)(x),
        lambda x: x.index_select(0, torch.arange(2)),
    ],
)
def test_it_refuses_what_cuda_refuses(fault):
    with simulated_gpu(), pytest.raises((RuntimeError, TypeError), match="cuda:0"):
        fault(torch.ones(2, device="cuda"))


def test_it_finds_faults_that_are_planted_in_training(work, monkeypatch):
    flags = [*TRAIN, *ALONE, "--epochs", 1, "--work", work, "--out"]
    plain = common.clip_loss
    monkeypatch.setattr(common, "clip_loss", lambda *inputs: plain(*inputs) / plain(*inputs).item())
    with simulated_gpu() as gpu:
        stage(3, *flags, work / "waits")
    assert len(within("step", gpu)) == 6
    monkeypatch.setattr(common, "clip_loss", lambda a, b, *_: torch.nn.functional.cross_entropy(a, torch.arange(16)))
    with simulated_gpu(), pytest.raises(RuntimeError, match="same device"):
        stage(3, *flags, work / "mixes")


@pytest.mark.parametrize(
    "flags",
    [
        "--negatives same-domain --model Conv-tiny",
        "--objective siglip --model Swin-micro --augment flip",
        "--objective blip --model ViT-tiny --recompute blocks",
        "--objective supervised --base none --recompute micro-batches",
        "--objective present --align 1 --base none",
        "--objective calibrated --base none",
    ],
)
def test_a_step_never_waits_for_the_device(flags, work):
    with simulated_gpu() as gpu:
        stage(3, *TRAIN, *ALONE, "--epochs", 1, *flags.split(), "--work", work, "--out", work / "r")
    assert read(work / "r/config.json")["hardware"]["device"] == "simulated"
    assert within("step", gpu) == [] and within("look", gpu)


def test_rounded_captions_give_the_cpus_losses(work, finished):
    with simulated_gpu():
        stage(3, *TRAIN, *ALONE, "--work", work)
    ours, expected = (log(folder) for folder in (work / "runs" / RUN, finished))
    assert ours[0]["loss"] == pytest.approx(expected[0]["loss"], abs=1e-5)
    assert ours[-1]["loss"] == pytest.approx(expected[-1]["loss"], abs=0.02)


def test_text_batches_have_few_shapes_and_the_same_features(monkeypatch):
    rng, shapes, attend = random.Random(0), set(), torch.nn.functional.scaled_dot_product_attention
    model = common.create_model("RN-tiny").eval()
    batches = []
    for _ in range(40):
        texts = [" ".join(rng.choices(["a", "dog", "red"], k=round(rng.expovariate(1 / 6)))) for _ in range(16)]
        batches.append(open_clip.tokenize(texts))
    expected = [model.encode_text(tokens, normalize=True) for tokens in batches]
    monkeypatch.setattr(
        common.F, "scaled_dot_product_attention", lambda q, *rest, **k: shapes.add(q.shape) or attend(q, *rest, **k)
    )
    with simulated_gpu():
        found = [common.encode_text(model.to(GPU), tokens).cpu() for tokens in batches]
    assert 1 < len(shapes) <= 5
    torch.testing.assert_close(found, expected, atol=1e-5, rtol=0)


def test_an_old_card_trains_in_fp16(work):
    flags = [flag for flag in TRAIN if flag not in ("--precision", "fp32")]
    with simulated_gpu(capability=7):
        stage(3, *flags, *ALONE, "--model", "ViT-tiny", "--epochs", 1, "--work", work, "--out", work / "r")
    assert read(work / "r/config.json")["args"]["precision"] == "fp16"


def test_evaluation_is_in_mixed_precision_and_its_waits_do_not_grow_with_the_batches(work, run):
    stage(4, RUN, "--final-only", "--work", work)
    on_cpu, waits = read(run / "eval.json"), []
    for batch in (24, 6):
        with simulated_gpu() as gpu:
            stage(4, RUN, *ALONE, "--final-only", "--batch-size", batch, "--work", work)
        waits.append(len(within("predict", gpu)))
    assert (on_cpu["precision"], read(run / "eval.json")["precision"]) == ("fp32", "fp16") and waits[0] == waits[1]
    with simulated_gpu():
        stage(4, RUN, *ALONE, "--final-only", "--precision", "fp32", "--work", work)
    assert read(run / "eval.json")["domains"] == on_cpu["domains"]


@pytest.mark.parametrize("analysis", ["embeddings", "sae", "cka", "circuits"])
def test_each_analysis_keeps_its_tensors_together(analysis, work, run):
    flags = ["--projection", "pca", "--epochs", 1, "--classes", "held-out", "--steps", 2, "--images", 2]
    with simulated_gpu() as gpu:
        stage(5, analysis, RUN, *ALONE, *flags, "--work", work)
    assert gpu.waits and read(run / "analysis" / f"{analysis}.json")["classes"]
