"""Attaches in a process that `diagnose` has started, with the changes that the run asks for."""

import multiprocessing
import os
import pkgutil
import zlib

import msgspec
import torch

from msprobe_lite.diagnose.changes.ending import Ending
from msprobe_lite.diagnose.events import REQUEST_VARIABLE, Request
from msprobe_lite.session import attach, sources


def attach_launched() -> None:
    """Attach. This is called right after the import of torch, so a script's own seed replaces ours."""
    request = msgspec.json.decode(os.environ[REQUEST_VARIABLE], type=Request)
    # Ranks that have not been seeded differ from each other, and they still must.
    identity = os.environ.get("RANK", "0") + multiprocessing.current_process().name
    torch.manual_seed(zlib.crc32(identity.encode()))
    for name in request.changes:
        if (source := pkgutil.resolve_name(f"{__package__}.changes.{name}")(request)) is not None:
            sources.process_sources.append(source)
    sources.process_sources.append(Ending(request))
    attach.attach_launched()
