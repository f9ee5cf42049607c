import multiprocessing
import os
import shutil
import threading
from pathlib import Path
from types import SimpleNamespace

from tqdm import tqdm

# The tests compare bits and fork, so they run on one CPU thread. test_device.py gets the GPUs back.
os.environ.setdefault("TESTS_CUDA_VISIBLE_DEVICES", os.environ.get("CUDA_VISIBLE_DEVICES", "0,1"))
os.environ |= {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}
os.environ["NUMBA_NUM_THREADS"] = "1"  # UMAP would start OpenMP's threads, and every later fork would hang
for name in ("MAKEFLAGS", "MAKELEVEL", "MFLAGS"):
    os.environ.pop(name, None)

import helpers  # noqa: E402
import planted  # noqa: E402
import pytest  # noqa: E402

import common  # noqa: E402

# tqdm's own lock is shared with forks, and one that is killed while it holds it would hang the tests.
tqdm.set_lock(threading.RLock())
tqdm.monitor_interval = 0
# Workers must inherit what a test has patched, whatever this Python's default. test_cluster.py tries the other ways.
multiprocessing.set_start_method("fork", force=True)
common.PROMPTS = common.PROMPTS[:2]  # scoring all 86 would be most of a tiny run's time


@pytest.fixture(scope="session")
def usual_behaviour():
    args = helpers.STAGES[3].parse_args(list(map(str, helpers.TRAIN)))
    helpers.STAGES[3].resolve_settings(args, None, common.torch.device("cpu"))
    return helpers.STAGES[3].probe(vars(args))


@pytest.fixture(autouse=True)
def quick_probe(request, monkeypatch):
    """The probe trains too. That takes time, and would spring the faults that tests plant in a step."""
    if "real_probe" not in request.keywords and hasattr(helpers.STAGES[3], "probe"):
        numbers = request.getfixturevalue("usual_behaviour")
        monkeypatch.setattr(helpers.STAGES[3], "probe", lambda settings: numbers)


@pytest.fixture(scope="session")
def world(tmp_path_factory):
    """A tree of three domains and eight classes, and a base set. Read-only."""
    root = tmp_path_factory.mktemp("world")
    helpers.draw_tree(root / "tree")
    helpers.draw_base(root / "base")
    return root


@pytest.fixture(scope="session")
def prepared(world, tmp_path_factory):
    work = tmp_path_factory.mktemp("prepared")
    helpers.prepare(world, work)
    return work


@pytest.fixture
def work(prepared, tmp_path):
    """A work folder with manifests, and the mixture that helpers.TRAIN names."""
    return shutil.copytree(prepared, tmp_path / "work")


@pytest.fixture(scope="session")
def finished(prepared, tmp_path_factory):
    work = shutil.copytree(prepared, tmp_path_factory.mktemp("finished") / "work")
    helpers.stage(3, *helpers.TRAIN, "--work", work)
    return work / "runs" / helpers.RUN


@pytest.fixture
def run(finished, work):
    """A trained run in `work`."""
    return shutil.copytree(finished, work / "runs" / helpers.RUN)


@pytest.fixture(scope="session")
def noise(tmp_path_factory):
    return planted.draw_dataset(tmp_path_factory.mktemp("noise"))


@pytest.fixture
def bed(noise, tmp_path):
    """A work folder to plant results in: three domains, eight classes, and 50 test images a cell."""
    return shutil.copytree(noise, tmp_path / "work")


@pytest.fixture
def make(tmp_path, monkeypatch, capsys):
    """make(*words) -> Outcome, in an empty folder. The runner is the real one, but its stages run in this process."""
    from runner import child, targets, variables

    monkeypatch.chdir(tmp_path)
    ran = []

    def start_here(job):
        """Stands for a process that has already ended."""
        succeeded = SimpleNamespace(value=0)
        for script, *flags in job.commands:
            ran.append(int(Path(script).name[:2]))
            try:
                helpers.stage(ran[-1], *flags)
            except SystemExit as stop:
                print(stop)
                break
            succeeded.value += 1
        failed = succeeded.value < len(job.commands)
        return SimpleNamespace(exitcode=int(failed), is_alive=lambda: False), succeeded

    def make(*words):
        ran.clear()
        helpers.STAGES[3].PROBED.clear()
        variables.note_once.cache_clear()
        capsys.readouterr()
        try:
            common.run(lambda: targets.make(list(map(str, words))))
            failure = None
        except SystemExit as stop:
            failure = str(stop)
        return helpers.Outcome(failure, "".join(capsys.readouterr()) + (failure or ""), list(ran))

    monkeypatch.setattr(child, "start", start_here)
    monkeypatch.setattr(child, "wait_for_any", lambda processes: None)
    return make


@pytest.fixture
def small(world):
    """The variables of a study with one run a seed, in work/."""
    variables = (
        "STUDY=custom WORK=work NATURAL=photo TEST_DOMAINS=sketch SETUPS=cg-high MODEL=RN-tiny EPOCHS=1 BATCH=24"
    )
    flags = "TRAIN_FLAGS=--snapshot-every 0 --precision fp32"
    return [*variables.split(), "WARMUP=1", f"DOMAINS_ROOT={world / 'tree'}", f"HELD_OUT={helpers.HELD_OUT}", flags]


@pytest.fixture(autouse=True)
def no_checkpoints_left(tmp_path):
    yield
    for path in tmp_path.rglob("*.pt"):  # pytest keeps its last folders, and these add up to gigabytes
        path.unlink()
