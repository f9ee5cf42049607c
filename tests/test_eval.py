import json
import os

import numpy as np
import open_clip
import pytest
import torch
from code_edits import edited
from helpers import MIXTURE, STAGES, TRAIN, domains_args, forked, picture, read, refused, stage, table, weights, write
from PIL import Image
from safetensors.torch import save_file
from sklearn import metrics

import common
import results
from clipstudy import accuracy, files, loading, manifests, outside, resized


def test_predictions_equal_open_clips_zero_shot_classifier(work, run):
    stage(4, run, "--work", work, "--batch-size", 7, "--workers", 1)
    data, found = common.Domains(work), np.load(run / "predictions.npz")
    model, _, transform = open_clip.create_model_and_transforms("RN-tiny", str(run / "model.pt"))
    images = torch.stack([transform(Image.open(data.root / data[row]["path"])) for row in found["row"]])
    with torch.no_grad():
        classifier = open_clip.build_zero_shot_classifier(
            model.eval(), open_clip.tokenize, data.classes, common.PROMPTS
        )
        logits = model.encode_image(images, normalize=True) @ classifier
    assert len(found["row"]) == 72 and not data.train[found["row"]].any()
    assert (found["top5"] == logits.topk(5).indices.numpy()).all()
    assert (found["among_held_out"] == np.where(data.held_out, logits, -np.inf).argmax(1)).all()
    seen, held_out = (np.where(group, logits, -np.inf) for group in (~data.held_out, data.held_out))
    assert (found["among_seen"] == seen.argmax(1)).all()
    assert found["margin"] == pytest.approx(seen.max(1) - held_out.max(1), abs=1e-5)

    # Claim 3: the model chooses among the held-out classes and a mix of the two halves of the seen classes.
    half_a, half_b = data.seen_halves().values()
    for column, queried in ((0, half_a), (2, [half_b[0], half_a[1]]), (4, half_b)):
        allowed = np.array([*np.flatnonzero(data.held_out), *queried])
        assert (found["among_queries"][:, column] == allowed[logits[:, allowed].argmax(1)]).all()
    assert found["among_queries"].shape == (72, 5) and found["rest_among_queries"].shape == (28, 5)

    scores, held = read(run / "eval.json"), (found["domain"] == 2) & data.held_out[found["label"]]
    assert {d: s["withheld"] for d, s in scores["domains"].items()} == {
        "cartoon": False,
        "photo": False,
        "sketch": True,
    }
    sketch, labels = scores["domains"]["sketch"]["held_out"], found["label"][held]
    assert sketch["balanced_top1"] == pytest.approx(np.mean(found["top5"][held, 0] == labels))
    assert sketch["predicted_as_seen"] == pytest.approx(np.mean(~data.held_out[found["top5"][held, 0]]))
    assert sketch["balanced_top1_among_held_out"] == pytest.approx(np.mean(found["among_held_out"][held] == labels))
    assert [point["epoch"] for point in scores["epochs"]] == [0, 1, 2]

    # The withheld cells' training images are scored too, and no others.
    assert sorted([*found["rest_row"], *found["row"][held]]) == data.held_out_rows("sketch").tolist()
    rest = torch.stack([transform(data.image(row)) for row in found["rest_row"]])
    with torch.no_grad():
        right = (model.encode_image(rest) @ classifier).argmax(1).numpy() == found["rest_label"]
    whole = (right.sum() + np.sum(found["top5"][held, 0] == labels)) / 40
    assert scores["domains"]["sketch"]["held_out_whole"]["balanced_top1"] == pytest.approx(whole)
    assert results.Study(work).score(results.Study(work).setup("CG high")).estimate.value == pytest.approx(100 * whole)


@pytest.mark.parametrize("seed", range(10))
def test_the_area_equals_a_naive_sweep(seed):
    rng, held_out = np.random.default_rng(seed), np.arange(7) < 3
    labels = rng.choice([0, 1, 3, 4, 5], 150, p=[0.3, 0.05, 0.4, 0.2, 0.05])  # two classes have no image
    logits = rng.normal(size=(150, 7)) + 1.5 * np.eye(7)[labels]
    logits = np.round(4 * logits) / 4 if seed % 2 else logits  # many equal margins

    def naive(logits):
        seen, held = np.where(held_out, -np.inf, logits), np.where(held_out, logits, -np.inf)
        margins, points = seen.max(1) - held.max(1), []
        for threshold in [*sorted(set(margins)), np.inf]:
            right = np.where(margins < threshold, held.argmax(1), seen.argmax(1)) == labels
            points.append([np.mean([right[labels == c].mean() for c in group]) for group in ((0, 1), (3, 4, 5))])
        return metrics.auc(*np.array(points).T)

    for bias in (0, 2):  # which moves a model along its curve
        chosen = accuracy.best_in_each_group(torch.tensor(logits + bias * held_out), torch.tensor(held_out))
        found = {key: values.numpy() for key, values in chosen.items()} | {"label": labels}
        area = accuracy.area_under_curve(found, held_out)
        assert area == pytest.approx(naive(logits), abs=1e-6)


def test_a_run_scored_without_margins_reports_and_gains_them(work, run):
    stage(4, run, "--final-only", "--work", work)
    scores, arrays = read(run / "eval.json"), np.load(run / "predictions.npz")
    area = scores["domains"]["sketch"]["ausuc"]
    del scores["chance"], scores["made_from"], scores["domains"]["sketch"]["held_out_whole"]
    for domain in scores["domains"].values():
        del domain["ausuc"]
    files.write_json(run / "eval.json", scores)
    np.savez(
        run / "predictions.npz", **{key: arrays[key] for key in ("row", "domain", "label", "top5", "among_held_out")}
    )
    stage(6, "--work", work)
    assert table(work, "main")[0]["area"] == "" and "the test split of" in (work / "report/index.html").read_text()

    stage(4, run, "--final-only", "--work", work)
    stage(6, "--work", work)
    assert float(table(work, "main")[0]["area"]) == pytest.approx(100 * area, abs=1e-5)


@pytest.mark.parametrize("seed", range(5))
def test_metrics_equal_scikit_learns(seed):
    rng = np.random.default_rng(seed)
    labels, logits = rng.choice([1, 2, 5, 9], 60, p=[0.6, 0.2, 0.1, 0.1]), rng.normal(size=(60, 10))
    logits[np.arange(60), labels] += 1
    top, present = np.argsort(-logits)[:, :5], {"labels": np.unique(labels), "average": "macro"}
    found = STAGES[4].metrics(labels, top, list("abcdefghij"))
    assert found["balanced_top1"] == pytest.approx(metrics.recall_score(labels, top[:, 0], **present))
    assert found["macro_f1"] == pytest.approx(metrics.f1_score(labels, top[:, 0], **present))
    assert found["top1"] == pytest.approx(metrics.accuracy_score(labels, top[:, 0]))
    balance = 1 / np.bincount(labels)[labels]
    top5 = metrics.top_k_accuracy_score(labels, logits, k=5, labels=range(10), sample_weight=balance)
    assert found["balanced_top5"] == pytest.approx(top5)


def test_many_checkpoints_in_one_call_equal_one_at_a_time(work, run, monkeypatch):
    stage(3, *TRAIN, "--model", "ViT-tiny", "--work", work, "--out", work / "vit")
    stage(4, run, work / "vit", "--work", work)
    together = [read(folder / "eval.json") for folder in (run, work / "vit")]
    monkeypatch.setattr(STAGES[4], "SNAPSHOTS_AT_ONCE", 1)
    for folder, expected in zip((run, work / "vit"), together, strict=True):
        for path in folder.glob("epochs/*.json"):
            path.unlink()
        stage(4, folder, "--work", work)
        assert read(folder / "eval.json") == expected


def test_an_upper_bound_is_not_withheld(work):
    stage(2, "--domains", "all", "--test-domain", "sketch", "--allow", 0.05, "--work", work)
    stage(3, *TRAIN, "--allow", 0.05, "--epochs", 1, "--work", work, "--out", work / "r")
    stage(4, work / "r", "--work", work, "--final-only")
    assert read(work / "r" / "eval.json")["domains"]["sketch"]["withheld"] is False


def test_imagenet_is_scored_by_index(work, run, tmp_path, monkeypatch):
    monkeypatch.setattr(manifests, "imagenet_classes", lambda: ["moon", "star", "star"])
    write(tmp_path / "val" / "n01440764" / "a.JPEG", picture(0, "moon"))
    write(tmp_path / "val" / "n01484850" / "b.JPEG", picture(0, "star"))
    assert "01_build_captions.py imagenet-val" in refused(4, run, "--imagenet", "--work", work)
    stage(1, "imagenet-val", "--source", tmp_path / "val", "--work", work)
    loaded, load = [], common.load_model
    monkeypatch.setattr(common, "load_model", lambda *inputs: loaded.append(inputs[2]) or load(*inputs))
    stage(4, run, "--imagenet", "--work", work)
    assert len(loaded) == len(set(loaded)) == 3
    scores, top = read(run / "eval.json"), np.load(run / "predictions.npz")["imagenet_top5"][:, 0]
    assert scores["imagenet"]["per_class"] == {"0 moon": top[0] == 0, "2 star": top[1] == 2}
    assert all(point["imagenet"] is not None for point in scores["epochs"])


def test_unfinished_runs_and_other_test_sets_are_refused(work, run, world):
    assert "name a RUN" in refused(4, "--work", work)
    assert "name a folder that 03_train.py wrote" in refused(4, "nothing", "--work", work)
    stage(1, *domains_args(world / "tree", work / "other"), "--held-out", "heart")
    assert "other data or held-out classes" in refused(4, run, "--work", work / "other")
    (run / "model.pt").unlink()
    assert "has not finished" in refused(4, run, "--work", work)


@pytest.mark.parametrize("form", ["module.", "_orig_mod.", "module._orig_mod.", "trainer", "safetensors"])
def test_outside_checkpoints_load(form, work, run):
    state, path = weights(run), work / ("w.safetensors" if form == "safetensors" else "w.pt")
    if form == "safetensors":
        save_file(state, path)
    elif form == "trainer":
        torch.save({"epoch": 1, "name": "x", "state_dict": {f"module.{k}": v for k, v in state.items()}}, path)
    else:
        torch.save({form + key: value for key, value in state.items()}, path)
    stage(4, run, "--model", "RN-tiny", "--pretrained", path, "--out", work / "o", "--final-only", "--work", work)
    ours, theirs = (np.load(folder / "predictions.npz")["top5"] for folder in (run, work / "o"))
    assert (ours == theirs).all()
    assert not any(scores["withheld"] for scores in read(work / "o" / "eval.json")["domains"].values())


@pytest.mark.parametrize("name", ["open_clip_model.safetensors", "open_clip_pytorch_model.bin"])
def test_a_clone_without_git_lfs_is_named(name, work):
    write(work / "hub/open_clip_config.json", json.dumps({"model_cfg": common.MODEL_CONFIGS["RN-tiny"]}))
    write(work / "hub" / name, "version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n")
    for number, flags in ((4, ["--model"]), (3, [*TRAIN, "--init"])):
        assert f"{name} is a Git LFS pointer" in refused(number, *flags, f"local-dir:{work}/hub", "--work", work)


def test_domains_without_test_images_are_named(world, tmp_path):
    paths = [path.relative_to(world / "tree") for path in world.glob("tree/*/*/*")]
    lines = [f"{p},{p.parts[0]},{p.parts[1]},{'test' if p.parts[0] == 'cartoon' else 'train'}\n" for p in paths]
    table = write(tmp_path / "t.csv", "path,domain,class,split\n" + "".join(lines))
    stage(1, *domains_args(world / "tree", tmp_path), "--table", table)
    stage(2, *MIXTURE, "--work", tmp_path)
    stage(3, *TRAIN, "--base", "none", "--epochs", 1, "--work", tmp_path, "--out", tmp_path / "r")
    assert "photo and sketch have no test images" in refused(4, tmp_path / "r", "--work", tmp_path)


def test_outside_checkpoints_load_strictly_and_run_no_code(work, run):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(work / "ran"),)

    torch.save({"state_dict": Payload()}, work / "code.pt")
    torch.save({k: v for k, v in weights(run).items() if k != "text_projection"}, work / "short.pt")
    write(work / "page.pt", "<html>")
    for name, message in (("code", "never run"), ("short", "text_projection"), ("page", "damaged"), ("no", "neither")):
        assert message in refused(4, "--model", "RN-tiny", "--pretrained", work / f"{name}.pt", "--work", work)


def test_a_quickgelu_mismatch_is_not_silent(work, run, monkeypatch, capsys):
    assert "--model RN50-quickgelu" in refused(4, "--model", "RN50", "--pretrained", "openai", "--work", work)
    twin = common.MODEL_CONFIGS["RN-tiny"] | {"quick_gelu": True}
    monkeypatch.setitem(open_clip.factory._MODEL_CONFIGS, "RN-tiny-quickgelu", twin)
    stage(4, "--model", "RN-tiny", "--pretrained", run / "model.pt", "--work", work)
    assert "pass --model RN-tiny-quickgelu" in capsys.readouterr().err


def test_a_file_can_borrow_a_tags_preprocessing(run, monkeypatch, capsys):
    tag = {"mean": (0.5, 0.5, 0.5), "resize_mode": "squash", "url": ""}
    monkeypatch.setitem(open_clip.pretrained._PRETRAINED, "RN-tiny", {"halves": tag})
    assert outside.load_outside("RN-tiny", str(run / "model.pt")).visual.preprocess_cfg["resize_mode"] == "shortest"
    assert "If these weights are halves, pass --like" in capsys.readouterr().err
    found = outside.load_outside("RN-tiny", str(run / "model.pt"), "halves").visual.preprocess_cfg
    assert (found["mean"], found["resize_mode"], found["size"]) == ((0.5, 0.5, 0.5), "squash", (32, 32))


def test_a_fault_ends_the_stage_while_its_loaders_are_running(work, run, monkeypatch):
    monkeypatch.setattr(STAGES[4], "choose", lambda *_: 1 / 0)
    with forked(stage, 4, run, "--workers", 2, "--batch-size", 2, "--work", work) as process:
        process.join(120)
        assert process.exitcode == 1


def test_images_that_are_resized_once_give_the_same_predictions(work, run, monkeypatch):
    def predictions():
        stage(4, run, "--final-only", "--work", work)
        return np.load(run / "predictions.npz")["margin"].tolist()

    expected = predictions()
    monkeypatch.setattr(resized, "FEWEST_IMAGES", 1)
    assert predictions() == expected
    (stored,) = work.glob("cache/resized/*.npy")
    write(stored, stored.read_bytes()[:-9])
    assert predictions() == expected
    with edited("clipstudy/loading.py", "self.manifest.image(row)", "ImageOps.invert(self.manifest.image(row))"):
        predictions()
        assert not stored.exists()
        monkeypatch.setattr(loading, "EvalImages", None)
        assert predictions() == expected


# ---- What is scored again


def is_done(run, *flags):
    return STAGES[4].is_done(STAGES[4].parse_args([str(run), *map(str, flags), "--work", str(run.parent.parent)]))


def test_scores_are_outdated_by_the_code_that_computes_them_and_by_no_other(work, run):
    stage(4, run, "--final-only", "--work", work)
    edits = [
        ("04_eval.py", "topk(min(5,", "topk(min(4,", False),
        ("clipstudy/loading.py", "self.manifest.image(row)", "ImageOps.invert(self.manifest.image(row))", False),
        ("clipstudy/accuracy.py", "np.trapezoid(*curve)", "np.sum(curve)", False),
        ("04_eval.py", "Compute the metrics of some images.", "Other words.", True),
        ("04_eval.py", "check their split", "other words", True),
        ("common.py", "def siglip_loss(", "def siglip_loss(unused, ", True),
    ]
    for path, old, new, stays_current in edits:
        with edited(path, old, new):
            assert is_done(run, "--final-only") == stays_current, old


def test_an_objectives_way_of_scoring_outdates_only_its_own_runs(run):
    args = STAGES[4].parse_args([])
    plain = STAGES[4].Run.open(run)
    calibrated = STAGES[4].Run.open(run)
    calibrated.config["args"]["objective"] = "calibrated"
    before = [STAGES[4].made_from(each, args) for each in (plain, calibrated)]
    with edited("common.py", "return scores + ", "return scores - "):
        after = [STAGES[4].made_from(each, args) for each in (plain, calibrated)]
    assert after[0] == before[0] and after[1]["objective_code"] != before[1]["objective_code"]
    assert len({record["code"] for record in before + after}) == 1


def test_damaged_predictions_are_scored_again_and_damaged_weights_are_named(work, run):
    stage(4, run, "--final-only", "--work", work)
    whole = (run / "predictions.npz").read_bytes()
    for damaged in (b"", whole[:-50], whole[:400] + bytes(20) + whole[420:]):
        write(run / "predictions.npz", damaged)
        assert not is_done(run, "--final-only")
    stage(4, run, "--final-only", "--work", work)
    assert is_done(run, "--final-only")

    write(run / "model.pt", (run / "model.pt").read_bytes()[:5000])
    assert f"{run / 'model.pt'} is damaged" in refused(4, run, "--work", work)
    assert f"{run / 'model.pt'} is damaged" in refused(5, "cka", run, "--work", work)


def test_a_pruned_snapshot_keeps_its_point_only_while_the_scores_stay_the_same(work, run, monkeypatch):
    def curve():
        stage(4, run, "--work", work)
        return [(point["epoch"], point["domains"]) for point in read(run / "eval.json")["epochs"]]

    whole = curve()
    for path in run.glob("epochs/*.pt"):
        path.unlink()
        stored = read(path.with_suffix(".json")) | {"made_from": {"behaviour of clip": [1.0]}}  # as cbefe5e wrote it
        files.write_json(path.with_suffix(".json"), stored)
    assert len(whole) == 3

    with edited("04_eval.py", "topk(min(5,", "topk(min(4,"), monkeypatch.context() as patch:
        patch.setattr(common.Clip, "scores", lambda self, visual, classify, images, _: -classify(visual(images)))
        assert [epoch for epoch, _ in curve()] == [2]
    assert curve() == whole  # although the first scoring of the stored run was made in another way
    with edited("04_eval.py", "topk(min(5,", "topk(min(4,"):
        assert curve() == whole


# ---- Prompts and class names


def test_a_users_prompts_are_scored_as_open_clip_scores_them(work, run):
    path = write(work / "prompts.txt", "\ufeffmy {x} {}\r\n\r\n{}, a {}!\n")
    stage(4, run, "--final-only", "--prompts", path, "--work", work)
    data, found = common.Domains(work), np.load(run / "predictions.npz")
    model, _, transform = open_clip.create_model_and_transforms("RN-tiny", str(run / "model.pt"))
    templates = [lambda name: "my {x} " + name, lambda name: f"{name}, a {name}!"]
    with torch.no_grad():
        classifier = open_clip.build_zero_shot_classifier(model.eval(), open_clip.tokenize, data.classes, templates)
        images = torch.stack([transform(data.image(row)) for row in found["row"]])
        logits = model.encode_image(images, normalize=True) @ classifier
    margin = logits[:, ~data.held_out].amax(1) - logits[:, data.held_out].amax(1)
    assert found["margin"] == pytest.approx(margin.numpy(), abs=1e-5)

    assert is_done(run, "--final-only", "--prompts", path) and not is_done(run, "--final-only")
    assert not is_done(run, "--final-only", "--prompts", write(path, "a {}"))
    for text, message in (("a {}\na photo", "line 2: a template needs {}"), ("\n", "is empty")):
        assert message in refused(4, run, "--prompts", write(path, text), "--work", work)
    assert "is not a file" in refused(4, run, "--prompts", work / "none.txt", "--work", work)


def test_prompts_are_refused_if_a_forks_classifier_ignores_them(work, run, monkeypatch):
    class Fork(common.Clip):
        def classifier(self, model, model_name, classes):
            embeddings = common.class_embeddings(model, model_name, classes, self.prompts if is_careful else None)
            return lambda features: features @ embeddings.T

    monkeypatch.setattr(common, "objective_of", lambda run: Fork())
    command = [4, run, "--final-only", "--prompts", write(work / "prompts.txt", "my {}"), "--work", work]
    is_careful = False
    assert "Fork.classifier does not use them" in refused(*command) and not (run / "eval.json").exists()
    is_careful = True
    stage(*command)
    assert (run / "eval.json").exists()


def test_an_objectives_prompts_are_used_if_no_others_are_given(work, run, monkeypatch):
    def margins(*flags):
        stage(4, run, "--final-only", *flags, "--work", work)
        return np.load(run / "predictions.npz")["margin"].tolist()

    expected = margins("--prompts", write(work / "prompts.txt", "my {}"))
    monkeypatch.setattr(common.Clip, "prompts", ("my {}".format,))
    assert margins() == expected


def test_class_names_that_the_context_cuts_to_the_same_tokens_are_refused(work, run):
    path = write(work / "prompts.txt", "very " * 80 + "{}")
    message = refused(4, run, "--prompts", path, "--work", work)
    assert "anchor" in message and "crown" in message
