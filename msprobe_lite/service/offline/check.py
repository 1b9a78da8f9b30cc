"""Finds the recordings and dumps under a path, checks them, and works out the exit status."""

import itertools
import logging
from collections.abc import Iterable
from pathlib import Path

from msprobe_lite.config.options import ServerOptions
from msprobe_lite.errors import MsprobeError, require_writable
from msprobe_lite.records.summary import Summary
from msprobe_lite.report.store.paths import list_stores
from msprobe_lite.service.console import ServerConsole
from msprobe_lite.service.core import OFFLINE, ServerCore
from msprobe_lite.service.events import RunEnded, ServerListener
from msprobe_lite.service.offline.streams import InputStream, check_streams
from msprobe_lite.service.workers.devices import worker_devices
from msprobe_lite.transport.recording import SUFFIX, find_recordings, read_chunks
from msprobe_lite.upstream.dumps.files import FILE_NAME, find_dumps, read_dump
from msprobe_lite.util import progress

log = logging.getLogger(__name__)

_OUTCOMES_WORST_FIRST = ("wrong", "incomplete", "clean")


def check_path(path: Path, device: str | None, options: ServerOptions) -> int:
    """Check every recording and dump under a path, write the reports, and print each run's table.

    Args:
        path: A recording, a dump, or a folder with any number of both.
        device: The device that reruns the calls of a dump that has only statistics. None picks the best one here.
        options: The output folder, the workers' devices and the policy.

    Returns:
        The exit status of the run with the worst outcome.

    Raises:
        MsprobeError: There is nothing to check, or the reports cannot be written.
    """
    dumps = find_dumps(path)
    recordings = find_recordings(path, allow_empty=True) if path.is_dir() or not dumps else []
    if not (dumps or recordings):
        if list_stores(path):
            raise MsprobeError(
                f"{path} holds runs that are checked already; `msprobe-lite view` and `report` show them"
            )
        raise MsprobeError(
            f"{path} holds no *{SUFFIX} file and no {FILE_NAME}; give the folder that record= or dump_path named"
        )
    if len(dumps) == 1:  # if it cannot be read, say so before the workers take seconds to start
        read_dump(dumps[0])
    require_writable(options.out, "--out")
    streams: Iterable[InputStream] = [InputStream(str(file), read_chunks(file)) for file in recordings]
    if dumps:
        with progress.activity("loading torch"):
            from msprobe_lite.service.offline.dumps import dump_streams, open_dumps

            streams = itertools.chain(streams, dump_streams(open_dumps(device), dumps, options.policy))
    elif device:
        log.warning("--device has no effect on a recording; --devices names the devices that check it")
    summaries = _check(streams, options)
    # If there was no run at all, the empty summary is incomplete.
    worst = min(summaries, key=lambda summary: _OUTCOMES_WORST_FIRST.index(summary.outcome), default=Summary())
    return worst.exit_status


class _SummaryCollector(ServerListener):
    def __init__(self) -> None:
        self.summaries: list[Summary] = []

    def on_run_ended(self, run: RunEnded) -> None:
        self.summaries.append(run.summary)


def _check(streams: Iterable[InputStream], options: ServerOptions) -> list[Summary]:
    with progress.activity("starting the workers"):
        devices = worker_devices(options.devices, needs_gpu_peer=options.policy.upstream_decides)
        core = ServerCore(options.out, devices, options.policy, evidence_bytes=options.evidence_bytes, owner=OFFLINE)
    collector = _SummaryCollector()
    try:
        with ServerConsole() as console:
            core.events.subscribe(console)
            core.events.subscribe(collector)
            check_streams(core, streams)
    finally:
        with progress.activity("writing the page"):
            core.close()
    return collector.summaries
