"""`msprobe-lite check PATH`."""

import itertools
import logging
from collections.abc import Iterable
from pathlib import Path

from msprobe_lite.cli.loading import in_plain_words
from msprobe_lite.cli.running import COULD_NOT_DO_THE_JOB
from msprobe_lite.config.errors import MsprobeError, require_writable
from msprobe_lite.config.options import ServerOptions
from msprobe_lite.service.desk import Desk
from msprobe_lite.service.devices import worker_devices
from msprobe_lite.service.display import Display
from msprobe_lite.service.offline import Stream, judge_streams, recordings_in, stream_of
from msprobe_lite.transport.recording import SUFFIX
from msprobe_lite.upstream.dump_files import FILE_NAME, dumps_in, read_dump

log = logging.getLogger(__name__)


def check_path(path: Path, device: str | None, options: ServerOptions) -> int:
    files = dumps_in(path)
    recordings = recordings_in(path, may_be_none=True) if path.is_dir() or not files else []
    if not (files or recordings):
        raise MsprobeError(
            f"{path} holds no *{SUFFIX} file and no {FILE_NAME}; give the folder that record= or dump_path named"
        )
    if len(files) == 1:  # what is wrong with it is said before the workers take their seconds to start
        with in_plain_words():
            read_dump(files[0])
    require_writable(options.out, "--out")
    if not files:
        if device:
            log.warning("--device has no effect on a recording; --devices names those that judge")
        return _judge(map(stream_of, recordings), options)
    from msprobe_lite.cli.check_dumps import open_dumps, streams_of  # it loads torch

    dumps = open_dumps(device)
    streams = streams_of(dumps, files, options.policy)
    return _judge(itertools.chain(map(stream_of, recordings), streams), options)


def _judge(streams: Iterable[Stream], options: ServerOptions) -> int:
    workers = worker_devices(options.devices)
    desk = Desk(options.out, workers, options.policy, holds_runs=True, evidence_bytes=options.evidence_bytes)
    display = Display(desk)
    try:
        intact = judge_streams(desk, streams)
    finally:
        desk.close()
        display.clear()
    statuses = {summary.exit_status for summary in display.summaries}
    return 1 if 1 in statuses else 0 if intact and statuses == {0} else COULD_NOT_DO_THE_JOB
