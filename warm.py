"""Start a stage from a process that has imported torch already, which spares seconds a step. steps.py uses it.

The first step of a `make` starts this file as a server. For each step it forks, and the fork runs the script from
disk as `python` would. The server holds the libraries and nothing of ours, so no run can affect another. It ends
when it has been idle for a moment. Whenever it cannot be had, the step starts in the ordinary way.
"""

import contextlib
import gc
import importlib
import json
import multiprocessing
import os
import runpy
import signal
import socket
import socketserver
import struct
import subprocess
import sys
from pathlib import Path
from typing import Any

LIBRARIES = ("torch", "torchvision", "open_clip")
IDLE_SECONDS = 3


def is_ours(connection: socket.socket) -> bool:
    """The socket has no file, and so no permissions: each end checks who is at the other."""
    _, user, _ = struct.unpack("3i", connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
    return bool(user == os.getuid())


# ---- Asking for a job --------------------------------------------------------------------------------------------


class Job:
    """A script that runs in a fork of the server. It is used as a subprocess.Popen is."""

    def __init__(self, connection: socket.socket, arguments: list[str], environment: dict[str, str]) -> None:
        reader, writer = os.pipe()
        self.stdout, self.replies = open(reader, errors="replace"), connection.makefile()  # noqa: SIM115
        try:
            socket.send_fds(connection, [b"!"], [writer])
        finally:
            os.close(writer)
        connection.sendall(json.dumps([arguments, environment]).encode() + b"\n")
        self.pid, self.returncode = int(self.replies.readline()), 0

    def terminate(self) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.kill(self.pid, signal.SIGTERM)

    def __enter__(self) -> "Job":
        return self

    def __exit__(self, *_: Any) -> None:
        with self.stdout, self.replies:
            self.returncode = int(self.replies.readline() or -signal.SIGKILL)


def start(name: str, python: list[str], arguments: list[str], environment: dict[str, str]) -> Job | None:
    """Run a script on the server of this name, which the command `python` starts if there is none."""
    if sys.platform != "linux":  # elsewhere, the system's libraries do not survive a fork
        return None
    address = f"\0clipstudy-{name}"
    with socket.socket(socket.AF_UNIX) as listener, contextlib.suppress(OSError):
        listener.bind(address)  # only the first to ask succeeds
        listener.listen(socket.SOMAXCONN)
        quiet: dict[str, Any] = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL)
        subprocess.Popen([*python, __file__, str(listener.fileno())], pass_fds=[listener.fileno()], **quiet)
    with socket.socket(socket.AF_UNIX) as connection, contextlib.suppress(OSError, ValueError):
        connection.connect(address)
        if is_ours(connection):
            return Job(connection, arguments, environment)
    return None


# ---- The server --------------------------------------------------------------------------------------------------


def run_script(arguments: list[str], environment: dict[str, str], output: int) -> None:
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    os.dup2(output, sys.stdout.fileno())
    os.dup2(output, sys.stderr.fileno())
    os.environ.update(environment)
    sys.argv, sys.path[0] = arguments, str(Path(arguments[0]).resolve().parent)
    runpy.run_path(arguments[0], run_name="__main__")


class Handler(socketserver.StreamRequestHandler):
    """In a fork of its own. It replies with the job's process id, and later with its exit status."""

    server: "Server"

    def handle(self) -> None:
        self.server.socket.close()  # or a step could wait on a server that has gone
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, signal.SIG_IGN)  # the job gets these too, and may want time to save
        _, (output,), _, _ = socket.recv_fds(self.request, 1, 1)
        arguments, environment = json.loads(self.rfile.readline())
        job = multiprocessing.get_context("fork").Process(target=run_script, args=(arguments, environment, output))
        job.start()
        os.close(output)
        self.wfile.write(f"{job.pid}\n".encode())
        job.join()
        self.wfile.write(f"{job.exitcode}\n".encode())


class Server(socketserver.ForkingMixIn, socketserver.UnixStreamServer):
    timeout, max_children, idle = IDLE_SECONDS, 10_000, False

    def verify_request(self, request: Any, client_address: Any) -> bool:
        return is_ours(request)

    def handle_timeout(self) -> None:
        self.idle = not self.active_children  # as of the last timeout
        super().handle_timeout()


def main() -> None:
    for library in LIBRARIES:
        importlib.import_module(library)
    if any(path.resolve().name.startswith("nvidia") for path in Path("/proc/self/fd").iterdir()):
        sys.exit("an import has opened the GPU, which a fork could not use")
    gc.freeze()  # the collector would otherwise visit, and so copy, every imported object in each fork
    server = Server("", Handler, bind_and_activate=False)
    server.socket = socket.socket(fileno=int(sys.argv[1]))
    while not server.idle:
        server.handle_request()


if __name__ == "__main__":
    main()
