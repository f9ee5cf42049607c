"""A run's folder, and what its config.json says about it. This module does not import torch."""

from __future__ import annotations

import dataclasses
import zipfile
from pathlib import Path
from typing import Self

from clipstudy import (
    files,
)
from clipstudy.files import Json


@dataclasses.dataclass
class Run:
    """A finished training run, or an outside model and the folder that its results go to."""

    folder: Path
    config: Json

    @classmethod
    def open(cls, folder: Path) -> Self:
        return cls(folder, files.read_json(folder / "config.json", "name a folder that 03_train.py wrote"))

    @property
    def model_name(self) -> str:
        return str(self.config["args"]["model"])

    @property
    def test_domain(self) -> str | None:
        return self.config["mixture"]["test_domain"] if self.config["mixture"] else None

    @property
    def fold(self) -> int:
        return int(self.config.get("fold", 0))

    @property
    def init(self) -> str | None:
        """The weights that its training started from, unless they were random."""
        init = self.config["args"].get("init", "none")
        return None if init == "none" else str(init)

    def weights_digest(self) -> str:
        """A checkpoint is a zip file, whose index has a checksum of each tensor. So nothing large is read."""
        if "pretrained" in self.config:
            return str(self.config["data"]["weights"])
        with zipfile.ZipFile(self.folder / "model.pt") as archive:
            return files.digest([member.CRC for member in archive.infolist()])
