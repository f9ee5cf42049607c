"""The datasets that a plan's rows need besides the multi-domain one: where they are, and whether they are there."""

from collections.abc import Sequence
from pathlib import Path

from clipstudy import cli
from clipstudy.plans import Row
from runner.variables import Variables

Command = list[str | Path]  # for 01_build_captions.py. Each Path in it must exist


def base_set_command(variables: Variables, base: str) -> Command:
    data = Path(variables["DATA"])
    command: Command = ["base", "--name", base]
    if base == "imagenet-captions":
        command += ["--source", data / "imagenet-captions/imagenet_captions.json"]
        command += ["--mapping", data / "imagenet-captions/in_to_dn_mapping.json"]
        command += ["--images", data / "imagenet/train"]
        command += ["--split", data / "imagenet-captions/imagenet_captions_train_val_split.json"]
        return command

    has_own_source = base == variables["BASE"] and variables["BASE_SOURCE"]
    command += ["--source", Path(variables["BASE_SOURCE"]) if has_own_source else data / base]
    if base in variables.words("WEB_BASES"):  # every crawl of the web has some broken images
        command.append("--drop-unreadable")
    return command


def commands_for(variables: Variables, rows: Sequence[Row]) -> dict[str, Command]:
    """The command that makes each manifest that these rows need, by the manifest's name."""
    data = Path(variables["DATA"])
    commands = {}
    for row in rows:
        base = row.settings["base"]
        if base != "none":
            commands[f"base-{base}"] = base_set_command(variables, base)
        if row.options.get("imagenet_sketch"):
            mapping = data / "imagenet-captions/in_to_dn_mapping.json"
            commands["imagenet-sketch"] = [
                "imagenet-sketch",
                "--source",
                data / "imagenet-sketch",
                "--mapping",
                mapping,
            ]
        if variables["IMAGENET"]:
            commands["imagenet-val"] = ["imagenet-val", "--source", data / "imagenet/val"]
    return commands


def missing_paths(variables: Variables, row: Row) -> list[Path]:
    paths = [Path(variables["DOMAINS_ROOT"])]
    for command in commands_for(variables, [row]).values():
        paths += [word for word in command if isinstance(word, Path)]
    return [path for path in paths if not path.exists()]


def describe_missing(variables: Variables, rows: Sequence[Row]) -> str:
    """A message on the datasets that are missing, and the experiments that need them. Empty if all are there."""
    needed_by: dict[Path, list[str]] = {}
    for row in rows:
        for path in missing_paths(variables, row):
            needed_by.setdefault(path, []).append(row.experiment)
    if not needed_by:
        return ""

    lines = [f"{path}, for {cli.listed(experiments, 20)}" for path, experiments in needed_by.items()]
    possible = {row.experiment for row in rows}.difference(*needed_by.values())
    return (
        f"datasets are missing (`make data` gets the public ones, and docs/install.md lists the others):"
        f"{cli.listing(lines)}\nExperiments that can run without them: {' '.join(sorted(possible)) or 'none'}"
    )
