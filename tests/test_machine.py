"""How Make shares the machine: warm processes, runs at a time, and GPUs."""

import contextlib
import os
import signal
import subprocess
import sys
import time

import pytest
from helpers import HELD_OUT, ROOT, assert_identical, read, stage, weights, write

import steps
import study
import warm

linux = pytest.mark.skipif(sys.platform != "linux", reason="warm processes are for Linux")
LIGHT_SERVER = f"import sys; sys.path.append({str(ROOT)!r}); import warm; warm.LIBRARIES = (); warm.main()"


@linux
def test_a_warm_job_behaves_as_a_script_and_leaves_nothing_to_the_next(tmp_path):
    name = os.urandom(8).hex()

    def start(code, *arguments, **environment):
        script = write(tmp_path / "script.py", f"import os, signal, sys, time\n{code}")
        return warm.start(name, [sys.executable], [str(script), *arguments], environment)

    def outcome(job):
        with job:
            output = job.stdout.read()
        return job.returncode, output

    write(tmp_path / "beside.py", "")
    code = "import beside; print('torch' in sys.modules, __name__, sys.argv[1:], os.environ['X']); sys.left = 1"
    assert outcome(start(code, "a b", X="é")) == (0, "True __main__ ['a b'] é\n")
    code = "print(hasattr(sys, 'left'), 'X' in os.environ, {'beside', 'common'} & set(sys.modules))"
    assert outcome(start(code)) == (0, "False False set()\n")
    assert outcome(start("sys.exit('error: no')")) == (1, "error: no\n")
    assert "ZeroDivisionError" in outcome(start("1 / 0"))[1]
    assert outcome(start("os.kill(os.getpid(), signal.SIGKILL)")) == (-signal.SIGKILL, "")
    job = start("signal.signal(signal.SIGTERM, lambda *_: sys.exit(143)); print(flush=True); time.sleep(60)")
    job.stdout.readline()
    job.terminate()
    assert outcome(job) == (143, "")


@linux
def test_a_server_that_cannot_start_is_done_without(tmp_path):
    assert warm.start(os.urandom(8).hex(), ["false"], ["script.py"], {}) is None


@linux
def test_a_launchers_variables_reach_its_own_warm_jobs_alone(tmp_path, monkeypatch):
    monkeypatch.setattr(warm, "__file__", str(write(tmp_path / "server.py", LIGHT_SERVER)))
    script = write(tmp_path / "script.py", "import os; print(os.environ.get('X'))")
    machine = steps.Machine(1, [], os.urandom(8).hex())
    for prefix, expected in (("X=1", "1"), ("", "None"), ("X=2", "2")):
        with machine.start(prefix, [sys.executable, str(script)], {}) as job:
            assert isinstance(job, warm.Job) and job.stdout.read().strip() == expected


@linux
def test_a_study_that_is_killed_goes_on_to_the_weights_of_lone_scripts(world, tmp_path):
    variables = f"STUDY=custom WORK=work DOMAINS_ROOT={world}/tree NATURAL=photo TEST_DOMAINS=sketch SETUPS=cg-high"
    variables += " MODEL=RN-tiny EPOCHS=3 BATCH=16 WARMUP=2"
    command = ["make", "-f", ROOT / "Makefile", "quick", f"PYTHON={sys.executable}", f"HELD_OUT={HELD_OUT}"]
    command += [*variables.split(), "TRAIN_FLAGS=--precision fp32 --snapshot-every 0"]
    work = tmp_path / "work"
    with subprocess.Popen(command, cwd=tmp_path, start_new_session=True) as make:
        while make.poll() is None and not [*work.glob("runs/*/last.pt")]:
            time.sleep(0.01)
        os.killpg(make.pid, signal.SIGKILL)
    assert len([*work.glob("runs/*/model.pt")]) < 3
    subprocess.run(command, cwd=tmp_path, check=True, timeout=600)

    flags = "--base none --domains all --test-domain sketch --model RN-tiny --epochs 3 --batch-size 16 --warmup 2"
    for seed in range(3):
        run, alone = work / f"runs/RN-tiny_clip_none_all_test-sketch_seed{seed}", tmp_path / f"alone{seed}"
        stage(3, *flags.split(), "--precision", "fp32", "--seed", seed, "--work", work, "--out", alone)
        assert_identical(weights(run), weights(alone))
        assert read(run / "config.json")["hardware"]["threads"] == 1


@pytest.mark.parametrize(
    ("gpus", "variables", "jobs", "threads"),
    [
        (0, "MODEL=RN-tiny", "16", 1),
        (0, "MODEL=RN-tiny JOBS=2", "2", 8),
        (0, "MODEL=RN-tiny JOBS=1", "1", None),
        (0, "MODEL=RN-tiny EXPERIMENTS=towers", "1", None),
        (0, "MODEL=RN50", "1", None),
        (2, "MODEL=RN-tiny", "8", 1),
        (8, "MODEL=RN50", "8", 2),
        (8, "MODEL=RN50 GPUS=4", "2", 8),
        (8, "MODEL=RN-tiny LAUNCH=srun", "", None),
        (8, "STUDY=paper", "", None),
    ],
)
def test_runs_fill_the_machine(gpus, variables, jobs, threads, monkeypatch):
    monkeypatch.setattr(study, "cores", lambda: 16)
    monkeypatch.setattr(study, "gpus", lambda: [str(i) for i in range(gpus)])
    monkeypatch.setattr(study, "SMALL_RUN_BYTES", 1)
    found = study.Study(study.parse_variables(["STUDY=custom", "DOMAINS_ROOT=x", "DOMAINS=real a", *variables.split()]))
    assert (found["JOBS"], found["THREADS"]) == (jobs, f"OMP_NUM_THREADS={threads}" if threads else "")


@pytest.mark.parametrize(
    ("cpu", "memory", "jobs"), [("max 100000", "max", "16"), ("250000 100000", "max", "3"), ("max 100000", "5", "4")]
)
def test_a_containers_limits_count(cpu, memory, jobs, tmp_path, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(16), raising=False)
    monkeypatch.setattr(study, "gpus", list)
    monkeypatch.setattr(study, "SMALL_RUN_BYTES", 1)
    monkeypatch.setattr(study, "CGROUP", tmp_path)
    write(tmp_path / "cpu.max", cpu)
    write(tmp_path / "memory.max", memory)
    assert study.Study({})["JOBS"] == jobs


def test_gpus_are_found_and_shared_out(tmp_path, monkeypatch):
    write(tmp_path / "nvidia-smi", "#!/bin/sh\nfor i in 0 1 2 3 4; do echo GPU $i: a stand-in; done\n").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(study, "gpus", study.gpus.__wrapped__)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3,1,-1,0")
    assert study.gpu_groups(study.Study({})) == ["3", "1"]
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    machine = steps.Machine(3, study.gpu_groups(study.Study({"GPUS": "2"})), "")

    def take(stack):
        return stack.enter_context(machine.share(tmp_path))["CUDA_VISIBLE_DEVICES"]

    (tmp_path / "logs").mkdir()
    with contextlib.ExitStack() as long:
        assert take(long) == "0,1"
        with contextlib.ExitStack() as short:
            assert take(short) == "2,3"
        assert [take(long), take(long)] == ["2,3", "0,1"]
