"""Tells the check what a worker of an inference server is doing, whichever server that is."""

import contextlib
import os
from collections.abc import Callable, Iterator

from torch import nn

from msprobe_lite.capture.controller import CaptureController
from msprobe_lite.capture.sampling.kinds import Batch
from msprobe_lite.config.options import env_var_name
from msprobe_lite.records.gaps import UnseenWork
from msprobe_lite.session.attach import current_attachment
from msprobe_lite.session.startup_hooks import log_process
from msprobe_lite.util.text import first_line


class Worker:
    """Passes the events of a server's worker on to the attachment that the process has at that time, if any.

    Work outside `passing_over` and outside a batch is checked as in any program, so a trainer may share the process.
    """

    def __init__(self) -> None:
        # Whether a plug-in has seen a worker start in this process.
        self.has_started = False
        # The controller that `suspend` has suspended.
        self._suspended: CaptureController | None = None
        self._blocks_passed_over = 0

    def start(self) -> None:
        """Note that this process serves, so that `msprobe-lite run` takes a signal for the command's usual end."""
        self.has_started = True
        log_process("serves")

    @contextlib.contextmanager
    def passing_over(self) -> Iterator[None]:
        """Check nothing in the block. Graphs that are compiled or captured in it are noted for their later runs."""
        if controller := _controller():
            controller.suspend()
        self._blocks_passed_over += 1
        try:
            yield
        finally:
            self._blocks_passed_over -= 1
            if controller:
                controller.resume()

    def suspend(self) -> None:
        """Check nothing until `resume`, or until the next batch. A second call changes nothing."""
        if not self.is_suspended and (controller := _controller()):
            self._suspended = controller
            controller.suspend()

    def resume(self) -> None:
        """Undo `suspend`, if it is in force."""
        controller, self._suspended = self._suspended, None
        if controller:
            controller.resume()

    @property
    def is_passing_over(self) -> bool:
        """Whether a batch that runs now is part of some other work, such as a warm-up."""
        return self._blocks_passed_over > 0

    @property
    def is_suspended(self) -> bool:
        """Whether `suspend` is in force."""
        return self._suspended is not None and self._suspended is _controller()

    def add_model(self, get_model: Callable[[], nn.Module]) -> None:
        """Name the modules of the model that has been loaded."""
        with self.guard("finding the server's model"):
            if controller := _controller():
                controller.add_models([get_model()])

    def begin_batch(self, describe: Callable[[], Batch]) -> None:
        """Begin the step of a real batch."""
        self.resume()
        with self.guard("reading the server's batch"):
            if controller := _controller():
                controller.begin_batch(describe())

    def end_batch(self) -> None:
        """End the step of the running batch, if there is one."""
        if attachment := current_attachment():
            attachment.end_batch()

    @contextlib.contextmanager
    def reporting_failure(self) -> Iterator[None]:
        """Make the run incomplete if a batch raises. A server whose engine has died may still exit with status 0."""
        try:
            yield
        except Exception as error:
            if controller := _controller():
                controller.report_problem(f"a batch ended with {type(error).__name__}: {first_line(error)}")
                with contextlib.suppress(Exception):  # the device may have failed
                    self.end_batch()
                    self.rest(has_news=True)
            raise

    def rest(self, *, has_news: bool = False) -> None:
        """Send all that has been captured, because the worker is idle or about to end, and may be killed."""
        if attachment := current_attachment():
            attachment.rest(has_news=has_news)

    @contextlib.contextmanager
    def guard(self, where: str) -> Iterator[None]:
        """Count an exception as a gap, and keep it from the server. A release may lack what a hook reads."""
        try:
            yield
        except Exception as error:
            self.report_error(where, error)

    def report_unseen_graph(self, description: str) -> None:
        """Report as a gap that the model is compiled in a way that no source sees."""
        if controller := _controller():
            controller.report_blind_spot(UnseenWork.COMPILED_CODE, description)

    def report_error(self, where: str, error: Exception) -> None:
        """Count an exception of a hook as a gap."""
        if controller := _controller():
            controller.report_internal_error(where, error)


def name_replica(number: int) -> None:
    """Give this process a role, unless it has one, because each data-parallel replica counts its ranks from 0."""
    if number > 0:
        os.environ.setdefault(env_var_name("role"), f"replica{number}")


def _controller() -> CaptureController | None:
    attachment = current_attachment()
    return None if attachment is None or attachment.is_closing else attachment.controller


worker = Worker()
