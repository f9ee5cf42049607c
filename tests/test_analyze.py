import copy
import itertools
import shutil
import types

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from code_edits import edited
from helpers import (
    STAGES,
    TINY,
    TRAIN,
    assert_identical,
    domains_args,
    on_ranks,
    read,
    reference,
    refused,
    stage,
    write,
)
from open_clip.modified_resnet import ModifiedResNet
from open_clip.transformer import VisionTransformer
from safetensors.torch import load_file
from scipy import stats
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.metrics import balanced_accuracy_score
from torch.testing import assert_close

import common
import explore
from clipstudy import cli, loading, towers
from clipstudy.run_folder import Run

analyze = STAGES[5]
QUICK = {
    "embeddings": ["--projection", "pca"],
    "sae": ["--epochs", 300, "--sae-batch", 256],
    "cka": [],
    "circuits": ["--steps", 2, "--classes", "star,crown", "--images", 2],
    "probes": [],
    "intervention": ["--layers", "act3,resblock2,attnpool"],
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
    visual, x = tower("resnet"), images()
    classes = F.normalize(torch.randn(5, 12).double(), dim=1)
    kept = analyze.kept_channels(analyze.node_effects(visual, x, classes[0], 2))
    found = analyze.faithfulness(visual, x, classes, kept, batch_size=2)
    mask = torch.zeros(12).index_fill(0, kept["attnpool"], 1)
    whole, only_kept, _, _ = found[-1]
    _, _, _, empty = found[-2]
    without_last_block = visual.attnpool(torch.zeros(1, 128, 1, 1).double())
    for cosines, features in ((whole, visual(x)), (only_kept, visual(x) * mask), (empty, without_last_block)):
        assert_close(cosines, F.cosine_similarity(features[:, None], classes[None], dim=2).mean(0))


@pytest.mark.parametrize("kind", ["resnet", "vit", "Conv-tiny"])
def test_an_edit_inside_the_tower_equals_an_edit_between_its_layers(kind):
    visual = common.create_model(kind).visual.double().eval() if kind == "Conv-tiny" else tower(kind)
    chain, plain = list(towers.layers(visual).values()), visual(images())

    def edit(x):
        return x + torch.linspace(0, 1, x.shape[1]).view(-1, *[1] * (x.ndim - 2))

    for depth, name in enumerate(towers.layers(visual), 1):
        with towers.editing(visual, name, edit):
            found = visual(images())
        assert_close(found, towers.through([*chain[:depth], edit, *chain[depth:]], images()))
        assert not torch.allclose(found, plain)
    assert_close(visual(images()), plain)


def test_a_probe_is_scikit_learns_discriminant_analysis():
    rng = np.random.default_rng(0)
    labels = np.repeat([1, 4, 5, 9], 50)
    x = (rng.normal(size=(200, 6)) + np.eye(10)[labels] @ rng.normal(size=(10, 6))) @ rng.normal(size=(6, 6))
    new = rng.normal(size=(300, 6)) * 3
    expected = LinearDiscriminantAnalysis().fit(x, labels).predict(new)
    assert (analyze.fit_probe(torch.tensor(x), torch.tensor(labels), 1e-9)(torch.tensor(new)).numpy() == expected).all()


def made_up_dataset(counts):
    """`counts` gives each domain's number of test images for each class."""
    cells = [(d, label) for d, sizes in enumerate(counts.values()) for label, n in enumerate(sizes) for _ in range(n)]
    domain, label = np.array(cells).T
    classes = [f"class {i}" for i in range(label.max() + 1)]
    data = types.SimpleNamespace(domains=list(counts), classes=classes, label=label, domain=domain)
    data.held_out = np.arange(len(classes)) < 3
    data.rows = lambda name, train: np.flatnonzero(domain == data.domains.index(name))
    return data


def test_references_use_disjoint_equal_halves_and_mismatched_classes():
    data = made_up_dataset({"a": [7] * 8, "b": [20] * 8})
    cells = analyze.test_cells(data, range(8))

    def agreement(x, y):
        assert set(data.label[cells[x]]) == {x.label}
        return {
            "same domain": x.domain == y.domain,
            "same class": x.label == y.label,
            "shared images": len(set(cells[x]) & set(cells[y])),
            "images": len(cells[x]) + len(cells[y]),
        }

    pair = analyze.compare(analyze.class_by_class(agreement), cells, data)[0]
    found = [list(pair[kind].values()) for kind in ("score", "within", "across", "floor")]
    assert found == [[0, 1, 0, 27], [1, 1, 0, 6], [0, 1, 0, 6], [0, 0, 0, 27]]


def test_a_pairs_numbers_depend_on_that_pair_alone():
    def pairs_of_b_and_c(counts):
        data = made_up_dataset(counts)
        cells = analyze.test_cells(data, range(len(data.classes)))

        def measure(x, y):  # any change in the images or in the pairing of classes changes it
            places = [cells[cell] - data.rows(cell.domain, False)[0] for cell in (x, y)]
            return {"value": float(np.sqrt(places[0]).sum() * np.sqrt(places[1]).sum())}

        pairs = analyze.compare(analyze.class_by_class(measure), cells, data)
        return [pair for pair in pairs if pair["domains"] == ["b", "c"]]

    alone = {"b": [10] * 9, "c": [13] * 9}
    assert pairs_of_b_and_c({"a": [2] * 12} | alone) == pairs_of_b_and_c(alone) != []


def test_the_cyclic_floor_is_the_mean_over_all_mismatches():
    data = made_up_dataset({"a": [1] * 9, "b": [1] * 9})
    table = np.random.default_rng(0).random((9, 9))
    measure = analyze.class_by_class(lambda x, y: {"value": table[x.label, y.label]})
    held_out, _, every = analyze.compare(measure, analyze.test_cells(data, range(9)), data, ["cyclic_floor"])
    assert every["cyclic_floor"]["value"] == pytest.approx(table[~np.eye(9, dtype=bool)].mean())
    assert held_out["cyclic_floor"]["value"] == pytest.approx(table[:3, :3][~np.eye(3, dtype=bool)].mean())


def test_a_domain_that_uses_one_classs_features_for_all_is_exactly_at_the_floor():
    data = made_up_dataset({"a": [1] * 9, "b": [1] * 9})
    top = [np.random.default_rng(label).permutation(40)[:20].tolist() for label in range(9)]
    measure = analyze.class_by_class(lambda x, y: {"sharing": analyze.ranking_overlap(top[0], top[y.label])})
    pair = analyze.compare(measure, analyze.test_cells(data, range(9)), data, ["score", "cyclic_floor"])[0]
    assert pair["score"] == pytest.approx(pair["cyclic_floor"]) and pair["score"]["sharing"] > 1 / 3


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
    assert len(results[0]) > 8 and results[0] == pytest.approx(results[1], abs=2e-3, rel=2e-3)  # some are counts
    assert (run / "model.pt").read_bytes() == before


def test_cka_of_a_run_equals_cka_of_hooked_activations(work, run):
    stage(5, "cka", run, "--work", work)
    data, model, outputs = common.Domains(work), common.load_model(Run(run, read(run / "config.json")), "cpu"), []
    model.visual.layer2.register_forward_hook(lambda _, __, output: outputs.append(output.mean((0, 2, 3))))
    for domain, label in itertools.product(("cartoon", "photo"), range(8)):
        rows = [row for row in data.rows(domain, train=False) if data.label[row] == label]
        preprocess = model.visual.preprocess_cfg
        model.visual(loading.to_device(loading.EvalImages(data, preprocess)[rows], "cpu", preprocess))
    pair = read(run / "analysis" / "cka.json")["pairs"][2]
    assert (pair["domains"], pair["group"]) == (["cartoon", "photo"], "all")
    assert pair["score"]["rbf/resblock2"] == pytest.approx(analyze.cka(*torch.stack(outputs).chunk(2), "rbf"), abs=1e-4)


def test_circuits_are_shared_out_and_continued(work, run, monkeypatch):
    command = [5, "circuits", run, *QUICK["circuits"], "--work", work]
    assert on_ranks(2, stage, *command) == [0, 0]
    expected, done, find = read(run / "analysis" / "circuits.json"), [], analyze.find_circuit
    next(run.glob("analysis/circuits-*/2-*-all.pt")).unlink()
    monkeypatch.setattr(analyze, "find_circuit", lambda *a, **k: done.append(1) or find(*a, **k))
    stage(*command)
    assert len(done) == 1 and read(run / "analysis" / "circuits.json") == expected


def test_one_command_gives_a_vit_from_elsewhere_every_analysis_and_a_report(work, monkeypatch):
    torch.save(common.create_model("ViT-tiny").state_dict(), work / "vit.pt")
    words = write(work / "words.txt", "\ufeffalpha\r\n\r\n$x$\r\n")
    flags = ["--model", "ViT-tiny", "--pretrained", work / "vit.pt", "--vocabulary", words, "--work", work]
    monkeypatch.setattr(analyze, "AFFORDABLE", 1)
    monkeypatch.setattr(analyze, "FEWEST_EDITED_LAYERS", 2)
    stage(5, "all", *flags, "--projection", "pca", "--epochs", 300, "--test-domain", "sketch")
    folder = work / "runs" / "outside_ViT-tiny_vit" / "analysis"
    together = {name: read(folder / f"{name}.json") for name in analyze.ANALYSES}
    assert together["cka"]["layers"] == ["block1", "block2", "block3", "head"]
    assert {*together["sae"]["names"]} == {"alpha", "$x$"}
    assert {number["group"] for name in ("probes", "intervention") for number in together[name]["numbers"]} == {"all"}
    assert together["intervention"]["layers"] == ["block2", "head"]
    assert together["circuits"]["settings"] == {"images": 2, "steps": 2, "fp64": False}
    assert together["circuits"]["classes"] == ["anchor", "crown", "music note", "star"]

    for name in ("cka", "probes"):  # alone, they share no activations
        stage(5, name, *flags, "--test-domain", "sketch")
        assert numbers(read(folder / f"{name}.json")) == pytest.approx(numbers(together[name]), abs=1e-4)
    stage(6, "--work", work)
    kinds = {path.name.split("-")[0] for path in work.glob("report/figures/*outside*.png")}
    assert kinds >= {"embeddings", "sharing", "cka", "faithfulness", "circuit", "probes", "intervention"}


def test_a_large_model_from_elsewhere_takes_samples_and_sees_no_image_twice(work, monkeypatch):
    torch.save(common.create_model("ViT-tiny").state_dict(), work / "vit.pt")
    flags = ["--model", "ViT-tiny", "--pretrained", work / "vit.pt", "--test-domain", "sketch", "--work", work]
    for name, value in {"LARGE_TOWER": 1, "FEWEST_IN_A_SAMPLE": 1, "TRAINING_SAMPLE": 48, "EDITED_SAMPLE": 8}.items():
        monkeypatch.setattr(analyze, name, value)
    monkeypatch.setattr(analyze, "OFFSET_IMAGES", 1)
    loaded, load = [], analyze.OpenModel.images
    monkeypatch.setattr(analyze.OpenModel, "images", lambda self, rows: loaded.append(rows) or load(self, rows))
    data = common.Domains(work)

    stage(5, "sae,probes,intervention", *flags, "--epochs", 1)
    *read_once, edited_rows = loaded
    rows = np.concatenate(read_once)
    assert len(set(rows)) == len(rows) and data.train[rows].sum() == 48
    assert sorted(data.label[edited_rows]) == list(range(8))

    stage(5, "sae,intervention", *flags, "--epochs", 1, "--all-images")
    assert read(work / "runs/outside_ViT-tiny_vit/analysis/sae.json")["settings"]["images"] == data.train.sum()
    assert loaded[-1].tolist() == data.rows("sketch", train=False).tolist()


def test_umap(work, run, monkeypatch):
    monkeypatch.setenv("NUMBA_DISABLE_JIT", "1")  # compiling takes minutes, and these few points do not need it
    pytest.importorskip("umap")
    stage(5, "embeddings", run, "--projection", "umap", "--work", work)
    maps = read(run / "analysis" / "embeddings.json")["maps"]
    assert [(m["without"], np.shape(m["points"])) for m in maps] == [(None, (72, 2)), ("sketch", (48, 2))]


def test_cka_is_undefined_below_six_classes_and_says_why(work, run, capsys):
    for classes, is_defined in (
        ("anchor,crown,flower,heart,moon", False),
        ("anchor,crown,flower,heart,moon,star", True),
    ):
        stage(5, "cka", run, "--classes", classes, "--work", work)
        found = read(run / "analysis" / "cka.json")
        for pairs in (found["pairs"], found["untrained_pairs"]):
            assert {value is not None for value in pairs[2]["score"].values()} == {is_defined}
        assert "at least 6 classes" in found["notes"][0] and "at least 6 classes" in capsys.readouterr().err


def test_unsupported_towers_and_unknown_names_are_refused(work, run):
    stage(3, *TRAIN, "--epochs", 1, "--model", "Swin-micro", "--work", work, "--out", work / "swin")
    for analysis in ("cka", "circuits"):
        assert "ResNet and ViT towers" in refused(5, analysis, work / "swin", "--work", work)
    assert "unknown class 'cat'" in refused(5, "circuits", run, "--classes", "cat", "--work", work)
    assert "unknown layer 'x'" in refused(5, "all", run, "--layers", "x", "--work", work)
    assert "unknown analysis 'ckaa'" in refused(5, "ckaa", run, "--work", work)


def test_the_untrained_tower_is_seeded_and_shared_between_runs(work, run, monkeypatch):
    stage(5, "cka", run, "--work", work)
    found = read(run / "analysis/cka.json")
    torch.manual_seed(0)
    torch.save(common.create_model("RN-tiny").state_dict(), run / "model.pt")
    towers_used, cell_means = [], analyze.cell_means
    monkeypatch.setattr(analyze, "cell_means", lambda *inputs: towers_used.append(1) or cell_means(*inputs))
    stage(5, "cka", run, "--work", work)
    assert len(towers_used) == 1
    assert found["untrained_pairs"][2]["score"] == pytest.approx(read(run / "analysis/cka.json")["pairs"][2]["score"])
    assert found["untrained_pairs"][2]["score"] != found["pairs"][2]["score"]


@pytest.mark.parametrize(
    ("flags", "cause"), [(["--l1", 1, "--epochs", 200], "is dead"), (["--epochs", 1], "explains only")]
)
def test_an_autoencoder_that_failed_gives_no_sharing_score(flags, cause, work, run, capsys):
    stage(5, "sae", run, *flags, "--work", work)
    found = read(run / "analysis/sae.json")
    assert found["pairs"] == [] and cause in found["failure"] and cause in capsys.readouterr().err


def test_the_default_autoencoder_works_and_another_l1_embeds_nothing_again(work, run, monkeypatch):
    stage(5, "sae", run, "--work", work)
    found = read(run / "analysis/sae.json")
    assert found["failure"] is None and found["explained_variance"] > 0.8 and found["active_per_image"] < 64
    assert found["pairs"][0]["cyclic_floor"] == found["pairs"][0]["floor"]  # four classes have only three mismatches
    monkeypatch.setattr(loading, "load_images", None)
    stage(5, "sae", run, "--l1", 1e-3, "--epochs", 1, "--work", work)
    stage(5, "embeddings", run, "--projection", "pca", "--work", work)


def test_a_pretrained_models_features_are_named_from_whole_words():
    run = Run(None, {"pretrained": "openai", "args": {"model": "ViT-B-32"}})
    words = analyze.vocabulary(types.SimpleNamespace(run=run), None)
    assert len(words) > 20_000 and {"tractor", "doodle"} <= set(words) and all(word.isalpha() for word in words)


def test_only_what_an_edit_reaches_is_made_again_and_superseded_files_are_deleted(work, run):
    commands = {"sae": ["--epochs", 1], "circuits": ["--steps", 2, "--classes", "star", "--images", 1], "cka": []}

    def outdated(*more):
        flags = {name: [name, run, *commands[name], *more, "--work", work] for name in commands}
        return {name for name in commands if not analyze.is_done(analyze.parse_args(list(map(str, flags[name]))))}

    def working_files(*names):
        for name in names:
            stage(5, name, run, *commands[name], "--work", work)
        return {path.name for path in run.glob("analysis/[!.]*-*")}

    before = working_files(*commands)
    assert outdated() == set() and outdated("--l1", 1) == {"sae"} and outdated("--fp64") == {"circuits"}
    with edited("05_analyze.py", "Find one cell's circuit.", "Other words."):
        assert outdated() == set()
    with edited("clipstudy/loading.py", "self.manifest.image(row)", "ImageOps.invert(self.manifest.image(row))"):
        assert outdated() == set(commands)
    with edited("05_analyze.py", "TOP_PER_IMAGE = 20", "TOP_PER_IMAGE = 10"):
        assert outdated() == {"sae"} and working_files("sae") == before
    working_files("sae")
    with edited("05_analyze.py", "EDGES_PER_NODE = 3", "EDGES_PER_NODE = 2"):
        assert outdated() == {"circuits"}
        after = working_files("circuits", "sae")
        assert len(after) == len(before) == 3 and [name[:8] for name in after - before] == ["circuits"]
        commands["circuits"] += ["--steps", 3]
        assert len(working_files("circuits") - after) == 1 and working_files() > after  # other flags' files stay
    with edited("clipstudy/open_model.py", "F.normalize(torch.cat(outputs), dim=-1)", "torch.cat(outputs)"):
        assert len(working_files("sae")) == 4 and not working_files() & before


def test_a_test_domain_without_the_held_out_classes_stops_neither_stage(world, tmp_path):
    tree = shutil.copytree(world / "tree", tmp_path / "tree")
    for name in ("star", "crown"):
        shutil.rmtree(tree / "sketch" / name)
    stage(1, *domains_args(tree, tmp_path), "--held-out", "star,crown")
    stage(2, "--domains", "photo", "--work", tmp_path)
    stage(3, "--base", "none", "--domains", "photo", *TINY, "--epochs", 1, "--work", tmp_path, "--out", tmp_path / "r")
    stage(4, tmp_path / "r", "--final-only", "--work", tmp_path)
    assert read(tmp_path / "r/eval.json")["domains"]["sketch"]["held_out"] is None

    flags = ["--classes", "held-out", "--steps", 2, "--images", 2, "--projection", "pca", "--epochs", 300]
    stage(5, "all", tmp_path / "r", "--test-domain", "sketch", *flags, "--layers", "attnpool", "--work", tmp_path)
    found = {name: read(tmp_path / "r/analysis" / f"{name}.json") for name in analyze.ANALYSES}
    assert found["probes"]["numbers"] == [] and {n["group"] for n in found["intervention"]["numbers"]} == {"seen"}
    scored = [pair["domains"] for pair in found["circuits"]["pairs"] if pair["group"] == "held_out" and pair["score"]]
    assert scored == [["cartoon", "photo"]]

    stage(5, "probes", tmp_path / "r", "--work", tmp_path)  # a natural-only run serves for each domain that it can
    assert {number["domain"] for number in read(tmp_path / "r/analysis/probes.json")["numbers"]} == {"cartoon"}


# ---- Probes, the intervention and explore.py


def stored_numbers(run, name):
    return {(n["metric"], n["group"], n["detail"]): n["value"] for n in read(run / f"analysis/{name}.json")["numbers"]}


@pytest.mark.filterwarnings("ignore:y_pred contains classes")
def test_probes_are_fitted_on_other_domains_and_tested_on_the_withheld_cells(work, run):
    stage(5, "probes", run, "--work", work)
    model = explore.open_run(work, run)
    data, withheld = model.data, model.data.held_out_rows("sketch")
    others = np.flatnonzero(data.train & (data.domain != data.domains.index("sketch")))
    fitted, tested = (model.activations("resblock1", rows).mean((2, 3)) for rows in (others, withheld))
    predicted = analyze.fit_probe(fitted, torch.tensor(data.label[others]))(tested)
    expected = balanced_accuracy_score(data.label[withheld], predicted)
    assert stored_numbers(run, "probes")["top1", "held_out", "resblock1"] == pytest.approx(expected)


def test_a_copy_of_a_withheld_image_is_not_fitted_on(world, tmp_path):
    tree = shutil.copytree(world / "tree", tmp_path / "tree")
    for path in tree.glob("sketch/star/*"):
        shutil.copy(path, tree / "cartoon/moon" / f"copy{path.name}")
    stage(1, *domains_args(tree, tmp_path))
    data = common.Domains(tmp_path)
    paths = [data[row]["path"] for row in analyze.clean_training_rows(data)]
    assert "cartoon/moon" in str(paths) and "copy" not in str(paths)


def test_the_intervention_subtracts_an_offset_that_no_scored_image_enters(work, run, monkeypatch):
    stage(4, run, "--final-only", "--work", work)
    vectors, subtracting = [], analyze.subtracting
    monkeypatch.setattr(analyze, "subtracting", lambda vector: vectors.append(vector) or subtracting(vector))
    stage(5, "intervention", run, "--layers", "resblock2", "--work", work)
    found, scores = stored_numbers(run, "intervention"), read(run / "eval.json")["domains"]["sketch"]
    assert found["before", "held_out", "resblock2"] == scores["held_out_whole"]["balanced_top1"]
    assert found["before", "seen", "resblock2"] == scores["seen"]["balanced_top1"]
    assert found["ausuc_before", "all", "resblock2"] == pytest.approx(scores["ausuc"])

    model = explore.open_run(work, run)
    means = [model.activations("resblock2", model.rows(d, "seen", "train")).mean((0, 2, 3)) for d in model.data.domains]
    offset, control = vectors
    assert_close(offset, means[2] - (means[0] + means[1]) / 2)
    assert control.norm() == pytest.approx(offset.norm()) and abs(F.cosine_similarity(control, offset, dim=0)) < 0.5
    for kind, vector in (("edited", offset), ("control", control)):
        scored = model.score("sketch", "resblock2", lambda x, v=vector: x - v[:, None, None])
        assert (found[kind, "seen", "resblock2"], found[f"ausuc_{kind}", "all", "resblock2"]) == scored[1:3]


def test_a_model_opens_by_its_setup_and_says_what_is_wrong(work, run, caplog):
    stage(4, run, "--final-only", "--work", work)
    caplog.set_level("WARNING", "open_clip")
    model = explore.open_model(work, "cg-high", "sketch")
    assert model.run.folder == run and "randomly" not in caplog.text
    always_one_class = model.score("sketch", "attnpool", torch.ones_like)
    assert sorted([always_one_class.held_out, always_one_class.seen]) == [0, 1 / 4]
    mistakes = {
        "Its runs are: fold 0, seed 0": lambda: explore.open_model(work, "CG high", "sketch", fold=1),
        "choose from: act1": lambda: model.activations("block1", model.rows("photo")),
        "must keep the shape": lambda: model.score("sketch", "act1", lambda x: x.mean(0)),
        "in the list twice": lambda: explore.difference([always_one_class] * 3, [always_one_class] * 3),
    }
    for message, mistake in mistakes.items():
        with pytest.raises(cli.UserError, match=message):
            mistake()


def test_a_difference_has_students_interval_over_folds():
    rng, labels = np.random.default_rng(0), np.repeat([0, 1, 2], [10, 30, 20])

    def scored(fold, accuracy):
        predicted = np.where(rng.random(60) < accuracy, labels, 9)
        held_out = np.mean([np.mean(predicted[labels == label] == label) for label in (0, 1)])
        return explore.Scored(held_out, 0, 0, 0, "sketch", fold, fold, np.arange(60), labels, predicted, labels < 2)

    after, before = ([scored(fold, accuracy) for fold in range(5)] for accuracy in (0.7, 0.4))
    expected = stats.ttest_rel(*([100 * each.held_out for each in side] for side in (after, before)))
    assert explore.difference(after, before)[1:] == pytest.approx(tuple(expected.confidence_interval()))
