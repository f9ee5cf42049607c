"""Writing numbers for TensorBoard."""

from __future__ import annotations

from pathlib import Path

from clipstudy import cli
from clipstudy.files import Json


class Board:
    """A TensorBoard folder. It starts afresh, so that nothing is drawn twice after a resume."""

    def __init__(self, folder: Path) -> None:
        cli.require_package("tensorboard")
        from torch.utils.tensorboard import SummaryWriter

        for old in folder.glob("events.out.tfevents.*"):
            old.unlink()
        self.writer = SummaryWriter(str(folder))

    def add(self, group: str, values: Json, step: int) -> None:
        for name, value in values.items():
            if name != "step" and value is not None:
                self.writer.add_scalar(f"{group}/{name}", value, step)
        self.writer.flush()
