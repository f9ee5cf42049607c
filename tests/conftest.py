import os
import shutil

# The tests compare bits and fork, so they run on one CPU thread. test_device.py gets the GPUs back.
os.environ.setdefault("TESTS_CUDA_VISIBLE_DEVICES", os.environ.get("CUDA_VISIBLE_DEVICES", "0,1"))
os.environ |= {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}
os.environ["NUMBA_NUM_THREADS"] = "1"  # UMAP would start OpenMP's threads, and every later fork would hang
for name in ("MAKEFLAGS", "MAKELEVEL", "MFLAGS"):
    os.environ.pop(name, None)

import helpers  # noqa: E402
import pytest  # noqa: E402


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


@pytest.fixture(autouse=True)
def no_checkpoints_left(tmp_path):
    yield
    for path in tmp_path.rglob("*.pt"):  # pytest keeps its last folders, and these add up to gigabytes
        path.unlink()
