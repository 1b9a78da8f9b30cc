"""Attaches in the workers of a Ray job. Every worker loads this module, so it does not import torch."""

import contextlib
import functools
import inspect
import logging
import os
import socket
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from msprobe_lite.client.identity import JOB_VARIABLE
from msprobe_lite.config.options import env_var_name
from msprobe_lite.config.resolve import resolve_attach_options
from msprobe_lite.errors import MsprobeError
from msprobe_lite.session import process_log
from msprobe_lite.session.messages import configure_logging
from msprobe_lite.session.startup_hooks import TorchImportHook
from msprobe_lite.util import interrupts

if TYPE_CHECKING:
    from msprobe_lite.session.attachment import Attachment

log = logging.getLogger(__name__)

_STORE_NAMESPACE, _STORE_TIMEOUT_SECONDS = b"msprobe_lite", 5
# How often a worker that has sent nothing new looks up whether another worker is unchecked.
_LOOKUP_SECONDS = 2.0


def ray_hook() -> None:
    """Check each actor and task of a Ray job that computes with torch. Ray calls this in every worker.

    The options of `attach` come from `MSPROBE_<OPTION>`. By default, the role is the name of the actor's class, and the
    run is named after the Ray job.

    Example:
        ray.init(runtime_env={"worker_process_setup_hook": msprobe_lite.ray_hook})
    """
    import ray

    configure_logging()
    context = ray.get_runtime_context()
    if context.worker.mode != ray.WORKER_MODE:
        raise MsprobeError('ray_hook is for Ray to call, as runtime_env={"worker_process_setup_hook": ray_hook}')
    # Ray has no public hook around a task. We must not raise, or it would keep starting new workers.
    manager = getattr(context.worker, "function_actor_manager", None)
    if manager is None or not hasattr(manager, "get_execution_info"):
        log.warning("ray_hook does not support Ray %s; call attach in the actors", ray.__version__)
        return
    worker, original = _RayWorker(context), manager.get_execution_info

    def get_execution_info(job: Any, descriptor: Any) -> Any:
        info = original(job, descriptor)
        new_actor = descriptor.class_name.rpartition(".")[2] if descriptor.function_name == "__init__" else ""
        return info._replace(function=_wrap(info.function, functools.partial(worker.running_task, new_actor)))

    manager.get_execution_info = get_execution_info
    process_log.unchecked_listeners.append(worker.unchecked_workers.add_this_worker)
    TorchImportHook(worker.on_torch_imported).install()


class _UncheckedWorkers:
    """Keeps a description of the job's first unchecked worker in Ray's key-value store.

    Such a worker may be unable to reach the server. The other workers read the entry, and report it as a gap.
    """

    def __init__(self, context: Any) -> None:
        self._context = context
        self._looked_up_at, self._sent_at_lookup = 0.0, 0

    def add_this_worker(self, reason: str) -> None:
        role, host = os.environ.get(env_var_name("role"), "worker"), socket.gethostname()
        text = f"the Ray process {os.getpid()} on {host} ({role}) is not checked: {reason}".encode(errors="replace")
        try:
            self._store.internal_kv_put(self._key, text, False, _STORE_NAMESPACE, _STORE_TIMEOUT_SECONDS)
        except Exception as error:
            if interrupts.is_from_signal_handler(error):
                raise
            log.warning("the job's other workers could not be told that this one is not checked: %s", error)

    def report_to(self, attachment: "Attachment") -> None:
        if attachment.sink.sent != self._sent_at_lookup or time.monotonic() > self._looked_up_at + _LOOKUP_SECONDS:
            if text := self._store.internal_kv_get(self._key, _STORE_NAMESPACE, _STORE_TIMEOUT_SECONDS):
                attachment.controller.report_unchecked_process(text.decode())
            self._looked_up_at, self._sent_at_lookup = time.monotonic(), attachment.sink.sent

    @property
    def _store(self) -> Any:
        return self._context.worker.gcs_client

    @property
    def _key(self) -> bytes:
        return f"unchecked-{self._context.get_job_id()}".encode()


class _RayWorker:
    """Turns capture on around each task of one Ray worker, and flushes whenever the worker becomes idle.

    Ray runs tasks on the main thread, on a pool's threads or on an event loop's, and it may kill an idle worker.
    """

    def __init__(self, context: Any) -> None:
        self._context = context
        self.unchecked_workers = _UncheckedWorkers(context)
        self._lock = threading.RLock()
        # The number of running tasks, for each thread that has ever run one.
        self._tasks: Counter[threading.Thread] = Counter()
        # The module `session.attach`, once torch has been imported.
        self._attach_module: Any = None
        self._should_attach, self._has_warned = True, False

    def on_torch_imported(self) -> None:
        with self._guard():
            from msprobe_lite.session import attach  # not under our lock, since another thread may be importing too

            with self._lock:
                self._attach_module = attach
                if self._tasks:
                    self._start_capturing()

    @contextlib.contextmanager
    def running_task(self, new_actor: str) -> Iterator[None]:
        """Capture on this thread while a task runs. If the task constructs an actor, `new_actor` names its class."""
        if new_actor:
            self._become_actor(new_actor)
        thread = threading.current_thread()
        with self._lock:
            self._tasks[thread] += 1
        try:
            with self._guard(), self._lock:
                self._start_capturing()
            yield
        finally:
            with self._guard(), self._lock:
                self._tasks[thread] -= 1
                if (attachment := self._attachment) and not self._tasks[threading.current_thread()]:
                    attachment.controller.leave_thread()
                    self._flush_if_idle(attachment)

    @property
    def _attachment(self) -> "Attachment | None":
        """The attachment that we made, or the one that a task's own `attach` replaced it with."""
        return self._attach_module.current_attachment() if self._attach_module else None

    def _become_actor(self, class_name: str) -> None:
        os.environ.setdefault(env_var_name("role"), class_name)
        with self._guard(), self._lock:
            if attachment := self._attachment:  # of the tasks that this worker ran before it had a role
                self._should_attach = True
                attachment.close()

    def _start_capturing(self) -> None:
        if self._attach_module and self._should_attach:
            self._should_attach = False
            # The run needs a name, because an unnamed one would end whenever none of its workers is connected.
            if not resolve_attach_options({}).run and JOB_VARIABLE not in os.environ:
                cluster = self._context.worker.node.session_name.removeprefix("session_")
                os.environ[env_var_name("run")] = f"ray-{cluster}-{self._context.get_job_id()}"
            if self._attachment is None or self._attachment.is_closing:
                self._attach_module.attach_launched()
        if (attachment := self._attachment) and self._tasks[threading.current_thread()]:
            attachment.controller.enter_thread()

    def _flush_if_idle(self, attachment: "Attachment") -> None:
        # An actor may train on a thread of its own while no task runs.
        own_threads = attachment.controller.training_threads() - {threading.main_thread(), *self._tasks}
        if self._tasks.total() or attachment.is_closing or own_threads:
            return
        attachment.controller.finish()
        if destination := attachment.sink.destination:
            with self._guard():
                self.unchecked_workers.report_to(attachment)
            destination.flush_idle(attachment.controller.tally)

    @contextlib.contextmanager
    def _guard(self) -> Iterator[None]:
        """Keep our own errors from reaching the task. A device's failure or a signal handler's exception does."""
        try:
            yield
        except Exception as error:
            if interrupts.is_from_signal_handler(error) or self._is_device_failure(error):
                raise
            if not self._has_warned:
                self._has_warned, is_our_bug = True, not isinstance(error, MsprobeError)
                log.warning("%s; this Ray worker may not be checked", error, exc_info=is_our_bug)
                process_log.report_unchecked(str(error))

    def _is_device_failure(self, error: Exception) -> bool:
        if self._attach_module is None:  # then we have not touched a device
            return False
        from msprobe_lite.capture.devices import is_earlier_failure

        return is_earlier_failure(error)


def _wrap(function: Any, context: Callable[[], contextlib.AbstractContextManager[None]]) -> Any:
    """Return `function` wrapped in a context. Ray inspects the kind of a function, so the wrapper has the same."""

    def plain(*args: Any, **kwargs: Any) -> Any:
        with context():
            return function(*args, **kwargs)

    def generator(*args: Any, **kwargs: Any) -> Any:
        with context():
            return (yield from function(*args, **kwargs))

    async def coroutine(*args: Any, **kwargs: Any) -> Any:
        with context():
            return await function(*args, **kwargs)

    async def async_generator(*args: Any, **kwargs: Any) -> Any:
        with context():
            async with contextlib.aclosing(function(*args, **kwargs)) as items:
                async for item in items:
                    yield item

    wrappers = {
        inspect.isgeneratorfunction: generator,
        inspect.iscoroutinefunction: coroutine,
        inspect.isasyncgenfunction: async_generator,
    }
    # Ray calls an actor's method through a plain function, whose `method` is the user's.
    users_function = getattr(function, "method", function)
    wrapper = next((wrapper for is_kind, wrapper in wrappers.items() if is_kind(users_function)), plain)
    return functools.wraps(function)(wrapper)
