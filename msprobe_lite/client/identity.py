"""Gives a client its id, and works out which job it belongs to."""

import itertools
import multiprocessing
import os
import socket
import uuid

from msprobe_lite.config.options import env_var_name
from msprobe_lite.records.codec.control import Hello

# `msprobe-lite run` sets this to a new job id, for all the processes that it starts.
JOB_VARIABLE = "MSPROBE_LAUNCHED_JOB"

# The n-th `attach` of every rank belongs to the job's n-th run.
_attach_numbers = itertools.count()


def new_hello(run: str | None, rank: int, *, role: str | None = None, launcher: bool = False, job: str = "") -> Hello:
    """Return the hello of a new client. The processes of one job get the same `job`, so they share a run."""
    client = uuid.uuid4().hex
    job = job or os.environ.get(JOB_VARIABLE, "")
    job = job or (f"{key} #{next(_attach_numbers)}" if (key := _job_key()) else client)
    # A Ray worker learns its role only after it has attached.
    role = role or os.environ.get(env_var_name("role"), "")
    return Hello(client, job, run, rank, socket.gethostname(), launcher=launcher, role=role)


def _job_key() -> str:
    """Return a string that all ranks of a job compute alike, without communicating. It is empty outside a job."""
    environment = os.environ
    parent = f"{socket.gethostname()} {os.getppid()}"
    if "MASTER_PORT" not in environment:
        return parent if multiprocessing.parent_process() else ""
    rendezvous = " ".join(environment.get(name, "") for name in ("MASTER_ADDR", "MASTER_PORT", "TORCHELASTIC_RUN_ID"))
    # All single-node jobs meet at localhost, so only their launchers' processes tell them apart.
    if environment.get("LOCAL_WORLD_SIZE", "") == environment.get("WORLD_SIZE"):
        return f"{rendezvous} {parent}"
    if environment.get("MASTER_ADDR") in ("localhost", "127.0.0.1"):
        return f"{rendezvous} {socket.gethostname()}"
    return rendezvous
