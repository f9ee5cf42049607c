"""Working with the other processes that torchrun started: exchanging values, and stopping together."""

from __future__ import annotations

import contextlib
import contextvars
import datetime
import functools
import os
import sys
import traceback
from collections.abc import Iterator
from typing import Any, NoReturn

import torch.distributed as dist

from clipstudy.cli import UserError

ALONE = contextvars.ContextVar("alone", default=False)  # while it is set, this process takes no notice of the others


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
    """Small messages go between hosts, so they never wait for a GPU. Analyses can finish hours apart."""
    return dist.new_group(backend="gloo", timeout=datetime.timedelta(days=1))


def limit_waits(minutes: float) -> None:
    """For work that keeps in step: a peer that is frozen or stuck, as on a dead disk, ends the job."""
    if world_size() > 1:
        groups: list[Any] = [host_group(), dist.group.WORLD]
        for group in groups:
            group.set_timeout(datetime.timedelta(minutes=minutes))


def exchange(value: Any) -> list[Any]:
    """Every process's `value`, by rank."""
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
    """A fault in this block on any process stops them all, with one message. The block must not communicate."""
    if world_size() == 1:
        yield
        return
    host_group()
    fault = None
    try:
        yield
    except (UserError, OSError) as error:
        fault = str(error)
    if faults := dict.fromkeys(filter(None, exchange(fault))):
        if rank() == 0:
            print("error: " + "\n".join(faults), file=sys.stderr, flush=True)
        exchange(None)  # torchrun ends the rest as soon as one exits
        sys.exit(1)
