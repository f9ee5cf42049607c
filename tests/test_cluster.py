"""Devices that cannot be used, SLURM's tasks, and processes that are lost."""

import multiprocessing
import os
import signal
import time

import pytest
import torch
from helpers import (
    ROOT,
    RUN,
    SCRIPTS,
    STAGES,
    TRAIN,
    domains_args,
    forked,
    on_ranks,
    picture,
    prepare,
    read,
    refused,
    stage,
    write,
    write_tar,
)

from clipstudy import (
    hardware,
    imaging,
    manifests,
    memory,
    parallel,
    progress,
)
from clipstudy.manifests import Manifest

train = STAGES[3]


@pytest.fixture
def old_driver(tmp_path, monkeypatch):
    write(tmp_path / "bin/nvidia-smi", "#!/bin/sh\necho 'NVIDIA A100, 535.104'\n").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path / 'bin'}:{os.environ['PATH']}")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)


def test_a_gpu_that_torch_cannot_use_stops_each_stage_unless_the_cpu_is_meant(work, run, old_driver):
    for number, flags in ((3, TRAIN), (4, [RUN]), (5, ["cka", RUN])):
        message = refused(number, *flags, "--work", work)
        assert "NVIDIA A100, driver 535.104" in message and "make setup CUDA=" in message
    stage(3, *TRAIN, "--epochs", 1, "--seed", 1, "--device", "cpu", "--work", work)


def test_cuda_that_is_asked_for_must_be_there(work):
    assert "no NVIDIA GPU is visible" in refused(3, *TRAIN, "--device", "cuda", "--work", work)


def test_a_macs_gpu_is_said_to_be_unused(monkeypatch, capsys):
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    assert hardware.choose_device(None).type == "cpu" and "GPU is not used" in capsys.readouterr().out


def test_workers_that_are_not_forked_give_the_same_results(world, tmp_path):
    """As on macOS and from Python 3.14 on. Both ways pickle a worker's data, and the server's is the quicker."""

    def stages(work, training, others):
        multiprocessing.set_forkserver_preload([script.stem for script in SCRIPTS])
        multiprocessing.set_start_method(others, force=True)
        prepare(world, work)
        multiprocessing.set_start_method(training, force=True)
        stage(3, *TRAIN, "--negatives", "same-domain", "--epochs", 1, "--workers", 1, "--work", work)
        multiprocessing.set_start_method(others, force=True)
        stage(4, RUN, "--final-only", "--workers", 1, "--work", work)
        stage(5, "cka", RUN, "--workers", 1, "--work", work)

    a, b = tmp_path / "a", tmp_path / "b"
    for arguments in ((a, "fork", "fork"), (b, "spawn", "forkserver")):
        with forked(stages, *arguments, PYTHONPATH=ROOT) as process:
            process.join(200)
            assert process.exitcode == 0
    for name in ("eval.json", "analysis/cka.json"):  # which hold a digest of the weights too
        assert read(a / "runs" / RUN / name) == read(b / "runs" / RUN / name)


def test_sruns_tasks_are_refused_but_not_a_batch_script(work, run, monkeypatch):
    monkeypatch.setenv("SLURM_NTASKS", "4")
    monkeypatch.setenv("SLURM_PROCID", "0")
    stage(3, *TRAIN, "--work", work)
    monkeypatch.setenv("SLURM_STEP_NUM_TASKS", "4")
    assert "srun --ntasks=1 torchrun" in refused(3, *TRAIN, "--work", work)
    monkeypatch.setenv("WORLD_SIZE", "1")
    stage(3, *TRAIN, "--work", work)


@pytest.mark.parametrize(("fault", "victim"), [("killed", 0), ("raises", 1), ("stuck", 0)])
def test_a_lost_process_ends_the_other_and_leaves_a_whole_checkpoint(fault, victim, work, monkeypatch):
    plain = train.Trainer.step

    def step(self, batches, number, lr):
        if number == 8 and parallel.rank() == victim:
            if fault == "raises":
                raise ValueError("planted")
            os.kill(os.getpid(), signal.SIGKILL) if fault == "killed" else time.sleep(15)
        return plain(self, batches, number, lr)

    monkeypatch.setattr(train.Trainer, "step", step)
    monkeypatch.setattr(progress, "STUCK_MINUTES", 0.1)
    monkeypatch.setattr(progress, "BRIEF_SECONDS", 0)
    monkeypatch.setattr(torch.distributed, "destroy_process_group", signal.pause)  # as NCCL's may
    codes = on_ranks(2, stage, 3, *TRAIN, "--work", work)
    assert codes[1 - victim] == 1 and codes[victim] == (-signal.SIGKILL if fault == "killed" else 1)
    assert torch.load(work / "runs" / RUN / "last.pt")["step"] == 6


def test_stage_01_ends_when_a_worker_is_killed(world, tmp_path, monkeypatch, capfd):
    monkeypatch.setattr(imaging, "look", lambda _: os.kill(os.getpid(), signal.SIGKILL))
    with forked(stage, 1, *domains_args(world / "tree", tmp_path)) as process:
        process.join(120)
        assert process.exitcode == 1
    assert "lower --workers" in capfd.readouterr().err


@pytest.mark.real_probe
def test_the_probe_leaves_a_gpu_alone(usual_behaviour, monkeypatch):
    def busy(*_):
        raise RuntimeError("CUDA-capable device(s) is/are busy or unavailable")

    monkeypatch.setattr(torch._C, "_accelerator_getAccelerator", lambda: torch.device("cuda"))
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.accelerator, "current_stream", busy)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", busy)
    args = train.parse_args(list(map(str, TRAIN)))
    train.resolve_settings(args, None, torch.device("cpu"))
    assert train.probe(vars(args)) == usual_behaviour


def test_a_stage_that_is_meant_for_the_cpu_sees_no_gpu(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    assert hardware.choose_device("cpu").type == "cpu" and os.environ["CUDA_VISIBLE_DEVICES"] == ""


def test_a_tar_is_opened_once_and_few_stay_open(tmp_path, monkeypatch):
    for shard in range(3):
        write_tar(
            tmp_path / f"set/{shard}.tar", {"0.jpg": picture(shard), "0.txt": b"x", "1.jpg": picture(9), "1.txt": b"y"}
        )
    stage(1, "base", "--name", "b", "--source", tmp_path / "set", "--decode-share", 0, "--work", tmp_path)
    monkeypatch.setattr(manifests, "most_open_archives", lambda: 2)
    manifest = Manifest(tmp_path, "base-b")
    assert all(manifest.is_as_checked(row, manifest.image(row)) for row in range(6))
    assert (manifest.archive.cache_info().misses, manifest.archive.cache_info().currsize) == (3, 2)


def test_captions_are_priced_at_their_length(work):
    args = train.parse_args([*map(str, TRAIN), "--model", "ViT-tiny"])
    train.resolve_settings(args, None, torch.device("cpu"))
    samples = train.Samples({Manifest(work, "base-web"): range(16)}, args, {"size": 32})
    assert memory.usual_length(samples) == 9  # "a very a very fine music_note" has 10, and the next longest 8
    objective = train.Trainer(train.starting_model(args, 0), args, torch.device("cpu"), 1).objective
    (image, longest), (_, usual) = memory.activation_bytes(objective), memory.activation_bytes(objective, 10)
    assert usual < longest / 5
    weights = 20 * sum(p.numel() for p in objective.parameters())
    room = weights + 1.25 * 16 * (image + longest / 2)
    assert [memory.choose_recompute(objective, room, n) for n in (None, 10)] == ["micro-batches", "never"]
