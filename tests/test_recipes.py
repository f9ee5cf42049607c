"""What a recipe can change in 03_train.py."""

import json
from pathlib import Path

import numpy as np
import open_clip
import pytest
import timm
import torch
from helpers import RUN, STAGES, TRAIN, assert_identical, on_ranks, read, refused, stage, table, weights, write
from huggingface_hub.errors import LocalEntryNotFoundError
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from test_model import assert_near, batch, gradients, normalised, trainer
from test_train import log, stop_at

import common
import results
from clipstudy import (
    current,
    parallel,
    starting_weights,
)
from clipstudy.cli import UserError
from clipstudy.manifests import Manifest
from clipstudy.run_folder import Run

train = STAGES[3]

# ---- Negatives

DOMAINS = torch.tensor([0, 1, 1, 0, 2, 0, 0, 1, 1, 3, 0, 2, 1, 0, 0, 1])  # one is alone in its domain


def naive_loss(model, images, tokens, objective):
    """Each domain is a batch of its own."""
    pictures = model.encode_image(normalised(images), normalize=True)
    texts, total = model.encode_text(tokens, normalize=True), 0
    for domain in DOMAINS.unique():
        members = domain == DOMAINS
        scale = model.logit_scale.exp()
        criterion = open_clip.loss.SigLipLoss() if objective == "siglip" else open_clip.loss.ClipLoss()
        total += members.sum() * criterion(pictures[members], texts[members], scale, model.logit_bias)
    return total / len(DOMAINS)


@pytest.mark.parametrize("objective", ["clip", "siglip"])
def test_same_domain_negatives_hold_across_processes_and_micro_batches(objective, tmp_path):
    def rank():
        common.launch()
        ours = trainer("ViT-tiny", objective, 16, 4, "micro-batches", "--negatives", "same-domain")
        torch.save(gradients(ours, batch(16)._replace(domains=DOMAINS)), tmp_path / f"{parallel.rank()}.pt")

    assert on_ranks(2, rank) == [0, 0]
    torch.manual_seed(0)
    stock = open_clip.create_model("ViT-tiny", **common.OBJECTIVES[objective].model_options).train()
    expected = naive_loss(stock, *batch(16)[:2], objective)
    expected.backward()
    for i in range(2):
        loss, found = torch.load(tmp_path / f"{i}.pt")
        assert loss.item() == pytest.approx(expected.item(), abs=1e-5)
        assert_near(found, {f"model.{name}": p.grad for name, p in stock.named_parameters()})


def test_the_base_set_counts_as_the_natural_domain(work):
    data, args = common.Domains(work), train.parse_args(["--base", "web", "--negatives", "same-domain"])
    rows = [data.rows(domain, train=True)[0] for domain in ("sketch", "photo", "cartoon")]
    samples = train.Samples({Manifest(work, "base-web"): range(2), data: rows}, args, {"size": 8})
    assert [data.domains[i] for i in samples[0, range(5)].domains] == ["photo", "photo", "sketch", "photo", "cartoon"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--negatives same-domain --objective supervised --base none", "does nothing to supervised"),
        ("--lock image", "give --init too"),
        ("--epochs 0", "give --init too"),
        ("--init weights/gone.pt", "neither a file nor"),
        ("--init timm/resnet18.a1_in1k --lock text", "needs a pretrained text tower"),
        ("--init timm/resnet18.a9", "timm has no weights"),
    ],
)
@pytest.mark.real_probe
def test_a_flag_that_would_do_nothing_is_refused(flags, message, work):
    assert message in refused(3, *TRAIN, *flags.split(), "--work", work)


# ---- Augmentation


def test_augmentation_resumes_to_the_bit_with_any_workers(work, finished):
    flags = [*TRAIN, "--work", work, "--augment"]
    stage(3, *flags, "flip,jitter,grey,trivial", "--out", work / "whole")
    stop_at(4, *flags, "trivial, grey,jitter,flip", "--out", work / "broken", "--workers", 2)
    stage(3, *flags, "flip,jitter,grey,trivial", "--out", work / "broken")
    assert_identical(weights(work / "broken"), weights(work / "whole"))
    assert not torch.equal(*(weights(folder)["visual.conv1.weight"] for folder in (work / "whole", finished)))


def test_each_augmentation_does_what_it_says(work):
    def images(*flags):
        args = train.parse_args(["--base", "web", "--crop", "0", *flags])
        samples = train.Samples({Manifest(work, "base-web"): range(16)}, args, {"size": 32})
        return torch.cat([samples[epoch, range(16)][0] for epoch in range(20)])

    def share(a, b):
        return (a == b).flatten(1).all(1).float().mean().item()

    plain, flipped, grey = images(), images("--augment=flip"), images("--augment=grey")
    assert (
        share(flipped, plain) + share(flipped, plain.flip(2)) == pytest.approx(1) and 0.4 < share(flipped, plain) < 0.6
    )
    assert 0.12 < share(grey[..., 0], grey[..., 1]) < 0.28
    assert 0.12 < share(images("--augment=jitter"), plain) < 0.28 and share(images("--augment=trivial"), plain) < 0.3


# ---- Starting from weights


def as_hub_folder(run, folder):
    config = {"model_cfg": common.MODEL_CONFIGS["RN-tiny"], "preprocess_cfg": {"mean": [0.5] * 3, "std": [0.4] * 3}}
    write(folder / "open_clip_config.json", json.dumps(config))
    write(folder / "open_clip_pytorch_model.bin", (run / "model.pt").read_bytes())
    return f"local-dir:{folder}"


@pytest.mark.parametrize("kind", ["file", "tag", "hub"])
def test_with_no_training_it_predicts_as_stock_open_clip(kind, work, finished, monkeypatch):
    if kind == "tag":
        tags = {"ours": {"file": str(finished / "model.pt"), "mean": (0.3,) * 3, "std": (0.2,) * 3}}
        monkeypatch.setitem(open_clip.pretrained._PRETRAINED, "RN-tiny", tags)
    init = {"file": str(finished / "model.pt"), "tag": "ours", "hub": as_hub_folder(finished, work / "hub")}[kind]
    stage(3, *TRAIN, "--init", init, "--epochs", 0, "--work", work, "--out", work / "r")
    stage(4, work / "r", "--work", work)

    name, pretrained = (init, None) if kind == "hub" else ("RN-tiny", init)
    model, _, transform = open_clip.create_model_and_transforms(name, pretrained)
    data, found = common.Domains(work), np.load(work / "r/predictions.npz")
    with torch.no_grad():
        classifier = open_clip.build_zero_shot_classifier(
            model.eval(), open_clip.tokenize, data.classes, common.PROMPTS
        )
        images = torch.stack([transform(data.image(row)) for row in found["row"]])
        logits = model.encode_image(images, normalize=True) @ classifier
    assert (logits.topk(5).indices.numpy() == found["top5"]).all()
    margins = logits[:, ~data.held_out].max(1).values - logits[:, data.held_out].max(1).values
    assert margins.numpy() == pytest.approx(found["margin"], abs=1e-5)


def test_names_on_the_hub():
    spelled = {
        "laion/CLIP-ViT-B-32-laion2B-s34B-b79K": "hf-hub:laion/CLIP-ViT-B-32-laion2B-s34B-b79K",
        "timm/ViT-B-16-SigLIP": "hf-hub:timm/ViT-B-16-SigLIP",
        "hf-hub:timm/resnet18.a1_in1k": "timm/resnet18.a1_in1k",
        "runs/model.pt": "runs/model.pt",
        "openai": "openai",
    }
    assert {name: starting_weights.full_name(name) for name in spelled} == spelled


@pytest.mark.parametrize(("tower", "objective"), [("image", "clip"), ("text", "blip"), ("image", "supervised")])
def test_a_locked_tower_does_not_move(tower, objective, work, finished):
    flags = [*TRAIN, "--init", finished / "model.pt", "--lock", tower, "--objective", objective, "--epochs", 1]
    stage(2, "--domains", "all", "--test-domain", "sketch", "--work", work)
    flags += ["--base", "none", "--recompute", "blocks", "--work", work, "--out", work / "r"]
    assert on_ranks(2, stage, 3, *flags) == [0, 0]
    before, after = weights(work / "r") | torch.load(work / "r/epochs/0.pt"), weights(work / "r")
    assert all(torch.equal(before[name], value) for name, value in weights(finished).items() if name in before)
    moved = {name for name in after if not torch.equal(before[name], after[name])} - {"logit_scale"}
    assert moved and all(name.startswith("visual.") != (tower == "image") for name in moved)


def test_a_timm_tower_with_real_weights_is_scored_before_and_after_with_a_caveat(work, monkeypatch):
    try:
        stock = timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=0).eval()
    except LocalEntryNotFoundError:
        pytest.skip("the hub cannot be reached")
    flags = ["--init", "timm/resnet18.a1_in1k", "--lock", "image", "--epochs", 1, "--snapshot-every", 0]
    stage(3, *TRAIN, *flags, "--work", work)
    folder = work / "runs" / RUN
    monkeypatch.setattr(timm.models._builder, "load_pretrained", None)  # scoring downloads nothing
    model = common.load_model(Run(folder, read(folder / "config.json")), torch.device("cpu"))
    images = torch.rand(2, 3, 32, 32)
    torch.testing.assert_close(model.visual(images), stock(images), atol=1e-4, rtol=1e-4)
    assert tuple(model.visual.preprocess_cfg["mean"]) == stock.pretrained_cfg["mean"]
    assert model.visual.preprocess_cfg["interpolation"] == stock.pretrained_cfg["interpolation"]

    stage(4, RUN, "--final-only", "--work", work)
    scores = read(folder / "eval.json")
    assert "may have seen" in scores["domains"]["sketch"]["caveat"] and scores["init"]["before_training"]["epoch"] == 0
    stage(6, "--work", work)
    page = (work / "report/index.html").read_text()
    assert page.index("may have seen the held-out cells") < page.index("Domain diversity")
    before = 100 * scores["init"]["before_training"]["domains"]["sketch"]["held_out"]
    assert float(table(work, "other-runs")[-1]["held-out, before training"]) == pytest.approx(before)
    assert {row["init"] for row in results.rows(work)} == {"timm/resnet18.a1_in1k"}


# ---- TensorBoard


def test_tensorboard_has_each_step_once_and_each_snapshots_scores(work, finished):
    stop_at(3, *TRAIN, "--tensorboard", "--log-every", 2, "--work", work)
    stage(3, *TRAIN, "--tensorboard", "--log-every", 2, "--work", work)
    stage(4, RUN, "--work", work)
    folder = work / "runs" / RUN
    assert_identical(weights(folder), weights(finished))
    losses = EventAccumulator(str(folder / "tensorboard")).Reload().Scalars("train/loss")
    assert [(e.step, e.value) for e in losses] == [(e["step"], e["loss"]) for e in log(folder)]
    scores = EventAccumulator(str(folder / "tensorboard/scores")).Reload().Scalars("sketch/held_out")
    expected = [point["domains"]["sketch"]["held_out"] for point in read(folder / "eval.json")["epochs"]]
    assert [e.step for e in scores] == [0, 6, 12] and [e.value for e in scores] == pytest.approx(expected)


# ---- The remedies of docs/findings.md


def remedy(name, **settings):
    """With a model that has only what its loss needs."""
    model = torch.nn.Module()
    model.visual, model.embed_dim, model.logit_scale = torch.nn.Identity(), 8, torch.tensor(2.0)
    method = common.find_objective(name, settings)
    return method, method.wrap(model, 6)


def cells_batch(seed):
    """Domain 1 lacks the classes 4 and 5."""
    generator = torch.Generator().manual_seed(seed)
    images, texts = torch.nn.functional.normalize(torch.randn(2, 40, 8, generator=generator), dim=2)
    domains, labels = torch.arange(40) % 3, torch.randint(6, (40,), generator=generator)
    return common.GlobalBatch(images, texts, torch.where(domains == 1, labels % 4, labels), None, domains)


@pytest.mark.parametrize("seed", range(3))
def test_present_is_its_definition_image_by_image(seed):
    method, model = remedy("present", align=0.5)
    earlier, now = cells_batch(10 + seed), cells_batch(seed)
    now = common.GlobalBatch(
        *(part[:15] if torch.is_tensor(part) else part for part in now)
    )  # so that it lacks some cells
    method.loss(model, earlier)
    cells = {cell for part in (earlier, now) for cell in zip(part.domains.tolist(), part.labels.tolist(), strict=True)}
    samples = list(zip(now.images, now.domains.tolist(), now.labels.tolist(), strict=True))

    naming, aligning = [], []
    for image, domain, label in samples:
        classes = [c for c in now.labels.unique().tolist() if (domain, c) in cells]
        scores = [np.exp(2) * torch.cosine_similarity(image, now.texts[now.labels == c].mean(0), 0) for c in classes]
        naming.append(-torch.stack(scores).log_softmax(0)[classes.index(label)])
        rivals = [(10 * image @ other, c) for other, d, c in samples if d != domain and (domain, c) in cells]
        chances = torch.stack([score for score, _ in rivals]).log_softmax(0)
        if matches := [-chance for chance, (_, c) in zip(chances, rivals, strict=True) if c == label]:
            aligning.append(np.mean(matches))
    assert sum(method.loss(model, now).values()).item() == pytest.approx(
        np.mean(naming) + 0.5 * np.mean(aligning), rel=1e-5
    )


def test_calibration_levels_absent_and_present_classes_on_the_training_images():
    method, model = remedy("calibrated")
    trained = cells_batch(0)
    for _ in range(150):
        method.loss(model, trained)
    classes = torch.randn(6, 8, generator=torch.Generator().manual_seed(1))

    def classify(features):
        return torch.nn.functional.normalize(features, dim=-1) @ classes.T

    images = trained.images[trained.domains == 1]
    plain, scores = classify(images), method.scores(model.visual, classify, images, 1)
    assert abs(plain[:, 4:].mean() - plain[:, :4].mean()) > 0.01
    assert scores[:, 4:].mean().item() == pytest.approx(scores[:, :4].mean().item(), abs=1e-5)
    assert torch.equal(scores[:, :4], plain[:, :4])
    assert torch.equal(method.scores(model.visual, classify, images, 7), plain)  # a domain that it never saw


def test_recipes_get_their_own_contrasts_and_cka_and_calibration_trains_as_clip(make, small, tmp_path):
    write(tmp_path / "recipes.toml", 'plain = ""\ncalibrated = "--objective calibrated"\n')
    cka = ["CKA=yes", "HELD_OUT=anchor,crown,flower,heart,moon,star"]  # it needs six classes
    outcome = make("compare", *small, "RECIPES=recipes.toml", "SETUPS=leave-out,cg-high", "SEEDS=0", *cka)
    assert not outcome.failure, outcome.output
    plain, calibrated = (weights(*tmp_path.glob(f"work/runs/RN*_{name}_none_all_*")) for name in ("clip", "calibrated"))
    assert_identical(plain, {key: value for key, value in calibrated.items() if key in plain})

    rows = table("work", "recipes-cka")
    assert [(row["setup"], float(row["difference"])) for row in rows if float(row["baseline"])] == [
        ("leave-out", 0), ("CG high", 0), ("leave-out − CG high", 0),
    ]  # fmt: skip
    study = results.Study("work")
    with pytest.raises(UserError, match="choose from: held-out, seen, area, among held-out, CKA"):
        study.difference_between("leave-out", "cg-high", measure="recognition")
    contrasts = {row["recipe"]: row for row in table("work", "recipes-contrasts") if row["measure"] == "held-out"}
    latex = Path("work/report/tables/recipes-contrasts.tex").read_text()
    assert "undecided" in latex and contrasts["plain"]["why undecided"] not in latex
    gap = study.difference_between("leave-out", "cg-high").estimate.value
    (change,) = (row for row in table("work", "recipes") if row["measure"] == "held-out" and "−" in row["setup"])
    assert float(contrasts["plain"]["difference"]) == pytest.approx(gap, abs=1e-5)
    assert float(contrasts["calibrated"]["difference"]) == pytest.approx(gap + float(change["difference"]), abs=1e-5)


@pytest.mark.real_probe
def test_the_probe_sees_what_a_remedy_does_with_absent_cells(monkeypatch):
    args = train.parse_args([*map(str, TRAIN), "--objective", "present"])
    train.resolve_settings(args, None, torch.device("cpu"))
    before = train.probe(vars(args))
    record = common.KnowsCells.record
    monkeypatch.setattr(common.KnowsCells, "record", lambda *inputs: record(*inputs) | True)
    after = train.probe(vars(args))
    assert len(after) == len(before) and not current.same_behaviour(after, before)
