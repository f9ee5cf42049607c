"""Every fast path of the model and the training step, against stock open_clip or the plain computation."""

import copy
import functools
import io
import math
import random

import numpy as np
import open_clip
import pytest
import torch
import torch.nn.functional as F
from helpers import ALL_PROMPTS, STAGES, assert_identical, encoded, on_ranks, picture, stage, write
from open_clip.loss import ClipLoss, SigLipLoss
from PIL import Image
from torch.testing import assert_close
from torchvision import transforms

import common
from clipstudy import memory, parallel
from clipstudy.manifests import Manifest

train = STAGES[3]
CPU = torch.device("cpu")
WORDS = ["a", "photo", "of", "the", "dog", "sketch", "🐱", "antidisestablishment", ",", "3"]


def captions(n, seed=0):
    rng = random.Random(seed)
    texts = [" ".join(rng.choices(WORDS[: rng.choice([2, 10])], k=rng.randrange(9))) for _ in range(n - 2)]
    return [*texts, texts[0], "word " * 300]


def batch(n, size=32, objective="clip"):
    images = torch.randint(256, (n, size, size, 3), dtype=torch.uint8, generator=torch.Generator().manual_seed(1))
    if objective == "supervised":
        return train.Batch(images, labels=torch.arange(n) % 5)
    return train.Batch(images, open_clip.tokenize(captions(n)))


def trainer(model="RN-tiny", objective="clip", n=8, micro=8, recompute="never", *more, steps=2000):
    flags = f"--model {model} --objective {objective} --batch-size {n} --micro-batch {micro} --recompute {recompute}"
    args = train.parse_args(["--base", "none", "--precision", "fp32", *flags.split(), *more])
    train.resolve_settings(args, None, CPU)
    return train.Trainer(train.starting_model(args, 5), args, CPU, steps)


def gradients(trainer, data):
    micro = trainer.objective.args.micro_batch
    mine = torch.arange(len(data.images)).chunk(parallel.world_size())[parallel.rank()].split(micro)
    loss = trainer.backward([train.Batch(*(x if x is None else x[rows] for x in data)) for rows in mine], step=3)
    return loss, {name: p.grad for name, p in trainer.objective.named_parameters()}


def assert_near(found, expected, tolerance=1e-5):
    """Within `tolerance`, or that share of a tensor's largest value where this is above one."""
    assert found.keys() == expected.keys()
    for key, value in expected.items():
        assert (found[key] - value).abs().max() <= tolerance * max(1, value.abs().max()), key


def normalised(images):
    return transforms.Normalize(open_clip.OPENAI_DATASET_MEAN, open_clip.OPENAI_DATASET_STD)(
        images.permute(0, 3, 1, 2) / 255
    )


def wake_residual_branches(model):
    """open_clip starts each ResNet block as the identity, which would hide its convolutions from a test."""
    for name, parameter in model.named_parameters():
        if name.endswith("bn3.weight"):
            parameter.data.fill_(0.3)
    return model


@pytest.mark.parametrize(("name", "objective"), [("RN-tiny", "clip"), ("ViT-tiny", "clip"), ("RN-tiny", "siglip")])
def test_features_loss_and_gradients_equal_open_clip(name, objective):
    ours, (images, tokens, *_) = trainer(name, objective, 16, 16), batch(16)
    torch.manual_seed(0)
    options = {"init_logit_scale": math.log(10), "init_logit_bias": -10} if objective == "siglip" else {}
    stock = open_clip.create_model(name, **options).train()
    assert_identical(ours.model.state_dict(), stock.state_dict())
    for model in (ours.model, stock):
        wake_residual_branches(model)

    pixels = normalised(images)
    image_features, text_features = (
        stock.encode_image(pixels, normalize=True),
        stock.encode_text(tokens, normalize=True),
    )
    criterion = SigLipLoss() if objective == "siglip" else ClipLoss()
    expected = criterion(image_features, text_features, stock.logit_scale.exp(), stock.logit_bias)
    expected.backward()

    loss, found = gradients(ours, batch(16))
    assert_close(loss, expected.detach(), atol=1e-5, rtol=0)
    assert_near(found, {f"model.{key}": p.grad for key, p in stock.named_parameters()})
    assert_near(dict(ours.model.visual.named_buffers()), dict(stock.visual.named_buffers()))
    assert_close(common.encode_text(ours.model, tokens), text_features, atol=1e-5, rtol=0)
    assert_close(ours.objective.image_side(batch(16), text_features, 0)[0], image_features, atol=1e-5, rtol=0)


@pytest.mark.parametrize("seed", range(5))
def test_shared_prefixes_equal_padded_captions_in_a_deeper_text_tower(seed):
    torch.manual_seed(seed)
    config = common.MODEL_CONFIGS["ViT-tiny"] | {"text_cfg": common.TINY_TEXT | {"layers": 3}}
    model, tokens = open_clip.CLIP(**config), open_clip.tokenize(captions(12, seed)[: 12 - seed])
    direction, results = torch.randn(len(tokens), 64), []
    for features in (common.encode_text(model, tokens), model.encode_text(tokens, normalize=True)):
        model.zero_grad()
        (features * direction).sum().backward()
        results.append({"": features} | {k: p.grad for k, p in model.named_parameters() if p.grad is not None})
    assert_near(*results)


def test_micro_batches_equal_a_whole_batch_without_batchnorm():
    whole, parts = (gradients(trainer("ViT-tiny", n=16, micro=micro), batch(16)) for micro in (16, 4))
    assert_close(parts[0], whole[0])
    assert_near(parts[1], whole[1])


CASES = [("RN-tiny", "clip"), ("Swin-micro", "siglip"), ("ViT-tiny", "blip"), ("RN-tiny", "supervised")]


@pytest.mark.parametrize("recompute", ["micro-batches", "blocks"])
@pytest.mark.parametrize(("name", "objective"), CASES)
def test_recomputing_equals_keeping(name, objective, recompute):
    kept, again = (trainer(name, objective, 12, 4, mode) for mode in ("never", recompute))
    expected, found = (gradients(t, batch(12, objective=objective))[1] for t in (kept, again))
    assert_identical(found, expected)  # so a resume may change --recompute
    assert_identical(dict(again.model.named_buffers()), dict(kept.model.named_buffers()))


@pytest.mark.parametrize(("name", "objective"), CASES)
def test_two_processes_equal_one(name, objective, tmp_path):
    def compute():
        return gradients(trainer(name, objective, 16, 4, "micro-batches"), batch(16, objective=objective))[1]

    def rank():
        common.launch()
        torch.save(compute(), tmp_path / f"{parallel.rank()}.pt")

    assert on_ranks(2, rank) == [0, 0]
    expected = compute()
    for i in range(2):
        assert_near(torch.load(tmp_path / f"{i}.pt"), expected)


def test_compiling_equals_not_compiling(monkeypatch):
    """The traced graphs, under recomputation. Generating their C++ would take minutes."""
    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend="aot_eager"))
    plain, compiled = (trainer("RN-tiny", "clip", 8, 4, "micro-batches", *flags) for flags in ([], ["--compile"]))
    assert_near(gradients(compiled, batch(8))[1], gradients(plain, batch(8))[1])
    assert_near(dict(compiled.model.visual.named_buffers()), dict(plain.model.visual.named_buffers()))


def test_compiling_reaches_blips_tower(monkeypatch):
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph.forward

    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend=backend))
    plain, compiled = (trainer("RN-tiny", "blip", 4, 4, "never", *flags) for flags in ([], ["--compile"]))
    assert_near(gradients(compiled, batch(4))[1], gradients(plain, batch(4))[1])
    assert any("conv2d" in graph.code for graph in graphs)


def naive_blip_losses(model, heads, grid, tokens, wrong_text, wrong_image):
    """One pair and one word at a time, on unpadded captions, so that no mask is needed for padding."""

    def states(image, words, causal):
        x = model.token_embedding(words) + model.positional_embedding[: len(words)]
        mask = torch.nn.Transformer.generate_square_subsequent_mask(len(words)) if causal else None
        for layer in heads.layers:
            x = layer(x, heads.project(grid[image]), tgt_mask=mask)
        return heads.norm(x)

    texts = [row[: row.argmax() + 1] for row in tokens]
    matching, captioning = [], []
    for i, text in enumerate(texts):
        for image, words, true in ((i, text, 1), (i, texts[wrong_text[i]], 0), (wrong_image[i], text, 0)):
            matching.append(-heads.match(states(image, words, False)[0]).log_softmax(0)[true])
        for length in range(1, len(text)):
            chances = (model.token_embedding.weight @ states(i, text[:length], True)[-1]).log_softmax(0)
            captioning.append(-0.9 * chances[text[length]] - 0.1 * chances.mean())
    return torch.stack(matching).mean() + torch.stack(captioning).mean()


def test_blips_matching_and_captioning_equal_a_naive_computation(monkeypatch):
    torch.manual_seed(0)
    config = common.MODEL_CONFIGS["ViT-tiny"] | {"text_cfg": common.TINY_TEXT | {"layers": 2}}
    model = open_clip.CLIP(**config)
    heads, grid = common.BlipHeads(model), torch.randn(4, 16, 64, requires_grad=True)
    tokens = open_clip.tokenize(["a dog", "a sketch of the tall tower", "", "a photo of a cat"])
    negatives = torch.tensor([1, 3, 0, 2]), torch.tensor([2, 2, 3, 1])
    monkeypatch.setattr(heads, "hard_negatives", lambda _: negatives)
    inputs, results = {"grid": grid, "words": model.token_embedding.weight} | dict(heads.named_parameters()), []
    for loss in (heads(model, grid, tokens, None), naive_blip_losses(model, heads, grid, tokens, *negatives)):
        results.append({"loss": loss} | dict(zip(inputs, torch.autograd.grad(loss, [*inputs.values()]), strict=True)))
    assert_near(*results)


def test_blips_negatives_are_drawn_by_similarity_and_are_never_the_true_pair():
    torch.manual_seed(0)
    similarity = 1.5 * torch.randn(4, 4)
    draws = torch.stack([torch.stack(common.BlipHeads.hard_negatives(similarity.clone())) for _ in range(4000)])
    for drawn, logits in zip(draws.unbind(1), (similarity, similarity.T), strict=True):
        weights, shares = logits.exp() * (1 - torch.eye(4)), F.one_hot(drawn, 4).float().mean(0)
        assert_close(shares, weights / weights.sum(1, keepdim=True), atol=0.03, rtol=0)
        assert not shares.diag().any()


def test_drop_path_changes_with_the_step_and_repeats_within_it():
    swin, data = trainer("Swin-micro", n=32, micro=32), [batch(32)]
    first, second, again = (swin.objective(data, step).item() for step in (0, 1, 0))
    assert first == again != second


def test_recomputation_follows_the_memory():
    """RN50, by the activations that autograd keeps. They are twice as large here as in mixed precision."""
    ours = trainer("RN50", "clip", 256, 128)
    image, text = memory.activation_bytes(ours.objective)
    assert 50e6 < image < 150e6 and 10e6 < text < 50e6
    choices = [memory.choose_recompute(ours.objective, gigabytes * 1e9) for gigabytes in (11, 24, 80)]
    assert choices == ["blocks", "micro-batches", "never"]


def test_optimizer_and_schedule_follow_open_clip():
    from open_clip_train.scheduler import cosine_lr

    ours = trainer()
    decay = {id(p): group["weight_decay"] for group in ours.optimizer.param_groups for p in group["params"]}
    by_name = {name: decay[id(p)] for name, p in ours.model.named_parameters()}
    assert by_name["positional_embedding"] == by_name["visual.attnpool.positional_embedding"] == 0.2
    assert by_name["visual.conv1.weight"] == 0.2
    assert by_name["logit_scale"] == by_name["visual.bn1.weight"] == by_name["ln_final.bias"] == 0
    schedule = cosine_lr(ours.optimizer, 1e-3, 500, 2000)
    for step in (0, 499, 500, 1234, 1999):
        assert ours.learning_rate(step) == pytest.approx(schedule(step))
    linear = trainer("RN-tiny", "clip", 8, 8, "never", "--schedule", "linear")
    assert [linear.learning_rate(step) for step in (249, 500, 1250)] == pytest.approx([5e-4, 1e-3, 5e-4])
    supervised = trainer(objective="supervised", steps=90)
    rates = [supervised.learning_rate(step) for step in (0, 29, 30, 50, 70)]
    assert rates == pytest.approx([0.01, 0.01, 1e-3, 1e-4, 1e-5])


def test_the_logit_scale_is_clamped():
    ours = trainer()
    ours.model.logit_scale.data.fill_(9)
    ours.step([batch(8)], 0, 1e-3)
    assert ours.model.logit_scale.exp().item() == pytest.approx(100)


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--base imagenet-captions", ("RN50", 32, 1024, 128, 1e-3, 500, 0.2, 0.999, 1e-8)),
        ("--base cc12m", ("RN50", 32, 2048, 128, 5e-4, 2000, 0.2, 0.999, 1e-8)),
        ("--base cc3m --model ViT-S-32 --batch-size 64", ("ViT-S-32", 32, 64, 64, 5e-4, 2000, 0.2, 0.98, 1e-6)),
        ("--base none --objective supervised", ("RN50", 90, 256, 64, 0.01, 0, 1e-4, 0.999, 1e-8)),
    ],
)
def test_the_defaults_are_the_papers(flags, expected):
    args = train.parse_args(flags.split())
    train.resolve_settings(args, None, CPU)
    keys = ("model", "epochs", "batch_size", "micro_batch", "lr", "warmup", "weight_decay", "beta2", "eps")
    assert tuple(getattr(args, key) for key in keys) == expected


def test_folded_batchnorm_equals_the_plain_tower():
    stock = wake_residual_branches(open_clip.create_model("RN-tiny")).visual
    pixels = normalised(batch(8)[0])
    stock(pixels)  # running statistics
    folded = common.for_inference(copy.deepcopy(stock.eval()))
    assert not any(isinstance(module, torch.nn.BatchNorm2d) for module in folded.modules())
    assert_close(folded(pixels), stock(pixels), atol=1e-5, rtol=1e-5)


def test_class_embeddings_equal_open_clips_classifier(monkeypatch):
    monkeypatch.setattr(common, "PROMPTS", ALL_PROMPTS)
    model, names = (
        common.create_model("RN-tiny").eval(),
        ["dog", "The Eiffel Tower", "t-shirt", "{}", *map(str, range(14))],
    )
    assert len(common.PROMPTS) == 86
    expected = open_clip.build_zero_shot_classifier(model, open_clip.tokenize, names, common.PROMPTS)
    assert_close(common.class_embeddings(model, "RN-tiny", names), expected.T, atol=1e-5, rtol=0)


@pytest.mark.parametrize("size", [(500, 375), (375, 500), (300, 300), (900, 100), (1, 1)])
def test_crops_are_distributed_as_torchvisions(size):
    torch.manual_seed(0)
    image, rng = torch.empty(3, size[1], size[0]), random.Random(0)
    theirs = np.array([transforms.RandomResizedCrop.get_params(image, (0.9, 1), (3 / 4, 4 / 3)) for _ in range(1000)])
    ours = np.array([train.crop_box(*size, 0.9, rng) for _ in range(1000)])[:, [1, 0, 3, 2]]
    assert np.abs(ours.mean(0) - theirs.mean(0)).max() < 2
    assert np.abs(ours.std(0) - theirs.std(0)).max() < 2


@pytest.mark.parametrize("kind", ["JPEG", "PNG"])
def test_training_pixels_equal_pillows_crop_and_resize(kind, tmp_path):
    image = Image.open(io.BytesIO(picture(0))).resize((500, 375), Image.Resampling.NEAREST)
    path = write(tmp_path / "a.jpg", encoded(image, kind))
    stage(
        1, "base", "--name", "b", "--source", write(tmp_path / "t.tsv", "filepath\ttitle\na.jpg\tx"), "--work", tmp_path
    )
    args = train.parse_args(["--base", "b", "--seed", "4"])
    images, *_ = train.Samples({Manifest(tmp_path, "base-b"): range(1)}, args, {"size": 224})[2, [0]]
    left, top, w, h = train.crop_box(500, 375, 0.9, random.Random("4 2 0"))
    expected = transforms.functional.resized_crop(Image.open(path), top, left, h, w, (224, 224), Image.BICUBIC)
    assert np.abs(images[0].numpy().astype(int) - np.asarray(expected)).max() <= 2


def test_siglip_loss_equals_open_clips():
    images, texts = F.normalize(torch.randn(2, 9, 5, generator=torch.Generator().manual_seed(0)), dim=-1)
    scale, bias = torch.tensor(7.0), torch.tensor(-3.0)
    assert_close(common.siglip_loss(images, texts, scale, bias), SigLipLoss()(images, texts, scale, bias))


def test_sparse_word_gradients_give_the_same_bits_as_dense_ones():
    sparse, dense = trainer("Conv-tiny", n=32, micro=32), trainer("Conv-tiny", n=32, micro=32)
    assert sparse.model.token_embedding.sparse
    dense.model.token_embedding.sparse = False
    for step, texts in enumerate([captions(32), ["a cat", "a hat"] * 16, captions(32, 1)]):
        data = [batch(32)._replace(tokens=open_clip.tokenize(texts))]
        assert_close(sparse.step(data, step, 3e-3), dense.step(data, step, 3e-3))
    assert_identical(sparse.model.state_dict(), dense.model.state_dict())


def test_muon_steps_as_a_plain_one_does_and_adamw_takes_the_rest():
    ours = trainer("Conv-tiny")
    conv, norm = ours.model.visual.trunk.block2b[:2]
    fixed, momentum = ours.model.visual.trunk.stem[0].weight.clone(), 0
    for step in range(2):
        ours.backward([batch(8)], step)
        before, gradient, bias = conv.weight.detach().clone(), conv.weight.grad.clone(), norm.bias.detach().clone()
        ours.step([batch(8)], step, 3e-3)
        momentum = 0.8 * momentum + gradient
        u, s, v = torch.linalg.svd((gradient + 0.8 * momentum).reshape(64, -1), full_matrices=False)
        s = s / s.norm()
        for _ in range(3):  # Newton-Schulz acts on each singular value alone
            s = 3.4445 * s - 4.775 * s**3 + 2.0315 * s**5
        expected = 8 * before / before.norm() - 0.1 * (u * s @ v).view(before.shape)
        assert_close(conv.weight.detach(), expected, atol=1e-5, rtol=0)
        assert 0 < (norm.bias - bias).abs().max() < 3.1e-3
    assert torch.equal(ours.model.visual.trunk.stem[0].weight, fixed)
    assert_close(fixed[:12].flatten(1) @ fixed[:12].flatten(1).T, torch.eye(12))
