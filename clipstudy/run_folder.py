"""A run's folder, and what its config.json says about it. This module does not import torch."""

from __future__ import annotations

import dataclasses
import zipfile
from pathlib import Path
from typing import Self

from clipstudy import files
from clipstudy.cli import UserError
from clipstudy.files import Json


@dataclasses.dataclass
class Run:
    """A training run, or a model from elsewhere and the folder that its results go to."""

    folder: Path
    config: Json

    @classmethod
    def open(cls, folder: Path) -> Self:
        return cls(folder, files.read_json(folder / "config.json", "name a folder that 03_train.py wrote"))

    @property
    def is_from_elsewhere(self) -> bool:
        """Whether the weights were named with --model and --pretrained, and not trained by stage 03."""
        return "pretrained" in self.config

    @property
    def model_name(self) -> str:
        return str(self.config["args"]["model"])

    @property
    def test_domain(self) -> str | None:
        """The domain whose held-out classes it withholds. Natural-only runs and models from elsewhere have none."""
        mixture = self.config["mixture"]
        return mixture["test_domain"] if mixture else None

    @property
    def fold(self) -> int:
        """Which classes it holds out. A model from elsewhere is scored with those of fold 0."""
        return int(self.config.get("fold", 0))

    @property
    def init(self) -> str | None:
        """The weights that its training started from, or None if they were random."""
        init = self.config["args"].get("init", "none")
        return None if init == "none" else str(init)

    def weights_digest(self) -> str:
        """Return a digest of the final weights.

        A checkpoint is a zip file, whose index has a checksum of each tensor. So nothing large has to be read.
        """
        if self.is_from_elsewhere:
            return str(self.config["data"]["weights"])
        path = self.folder / "model.pt"
        try:
            with zipfile.ZipFile(path) as archive:
                return files.digest([member.CRC for member in archive.infolist()])
        except zipfile.BadZipFile as error:
            raise UserError(
                f"{path} is damaged or cut short. Restore it from a copy, or delete it and train the run again"
            ) from error
