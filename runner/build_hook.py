"""A step of `pip install`: it puts the scripts and the runner into the wheel, under clipstudy/scripts/."""

from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class AddScripts(BuildHookInterface):  # type: ignore[type-arg]
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        """Add the files, except to an editable install: that uses the clone's own files, and copies would go stale."""
        if version == "editable":
            return
        root = Path(self.root)
        for path in (*root.glob("*.py"), root / "styles.tsv", root / "runner"):
            build_data["force_include"][str(path)] = f"clipstudy/scripts/{path.name}"
