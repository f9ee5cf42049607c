"""What a training run writes between its steps: the log, snapshots, the checkpoint last.pt, and at the end model.pt."""

from __future__ import annotations

import argparse
import functools
import json
import math
import signal
import sys
import threading
import time
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from clipstudy import cli, files, parallel, weight_files
from clipstudy.board import Board
from clipstudy.cli import UserError
from clipstudy.files import Json

BRIEF_SECONDS = 20  # a checkpoint is saved at the end of an epoch, but not more often than this
STUCK_MINUTES = 10  # the longest that one process waits for another in training


class Log:
    """A run's log.jsonl. Each step's numbers stay on the device, and are fetched only now and then."""

    def __init__(self, trainer: Any, args: argparse.Namespace) -> None:
        self.trainer = trainer
        self.args = args
        self.entries: list[Json] = []
        self.warn_once = functools.cache(cli.warn)
        self.has_looked = False
        # 04_eval.py adds the scores of a run that has this folder.
        self.board = Board(args.out / "tensorboard") if args.tensorboard and parallel.rank() == 0 else None
        self.start_interval()

    def start_interval(self) -> None:
        self.pending: list[Tensor] = []  # [loss, gradient norm] of each step
        self.interval_start = time.perf_counter()
        self.seconds_waiting = 0.0

    def keep(self, entry: Json) -> None:
        self.entries.append(entry)
        if self.board:
            self.board.add("train", entry, entry["step"])

    def look(self, step: int, epoch: int, lr: float) -> Json:
        """Describe the latest step. If any step since the last look was not finite, stop the run."""
        count = len(self.pending)
        by_process = parallel.exchange(torch.stack(self.pending).tolist())
        with parallel.together():
            for number, (loss, norm) in enumerate(np.mean(by_process, axis=0).tolist(), step - count + 1):
                # In fp16, the loss scaler skips a step whose gradients overflow.
                if not math.isfinite(loss) or not (math.isfinite(norm) or self.args.precision == "fp16"):
                    raise UserError(
                        f"the loss or its gradient is not finite at step {number} (loss {loss}, norm {norm}). "
                        "Train into another --out with a lower --lr, a longer --warmup or --precision fp32"
                    )
        elapsed = time.perf_counter() - self.interval_start
        model = self.trainer.model
        entry = {
            "step": step,
            "epoch": epoch,
            "loss": loss,
            "lr": lr,
            "logit_scale": model.logit_scale.exp().item() if hasattr(model, "logit_scale") else None,
            "grad_norm": norm if math.isfinite(norm) else None,
            "samples_per_s": count * self.args.batch_size / elapsed,
            "data_wait": self.seconds_waiting / elapsed,
        }
        for name, term in self.trainer.objective.terms.items():
            entry[f"loss_{name}"] = term.item()

        if entry["logit_scale"] is not None and entry["logit_scale"] < 4:
            self.warn_once("the logit scale is below 4, so the model may not be learning: check --lr and the captions")
        # The first interval includes starting the loader.
        if self.has_looked and count >= 10 and entry["data_wait"] > 0.4:
            self.warn_once(
                "the model spends much of its time waiting for images: raise --workers, move the data to a local "
                "disk (--data-root), or use --image-cache"
            )
        self.has_looked = True
        self.start_interval()
        return entry

    def write(self) -> None:
        lines = "".join(json.dumps(entry) + "\n" for entry in self.entries)
        files.write_bytes(self.args.out / "log.jsonl", lines.encode())


class Progress:
    """How far a run has got. It resumes from last.pt if there is one. `trainer` is stage 03's Trainer."""

    def __init__(self, trainer: Any, args: argparse.Namespace, per_epoch: int) -> None:
        self.trainer = trainer
        self.args = args
        self.per_epoch = per_epoch
        self.steps = per_epoch * args.epochs
        self.step = 0  # the number of steps that are done
        self.checkpoint = args.out / "last.pt"
        self.parts = {"weights": trainer.objective, "optimizer": trainer.optimizer, "scaler": trainer.scaler}

        # A scheduler sends SIGTERM some time before it kills a job. The run then saves, and stops.
        self.asked_to_stop = threading.Event()
        self.earlier_handler = signal.signal(signal.SIGTERM, lambda *_: self.asked_to_stop.set())
        parallel.limit_waits(STUCK_MINUTES)

        self.log = Log(trainer, args)
        with parallel.together():
            if self.checkpoint.exists():
                self.resume()
            elif parallel.rank() == 0:
                # An attempt that stopped before its first checkpoint may have had other settings.
                for snapshot in args.out.glob("epochs/[0-9]*.pt"):
                    snapshot.unlink()
        self.saved_at = time.monotonic()
        self.bar = cli.progress(
            None, args.out.name, total=self.steps, initial=self.step, unit="step", delay=0, leave=True
        )

    def resume(self) -> None:
        weight_files.require_whole(self.checkpoint)
        state = weight_files.load_tensors(self.checkpoint)
        if state.get("format") != files.FORMAT:
            raise UserError(f"{self.checkpoint} is not a format {files.FORMAT} checkpoint")
        for name, part in self.parts.items():
            part.load_state_dict(state[name])
        self.step = state["step"]
        for entry in state["log"]:
            self.log.keep(entry)
        cli.say(f"resuming from step {self.step}")

    def save_checkpoint(self) -> None:
        state = {name: part.state_dict() for name, part in self.parts.items()}
        state |= {"format": files.FORMAT, "step": self.step, "log": self.log.entries}
        weight_files.save_tensors(self.checkpoint, state)

    def save_weights(self, name: str) -> None:
        weights = {key: value.cpu().contiguous() for key, value in self.trainer.model.state_dict().items()}
        weight_files.save_tensors(self.args.out / name, weights)

    def take(self, loader: Iterator[Any], count: int) -> list[Any]:
        """Take the next micro-batches from the loader, and note how long that took."""
        asked_at = time.perf_counter()
        with parallel.together():
            batches = [next(loader) for _ in range(count)]
        self.log.seconds_waiting += time.perf_counter() - asked_at
        return batches

    def before_step(self) -> None:
        """Save a snapshot if one is due. Pretrained weights always get one before training, to be scored."""
        interval = self.per_epoch * self.args.snapshot_every
        if (interval and self.step % interval == 0) or (self.step == 0 and self.args.init != "none"):
            parallel.on_leader(self.save_weights, f"epochs/{self.step // self.per_epoch}.pt")

    def after_step(self, loss_and_norm: Tensor, lr: float) -> None:
        """Log and save if that is due, and end the process if it was asked to stop."""
        self.log.pending.append(loss_and_norm)
        self.step += 1
        self.bar.update()

        epoch_ends = self.step % self.per_epoch == 0
        unsaved_seconds = time.monotonic() - self.saved_at
        is_due = (epoch_ends and unsaved_seconds >= BRIEF_SECONDS) or unsaved_seconds >= 60 * self.args.save_minutes
        # Signals and clocks differ between processes, so all of them stop, or save, if one wants to.
        stopping, is_due = np.any(parallel.exchange((self.asked_to_stop.is_set(), is_due)), axis=0)
        is_last = self.step == self.steps
        saving = (stopping or is_due) and not is_last  # model.pt follows the last step at once
        logging = self.step == 1 or is_last or self.step % self.args.log_every == 0

        # `look` stops the run if the loss is not finite. So it is also called before every save.
        if logging or saving or epoch_ends:
            entry = self.log.look(self.step, (self.step - 1) // self.per_epoch, lr)
            status = f"loss {entry['loss']:.3f}, {entry['samples_per_s']:,.0f} samples/s"
            self.bar.set_postfix_str(status, refresh=False)
            if logging:
                self.log.keep(entry)
                parallel.on_leader(self.log.write)
        if saving:
            parallel.on_leader(self.save_checkpoint)
            self.saved_at = time.monotonic()
            if stopping:
                cli.say(f"stopped at step {self.step}, and saved: run the same command to resume")
                sys.exit(128 + signal.SIGTERM)

    def finish(self) -> None:
        """Save model.pt. The checkpoint, which is three times as large, is then no longer needed."""
        parallel.on_leader(self.log.write)
        parallel.on_leader(self.save_weights, "model.pt")
        parallel.on_leader(functools.partial(self.checkpoint.unlink, missing_ok=True))

        # A signal that came during the last step must still end the process, which may have other stages to run.
        signal.signal(signal.SIGTERM, self.earlier_handler)
        if any(parallel.exchange(self.asked_to_stop.is_set())):
            cli.say("stopped, but training had already finished and is saved")
            sys.exit(128 + signal.SIGTERM)
