"""Attaches in the workers of a Ray job. Every worker loads this, so it needs no torch."""

import contextlib
import functools
import inspect
import logging
import os
import socket
import sys
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import TYPE_CHECKING, Any

from msprobe_lite.config.errors import MsprobeError
from msprobe_lite.config.options import attach_options, variable
from msprobe_lite.session import process_log
from msprobe_lite.session.announcing import speak_on_stderr
from msprobe_lite.session.bootstrap.sitecustomize import AfterTorch
from msprobe_lite.session.identity import JOB_VARIABLE
from msprobe_lite.util import interrupts

if TYPE_CHECKING:
    from msprobe_lite.session.session import Session

log = logging.getLogger(__name__)

_Around = Callable[[], contextlib.AbstractContextManager[None]]
_STORE_NAMESPACE, _STORE_TIMEOUT_SECONDS = b"msprobe_lite", 5
# How often a worker that has sent nothing new asks whether another one is unchecked.
_ASK_SECONDS = 2.0


def ray_hook() -> None:
    """Ray's `worker_process_setup_hook`: checks each actor and task that computes with torch.

    The options of `attach` come from `MSPROBE_<OPTION>`. The role is by default the name of the actor's class, and the
    run is named after the Ray job.
    """
    import ray

    speak_on_stderr()
    context = ray.get_runtime_context()
    if context.worker.mode != ray.WORKER_MODE:
        raise MsprobeError('ray_hook is for Ray to call, as runtime_env={"worker_process_setup_hook": ray_hook}')
    # Ray has no public hook around a task, and a hook that raises would have it start workers without end.
    functions = getattr(context.worker, "function_actor_manager", None)
    if functions is None or not hasattr(functions, "get_execution_info"):
        log.warning("ray_hook does not know Ray %s; call attach in the actors", ray.__version__)
        return
    worker, look_up = _Worker(context), functions.get_execution_info

    def get_execution_info(job: Any, descriptor: Any) -> Any:
        info = look_up(job, descriptor)
        new_actor = descriptor.class_name.rpartition(".")[2] if descriptor.function_name == "__init__" else ""
        return info._replace(function=_wrapped(info.function, functools.partial(worker.running_task, new_actor)))

    functions.get_execution_info = get_execution_info
    process_log.listeners.append(worker.unchecked.add)
    if "torch" in sys.modules:
        worker.torch_has_loaded()
    else:
        sys.meta_path.insert(0, AfterTorch(worker.torch_has_loaded))


class _UncheckedWorkers:
    """Keeps the job's first unchecked worker in Ray's key-value store.

    Such a worker may have no way to the server. The other workers read the entry, and report it as a gap of their run.
    """

    def __init__(self, context: Any) -> None:
        self._context = context
        self._asked_at, self._sent = 0.0, 0

    def add(self, reason: str) -> None:
        role, host = os.environ.get(variable("role"), "worker"), socket.gethostname()
        text = f"the Ray process {os.getpid()} on {host} ({role}) is not checked: {reason}".encode(errors="replace")
        try:
            self._store.internal_kv_put(self._key, text, False, _STORE_NAMESPACE, _STORE_TIMEOUT_SECONDS)
        except Exception as error:
            if interrupts.is_users(error):
                raise
            log.warning("the job's other workers could not be told that this one is unchecked: %s", error)

    def report_to(self, session: "Session") -> None:
        if session._sink.sent != self._sent or time.monotonic() > self._asked_at + _ASK_SECONDS:
            if text := self._store.internal_kv_get(self._key, _STORE_NAMESPACE, _STORE_TIMEOUT_SECONDS):
                session._watcher.report_process(text.decode())
            self._asked_at, self._sent = time.monotonic(), session._sink.sent

    @property
    def _store(self) -> Any:
        return self._context.worker.gcs_client

    @property
    def _key(self) -> bytes:
        return f"unchecked-{self._context.get_job_id()}".encode()


class _Worker:
    """Ray runs tasks on the main thread, a pool's or an event loop's, and may kill a worker that idles."""

    def __init__(self, context: Any) -> None:
        self._context = context
        self.unchecked = _UncheckedWorkers(context)
        self._lock = threading.RLock()
        # How many tasks are under way, for each thread that has ever run one.
        self._tasks: Counter[threading.Thread] = Counter()
        self._attaching: ModuleType | None = None
        self._should_attach, self._has_failed = True, False

    @property
    def _session(self) -> "Session | None":
        """Ours, or the one that a task has replaced it with."""
        return self._attaching.current_session() if self._attaching else None

    def torch_has_loaded(self) -> None:
        with self._shielded():
            from msprobe_lite.session import attaching  # not under our lock: another thread may be importing too

            with self._lock:
                self._attaching = attaching
                if self._tasks:
                    self._watch()

    def _become_actor(self, class_name: str) -> None:
        os.environ.setdefault(variable("role"), class_name)
        with self._shielded(), self._lock:
            if session := self._session:  # from the tasks that this worker has run before
                self._should_attach = True
                session.close()

    @contextlib.contextmanager
    def running_task(self, new_actor: str) -> Iterator[None]:
        """`new_actor` is the name of the class, if the task constructs an actor."""
        if new_actor:
            self._become_actor(new_actor)
        thread = threading.current_thread()
        with self._lock:
            self._tasks[thread] += 1
        try:
            with self._shielded(), self._lock:
                self._watch()
            yield
        finally:
            with self._shielded(), self._lock:
                self._tasks[thread] -= 1
                if (session := self._session) and not self._tasks[threading.current_thread()]:
                    session._watcher.leave_thread()
                    self._rest_if_idle(session)

    def _watch(self) -> None:
        if self._attaching and self._should_attach:
            self._should_attach = False
            # By name, since a job's run would end whenever none of its workers is connected.
            if not attach_options({}).run and JOB_VARIABLE not in os.environ:
                cluster = self._context.worker.node.session_name.removeprefix("session_")
                os.environ[variable("run")] = f"ray-{cluster}-{self._context.get_job_id()}"
            if self._session is None or self._session._closing:
                self._attaching.attach_launched()
        if session := self._session:
            session._watcher.follow_threads()
            if self._tasks[threading.current_thread()]:
                session._watcher.enter_thread()

    def _rest_if_idle(self, session: "Session") -> None:
        # An actor may train on a thread of its own, while its methods only look in.
        own_threads = set(session._watcher.modes) - {threading.main_thread(), *self._tasks}
        if self._tasks.total() or session._closing or not own_threads.isdisjoint(threading.enumerate()):
            return
        session._watcher.finish()
        if outlet := session._sink.outlet:
            with self._shielded():
                self.unchecked.report_to(session)
            outlet.rest(session._watcher.tally)

    @contextlib.contextmanager
    def _shielded(self) -> Iterator[None]:
        """Keeps our own errors from the task. A failure of the device or a signal handler's exception is passed on."""
        try:
            yield
        except Exception as error:
            devices = sys.modules.get("msprobe_lite.capture.devices")  # loaded with torch
            if interrupts.is_users(error) or (devices and devices.is_earlier_failure(error)):
                raise
            if not self._has_failed:
                self._has_failed, is_ours = True, not isinstance(error, MsprobeError)
                log.warning("%s; this Ray worker may go unchecked", error, exc_info=is_ours)
                process_log.note_unchecked(str(error))


def _wrapped(function: Any, around: _Around) -> Any:
    """Of the same kind as the user's function, since Ray goes by that."""

    def plain(*args: Any, **kwargs: Any) -> Any:
        with around():
            return function(*args, **kwargs)

    def generator(*args: Any, **kwargs: Any) -> Any:
        with around():
            return (yield from function(*args, **kwargs))

    async def coroutine(*args: Any, **kwargs: Any) -> Any:
        with around():
            return await function(*args, **kwargs)

    async def async_generator(*args: Any, **kwargs: Any) -> Any:
        with around():
            async with contextlib.aclosing(function(*args, **kwargs)) as items:
                async for item in items:
                    yield item

    kinds = {
        inspect.isgeneratorfunction: generator,
        inspect.iscoroutinefunction: coroutine,
        inspect.isasyncgenfunction: async_generator,
    }
    # Ray calls an actor's method through a plain function that carries it.
    users = getattr(function, "method", function)
    wrapper = next((wrapper for is_kind, wrapper in kinds.items() if is_kind(users)), plain)
    return functools.wraps(function)(wrapper)
