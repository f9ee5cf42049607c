import copy
import itertools
import shutil

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import STAGES, TRAIN, assert_identical, domains_args, on_ranks, read, reference, refused, stage, write
from open_clip.modified_resnet import ModifiedResNet
from open_clip.transformer import VisionTransformer
from safetensors.torch import load_file
from torch.testing import assert_close

import common
from clipstudy import (
    loading,
)
from clipstudy.run_folder import Run

analyze = STAGES[5]
QUICK = {
    "embeddings": ["--projection", "pca"],
    "sae": ["--epochs", 30],
    "cka": [],
    "circuits": ["--steps", 2, "--classes", "star,crown"],
}


def tower(kind):
    torch.manual_seed(0)
    if kind == "vit":
        return VisionTransformer(32, 8, 16, 2, 2, 2, output_dim=12).double().eval()
    visual = ModifiedResNet((2, 1, 1, 1), output_dim=12, heads=4, image_size=32, width=4).double()
    for name, parameter in visual.named_parameters():
        if "bn" in name:
            parameter.data.uniform_(0.2, 1)
    visual(torch.randn(8, 3, 32, 32).double())
    return visual.eval()


def images(n=3):
    return torch.randn(n, 3, 32, 32, generator=torch.Generator().manual_seed(1)).double()


def assert_matches(found, expected, tolerance=1e-4):
    expected = torch.tensor(expected)
    assert (found - expected).abs().max() <= tolerance * expected.abs().max()


# ---- Against the authors' values


def test_similarities_match_the_reference():
    cases = read(reference("reference/similarity.json"))
    for case, kernel in itertools.product(cases["cka"], ("linear", "rbf")):
        assert analyze.cka(torch.tensor(case["x"]), torch.tensor(case["y"]), kernel) == pytest.approx(
            case[kernel], 1e-4
        )
    for case in cases["feature_sharing"]:
        counts = torch.tensor(case["counts_a"]), torch.tensor(case["counts_b"])
        assert analyze.feature_overlap(*counts) == pytest.approx(case["score"], 1e-4)
    for case in cases["graph_similarity"]:
        a, b = ((case[side]["nodes"], case[side]["edges"]) for side in "ab")
        edges = (analyze.hashed(map(tuple, graph[1])) for graph in (a, b))
        assert analyze.jaccard(*edges) == pytest.approx(case["edge_jaccard"], 1e-4)
        for rounds in (1, 2, 3):
            assert analyze.wl_similarity(a, b, rounds) == pytest.approx(case[f"wl_h{rounds}"], 1e-4)


def test_circuits_match_the_reference():
    inputs, expected = (
        load_file(reference("reference/circuit_inputs.safetensors")),
        read(reference("reference/circuit_outputs.json")),
    )
    visual = ModifiedResNet(layers=(1, 2, 1, 1), output_dim=32, heads=4, image_size=64, width=8).eval()
    visual.load_state_dict({k.removeprefix("visual."): v for k, v in inputs.items() if k.startswith("visual.")})
    nodes = analyze.node_effects(visual, inputs["images"], inputs["class_embedding"])
    edges = analyze.edge_effects(visual, inputs["images"], expected["kept_channels"])
    assert {k: sorted(v.tolist()) for k, v in analyze.kept_channels(nodes).items()} == {
        k: sorted(v) for k, v in expected["kept_channels"].items()
    }
    for found, values in ((nodes, expected["node_effects"]), (edges, expected["edge_effects"])):
        assert found.keys() == values.keys()
        for key in values:
            assert_matches(found[key], values[key])
    for key, found in analyze.node_effects(visual, inputs["images"], inputs["class_embedding"], fp64=False).items():
        assert_matches(found, expected["node_effects"][key], 2e-3)


# ---- Properties


@pytest.mark.parametrize("kernel", ["linear", "rbf"])
@pytest.mark.parametrize("seed", range(3))
def test_cka_ignores_rotation_scale_and_shift(kernel, seed):
    torch.manual_seed(seed)
    x, y, rotation = torch.randn(9, 6), torch.randn(9, 4), torch.linalg.qr(torch.randn(6, 6)).Q
    assert analyze.cka(7 * x @ rotation + 3, y / 100, kernel) == pytest.approx(analyze.cka(x, y, kernel), abs=1e-5)
    assert analyze.cka(x, x @ rotation, kernel) == pytest.approx(1)
    for a, b in ((x[:3], y[:3]), (0 * x, y)):
        with pytest.raises(analyze.Undefined):
            analyze.cka(a, b, kernel)


def test_cka_equals_songs_estimator():
    def hsic(k, m):
        k, m, n = k - np.diag(np.diag(k)), m - np.diag(np.diag(m)), len(k)
        return np.trace(k @ m) + k.sum() * m.sum() / ((n - 1) * (n - 2)) - 2 * (k @ m).sum() / (n - 2)

    x, y = np.random.default_rng(0).normal(size=(2, 7, 5))
    k, m = x @ x.T, y @ y.T
    expected = hsic(k, m) / np.sqrt(hsic(k, k) * hsic(m, m))
    assert analyze.cka(torch.tensor(x), torch.tensor(y), "linear") == pytest.approx(expected)


def test_feature_counts_overlap_and_wl_by_hand():
    activations = torch.zeros(2, 30)
    activations[0], activations[1, 0] = torch.arange(30), 1
    assert analyze.feature_counts(activations).tolist() == [1] + [0] * 9 + [1] * 20
    a, b = torch.zeros(2, 30)
    a[:2], b[1:3] = 1, 1  # only feature 1 is shared: the uncounted ones fill no top-k
    assert analyze.feature_overlap(a, b) == pytest.approx((1 / 5 + 1 / 10 + 1 / 15 + 1 / 20) / 4)
    chain, cut = (["x", "y", "z"], [("x", "y"), ("y", "z")]), (["x", "y", "z"], [("x", "y")])
    assert [analyze.wl_similarity(chain, cut, h) for h in (1, 2)] == pytest.approx([(3 + 2) / 6, (3 + 2 + 1) / 9])


def test_the_sae_recovers_a_planted_dictionary_from_shards(tmp_path):
    torch.manual_seed(0)
    atoms = F.normalize(torch.randn(24, 16), dim=1)
    codes = torch.zeros(4096, 24).scatter_(1, torch.rand(4096, 24).topk(2).indices, torch.rand(4096, 2) + 0.2)
    shards = [tmp_path / f"{i}.npy" for i in range(2)]
    for path, part in zip(shards, (codes @ atoms).half().chunk(2), strict=True):
        np.save(path, part.numpy())
    settings = {"epochs": 100, "batch_size": 256, "lr": 5e-3, "l1": 3e-2}
    sae = analyze.train_sae(shards, settings, tmp_path / "sae.pt", torch.device("cpu"))
    assert (atoms @ sae.decoder).max(1).values.min() > 0.97
    assert_close(sae.decoder.norm(dim=0), torch.ones(64))


@pytest.mark.parametrize("kind", ["resnet", "vit"])
def test_layers_compose_to_the_tower(kind):
    visual = tower(kind)
    assert_close(analyze.through(analyze.layers(visual).values(), images()), visual(images()))


@pytest.mark.parametrize(
    ("kind", "before", "after"),
    [
        ("resnet", "act2", "act3"),
        ("resnet", "resblock1", "resblock2"),
        ("resnet", "resblock2", "resblock3"),
        ("resnet", "resblock5", "attnpool"),
    ],
)
def test_edge_effects_sum_to_the_distance_at_zero(kind, before, after):
    visual, x = tower(kind), images(2)
    chain = analyze.layers(visual)
    a = analyze.through(list(chain.values())[: list(chain).index(before) + 1], x)
    distance = analyze.by_channel(chain[after](0 * a) - chain[after](a)).square().mean((0, 2))[:4]
    effects = analyze.edge_effects(visual, x, {before: range(a.shape[1]), after: range(4)}, steps=200, batch_size=200)
    assert_close(effects[f"{before}->{after}"].sum(1), distance / len(x), rtol=0.02, atol=1e-6)


@pytest.mark.parametrize("kind", ["resnet", "vit"])
def test_circuits_equal_plain_autograd_at_any_batch_size_and_leave_the_model_alone(kind):
    visual, x, target = tower(kind), images(), F.normalize(torch.arange(12.0).double() - 5, dim=0)
    chain = analyze.layers(visual)
    inputs = dict(
        zip(chain, list(itertools.accumulate(chain.values(), lambda a, f: f(a).detach(), initial=x))[1:], strict=True)
    )

    def integrated(a, measure):
        points = [((1 - j / 4) * a).requires_grad_() for j in range(4)]
        gradient = sum(torch.autograd.grad(measure(point), point)[0] for point in points) / 4
        return analyze.by_channel(-a * gradient).sum(2).mean(0)

    nodes, edges = {}, {}
    for depth, name in enumerate(chain, 1):
        rest = list(chain.values())[depth:]
        nodes[name] = integrated(
            inputs[name], lambda a, r=rest: F.cosine_similarity(analyze.through(r, a), target[None]).sum()
        )
    kept = analyze.kept_channels(nodes)
    for before, after in itertools.pairwise(chain):
        rows = [
            integrated(inputs[before], lambda a, n=after, d=d: (chain[n](a) - inputs[n])[:, d].square().mean())
            for d in kept[after]
        ]
        edges[f"{before}->{after}"] = torch.stack(rows)[:, kept[before]]

    state = copy.deepcopy(visual.train().state_dict())
    for batch_size in (2, 16):
        assert_close(analyze.node_effects(visual, x, target, 4, batch_size), nodes)
        assert_close(analyze.edge_effects(visual, x, kept, 4, batch_size), edges)
    assert_identical(visual.state_dict(), state)
    assert all(m.training for m in visual.modules()) and all(
        p.requires_grad and p.grad is None for p in visual.parameters()
    )


def test_faithfulness_by_hand():
    visual, x, target = tower("resnet"), images(), F.normalize(torch.ones(12).double(), dim=0)
    kept = analyze.kept_channels(analyze.node_effects(visual, x, target, 2))
    whole, only_kept, _ = analyze.faithfulness(visual, x, target, kept, batch_size=2)[-1]
    mask = torch.zeros(12).index_fill(0, kept["attnpool"], 1)
    for found, features in ((whole, visual(x)), (only_kept, visual(x) * mask)):
        assert found == pytest.approx(F.cosine_similarity(features, target[None]).mean().item(), abs=1e-6)


def test_references_use_disjoint_equal_halves_and_mismatched_classes(work):
    data = common.Domains(work)
    cells = analyze.test_cells(data, range(8))
    for domain, label in itertools.product(data.domains, range(8)):
        whole, one, two = (set(cells[domain, label, part]) for part in ("all", "half 1", "half 2"))
        assert len(one) == len(two) == 1 and not one & two and one | two <= whole

    def agreement(a, b):
        return {name: float(x == y) for name, x, y in zip(("domain", "class", "part"), a, b, strict=True)}

    pair = analyze.compare(analyze.class_by_class(agreement), cells, data)[0]
    assert [[*pair[kind].values()] for kind in ("score", "within", "across", "floor")] == [
        [0, 1, 1],
        [1, 1, 0],
        [0, 1, 0],
        [0, 0, 1],
    ]


# ---- The command


def numbers(content):
    if isinstance(content, dict | list):
        return [n for item in (content.values() if isinstance(content, dict) else content) for n in numbers(item)]
    return [content] if isinstance(content, float) else []


@pytest.mark.parametrize("analysis", QUICK)
def test_results_do_not_depend_on_the_batch_size_and_the_model_stays(analysis, work, run):
    results, before = [], (run / "model.pt").read_bytes()
    for batch_size in (5, 64):
        shutil.rmtree(run / "analysis", ignore_errors=True)
        stage(5, analysis, run, *QUICK[analysis], "--batch-size", batch_size, "--work", work)
        results.append(numbers(read(run / "analysis" / f"{analysis}.json")))
    assert len(results[0]) > 20 and results[0] == pytest.approx(results[1], abs=2e-3, rel=2e-3)  # some are counts
    assert (run / "model.pt").read_bytes() == before


def test_cka_of_a_run_equals_cka_of_hooked_activations(work, run):
    stage(5, "cka", run, "--work", work)
    data, model, outputs = common.Domains(work), common.load_model(Run(run, read(run / "config.json")), "cpu"), []
    model.visual.layer2.register_forward_hook(lambda _, __, output: outputs.append(output.mean((0, 2, 3))))
    for domain, label in itertools.product(("cartoon", "photo"), np.flatnonzero(data.held_out)):
        rows = [row for row in data.rows(domain, train=False) if data.label[row] == label]
        preprocess = model.visual.preprocess_cfg
        model.visual(loading.to_device(loading.EvalImages(data, preprocess)[rows], "cpu", preprocess))
    pair = read(run / "analysis" / "cka.json")["pairs"][0]
    assert (pair["domains"], pair["group"]) == (["cartoon", "photo"], "held_out")
    assert pair["score"]["rbf/resblock2"] == pytest.approx(analyze.cka(*torch.stack(outputs).chunk(2), "rbf"), abs=1e-4)


def test_circuits_are_shared_out_and_continued(work, run, monkeypatch):
    command = [5, "circuits", run, *QUICK["circuits"], "--work", work]
    assert on_ranks(2, stage, *command) == [0, 0]
    expected, done, find = read(run / "analysis" / "circuits.json"), [], analyze.find_circuit
    next(run.glob("analysis/circuits-*/2-*-all.pt")).unlink()
    monkeypatch.setattr(analyze, "find_circuit", lambda *a, **k: done.append(1) or find(*a, **k))
    stage(*command)
    assert len(done) == 1 and read(run / "analysis" / "circuits.json") == expected


def test_an_outside_vit_gets_all_four_and_a_report(work):
    torch.save(common.create_model("ViT-tiny").state_dict(), work / "vit.pt")
    words = write(work / "words.txt", "\ufeffalpha\r\n\r\n$x$\r\n")
    for analysis, flags in QUICK.items():
        stage(
            5,
            analysis,
            "--model",
            "ViT-tiny",
            "--pretrained",
            work / "vit.pt",
            *flags,
            "--vocabulary",
            words,
            "--work",
            work,
        )
    folder = work / "runs" / "outside_ViT-tiny_vit" / "analysis"
    assert read(folder / "cka.json")["layers"] == ["block1", "block2", "block3", "head"]
    assert {*read(folder / "sae.json")["names"]} == {"alpha", "$x$"}
    stage(6, "--work", work)
    kinds = {path.name.split("-")[0] for path in work.glob("report/figures/*outside*.png")}
    assert kinds == {"embeddings", "similarities", "linear", "nodes", "faithfulness", "circuit"}


def test_umap(work, run):
    pytest.importorskip("umap")
    stage(5, "embeddings", run, "--projection", "umap", "--work", work)
    maps = read(run / "analysis" / "embeddings.json")["maps"]
    assert [(m["without"], np.shape(m["points"])) for m in maps] == [(None, (72, 2)), ("sketch", (48, 2))]


def test_undefined_scores_and_unsupported_towers_are_said_plainly(world, tmp_path, capsys):
    stage(1, *domains_args(world / "tree", tmp_path), "--held-out", "star,crown")
    stage(2, "--domains", "all", "--test-domain", "sketch", "--work", tmp_path)
    for model in ("RN-tiny", "Swin-micro"):
        stage(
            3, *TRAIN, "--base", "none", "--epochs", 1, "--model", model, "--work", tmp_path, "--out", tmp_path / model
        )
    stage(5, "cka", tmp_path / "RN-tiny", "--work", tmp_path)
    assert "CKA needs at least four classes" in capsys.readouterr().err
    pair = read(tmp_path / "RN-tiny" / "analysis" / "cka.json")["pairs"][0]
    assert pair["group"] == "held_out" and {*pair["score"].values()} == {None}
    for analysis in ("cka", "circuits"):
        assert "ResNet and ViT towers" in refused(5, analysis, tmp_path / "Swin-micro", "--work", tmp_path)
    assert "unknown class 'cat'" in refused(5, "circuits", tmp_path / "RN-tiny", "--classes", "cat", "--work", tmp_path)
