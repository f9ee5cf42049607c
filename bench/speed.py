"""clipstudy against open_clip, in turn, on this machine: `make bench`. docs/speed.md explains each row.

Each side runs in a process of its own. Timings come after a warm-up, and the two sides' answers must agree.
"""

import argparse
import concurrent.futures
import dataclasses
import functools
import importlib
import itertools
import json
import logging
import multiprocessing
import os
import platform
import random
import re
import resource
import statistics
import subprocess
import sys
import tempfile
import time
import types
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import open_clip
import studies
import torch
import torch.nn.functional as F
from open_clip.loss import ClipLoss
from open_clip_train.data import CsvDataset
from torch import Tensor
from torchvision import transforms

import common
from clipstudy import cli, files, hardware, loading, manifests, run_config, towers
from clipstudy.manifests import Manifest
from clipstudy.sequences import chunks
from runner.doctor import photo

ROOT = Path(__file__).resolve().parent.parent
train, evaluate, analyze = map(importlib.import_module, ("03_train", "04_eval", "05_analyze"))

logging.getLogger("open_clip").setLevel(logging.ERROR)  # it warns about every untrained model

# How many of CC3M's 15,833 validation captions have 7, 8, 9 ... tokens, the start and end tokens included.
LENGTHS = (
    1216, 1754, 1809, 1749, 1567, 1299, 1146, 889, 867, 644, 602, 433, 386, 279, 259, 212, 160, 112, 91, 54, 67, 48,
    29, 35, 22, 37, 17, 14, 7, 6, 9, 4, 2, 1, 1, 3, 0, 0, 2, 0, 0, 1,
)  # fmt: skip
PHOTOS = 256
CHECKPOINTS = 4
STEPS = 10  # of the integrated gradients
PREPROCESS = {"size": 224}
PAPER_FLAGS = "--accum-freq 2 --local-loss --gather-with-grad --grad-checkpointing"
FASTEST_FLAGS = "--opt-kwargs fused=True"  # and neither accumulation nor checkpointing


@dataclasses.dataclass
class Setting:
    work: Path
    gpu: bool
    precision: str  # of training; the rest is fp32
    micro_batch: int
    steps: int
    classes: int
    compile: bool
    model: str = "RN50"  # of training

    @property
    def device(self) -> torch.device:
        return torch.device("cuda:0" if self.gpu else "cpu")


@dataclasses.dataclass
class Timing:
    rates: list[float]
    memory: float  # the largest process's peak resident bytes
    answer: Any = None


def python(*arguments: Any, **environment: str) -> tuple[str, float]:
    """A command's output and peak memory."""
    command = [sys.executable, *map(str, arguments)]
    options: dict[str, Any] = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen(command, cwd=ROOT, env=os.environ | environment, **options) as process:
        output = process.stdout.read() if process.stdout else ""
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{' '.join(command)} failed:\n{output}")
    return output, peak(usage)


def peak(usage: resource.struct_rusage) -> float:
    return usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def apart(function: Callable[..., Any], *arguments: Any) -> Any:
    with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def seconds(work: Callable[[], Any]) -> float:
    wait = torch.cuda.synchronize if torch.cuda.is_initialized() else lambda: None
    wait()
    start = time.perf_counter()
    work()
    wait()
    return time.perf_counter() - start


def timing(rates: list[float], answer: Tensor) -> Timing:
    return Timing(rates, peak(resource.getrusage(resource.RUSAGE_SELF)), answer.detach().float().cpu().numpy())


# ---- Data --------------------------------------------------------------------------------------------------------


def make_data(setting: Setting) -> None:
    """A base set with distinct captions, and a small multi-domain dataset for the stages that need one."""
    work = setting.work
    rng = np.random.default_rng(0)
    chance = random.Random(0)
    paths = [work / "tree" / f"d{i % 2}" / f"c{i // 2 % 4}" / f"{i}.jpg" for i in range(PHOTOS)]
    for path in paths:
        path.parent.mkdir(parents=True, exist_ok=True)
        photo(rng).save(path, quality=90)
    undecoded = ["--decode-share", 0, "--work", work]  # these stand for datasets that do not fit in memory
    vocabulary = list(common.tokenizer("RN50").encoder)[1000:9000]
    words = [word.removesuffix("</w>") for word in vocabulary if re.fullmatch("[a-z]+</w>", word)]
    for name, rows in (("train", 2 * setting.micro_batch * (setting.steps + 1)), ("load", PHOTOS * 4)):
        lengths = chance.choices(range(5, len(LENGTHS) + 5), LENGTHS, k=rows)
        lines = [f"{paths[i % PHOTOS]}\t{' '.join(chance.choices(words, k=n))}\n" for i, n in enumerate(lengths)]
        (work / f"{name}.tsv").write_text("filepath\ttitle\n" + "".join(lines))
        python("01_build_captions.py", "base", "--name", name, "--source", work / f"{name}.tsv", *undecoded)
    python("01_build_captions.py", "cache", "base-load", "--work", work)
    python("01_build_captions.py", "domains", "--root", work / "tree", "--natural=d0", "--held-out=c0", *undecoded)

    # The mixture is emptied, so that both trainers see the same table of images: the base set.
    python("02_make_splits.py", "--domains", "all", "--base", "train", "--work", work)
    split = files.read_json(work / "splits" / "all.json")
    files.write_json(work / "splits" / "all.json", split | {"rows": {"domains": []}})


def rn50(setting: Setting, ours: bool, seed: int = 0) -> Any:
    common.launch()  # the allocator's setting, for both sides
    torch.backends.cudnn.allow_tf32 = False
    torch.manual_seed(seed)
    model = (common.create_model if ours else open_clip.create_model)("RN50")
    for name, parameter in model.named_parameters():
        if name.endswith("bn3.weight"):  # zero at the start, which would hide each block's convolutions from a check
            parameter.data.fill_(0.3)
    return model.to(setting.device).eval().requires_grad_(False)


# ---- Training ----------------------------------------------------------------------------------------------------


def train_rates(setting: Setting, ours: bool, paper: bool) -> Timing:
    """Each trainer's own command, and the samples/s that it logs for each step after the first."""
    work = setting.work
    batch = 2 * setting.micro_batch
    micro = batch // 2 if paper else batch
    workers = min(12, hardware.cores()) if setting.gpu else 0
    every = setting.steps // 4 if setting.gpu else 1  # looking at the loss makes a GPU wait
    shared = ["--model", setting.model, "--epochs", 1, "--warmup", 500, "--lr", 1e-3, "--workers", workers]
    with tempfile.TemporaryDirectory(dir=work) as out:
        if ours:
            flags = f"--batch-size {batch} --micro-batch {micro} --precision {setting.precision} --log-every {every}"
            flags += " --base train --domains all --snapshot-every 0" + " --compile" * setting.compile
            _, memory = python("03_train.py", *shared, *flags.split(), "--work", work, "--out", out)
            rates = [json.loads(line)["samples_per_s"] for line in Path(out, "log.jsonl").read_text().splitlines()]
        else:
            precision = {"fp32": "fp32", "bf16": "amp_bf16", "fp16": "amp"}[setting.precision]
            flags = f"--batch-size {micro} --precision {precision} --device {setting.device.type} --save-frequency 0"
            flags += f" --log-every-n-steps {every} --log-metric-every-n-steps {every} --dataset-type csv "
            flags += PAPER_FLAGS if paper else FASTEST_FLAGS + " --torchcompile" * setting.compile
            data = ["--train-data", work / "train.tsv", "--logs", out]
            output, memory = python("-m", "open_clip_train.main", *shared, *flags.split(), *data, **studies.ALLOCATOR)
            rates = [batch / float(step) for step in re.findall(r"Batch \(t\): ([\d.]+)", output)]
    return Timing(rates[1:], memory)


def first_step(setting: Setting, ours: bool) -> Any:
    """The loss and gradient norm of one batch in fp32, as the trainers' own batches are in different orders."""
    args = train.parse_args(["--base", "train", "--batch-size", "8", "--precision", "fp32"])
    train.resolve_settings(args, None, common.launch())
    batch = train.Samples({Manifest(setting.work, "base-train"): range(8)}, args, PREPROCESS)[0, range(8)]
    if ours:
        trainer = train.Trainer(train.starting_model(args, 0), args, setting.device, 1)
        return trainer.step([batch], 0, 0).cpu().numpy()
    torch.manual_seed(0)
    model = open_clip.create_model("RN50").to(setting.device).train()
    pixels = loading.to_device(batch.images, setting.device, model.visual.preprocess_cfg).contiguous()
    images = model.encode_image(pixels, normalize=True)
    texts = model.encode_text(batch.tokens.to(setting.device), normalize=True)
    loss = ClipLoss()(images, texts, model.logit_scale.exp())
    loss.backward()
    return np.array([loss.item(), torch.nn.utils.get_total_norm([p.grad for p in model.parameters()]).item()])


def training(setting: Setting, paper: bool) -> list[Timing]:
    sides = [train_rates(setting, ours, paper) for ours in (True, False)]
    for side, ours in zip(sides, (True, False), strict=True):
        side.answer = apart(first_step, setting, ours)
    return sides


def print_compiling(setting: Setting) -> None:
    """Both trainers at their fastest, with and without torch.compile. The start is a whole command's added time."""
    print("\n| Training (samples/s) | Ours | Compiled | Its start, s | open_clip | Compiled | Its start, s |")
    print("|---|---|---|---|---|---|---|")
    for model, precision in itertools.product(("RN50", "ViT-S-32"), dict.fromkeys(("fp32", setting.precision))):
        cells = [f"{model}, {precision}"]
        for ours in (True, False):
            outside_steps = []
            for compiled in (False, True):
                variant = dataclasses.replace(setting, model=model, precision=precision, compile=compiled)
                start = time.perf_counter()
                rates = train_rates(variant, ours, paper=False).rates
                in_steps = (setting.steps + 1) * 2 * setting.micro_batch / statistics.median(rates)
                outside_steps.append(time.perf_counter() - start - in_steps)
                cells.append(spread(rates))
            cells.append(f"{outside_steps[1] - outside_steps[0]:.0f}")
        print(f"| {' | '.join(cells)} |", flush=True)


# ---- The other rows ----------------------------------------------------------------------------------------------


def loading_rate(setting: Setting, ours: bool, cache: bool) -> Timing:
    """Batches of 32 on one thread. The answer is the pixels of the central square, as training's crops are random."""
    torch.set_num_threads(1)
    common.launch()
    if ours:
        args = train.parse_args(["--base", "load", *["--image-cache"] * cache])
        samples = train.Samples({Manifest(setting.work, "base-load"): range(4 * PHOTOS)}, args, PREPROCESS)
    else:
        transform = open_clip.image_transform(224, is_train=True)
        table = CsvDataset(
            setting.work / "load.tsv", transform, "filepath", "title", tokenizer=common.tokenizer("RN50")
        )

    def read(rows: range) -> None:
        for numbers in chunks(rows, 32):
            _ = samples[0, numbers] if ours else torch.utils.data.default_collate([table[i] for i in numbers])

    rates = [128 / seconds(lambda rows=rows: read(rows)) for rows in chunks(range(4 * PHOTOS), 128)][1:]  # type: ignore[misc]
    if ours:
        args.crop = 0
        return timing(rates, samples[0, range(4)][0])
    resize = transforms.Resize(224, transforms.InterpolationMode.BICUBIC)
    table.transforms = transforms.Compose([resize, transforms.CenterCrop(224)])
    return timing(rates, torch.tensor(np.array([table[i]["image"] for i in range(4)])))


def loading_parts(setting: Setting) -> None:
    """Where a loader's time goes, in processor time, as the parts are too brief to time on a busy machine's clock."""
    torch.set_num_threads(1)
    common.launch()
    manifest = Manifest(setting.work, "base-load")
    rows = range(PHOTOS)
    samples = train.Samples({manifest: rows}, train.parse_args(["--base", "load"]), PREPROCESS)
    transform = open_clip.image_transform(224, is_train=True)
    tokenizer = common.tokenizer("RN50")
    table = CsvDataset(setting.work / "load.tsv", transform, "filepath", "title", tokenizer=tokenizer)
    parts: dict[str, Callable[[int], Any]] = {
        "reading and decoding": manifest.read_image,
        "and cropping": lambda row: samples.image(0, row),
        "and the caption": lambda row: (train.tokenize.cache_clear(), samples[0, [row]]),
        "open_clip's whole sample": table.__getitem__,
    }
    milliseconds: dict[str, list[float]] = {name: [] for name in parts}
    for _, (name, part) in itertools.product(range(5), parts.items()):
        start = time.process_time()
        for row in rows:
            part(row)
        milliseconds[name].append(1000 * (time.process_time() - start) / PHOTOS)
    print(
        "\nA sample, in ms: " + "; ".join(f"{name} {spread(times)}" for name, times in milliseconds.items()), flush=True
    )


def classifier(setting: Setting, ours: bool) -> Timing:
    model = rn50(setting, ours)
    tokenizer = common.tokenizer("RN50")
    names = [*common.HELD_OUT, *manifests.imagenet_classes()][: setting.classes]
    results = []

    def build(names: list[str]) -> None:
        common.prompt_tokens.cache_clear()
        if ours:
            results.append(common.class_embeddings(model, "RN50", names))
        else:
            build = open_clip.build_zero_shot_classifier
            results.append(build(model, tokenizer, names, common.PROMPTS, device=setting.device).T)

    build(names[:1])
    return timing([len(names) * len(common.PROMPTS) / seconds(lambda: build(names)) for _ in range(3)], results[-1])


@torch.no_grad()
def evaluation(setting: Setting, ours: bool) -> Timing:
    """The answer is the last checkpoint's features."""
    data = common.Domains(setting.work)
    device = setting.device
    rows = np.arange(2048 if setting.gpu else 16) % PHOTOS
    batch = 256 if setting.gpu else 16
    workers = min(12, hardware.cores()) if setting.gpu else 0
    features = []
    models = [rn50(setting, ours, seed) for seed in range(CHECKPOINTS)]
    models[-1].visual.register_forward_hook(lambda _, __, output: features.append(output))
    if ours:
        objective: Any = common.Clip()
        objective.classifier = functools.cache(objective.classifier)  # which the warm-up makes
        run = types.SimpleNamespace(model_name="RN50")
        vars(common).update(objective_of=lambda _: objective, load_model=lambda _, __, model: model)
        test = evaluate.TestSet(data, [(0, rows)], tuple(data.classes), data.held_out, evaluate.query_sets(data))
    else:
        transform = open_clip.image_transform(224, is_train=False)
        paths = [data.root / data[row]["path"] for row in rows.tolist()]
        (setting.work / "eval.tsv").write_text("filepath\ttitle\n" + "".join(f"{path}\tx\n" for path in paths))
        table = CsvDataset(
            setting.work / "eval.tsv", transform, "filepath", "title", tokenizer=common.tokenizer("RN50")
        )

    def score() -> None:
        if ours:
            args = argparse.Namespace(batch_size=batch, workers=workers, precision="fp32", prompts=None)
            evaluate.predict(run, models, {"domains": test}, device, args)
        else:
            for model in models:
                for loaded in torch.utils.data.DataLoader(table, batch, num_workers=workers, pin_memory=setting.gpu):
                    model.encode_image(loaded["image"].to(device), normalize=True)

    return timing([CHECKPOINTS * len(rows) / seconds(score) for _ in range(4)][1:], features[-1])


def whole_pass_edges(
    visual: Any, image: Tensor, before: str, after: str, channel: int, clean: dict[str, Tensor]
) -> Tensor:
    """One downstream channel's edges the plain way: the whole network, with the upstream layer scaled."""
    scale = 1 - torch.arange(STEPS, device=image.device).view(-1, 1, 1, 1) / STEPS
    x = image.expand(STEPS, -1, -1, -1)
    outputs = {}
    for name, layer in towers.layers(visual).items():
        with torch.set_grad_enabled(name == after):
            x = outputs[name] = layer(x)
        if name == before:
            x = outputs[name] = (scale * x).requires_grad_()
    distance = towers.by_channel(outputs[after] - clean[after])[:, channel].square().mean(1).sum()
    (gradient,) = torch.autograd.grad(distance, outputs[before])
    return -(clean[before] * gradient.mean(0)).sum((0, 2, 3))


def edges(setting: Setting, ours: bool) -> Timing:
    """One image. The peer is timed on one channel of each layer, and scaled to all the kept channels."""
    visual = rn50(setting, ours).visual
    data = common.Domains(setting.work)
    image = loading.to_device(
        loading.EvalImages(data, visual.preprocess_cfg)[[0]], setting.device, visual.preprocess_cfg
    )
    image = image if ours else image.contiguous()
    chain = towers.layers(visual)
    clean = dict(zip(chain, [*itertools.accumulate(chain.values(), lambda x, f: f(x), initial=image)][1:], strict=True))
    kept = {name: torch.arange(0, a.shape[1], analyze.KEPT_ONE_IN) for name, a in clean.items()}
    count = sum(map(len, list(kept.values())[1:]))
    rates = []
    rows: list[Tensor] = []
    for _ in range(3):
        rows.clear()
        if ours:
            total = seconds(
                lambda: rows.extend(e[0] for e in analyze.edge_effects(visual, image, kept, STEPS).values())
            )
        else:
            total = sum(
                len(kept[b])
                * seconds(lambda a=a, b=b: rows.append(whole_pass_edges(visual, image, a, b, 0, clean)[kept[a]]))  # type: ignore[misc]
                for a, b in itertools.pairwise(chain)
            )
        rates.append(count / total)
    return timing(rates[1:], torch.cat([F.normalize(row, dim=0) for row in rows]))


def both(function: Callable[..., Timing], *arguments: Any) -> Callable[[Setting], list[Timing]]:
    return lambda setting: [apart(function, setting, ours, *arguments) for ours in (True, False)]


ROWS: dict[str, tuple[str, Callable[[Setting], list[Timing]], float]] = {  # name -> title, sides, tolerance
    "paper": ("RN50 training, the paper's flags (samples/s)", lambda setting: training(setting, True), 1e-3),
    "fastest": ("RN50 training, the fastest flags (samples/s)", lambda setting: training(setting, False), 1e-3),
    "loading": ("Loading (images/s per core)", both(loading_rate, False), 1e-2),
    "cache": ("Loading from the cache, which resamples (images/s per core)", both(loading_rate, True), 5e-2),
    "classifier": ("Prompts to a classifier (prompts/s)", both(classifier), 1e-4),
    "evaluation": (f"Evaluating {CHECKPOINTS} checkpoints (images/s)", both(evaluation), 1e-4),
    "edges": ("RN50 circuit edges (channels/s)", both(edges), 1e-2),
}


def matmul_gflops(gpu: bool) -> float:
    size = 8192 if gpu else 2048
    x = torch.randn(size, size, device="cuda" if gpu else "cpu")
    return 2e-9 * size**3 / min(seconds(lambda: x @ x) for _ in range(8))


def sizes_for(gpu: bool, gflops: float) -> tuple[int, int, int]:
    """The micro-batch, the number of training steps and the number of classes that this machine can time quickly."""
    if gpu:
        is_large = torch.cuda.get_device_properties(0).total_memory > 30e9
        return (128 if is_large else 32), 40, 345
    return (16, 4, 5) if gflops > 120 else (8, 3, 3)


def spread(rates: list[float]) -> str:
    digits = 2 if max(rates) < 10 else 1 if max(rates) < 100 else 0
    return "{} ({} to {})".format(*(f"{pick(rates):,.{digits}f}" for pick in (statistics.median, min, max)))


def print_rows(names: list[str], setting: Setting) -> None:
    print("| Work | Ours | Peer | Ratio | Peak host GB, ours / peer | Answers differ by |\n|---|---|---|---|---|---|")
    for title, sides, tolerance in map(ROWS.__getitem__, names):
        ours, peer = sides(setting)
        gap = np.linalg.norm(ours.answer - peer.answer) / np.linalg.norm(peer.answer)
        if not gap <= tolerance:
            sys.exit(f"{title}: the answers differ by {gap:.1e} of their size")
        ratio = statistics.median(ours.rates) / statistics.median(peer.rates)
        cells = [title, spread(ours.rates), spread(peer.rates), f"{ratio:.2f}x"]
        cells += [f"{ours.memory / 1e9:.1f} / {peer.memory / 1e9:.1f}", f"{gap:.0e}"]
        print(f"| {' | '.join(cells)} |", flush=True)


def main() -> None:
    parser = cli.new_parser(__doc__)
    usual = [*ROWS, "study"]
    parser.add_argument("--rows", nargs="+", choices=[*usual, "compile", "profile"], default=usual)
    parser.add_argument("--styles", type=Path, default=Path("data/styles"), help="the small study's dataset")
    parser.add_argument("--classes", type=int, help="for the classifier (default: 345 on a GPU, 5 or 3 on a CPU)")
    parser.add_argument("--compile", action="store_true", help="torch.compile in our trainer and the fastest peer")
    parser.add_argument("--our-epochs", type=int, nargs="*", default=[6, 3], help="of ours, in the row `study`")
    parser.add_argument("--peer-epochs", type=int, nargs="*", default=[20], help="of open_clip, in the row `study`")
    parser.add_argument(
        "--against", nargs="+", metavar="WORD", help="a commit to time in the row `study`, and variables for its Make"
    )
    args = parser.parse_args()
    gpu = torch.cuda.is_available()
    device = torch.device("cuda" if gpu else "cpu")
    gflops = apart(matmul_gflops, gpu)
    micro, steps, classes = sizes_for(gpu, gflops)
    processor = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text()) if sys.platform == "linux" else []
    machine = run_config.provenance(device, ROOT)
    with tempfile.TemporaryDirectory() as work:
        setting = Setting(
            Path(work), gpu, hardware.best_precision(device), micro, steps, args.classes or classes, args.compile
        )
        print(f"{machine['hardware']['device']}; {hardware.cores()} cores of {(processor or [platform.machine()])[0]}")
        print(f"fp32 matrix multiply {gflops:,.0f} GFLOPS; " + ", ".join(map(" ".join, machine["versions"].items())))
        print(f"training in {setting.precision}, batches of {2 * micro}; {setting.classes} classes; median (range)\n")
        if args.rows != ["study"]:
            apart(make_data, setting)
        if rows := [name for name in args.rows if name in ROWS]:
            print_rows(rows, setting)
        if "study" in args.rows:
            studies.print_rows(setting.work, args.styles.resolve(), args.our_epochs, args.peer_epochs, args.against)
        if "profile" in args.rows:
            apart(loading_parts, setting)
        if "compile" in args.rows:
            print_compiling(setting)


if __name__ == "__main__":
    main()
