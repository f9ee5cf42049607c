"""Make itself, and how the runner shares the machine: warm processes, runs at a time, GPUs, and kills."""

import contextlib
import os
import subprocess
import sys
import time
from pathlib import Path

import pytest
from helpers import ROOT, assert_identical, read, stage, weights, write

import results
from clipstudy import (
    files,
    hardware,
)
from runner import estimate, machine, plan
from runner.variables import Variables

MAKE = ["make", "-s", "-f", ROOT / "Makefile"]


def test_variables_reach_the_runner_as_they_were_typed(tmp_path):
    shim = write(tmp_path / "python", '#!/bin/sh\nprintf "%s\\n" "$@"\n')
    shim.chmod(0o755)
    typed = ["HELD_OUT=it's $x$,50%_a,<b> `id`;=1+1 #", "TEST_DOMAINS=Line $(art", "FLAGS.sae=--epochs 1"]
    done = subprocess.run([*MAKE, "-j3", "main", "upper", *typed, f"PYTHON={shim}"], capture_output=True, text=True)
    lines = done.stdout.splitlines()
    assert lines[:5] == ["-m", "runner", "make", "main", "upper"] and sorted(lines[5:]) == sorted(typed)


def processes_in(folder):
    found = []
    for process in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            found += [process.name] if (process / "cwd").resolve() == folder else []
    return found


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_killing_make_leaves_no_trainer_and_the_study_goes_on_to_the_weights_of_lone_scripts(small, tmp_path):
    command = [*MAKE, "quick", f"PYTHON={sys.executable}", *small, "SEEDS=0,1", "EPOCHS=12"]
    work = tmp_path / "work"
    with subprocess.Popen(command, cwd=tmp_path) as make:
        while make.poll() is None and not [*work.glob("runs/*/last.pt")]:
            time.sleep(0.01)
        make.kill()
    deadline = time.monotonic() + 60
    while processes_in(tmp_path):
        assert time.monotonic() < deadline
        time.sleep(0.1)
    assert not [*work.glob("runs/*/eval.json")]

    done = subprocess.run([*command, "LAUNCH_ONE=X=1"], cwd=tmp_path, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0 and done.stdout.count("held-out, ") == 2, done.stderr
    row = results.Study(work).plan.rows[0]
    stage(3, *row.flags, "--work", work, "--out", tmp_path / "alone")
    assert_identical(weights(work / "runs" / row.run), weights(tmp_path / "alone"))
    assert read(work / "runs" / row.run / "config.json")["hardware"]["threads"] == 1


def test_the_doctor_runs_the_stages_and_its_rate_reaches_the_plan(make):
    outcome = make("doctor", "WORK=work")
    assert not outcome.failure and set(outcome.stages) == {1, 2, 3, 4, 5, 6} and outcome.stages.count(3) == 5
    assert f"{read(Path('work/doctor.json'))['samples_per_s']:,.0f} samples/s" in make("plan", "WORK=work").output
    assert "no NVIDIA GPU is visible" in make("doctor", "WORK=work", "DEVICE=cuda").output


def test_a_logged_rate_is_samples_over_time_once_the_loaders_head_start_is_spent(tmp_path):
    files.write_json(tmp_path / "run/config.json", {"hardware": {"processes": 2}})
    seconds = [9] + [0.1] * 23 + [0.1, 0.1, 0.1, 3.7] * 18  # a step of 100 samples takes one on average
    write(tmp_path / "run/log.jsonl", "".join(f'{{"samples_per_s": {100 / own}}}\n' for own in seconds))
    assert estimate.logged_speed(tmp_path) == pytest.approx(50)


def machine_for(variables, monkeypatch):
    monkeypatch.setattr(machine, "SMALL_RUN_BYTES", 1)
    s = Variables(dict(word.split("=", 1) for word in ["STUDY=lite", "SEEDS=0", "SETUPS=cg-low", *variables.split()]))
    return machine.Machine(s, plan.rows_of(s, s.words("EXPERIMENTS")[:1]))


@pytest.mark.parametrize(
    ("gpus", "mode", "variables", "jobs", "threads"),
    [
        (0, "", "MODEL=RN-tiny", 16, 1),
        (0, "", "MODEL=RN-tiny JOBS=2", 2, 8),
        (0, "", "MODEL=RN-tiny JOBS=1", 1, None),
        (0, "", "MODEL=RN-tiny EXPERIMENTS=towers", 1, None),
        (0, "", "MODEL=RN-tiny TRAIN_FLAGS=--init=timm/resnet50", 1, None),
        (2, "Default", "MODEL=RN-tiny", 8, 1),
        (2, "Exclusive_Process", "MODEL=RN-tiny", 2, 1),
        (8, "Default", "MODEL=RN50", 8, 2),
        (8, "Default", "MODEL=RN50 GPUS=4", 2, 8),
        (8, "Default", "MODEL=RN-tiny LAUNCH=srun", 1, None),
        (8, "Default", "STUDY=paper", 1, None),
    ],
)
def test_runs_fill_the_machine(gpus, mode, variables, jobs, threads, monkeypatch):
    monkeypatch.setattr(hardware, "cores", lambda: 16)
    monkeypatch.setattr(machine, "visible_gpus", lambda: [str(i) for i in range(gpus)])
    monkeypatch.setattr(machine, "nvidia_smi", lambda *_: mode)
    found = machine_for(variables, monkeypatch)
    assert (found.jobs, found.threads) == (jobs, threads)


@pytest.mark.parametrize(
    ("cpu", "memory", "jobs"), [("max 100000", "max", 16), ("250000 100000", "max", 3), ("max 100000", "5", 4)]
)
def test_a_containers_limits_count(cpu, memory, jobs, tmp_path, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(16), raising=False)
    monkeypatch.setattr(machine, "visible_gpus", list)
    monkeypatch.setattr(hardware, "CGROUP", tmp_path)
    write(tmp_path / "cpu.max", cpu)
    write(tmp_path / "memory.max", memory)
    assert machine_for("MODEL=RN-tiny", monkeypatch).jobs == jobs


@pytest.mark.parametrize(
    "memory",
    [
        {"SLURM_MEM_PER_NODE": "600", "SLURM_MEM_PER_CPU": ""},
        {"SLURM_MEM_PER_CPU": "200"},
        {"SLURM_MEM_PER_GPU": "300", "SLURM_GPUS_ON_NODE": "2"},
    ],
)
def test_a_slurm_jobs_limits_count(memory, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)
    monkeypatch.setattr(hardware, "container_limit", lambda _: float("inf"))
    monkeypatch.setattr(hardware.torch, "get_num_threads", lambda: 32)
    monkeypatch.delenv("OMP_NUM_THREADS")
    for name, value in (memory | {"SLURM_CPUS_ON_NODE": "3"}).items():
        monkeypatch.setenv(name, value)
    assert (hardware.cores(), hardware.threads(), hardware.host_memory()) == (3, 3, 600 * 2**20)


def test_setup_rebuilds_a_stale_venv_and_upgrades_pip_before_it_asks_for_a_cuda_build(tmp_path):
    for name in ("Makefile", "requirements.txt"):
        write(tmp_path / name, (ROOT / name).read_bytes())
    write(tmp_path / ".venv/.installed", "")
    python = write(tmp_path / ".venv/bin/python", "#!/bin/sh\n")
    python.chmod(0o755)

    def commands(*words):
        return subprocess.run(["make", "-n", "setup", *words], cwd=tmp_path, capture_output=True, text=True).stdout

    assert "venv" not in commands()
    assert commands("CUDA=cu126").index("--upgrade-deps") < commands("CUDA=cu126").index("/whl/cu126")
    assert "--clear" not in commands("CUDA=cu126")
    write(python, "#!/bin/sh\nexit 1\n")  # as when it no longer finds its packages
    assert "--clear" in commands()


def test_gpus_are_shared_out_and_a_failed_step_is_shown(tmp_path, monkeypatch, capsys):
    write(tmp_path / "bin/nvidia-smi", "#!/bin/sh\nfor i in 0 1 2; do echo GPU $i: a stand-in; done\n").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path / 'bin'}:{os.environ['PATH']}")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3,1,-1,0")
    assert machine.visible_gpus() == ["3", "1"]
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    script = write(
        tmp_path / "s.py",
        "import os, sys; print('note:', os.environ['CUDA_VISIBLE_DEVICES']); sys.exit(sys.argv[1] or 0)",
    )
    found = machine_for(f"WORK={tmp_path} JOBS=3 WARM=no", monkeypatch)
    assert found.run(*([machine.Step(script, [""], f"log{i}", gpus="one")] for i in range(3)))
    assert sorted(capsys.readouterr().err.splitlines()) == ["note: 0", "note: 1", "note: 2"]
    assert not found.run([machine.Step(script, ["error: no"], "log", gpus="one"), machine.Step(script, [""], "next")])
    assert "error: no" in capsys.readouterr().err and not (tmp_path / "logs/next.log").exists()
