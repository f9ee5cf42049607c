"""`make setup`, with stand-ins for the interpreters and for pip, so that nothing is installed."""

import os
import shutil
import subprocess
import sys
import tomllib

import pytest
from helpers import ROOT, write
from packaging.specifiers import SpecifierSet

# It runs `-c` code in a real Python that claims another version, and only logs `-m venv` and `-m pip`.
STAND_IN = """#!/bin/sh
case $1 in
-c) exec '{python}' -I -S -c "import sys, sysconfig; sysconfig.get_config_vars(); {pretend}
$2";;
-m) echo "{version} $*" >> '{log}'
    for last; do :; done
    [ "$2" != venv ] || {{ rm -rf "$last"; mkdir -p "$last/bin"; cp "$0" "$last/bin/python"; }};;
esac
"""


class Clone:
    """The files that setup needs, and a PATH that has no real Python."""

    def __init__(self, folder):
        self.folder = folder
        self.log = folder / "log"
        self.path = [folder / "tools"]
        self.path[0].mkdir()
        for name in ("make", "sh", "cat", "cp", "dirname", "grep", "mkdir", "rm", "touch"):
            (folder / "tools" / name).symlink_to(shutil.which(name))
        for name in ("Makefile", "requirements.txt", "pyproject.toml", "runner/install.sh"):
            write(folder / name, (ROOT / name).read_bytes())

    def add_python(self, version, name="python3", has_venv=True):
        pretend = f"sys.version_info = ({version.replace('.', ', ')}); sys.modules['pip'] = sys.modules['venv'] = sys"
        pretend += f"; sys.modules['ensurepip'] = {'sys' if has_venv else None}"
        script = STAND_IN.format(python=sys.executable, pretend=pretend, version=version, log=self.log)
        self.path.append(self.folder / f"python {version}")
        write(self.path[-1] / name, script).chmod(0o755)

    def setup(self, *words):
        """Run make, and return its standard error and the commands that the interpreters got."""
        self.log.write_text("")
        environment = {"PATH": os.pathsep.join(map(str, self.path))}
        result = subprocess.run(
            ["make", "setup", *words], cwd=self.folder, env=environment, capture_output=True, text=True
        )
        assert (result.returncode == 0) == (self.folder / ".venv/.installed").exists()
        return result.stderr, self.log.read_text()


@pytest.fixture
def clone(tmp_path):
    return Clone(tmp_path)


@pytest.mark.parametrize("name", ["python3", "python3.12"])
def test_setup_passes_over_a_python_that_is_too_new(name, clone):
    clone.add_python("3.15.0")
    clone.add_python("3.12.4", name)
    _, commands = clone.setup()
    assert commands.startswith("3.12.4 -m venv")
    assert "requirements.txt" in commands and "--editable" in commands


@pytest.mark.parametrize("version", ["3.10.9", "3.11.0", "3.14.1", "3.14.2", "3.15.0"])
def test_setup_and_pyproject_accept_the_same_versions(version, clone):
    accepted = SpecifierSet(tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["requires-python"])
    clone.add_python(version)
    error, commands = clone.setup()
    assert bool(commands) == (version in accepted) == (version in ("3.11.0", "3.14.2"))
    assert ("Install Python 3.13" in error) == (version not in accepted)


def test_debians_missing_venv_package_is_named_unless_another_python_will_do(clone):
    clone.add_python("3.12.3", has_venv=False)
    error, commands = clone.setup()
    assert "python3-venv" in error and "apt install python3.12-venv" in error and not commands
    clone.add_python("3.13.1")
    assert clone.setup()[1].startswith("3.13.1 -m venv")


def test_setup_runs_again_only_when_needed_and_remembers_the_build_of_torch(clone):
    clone.add_python("3.13.1")
    _, commands = clone.setup("CUDA=cpu")
    assert commands.index("--upgrade-deps") < commands.index("/whl/cpu torch==") < commands.index("requirements.txt")
    assert clone.setup() == clone.setup("CUDA=cpu") == ("", "")

    os.utime(clone.folder / ".venv/.installed", (2000, 2000))
    os.utime(clone.folder / "requirements.txt", (1000, 1000))  # so only pyproject.toml is newer
    _, commands = clone.setup()
    assert "--editable" in commands and "/whl/cpu" in commands
    assert "-m venv" not in commands and "uninstall" not in commands

    _, commands = clone.setup("CUDA=cu126")
    assert commands.index("uninstall") < commands.index("/whl/cu126")

    write(clone.folder / ".venv/bin/python", "#!/bin/sh\nexit 1\n")  # as when it no longer finds its packages
    _, commands = clone.setup()
    assert "-m venv --clear" in commands and "/whl/cu126" in commands


def test_an_editable_install_holds_no_copy_of_a_script(tmp_path):
    code = "import sys, hatchling.build; print(hatchling.build.build_editable(sys.argv[1]))"
    wheel = subprocess.check_output([sys.executable, "-c", code, tmp_path], cwd=ROOT, text=True).strip()
    shutil.unpack_archive(tmp_path / wheel, tmp_path / "site", "zip")
    assert not list((tmp_path / "site").rglob("*.py"))
    assert next((tmp_path / "site").glob("*.pth")).read_text() == str(ROOT.resolve())
