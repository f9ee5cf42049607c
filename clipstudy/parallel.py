"""Working with the other processes that torchrun started: exchanging values, and stopping together."""

from __future__ import annotations

import contextlib
import contextvars
import datetime
import functools
import logging
import os
import sys
import traceback
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from PIL import Image
from torch import Tensor, nn

from clipstudy.cli import UserError

ALONE = contextvars.ContextVar("alone", default=False)


@contextlib.contextmanager
def alone() -> Iterator[None]:
    """In this block, this process behaves as if there were no others."""
    token = ALONE.set(True)
    try:
        yield
    finally:
        ALONE.reset(token)


def rank() -> int:
    return dist.get_rank() if dist.is_initialized() and not ALONE.get() else 0


def world_size() -> int:
    return dist.get_world_size() if dist.is_initialized() and not ALONE.get() else 1


def abort(error: BaseException) -> NoReturn:
    """End this process at once, which ends the others. Closing NCCL in good order would wait for them."""
    status = error.code if isinstance(error, SystemExit) else 1
    if not isinstance(error, SystemExit):
        traceback.print_exception(error)
    elif isinstance(status, str):
        print(status, file=sys.stderr)
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(1 if isinstance(status, str) else status or 0)


@functools.cache
def host_group() -> Any:
    """Make the channel for small messages, which never waits for a GPU. Analyses can finish hours apart."""
    return dist.new_group(backend="gloo", timeout=datetime.timedelta(days=1))


def limit_waits(minutes: float) -> None:
    """From now on, end the job if another process does not answer in time, for example because its disk hangs."""
    if world_size() > 1:
        groups: list[Any] = [host_group(), dist.group.WORLD]
        for group in groups:
            group.set_timeout(datetime.timedelta(minutes=minutes))


def exchange(value: Any) -> list[Any]:
    """Collect every process's `value`, in the order of their ranks."""
    values = [value] * world_size()
    if world_size() > 1:
        try:
            dist.all_gather_object(values, value, group=host_group())
        except RuntimeError as error:
            raise UserError(
                f"another process has ended or is stuck ({str(error)[:150]}). "
                "What was saved is intact: run the same command to continue"
            ) from error
    return values


@contextlib.contextmanager
def together() -> Iterator[None]:
    """If this block fails on any process, stop them all with one message. The block must not communicate."""
    if world_size() == 1:
        yield
        return
    host_group()
    message = None
    try:
        yield
    except (UserError, OSError) as error:
        message = str(error)
    messages = dict.fromkeys(filter(None, exchange(message)))
    if messages:
        if rank() == 0:
            print("error: " + "\n".join(messages), file=sys.stderr, flush=True)
        exchange(None)  # wait for the message, because torchrun ends all processes as soon as one exits
        sys.exit(1)


def on_leader(action: Callable[..., Any], *inputs: Any) -> None:
    """Let only the first process do something, such as writing a file. If that fails, all processes stop."""
    with together():
        if rank() == 0:
            action(*inputs)


def gather(parts: list[Any], device: torch.device) -> Tensor | None:
    """Join every process's micro-batches of one tensor. Returns None if the parts are None.

    Every process then computes the whole loss, and backpropagates into its own rows.
    """
    if parts[0] is None:
        return None
    mine = torch.cat(parts).to(device, non_blocking=True)
    processes = world_size()
    if processes == 1:
        return mine
    by_process = [torch.empty_like(mine) for _ in range(processes)]
    dist.all_gather(by_process, mine.detach())
    if mine.requires_grad:
        # DistributedDataParallel averages the gradients of the processes, but these must be added up.
        mine.register_hook(lambda gradient: gradient * processes)
    by_process[rank()] = mine
    return torch.cat(by_process)


def with_shared_gradients(module: nn.Module) -> nn.Module:
    """Wrap a module so that each backward pass averages its gradients over the processes."""
    # Given device_ids, DistributedDataParallel would move the inputs to the GPU. The tokens must stay on the host.
    return nn.parallel.DistributedDataParallel(module) if world_size() > 1 else module


def run_stage(main: Callable[[], None]) -> None:
    """Run a stage. An error that the user can fix becomes one message on standard error, without a traceback."""
    logging.getLogger("open_clip").setLevel(logging.ERROR)  # it warns about every untrained model
    warnings.simplefilter("ignore", Image.DecompressionBombWarning)  # we have a limit of our own
    warnings.filterwarnings("ignore", module="PIL.TiffImagePlugin")  # it warns about every damaged EXIF block
    try:
        try:
            main()
            if dist.is_initialized():
                exchange(None)  # no process leaves while another still works
                dist.destroy_process_group()
        except (UserError, OSError) as error:
            sys.exit(f"error: {error}")
        except RuntimeError as error:
            if str(error).startswith("DataLoader worker"):
                sys.exit(f"error: {error} If memory or /dev/shm ran out, lower --workers")
            raise
        except KeyboardInterrupt:
            sys.exit("interrupted: run the same command to continue")
    except BaseException as error:
        if dist.is_initialized():
            abort(error)
        raise
