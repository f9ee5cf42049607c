"""Make itself, and how the runner shares the machine: warm processes, runs at a time, GPUs, and kills."""

import contextlib
import os
import subprocess
import sys
import time
from pathlib import Path

import pytest
from helpers import ROOT, assert_identical, forked, read, stage, weights, write

import results
from clipstudy import (
    files,
    hardware,
)
from runner import child, console, estimate, machine, plan
from runner.scheduler import Scheduler
from runner.steps import Step
from runner.variables import Variables

MAKE = ["make", "-s", "-f", ROOT / "Makefile"]


def test_variables_reach_the_runner_as_they_were_typed(tmp_path):
    shim = write(tmp_path / "python", '#!/bin/sh\nprintf "%s\\n" "$@"\n')
    shim.chmod(0o755)
    typed = ["HELD_OUT=it's $x$,50%_a,<b> `id`;=1+1 #", "TEST_DOMAINS=Line $(art", "FLAGS.sae=--epochs 1"]
    done = subprocess.run([*MAKE, "-j3", "main", "upper", *typed, f"PYTHON={shim}"], capture_output=True, text=True)
    lines = done.stdout.splitlines()
    assert lines[:6] == ["-P", "-m", "runner", "make", "main", "upper"] and sorted(lines[6:]) == sorted(typed)


def processes_in(folder):
    found = []
    for process in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            found += [process.name] if (process / "cwd").resolve() == folder else []
    return found


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_killing_make_leaves_no_trainer_and_the_study_goes_on_to_the_weights_of_lone_scripts(small, tmp_path):
    command = [*MAKE, "quick", f"PYTHON={sys.executable}", *small, "SEEDS=0,1", "EPOCHS=12"]
    command.append("TRAIN_FLAGS=--snapshot-every 0 --precision fp32 --save-minutes 0")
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
    write(tmp_path / "run/log.jsonl", "".join(f'{{"samples_per_s": {100 / step}}}\n' for step in seconds))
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


def step(script, argument="", log="log"):
    return Step(str(script), [argument], log, gpus="one")


def test_gpus_are_shared_out_and_each_run_knows_its_share(tmp_path, monkeypatch, capsys):
    write(tmp_path / "bin/nvidia-smi", "#!/bin/sh\nfor i in 0 1; do echo GPU $i: a stand-in; done\n").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path / 'bin'}:{os.environ['PATH']}")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3,1,-1,0")
    assert machine.visible_gpus() == ["3", "1"]
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    script = write(tmp_path / "s.sh", "")
    launcher = """sh -c 'echo note: $2 $CUDA_VISIBLE_DEVICES $CLIPSTUDY_RUNS_PER_GPU' sh"""
    monkeypatch.setattr(machine.Machine, "launcher", lambda *_: launcher)
    scheduler = Scheduler(machine_for(f"WORK={tmp_path} JOBS=3", monkeypatch))
    assert scheduler.run(*([step(script, name, name)] for name in "abc"))
    assert sorted(capsys.readouterr().err.splitlines()) == ["note: a 0 2", "note: b 1 1", "note: c 0 2"]


@pytest.mark.parametrize(("variables", "processes"), [("", 2), ("WARM=no", 4)])
def test_a_failed_analysis_stops_nothing_and_any_other_failure_does(
    variables, processes, tmp_path, monkeypatch, capsys
):
    """With real processes, which are spawned as on a Mac."""
    monkeypatch.setattr(child, "CAN_FORK", False)
    monkeypatch.setattr("runner.scheduler.SCRIPTS", tmp_path)
    code = (
        f"import os, sys\nprint(os.getpid(), file=open(r'{tmp_path}/pids', 'a'))\nif sys.argv[1]: sys.exit(sys.argv[1])"
    )
    for name in ("04_eval.py", "05_analyze.py"):
        write(tmp_path / name, code)
    chain = [step("04_eval.py"), step("05_analyze.py", "error: first"), step("05_analyze.py")]
    chain += [step("04_eval.py", "error: second"), step("05_analyze.py")]
    scheduler = Scheduler(machine_for(f"WORK={tmp_path} JOBS=1 {variables}", monkeypatch))
    assert not scheduler.run(chain, [step("04_eval.py", log="next")])

    pids = (tmp_path / "pids").read_text().split()
    assert (len(pids), len(set(pids))) == (4, processes) and not (tmp_path / "logs/next.log").exists()
    shown = [line.partition(". ")[0] for line in capsys.readouterr().err.splitlines()]
    assert shown == ["error: first", "05_analyze.py failed", "error: second", "04_eval.py failed"]


def run_scripts(folder, monkeypatch, *texts):
    """Run each text as a stage of one run, in real processes. Returns the lines that they added to `found`."""
    monkeypatch.setattr("runner.scheduler.SCRIPTS", folder)
    monkeypatch.setattr(child, "CAN_FORK", False)
    start = f"import os, sys\nos.chdir(r'{folder}')\nsys.path.insert(0, '.')\nfound = open('found', 'a', 1)\n"
    chain = [step(write(folder / f"{i}.py", start + text).name) for i, text in enumerate(texts)]
    scheduler = Scheduler(machine_for(f"WORK={folder} JOBS=1", monkeypatch))

    def refuse_a_loop():
        assert len((folder / "found").read_text().split()) <= len(texts)

    write(folder / "found", "")
    assert scheduler.run(chain, meanwhile=refuse_a_loop)
    return (folder / "found").read_text().split()


def test_a_stage_gets_code_that_was_edited_during_the_one_before_and_may_end_with_exit(tmp_path, monkeypatch):
    write(tmp_path / "shared.py", "VERSION = 'old'")
    show = "import shared\nprint(shared.VERSION, file=found)\n"
    edit = """open('shared.py', 'w').write("VERSION = 'newer'")\n"""
    assert run_scripts(tmp_path, monkeypatch, show + edit, show + "sys.exit(0)") == ["old", "newer"]


def test_a_stages_progress_is_a_bar_on_a_terminal_and_a_line_now_and_then_elsewhere(tmp_path, monkeypatch, capsys):
    def shown():
        reader = console.LogReader(write(tmp_path / "log", ""), console.Console(), show_everything=False)
        write(tmp_path / "log", "progress: icons: 25% 1M/4M\nprogress: icons: 50% 2M/4M\nnote: done\nprogress: ic")
        reader.show_new_lines(has_ended=False)
        return capsys.readouterr().err

    quarter, half = (f"icons: {n}% |{'#' * (n // 5):<20}| {n // 25}M/4M" for n in (25, 50))
    assert shown() == f"{quarter}\nnote: done\n"
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    assert shown() == f"{quarter}\r\033[K{half}\r\033[Knote: done\n"


def test_tests_that_fork_are_skipped_where_a_macs_gpu_is_a_device(monkeypatch):
    monkeypatch.setattr(hardware.torch.backends.mps, "is_available", lambda: True)
    with pytest.raises(pytest.skip.Exception, match="Mac's GPU"), forked(print):
        pass
