"""Running chains of steps. The steps of a chain go in order, and chains go side by side, one in each slot."""

import collections
import itertools
import os
import time
from collections.abc import Callable, Sequence

from clipstudy import cli
from runner import SCRIPTS, child
from runner.console import Console, LogReader
from runner.machine import Machine
from runner.steps import Step

Chain = Sequence[Step]


def steps_for_one_process(machine: Machine, chain: Chain) -> Chain:
    """The first steps of a chain. Those of a run that need no launcher share a process, and so import torch once."""
    first = chain[0]
    shared = itertools.takewhile(lambda step: step.log == first.log and not machine.launcher(step), chain)
    return list(shared) or [first]


class Running:
    """A process that works on the first steps of a chain."""

    def __init__(self, machine: Machine, chain: Chain, slot: int, console: Console) -> None:
        self.chain = chain
        first = chain[0]
        log = machine.variables.work / "logs" / f"{first.log}.log"
        show_everything = bool(machine.variables["VERBOSE"]) or first.script == "06_report.py"
        self.reader = LogReader(log, console, show_everything)
        if first.title:
            console.say(first.title)

        commands = [[str(SCRIPTS / step.script), *step.flags] for step in steps_for_one_process(machine, chain)]
        job = child.Job(commands, machine.launcher(first), machine.environment(first, slot), log)
        self.process, self.succeeded = child.start(job)


class Scheduler:
    make_process: int | None = None  # the Make that started the runner. If it is killed, the study stops

    def __init__(self, machine: Machine) -> None:
        self.machine = machine
        self.console = Console()
        self.waiting: collections.deque[Chain] = collections.deque()
        self.running: dict[int, Running] = {}  # by slot
        self.steps_succeeded = 0
        self.steps_failed = 0

    def run(self, *chains: Chain, meanwhile: Callable[[], None] = lambda: None) -> bool:
        """Run the chains, and call `meanwhile` now and then. Returns whether every step succeeded."""
        self.waiting.extend(chain for chain in chains if chain)
        self.total = len(self.waiting)
        self.began = time.monotonic()
        try:
            while self.waiting or self.running:
                self.fill_free_slots()
                child.wait_for_any([job.process for job in self.running.values()])
                if self.make_process not in (None, os.getppid()):
                    raise KeyboardInterrupt
                for slot in list(self.running):
                    self.look_at(slot)
                meanwhile()
        finally:
            self.stop_all()
        return not self.steps_failed

    def fill_free_slots(self) -> None:
        for slot in range(self.machine.jobs):
            if self.waiting and slot not in self.running:
                self.running[slot] = Running(self.machine, self.waiting.popleft(), slot, self.console)

    def look_at(self, slot: int) -> None:
        """Show a slot's new output. If its process has ended, go on with the rest of its chain."""
        job = self.running[slot]
        has_ended = not job.process.is_alive()
        job.reader.show_new_lines(has_ended)
        if not has_ended:
            return

        del self.running[slot]
        self.steps_succeeded += job.succeeded.value
        rest = job.chain[job.succeeded.value :]
        if job.process.exitcode and rest:
            failed, *rest = rest
            self.steps_failed += 1
            job.reader.show_failure(failed.script)
            # No other step needs an analysis. Any other failure would probably repeat itself, so no new chain starts.
            if failed.script != "05_analyze.py":
                self.waiting.clear()
                return
        if rest:
            self.running[slot] = Running(self.machine, rest, slot, self.console)
        elif self.waiting and self.total > 1:
            self.show_time_left()

    def show_time_left(self) -> None:
        to_do = len(self.waiting) + len(self.running) / 2  # the running chains count as half done
        minutes = (time.monotonic() - self.began) / 60 * to_do / (self.total - to_do)
        runs_left = cli.counted(len(self.waiting) + len(self.running), "run")
        self.console.say(f"{runs_left} to go, in about {max(1, minutes):,.0f} min")

    def stop_all(self) -> None:
        """A trainer that is told to stop saves its checkpoint first."""
        self.console.clear_bar()
        for job in self.running.values():
            job.process.terminate()
        for job in self.running.values():
            job.process.join()
