"""Stage 03 must be right with its default settings, and in a fork that uses its hooks."""

import numpy as np
import open_clip
import pytest
import timm
import torch
from helpers import RUN, STAGES, TRAIN, encoded, read, refused, stage, write
from PIL import Image
from simulated_gpu import GPU, simulated_gpu
from test_model import CPU, batch, trainer
from test_train import log, stop_at

import common
from clipstudy import current, files, loading, manifests, memory, probe_data
from clipstudy.cli import UserError
from clipstudy.manifests import Manifest

train = STAGES[3]


def resolved(flags):
    args = train.parse_args(["--base", "none", *flags.split()])
    train.resolve_settings(args, None, CPU)
    return args


def behaviour(flags=""):
    train.PROBED.clear()
    args = resolved(flags)
    return train.behaviour_of({name: getattr(args, name) for name in train.SETTINGS})


# ---- Images that are not square


@pytest.mark.parametrize("resize_mode", ["shortest", "squash", "longest"])
def test_without_a_crop_training_sees_an_image_as_open_clip_scores_it(resize_mode, tmp_path):
    noise = np.random.default_rng(0).integers(0, 256, (97, 97, 3), np.uint8)
    images = [Image.fromarray(noise[:48, :96]), Image.fromarray(noise[:, :41])]
    for i, image in enumerate(images):
        write(tmp_path / f"{i}.png", encoded(image))
    table = write(tmp_path / "t.tsv", "filepath\ttitle\n0.png\twide\n1.png\ttall")
    stage(1, "base", "--name", "b", "--source", table, "--work", tmp_path)

    model, _, transform = open_clip.create_model_and_transforms("RN-tiny", image_resize_mode=resize_mode)
    preprocess = model.visual.preprocess_cfg
    samples = train.Samples({Manifest(tmp_path, "base-b"): range(2)}, resolved("--crop 0"), preprocess)
    found = loading.to_device(samples[0, [0, 1]].images, CPU, preprocess)
    torch.testing.assert_close(found, torch.stack([transform(image) for image in images]))


@pytest.mark.real_probe
def test_the_record_of_a_released_run_without_a_crop_still_matches():
    """These numbers are from a config.json that the release wrote for the small study."""
    released = [
        1010.67, 946.77, 536.79, 141.08, -379.15, -848.54, -947.73, -917.24, -1211.62, -2893.02, -1806.98, -9210.34,
        -89.07, -282.32, 572.22, 102.29, 496.13, 134.77, -1594.1, -1282.4, -1796.66, -1798.87, -1791.37, 494.31,
        1961.7, 4605.17,
    ]  # fmt: skip
    assert current.same_behaviour(released, behaviour("--model Conv-tiny --beta2 0.98 --crop 0")["behaviour"])


def test_a_run_that_squashed_its_images_is_refused_until_it_is_accepted(work, run):
    assert not train.accept(run) and "accepted" not in read(run / "config.json")
    files.write_json(run / "config.json", read(run / "config.json") | {"sample_behaviour": []})
    assert "squashed" in refused(3, *TRAIN, "--work", work)
    assert train.accept(run) and read(run / "config.json")["accepted"] is True
    stage(3, *TRAIN, "--work", work)


# ---- Which caption and label an image gets


@pytest.mark.parametrize(
    ("owner", "name", "edit"),
    [
        (manifests, "caption", lambda sample, style: sample["caption"]),
        (train.Samples, "domain", lambda *_: 0),
        (train.Samples, "pixels", lambda self, number: probe_data.pixels(number)),
        (train, "output_labels", lambda sources, data: ({source.name: [3, 2, 1, 0] for source in sources}, 4)),
    ],
)
def test_the_check_sees_what_each_image_gets(owner, name, edit, monkeypatch):
    before = behaviour("--objective present")["sample_behaviour"]
    monkeypatch.setattr(owner, name, edit)
    after = behaviour("--objective present")["sample_behaviour"]
    assert len(after) == len(before) and not current.same_behaviour(before, after)


def test_other_captions_stop_a_run_unless_it_has_no_such_record(work, run, monkeypatch):
    monkeypatch.setattr(manifests, "caption", lambda sample, style: "a thing")
    assert "no longer trains as it did" in refused(3, *TRAIN, "--work", work)
    config = read(run / "config.json")
    stage(3, *TRAIN, "--accept-code", "--work", work)
    assert read(run / "config.json")["accepted"] is True
    del config["sample_behaviour"]
    files.write_json(run / "config.json", config)
    stage(3, *TRAIN, "--work", work)


# ---- Optimisers


def test_the_optimiser_follows_the_actual_tower():
    assert resolved("--model Conv-tiny").optimizer == "muon"
    assert resolved("--model Conv-tiny --init timm/convnext_atto.d2_in1k").optimizer == "adamw"


def test_muon_moves_a_pretrained_tower_only_by_its_rate(monkeypatch):
    monkeypatch.setattr(timm.models._builder, "load_pretrained", lambda *_, **__: None)  # its random weights will do
    ours = trainer("Conv-tiny", "clip", 8, 8, "never", "--init", "timm/convnext_atto.d2_in1k", "--optimizer", "muon")
    tower = dict(ours.model.visual.named_parameters())
    before = {name: weights.detach().clone() for name, weights in tower.items()}
    ours.step([batch(8)], 0, 0.0)
    assert all(torch.equal(tower[name], before[name]) for name in tower)
    ours.step([batch(8)], 1, 1e-4)
    name = "trunk.stem.0.weight"
    assert 0 < (tower[name] - before[name]).norm() / before[name].norm() < 0.01


def test_muon_v2_slows_down_the_text_tower_and_nothing_else():
    ours = trainer("Conv-tiny-v2", "siglip")
    before = {name: weights.detach().clone() for name, weights in ours.model.named_parameters()}
    ours.step([batch(8)], 0, 1e-3)
    # AdamW's first step moves a weight by its learning rate.
    moved = {name: (weights - before[name]).abs().max().item() for name, weights in ours.model.named_parameters()}
    expected = {
        "token_embedding.weight": 7e-3,
        "text_projection": 7e-5,
        "ln_final.bias": 7e-5,
        "logit_bias": 1e-3,
        "visual.trunk.head.2.weight": 1e-3,
    }
    assert {name: moved[name] for name in expected} == pytest.approx(expected, rel=0.1)


# ---- Hooks


class Floor(common.Clip):
    defaults = {"floor": 0.1}

    def decayed_rate(self, step, steps, args):
        return self.args.floor * self.args.lr

    def loss(self, model, batch):
        progress = torch.tensor(batch.step / batch.steps)
        return {"contrast": super().loss(model, batch), "progress": progress}


def test_hooks_see_the_settings_and_the_step_and_named_terms_are_logged(work, monkeypatch):
    monkeypatch.setitem(common.OBJECTIVES, "floor", Floor())
    monkeypatch.setitem(train.SETTINGS, "floor", train.Setting(None, {"type": float}))
    stage(3, *TRAIN, "--objective", "floor", "--floor", 0.5, "--epochs", 1, "--work", work, "--out", work / "r")
    last = log(work / "r")[-1]
    assert last["lr"] == 0.5 * 1e-3 and last["loss_progress"] == pytest.approx(5 / 6)
    assert last["loss"] == pytest.approx(last["loss_contrast"] + last["loss_progress"])
    assert common.find_objective("floor", {"floor": None}).args.floor == 0.1


# ---- Needless refusals, and tracebacks


@pytest.mark.parametrize(
    ("flags", "micro_batch"),
    [
        ("--batch-size 96 --objective supervised", 48),
        ("--batch-size 150", 150),
        ("--batch-size 262", 131),
        ("--batch-size 96", 96),
        ("--batch-size 384", 128),
    ],
)
def test_the_default_micro_batch_divides_the_batch(flags, micro_batch):
    assert resolved(flags).micro_batch == micro_batch


def test_class_names_with_the_same_tokens_are_refused_before_training(work):
    path = work / "manifests/domains/manifest.json"
    long_names = {"heart": "very " * 80 + "red", "moon": "very " * 80 + "blue"}
    files.write_json(path, read(path) | {"classes": [long_names.get(name, name) for name in read(path)["classes"]]})
    message = refused(3, *TRAIN, "--work", work)
    assert "very red" in message and "very blue" in message


def test_blip_refuses_a_text_tower_that_it_cannot_use():
    model = open_clip.create_model("RN-tiny", force_custom_text=True)  # the kind that MobileCLIP2-S0 has
    with pytest.raises(UserError, match="CLIP's own kind of text tower"):
        common.find_objective("blip").create_heads(model)


def test_a_truncated_file_of_weights_is_named(work, run):
    stop_at(2, *TRAIN, "--work", work, "--out", work / "r")
    for path in (run / "model.pt", work / "r/last.pt"):
        path.write_bytes(path.read_bytes()[:30_000])
        assert f"{path} is damaged" in refused(3, *TRAIN, "--work", work, "--out", path.parent)
    with pytest.raises(UserError, match="model.pt is damaged"):
        train.is_done(train.parse_args([*map(str, TRAIN), "--work", str(work), "--out", str(run)]))


# ---- Memory, time and disk


def test_runs_on_one_card_share_its_memory(monkeypatch):
    with simulated_gpu(memory=40e9):
        assert 39e9 < memory.available(GPU) <= 40e9
        monkeypatch.setenv("CLIPSTUDY_RUNS_PER_GPU", "2")
        assert 19e9 < memory.available(GPU) <= 20e9
        monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (5e9, 40e9))
        assert memory.available(GPU) == 5e9


def test_a_small_dataset_is_read_once_and_a_finished_run_keeps_no_checkpoint(work, monkeypatch):
    read_numbers = []
    pixels = Manifest.pixels
    monkeypatch.setattr(Manifest, "pixels", lambda self, row, **k: read_numbers.append(row) or pixels(self, row, **k))
    stage(3, *TRAIN, "--crop", 0, "--save-minutes", 0, "--batch-size", 48, "--work", work)
    assert len(read_numbers) == 100
    assert [path.name for path in (work / "runs" / RUN).glob("*.pt")] == ["model.pt"]


def test_mirror_shows_each_image_both_ways_in_any_two_epochs(work):
    sources = {Manifest(work, "base-web"): range(16)}
    plain = train.Samples(sources, resolved("--crop 0"), {"size": 32})[0, range(16)].images
    samples = train.Samples(sources, resolved("--crop 0 --augment mirror"), {"size": 32})
    samples.held = samples.read(0, range(16))
    flipped = []
    for epoch in range(3):
        images = samples[epoch, range(16)].images
        flipped.append((images == plain.flip(2)).flatten(1).all(1))
        assert torch.equal(images[~flipped[-1]], plain[~flipped[-1]])
    assert flipped[0].sum() == 8 and torch.equal(flipped[1], ~flipped[0]) and torch.equal(flipped[2], flipped[0])
