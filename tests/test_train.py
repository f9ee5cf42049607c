"""03_train.py as a command: its files, resuming, and what it refuses."""

import json
import math
import os
import resource
import shutil
import signal
import subprocess
import sys

import open_clip
import pytest
import torch
from helpers import (
    RUN,
    SCRIPTS,
    STAGES,
    TINY,
    TRAIN,
    assert_identical,
    domains_args,
    forked,
    on_ranks,
    picture,
    prepare,
    read,
    refused,
    stage,
    weights,
    write,
)

import common
from clipstudy import (
    current,
    hardware,
    imaging,
    manifests,
    parallel,
    progress,
)
from clipstudy.cli import UserError
from clipstudy.manifests import Manifest
from clipstudy.sequences import chunks

train = STAGES[3]


def log(folder):
    return [json.loads(line) for line in (folder / "log.jsonl").read_text().splitlines()]


def after_step(monkeypatch, number, action):
    plain = train.Trainer.step

    def step(self, batches, step, lr):
        result = plain(self, batches, step, lr)
        if step + 1 == number:
            action(self)
        return result

    monkeypatch.setattr(train.Trainer, "step", step)


def stop_at(number, *arguments):
    with pytest.MonkeyPatch.context() as patch, pytest.raises(SystemExit) as stop:
        after_step(patch, number, lambda _: os.kill(os.getpid(), signal.SIGTERM))
        stage(3, *arguments)
    assert stop.value.code == 128 + signal.SIGTERM


def test_a_run_has_its_files_and_stock_open_clip_loads_it(run):
    config, entries = read(run / "config.json"), log(run)
    assert (config["format"], config["args"]["micro_batch"], config["args"]["precision"]) == (1, 8, "fp32")
    assert config["withheld"] == {"cartoon": False, "photo": False, "sketch": True}
    assert [entry["step"] for entry in entries] == [1, 12]
    assert {*entries[0]} == {"step", "epoch", "loss", "lr", "logit_scale", "grad_norm", "samples_per_s", "data_wait"}
    assert_identical(open_clip.create_model("RN-tiny", str(run / "model.pt")).state_dict(), weights(run))


def test_sigterm_in_the_last_step_saves_the_model_and_still_ends_the_process(work, finished):
    stop_at(12, *TRAIN, "--work", work)
    assert_identical(weights(work / "runs" / RUN), weights(finished))


def test_a_run_that_starts_again_keeps_no_snapshot_of_the_earlier_attempt(work, run):
    (run / "model.pt").unlink()  # as after a Ctrl-C before the first checkpoint
    stage(3, *TRAIN, "--epochs", 1, "--work", work)
    assert [path.name for path in run.glob("epochs/*")] == ["0.pt"]


def test_scoring_does_not_inherit_trainings_choice_of_kernels(work, run, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", True)
    stage(4, RUN, "--final-only", "--work", work)
    assert not torch.backends.cudnn.benchmark


@pytest.mark.parametrize(("step", "workers"), [(6, 2), (8, 1)])
def test_sigterm_saves_and_the_resume_is_bit_identical(step, workers, work, finished, capsys):
    stop_at(step, *TRAIN, "--work", work, "--workers", 2 - workers)
    assert not (work / "runs" / RUN / "model.pt").exists()
    stage(3, *TRAIN, "--work", work, "--workers", workers)
    assert f"resuming from step {step}" in capsys.readouterr().out
    assert_identical(weights(work / "runs" / RUN), weights(finished))
    assert [entry["loss"] for entry in log(work / "runs" / RUN)] == [entry["loss"] for entry in log(finished)]


@pytest.mark.parametrize(
    ("model", "more", "optimizer"),
    [("Conv-tiny", "", "muon"), ("Conv-tiny-v2", "--crop 0 --augment mirror --micro-batch 16", "muon-v2")],
)
def test_conv_tiny_resumes_to_the_bit_and_stock_open_clip_loads_it(model, more, optimizer, work):
    flags = [*TRAIN, "--model", model, *more.split(), "--work", work, "--out"]
    stage(3, *flags, work / "whole")
    stop_at(4, *flags, work / "broken")
    stage(3, *flags, work / "broken")
    assert read(work / "whole/config.json")["args"]["optimizer"] == optimizer
    stock = open_clip.create_model(model, str(work / "whole/model.pt"))
    assert_identical(stock.state_dict(), weights(work / "broken"))


def test_last_pt_is_saved_by_time(work, monkeypatch):
    after_step(monkeypatch, 4, lambda _: os.kill(os.getpid(), signal.SIGKILL))
    with forked(stage, 3, *TRAIN, "--work", work, "--save-minutes", 0) as process:
        process.join()
    assert torch.load(work / "runs" / RUN / "last.pt")["step"] == 3


def test_a_resume_may_use_more_processes(work):
    flags = [*TRAIN, "--model", "ViT-tiny", "--log-every", 1, "--work", work, "--out"]
    stage(3, *flags, work / "one")
    stop_at(4, *flags, work / "two")
    assert on_ranks(2, stage, 3, *flags, work / "two") == [0, 0]
    assert [e["loss"] for e in log(work / "two")] == pytest.approx([e["loss"] for e in log(work / "one")], abs=1e-4)


@pytest.mark.parametrize(
    "change",
    [
        "--batch-size 32",
        "--micro-batch 4",
        "--precision bf16",
        "--epochs 3",
        "--lr 0.1",
        "--model ViT-tiny",
        "--base none",
    ],
)
def test_a_resume_with_other_settings_is_refused(change, work, run):
    (run / "model.pt").rename(run / "last.pt")
    assert f"{change.split()[0]}: was" in refused(3, *TRAIN, "--work", work, "--out", run, *change.split())


def test_a_run_from_before_a_setting_counts_as_having_its_default(work, finished, monkeypatch):
    stop_at(3, *TRAIN, "--work", work)
    monkeypatch.setitem(train.SETTINGS, "flip", train.Setting(0.0, {"type": float}))
    assert "--flip: was 0.0, now 0.5" in refused(3, *TRAIN, "--flip", 0.5, "--work", work)
    stage(3, *TRAIN, "--work", work)
    assert_identical(weights(work / "runs" / RUN), weights(finished))


def test_changed_images_are_noticed_and_copied_ones_are_not(world, tmp_path):
    data, work = shutil.copytree(world, tmp_path / "data"), tmp_path / "work"
    prepare(data, work)
    for path in data.rglob("*.jpg"):
        path.touch()
    stage(3, *TRAIN, "--epochs", 1, "--work", work)
    write(data / "tree/sketch/moon/7.jpg", picture(1))
    assert "sketch/moon/7.jpg" in refused(3, *TRAIN, "--seed", 1, "--work", work)
    assert "sketch/moon/7.jpg" in refused(4, RUN, "--work", work)


@pytest.mark.parametrize("change", [lambda path: write(path, picture(1)), os.remove], ids=["overwritten", "removed"])
def test_a_manifest_without_its_files_record_checks_the_likeliest_images_first(change, world, tmp_path, monkeypatch):
    tree = shutil.copytree(world / "tree", tmp_path / "tree")
    stage(1, *domains_args(tree, tmp_path))
    (tmp_path / "manifests/domains/files.npy").unlink()
    monkeypatch.setattr(manifests, "IMAGES_COMPARED", 2)
    change(tree / "sketch/moon/7.jpg")
    with pytest.raises(UserError, match="sketch/moon/7.jpg"):
        common.Domains(tmp_path).require_unchanged()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--model RN51", "unknown model 'RN51'"),
        ("--domains photo,skatch", "unknown domain 'skatch'; choose from: cartoon, photo, sketch"),
        ("--test-domain cartoon", "run 02_make_splits.py"),
        ("--test-domain photo", "natural domain"),
        ("--base cc3m", "run 01_build_captions.py base --name cc3m"),
        ("--batch-size 128", "larger than the 100 training rows"),
        ("--micro-batch 5", "does not divide evenly"),
        ("--objective supervised", "needs labels"),
        ("--image-cache", "no image cache"),
    ],
)
def test_bad_input_gets_one_message(flags, message, work):
    assert message in refused(3, *TRAIN, "--work", work, *flags.split())


def test_a_mixture_with_a_withheld_image_is_refused(work):
    data, path = common.Domains(work), work / "splits" / "all_test-sketch.json"
    split, rows = read(path), data.rows("sketch", train=True)
    for row in (rows[data.held_out[data.label[rows]]][0], data.rows("photo", train=False)[0]):
        write(path, json.dumps(split | {"rows": {"domains": [*split["rows"]["domains"], int(row)]}}))
        assert data[row]["path"] in refused(3, *TRAIN, "--work", work)


def test_a_live_run_is_locked_until_its_process_dies(work, monkeypatch):
    reader, writer = os.pipe()
    with monkeypatch.context() as patch:
        after_step(patch, 2, lambda _: (os.write(writer, b"!"), signal.pause()))
        with forked(stage, 3, *TRAIN, "--work", work):
            os.close(writer)
            assert os.read(reader, 1) == b"!"
            assert "another job is running" in refused(3, *TRAIN, "--work", work)
    stage(3, *TRAIN, "--work", work)
    assert (work / "runs" / RUN / "model.pt").exists()


def test_a_full_disk_leaves_the_last_checkpoint_whole(work, finished, capfd):
    def with_little_space():
        resource.setrlimit(resource.RLIMIT_FSIZE, (20_000_000, 20_000_000))  # a snapshot fits, last.pt does not
        stage(3, *TRAIN, "--save-minutes", 0, "--work", work)

    stop_at(3, *TRAIN, "--work", work)
    with forked(with_little_space) as process:
        process.join()
    error = capfd.readouterr().err
    assert process.exitcode == 1 and "cannot write" in error and "last.pt" in error and "Traceback" not in error
    assert torch.load(work / "runs" / RUN / "last.pt")["step"] == 3
    stage(3, *TRAIN, "--work", work)
    assert_identical(weights(work / "runs" / RUN), weights(finished))


def test_a_non_finite_loss_on_one_process_stops_all(work, monkeypatch, capfd):
    after_step(monkeypatch, 2, lambda t: parallel.rank() == 1 and t.model.visual.conv1.weight.data.fill_(math.nan))
    assert on_ranks(2, stage, 3, *TRAIN, "--work", work) == [1, 1]
    assert capfd.readouterr().err.count("not finite at step 3") == 1
    assert not [*(work / "runs" / RUN).glob("*.pt")]


@pytest.mark.parametrize("workers", [0, 1])
def test_an_unreadable_image_on_one_process_stops_all(workers, world, tmp_path, capfd, monkeypatch):
    monkeypatch.setattr(Manifest, "require_unchanged", lambda _: None)  # as if it broke once training had begun
    prepare(shutil.copytree(world, tmp_path / "data"), tmp_path / "work")
    shutil.rmtree(tmp_path / "work" / "cache")
    write(tmp_path / "data" / "base" / "5.jpg", "<html>")
    assert on_ranks(2, stage, 3, *TRAIN, "--work", tmp_path / "work", "--workers", workers) == [1, 1]
    error = capfd.readouterr().err
    assert "5.jpg: not an image" in error and "Traceback" not in error


def test_fp16_overflow_is_no_fault(work, monkeypatch):
    scaler = torch.amp.GradScaler
    monkeypatch.setattr(
        torch.amp, "GradScaler", lambda *a, **k: scaler(*a, init_scale=2.0**20, backoff_factor=0.1, **k)
    )
    stage(3, *TRAIN, "--model", "ViT-tiny", "--precision", "fp16", "--epochs", 1, "--work", work, "--out", work / "r")
    assert log(work / "r")[0]["grad_norm"] is None and log(work / "r")[-1]["grad_norm"] > 0
    assert all(value.isfinite().all() for value in weights(work / "r").values())


def test_17_rows_on_two_processes_take_equal_steps(monkeypatch):
    args = train.parse_args(["--base", "none", "--batch-size", "8", "--micro-batch", "2", "--epochs", "2"])
    alone, shares = list(train.sample_order(17, args, 0)), []
    monkeypatch.setattr(parallel, "world_size", lambda: 2)
    for rank in range(2):
        monkeypatch.setattr(parallel, "rank", lambda rank=rank: rank)
        shares.append(chunks(list(train.sample_order(17, args, 0)), 2))
    assert len(shares[0]) == len(shares[1]) == 4
    assert [micro for a, b in zip(*shares, strict=True) for micro in a + b] == alone
    first, second = ([n for epoch, numbers in alone if epoch == e for n in numbers] for e in range(2))
    assert len(set(first)) == 16 and first != second
    args.seed = 1
    assert chunks(list(train.sample_order(17, args, 0)), 2) != shares[1]


def test_warnings_come_once(work, monkeypatch, capsys):
    clock, load = [0.0], train.Samples.__getitem__

    def slowly(self, key):
        clock[0] += 1
        return load(self, key)

    monkeypatch.setattr(train.Samples, "__getitem__", slowly)
    monkeypatch.setattr(progress.time, "perf_counter", lambda: clock[0])
    after_step(monkeypatch, 2, lambda trainer: trainer.model.logit_scale.data.fill_(0.1))
    stage(3, *TRAIN, "--work", work, "--warmup", 500, "--batch-size", 8)
    error = capsys.readouterr().err
    assert [error.count(words) for words in ("longer than the run", "is below 4", "raise --workers")] == [1, 1, 1]


def test_moved_data_and_work_need_only_data_root(world, finished, tmp_path):
    prepare(shutil.copytree(world, tmp_path / "data"), tmp_path / "work")
    data, work = (tmp_path / "data").rename(tmp_path / "scratch"), (tmp_path / "work").rename(tmp_path / "moved")
    assert "pass --data-root" in refused(3, *TRAIN, "--work", work)
    stage(3, *TRAIN, "--work", work, "--data-root", data)
    assert_identical(weights(work / "runs" / RUN), weights(finished))


def test_decoding_once_changes_no_pixel_and_reads_no_file(world, work, finished, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(imaging, "decode_image", None)
        stage(3, *TRAIN, "--work", work)
        stage(4, RUN, "--final-only", "--work", work)
    decoded = common.Domains(work).cache_file(scaled=False)
    for file in (decoded, decoded.with_suffix(".npy")):
        whole = file.read_bytes()
        for damaged in (whole[:-1], b""):
            write(file, damaged)
            assert "is damaged: delete it" in refused(4, RUN, "--work", work)
        file.unlink()
        stage(1, *domains_args(world / "tree", work))
        assert file.read_bytes() == whole
    stage(1, *domains_args(world / "tree", work), "--decode-share", 0)
    assert not [*decoded.parent.iterdir()]

    plain = tmp_path / "plain"
    monkeypatch.setattr(hardware, "host_memory", lambda: 400_000)  # a tenth of it holds neither set
    prepare(world, plain)
    assert not (plain / "cache").exists()
    stage(3, *TRAIN, "--recompute", "never", "--work", plain)
    stage(4, RUN, "--final-only", "--work", plain)
    assert_identical(weights(plain / "runs" / RUN), weights(work / "runs" / RUN))
    assert read(plain / "runs" / RUN / "eval.json") == read(work / "runs" / RUN / "eval.json")


@pytest.mark.parametrize(("brief", "steps"), [(0, [6, 12]), (1000, [])])
def test_brief_epochs_share_a_checkpoint_and_each_has_its_snapshot(brief, steps, work, monkeypatch):
    saved = []
    monkeypatch.setattr(progress, "BRIEF_SECONDS", brief)
    monkeypatch.setattr(progress.Progress, "save_checkpoint", lambda self: saved.append(self.step))
    stage(3, *TRAIN, "--epochs", 3, "--work", work)
    assert saved == steps and len([*work.glob("runs/*/epochs/*.pt")]) == 3


def test_the_cache_is_recorded_and_keeps_small_images_as_they_are(work, finished):
    stage(1, "cache", "domains", "base-web", "--work", work)
    stage(3, *TRAIN, "--work", work, "--image-cache")
    assert read(work / "runs" / RUN / "config.json")["args"]["image_cache"] is True
    assert_identical(weights(work / "runs" / RUN), weights(finished))


@pytest.mark.parametrize(
    "flags",
    [
        "--model Conv-tiny",
        "--model Conv-tiny-v2",
        "--model ViT-tiny",
        "--model Swin-micro",
        "--objective siglip",
        "--objective blip",
        "--objective supervised --lr 0.03",
    ],
)
def test_each_tower_and_objective_learns(flags, work):
    mixture = ["--domains", "all", "--captions", "aligned", "--work", work]
    settings = "--epochs 15 --micro-batch 16 --lr 2e-3 --beta2 0.98 --crop 0 --precision fp32 --snapshot-every 0"
    stage(2, *mixture)
    stage(3, "--base", "none", *mixture, *TINY, "--warmup", 10, *settings.split(), *flags.split(), "--out", work / "r")
    stage(4, work / "r", "--work", work)
    scores = [domain["all"]["balanced_top1"] for domain in read(work / "r" / "eval.json")["domains"].values()]
    assert sum(scores) / 3 > 2 / 8  # twice chance


@pytest.mark.real_probe
def test_it_trains_under_torchrun(work):
    launch = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc_per_node", "2", SCRIPTS[3]]
    flags = "--base web --domains all --test-domain sketch --model Conv-tiny --batch-size 48 --epochs 1"
    subprocess.run([*launch, *flags.split(), "--work", work, "--out", work / "r"], check=True, timeout=600)
    config = read(work / "r/config.json")
    assert (config["hardware"]["processes"], config["args"]["micro_batch"]) == (2, 24)
    assert [entry["step"] for entry in log(work / "r")] == [1, 2] and (work / "r/model.pt").exists()
    assert current.same_behaviour(config["behaviour"], train.probe(config["args"]))  # as one process finds it
