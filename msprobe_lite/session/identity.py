"""Who a client is, and which job it belongs to."""

import itertools
import multiprocessing
import os
import socket
import uuid

from msprobe_lite.config.options import variable
from msprobe_lite.records.messages import Hello

# Set by `msprobe-lite run`, for all the processes that it spawns.
JOB_VARIABLE = "MSPROBE_LAUNCHED_JOB"

_attachments = itertools.count()


def new_hello(run: str | None, rank: int, *, role: str | None = None, launcher: bool = False) -> Hello:
    client = uuid.uuid4().hex
    job = os.environ.get(JOB_VARIABLE) or (
        f"{shared} #{next(_attachments)}" if (shared := _shared_by_ranks()) else client
    )
    # A Ray worker learns its role after it has attached.
    role = role or os.environ.get(variable("role"), "")
    return Hello(client, job, run, rank, socket.gethostname(), launcher=launcher, role=role)


def _shared_by_ranks() -> str:
    """Something that the ranks of one job have in common, found without a word between them."""
    environment = os.environ
    parent = f"{socket.gethostname()} {os.getppid()}"
    if "MASTER_PORT" not in environment:
        return parent if multiprocessing.parent_process() else ""
    meeting = " ".join(environment.get(name, "") for name in ("MASTER_ADDR", "MASTER_PORT", "TORCHELASTIC_RUN_ID"))
    # Every single-node job meets at localhost, so there the launcher's process tells them apart.
    on_one_node = environment.get("LOCAL_WORLD_SIZE", "") == environment.get("WORLD_SIZE")
    local = environment.get("MASTER_ADDR") in ("localhost", "127.0.0.1")
    return f"{meeting} {parent}" if on_one_node else f"{meeting} {socket.gethostname()}" if local else meeting
