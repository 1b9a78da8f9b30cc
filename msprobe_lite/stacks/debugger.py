"""Implements the interface of mindstudio-probe that vllm-ascend, sglang, MindSpeed and verl call."""

import logging
import os
import re
import sys
from collections.abc import Iterable, Mapping
from pathlib import Path
from types import SimpleNamespace
from typing import Any, ClassVar

from msgspec.structs import replace
from torch import nn

from msprobe_lite.capture.ranks import current_rank
from msprobe_lite.capture.sampling.kinds import Batch
from msprobe_lite.config.options import AttachOptions
from msprobe_lite.config.resolve import resolve_attach_options
from msprobe_lite.errors import MsprobeError
from msprobe_lite.session.attach import PathLike, as_modules, attach_suspended, reporting_errors
from msprobe_lite.session.messages import log_notes
from msprobe_lite.stacks.worker import name_replica, worker

log = logging.getLogger(__name__)

# verl names a folder for each of its steps and stages, and never calls `step`.
_FOLDER_OF_STAGE = re.compile(r"(.*)[/\\]step_(\d+|unknown)[/\\][^/\\]+")


class _Regions:
    """Checks a process between each `start` and `stop`, in steps that the caller counts."""

    def __init__(self, options: AttachOptions) -> None:
        self._attach(options)
        self.step_number = 0
        self._is_started = self._has_connected = False
        self._is_left_out = self._has_batches = False

    def start(self, models: list[nn.Module], rank_id: int | None, batch: Batch | None) -> None:
        if not self._has_connected:
            self._connect(rank_id)
        controller = self.attachment.controller
        controller.add_models(models)
        if not (self._is_started or self._is_left_out):
            self._is_started = True
            controller.resume()
            controller.enter_thread()
        if batch is not None:
            self._has_batches = True
            controller.begin_batch(batch)

    def stop(self) -> None:
        if self._is_started:
            self._is_started = False
            self.attachment.controller.suspend()
            self.attachment.end_batch()
            self._deliver()

    def begin_step(self, number: int) -> None:
        self.step_number = number
        self.attachment.end_batch()
        self.attachment.step(number)
        if not self._is_started:
            self._deliver()

    def _deliver(self) -> None:
        """Prepare for being killed, as Ray's actors are. A server has done so, and must not wait for its device."""
        if not self._has_batches:
            self.attachment.rest()

    def _attach(self, options: AttachOptions) -> None:
        self.attachment = attach_suspended(options)
        self.attachment.step(0)

    def _connect(self, rank_id: int | None) -> None:
        """Connect, now that the process has joined its group. `rank_id` replaces its rank in the choice of ranks."""
        options = self.attachment.options
        if rank_id is not None and rank_id != current_rank():
            name_replica(rank_id - current_rank())
            if options.ranks is not None and rank_id in options.ranks:
                self._attach(replace(options, ranks=None))
                self.attachment.step(self.step_number)
            self._is_left_out = options.ranks is not None and rank_id not in options.ranks
        self._has_connected = True
        if not self._is_left_out and self.attachment.sink.destination is None:
            self.attachment.sink.connect()


class PrecisionDebugger:
    """Checks the operator calls between `start` and `stop`, where mindstudio-probe would dump them.

    A process has one. A second object shares it, and the methods may be called on the class.

    Args:
        config_path: mindstudio-probe's `config.json`, or a TOML file of ours.
        task: Is ignored, since every task gives verdicts.
        dump_path: Where the reports go, in place of the file's `dump_path`.
        level: Is ignored, since each row has both its operator and its module.
        step: The steps to check, in place of the file's `step`.

    Raises:
        MsprobeError: The file or an argument is wrong.

    Example:
        debugger = PrecisionDebugger("config.json")
        for batch in batches:
            debugger.start(model)
            train_step(batch)
            debugger.stop()
            debugger.step()
    """

    _regions: ClassVar[_Regions | None] = None
    # verl sets `service.config.dump_path` before each stage, which tells us its step.
    service: ClassVar[Any] = SimpleNamespace(config=SimpleNamespace(dump_path=None))

    def __init__(
        self,
        config_path: PathLike | None = None,
        task: str | None = None,
        dump_path: PathLike | None = None,
        level: str | None = None,
        step: Iterable[int | str] | None = None,
    ) -> None:
        if (regions := PrecisionDebugger._regions) and not regions.attachment.is_closing:
            return
        stage = _FOLDER_OF_STAGE.fullmatch(os.fspath(dump_path)) if isinstance(dump_path, str | Path) else None
        arguments = {"config": config_path, "out": stage[1] if stage else dump_path, "steps": step or None}
        with reporting_errors():
            if worker.has_started:
                log.warning("the server's batches are checked already, so PrecisionDebugger and its file are ignored")
                return
            options = resolve_attach_options(arguments, _name_of_argument, side="debugger")
            log_notes(options.notes)
            PrecisionDebugger._regions, PrecisionDebugger.service.config.dump_path = _Regions(options), None

    @classmethod
    def start(
        cls,
        model: nn.Module | Iterable[nn.Module] | None = None,
        token_range: Any = None,
        rank_id: int | None = None,
        scheduled_tokens: Mapping[str, int] | None = None,
    ) -> None:
        """Check the calls from here to `stop`.

        Args:
            model: A module, or a list of chunks. It supplies the module names.
            token_range: Is ignored. The kinds of forward pass decide what is checked.
            rank_id: The rank by which `rank` in the file chooses this process, if that is not its rank in its group.
            scheduled_tokens: For a server's batch, the number of tokens of each request.

        Raises:
            MsprobeError: The model is no module, or the server cannot be reached.
        """
        if (regions := cls._open_regions()) is None:
            return
        stage = _FOLDER_OF_STAGE.fullmatch(str(cls.service.config.dump_path))
        if stage and stage[2].isdecimal() and int(stage[2]) != regions.step_number:
            regions.begin_step(int(stage[2]))
        with reporting_errors():
            batch = Batch.of_requests(scheduled_tokens.values()) if scheduled_tokens else None
            regions.start(as_modules(model), rank_id, batch)

    @classmethod
    def stop(cls) -> None:
        """Check nothing until the next `start`, and send what has been captured."""
        if regions := cls._open_regions():
            regions.stop()

    @classmethod
    def step(cls, dump: bool = True) -> None:
        """End the step. With `dump=False` it was a dummy run, and the next step gets its number."""
        if regions := cls._open_regions():
            if not dump:
                regions.attachment.controller.forget_kinds()
            regions.begin_step(regions.step_number + bool(dump))

    @classmethod
    def _open_regions(cls) -> _Regions | None:
        regions = PrecisionDebugger._regions
        if regions is None and not worker.has_started:
            with reporting_errors():
                raise MsprobeError('there is no debugger yet; first call PrecisionDebugger("config.json")')
        return None if regions is None or regions.attachment.is_closing else regions


class AclGraphDumper(PrecisionDebugger):
    """The debugger of a program with graphs. It notes the graphs that are captured, and checks their replays.

    vllm-ascend starts it once when the model has been loaded. That start only names the model, since the profile run
    follows. From then on, it brackets each batch as it does with `PrecisionDebugger`.
    """

    def __init__(self, config_path: PathLike | None = None) -> None:
        super().__init__(config_path)
        self._awaits_model = "vllm_ascend" in sys.modules

    def start(self, model: Any = None, *args: Any, **kwargs: Any) -> None:  # type: ignore[override]
        """Check the calls and the replays from here to `stop`. The arguments are those of `PrecisionDebugger.start`."""
        is_loading, self._awaits_model = self._awaits_model and not kwargs.get("scheduled_tokens"), False
        super().start(model, *args, **kwargs)
        if is_loading:
            self.stop()


def _name_of_argument(option: str) -> str:
    return {"config": "config_path=", "out": "dump_path=", "steps": "step="}.get(option, option)
