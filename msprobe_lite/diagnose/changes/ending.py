"""Ends a process after the last step that `diagnose` needs, or before it saves a checkpoint."""

import os
import sys
import tempfile
import threading
from collections.abc import Callable
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any, NoReturn

from msprobe_lite.capture.pipeline import CapturePipeline
from msprobe_lite.capture.sources.base import Source
from msprobe_lite.capture.torch_compat.imports import ImportHook
from msprobe_lite.capture.torch_compat.patching import Patch
from msprobe_lite.diagnose.events import Ended, Progress, Request, append_event

_CHECKPOINT_SUFFIXES = frozenset(
    {".pt", ".pth", ".bin", ".ckpt", ".safetensors", ".distcp", ".tar", ".npy", ".npz", ".pkl", ".h5", ".onnx", ".gguf"}
)
# By module: the functions that write a file from compiled code, which raises no audit event. Their second argument is
# the path.
_WRITERS = {
    "torch": ("save",),
    "torch.serialization": ("save",),
    "torch.jit": ("save",),
    "safetensors.torch": ("save_file", "save_model"),
    "safetensors.numpy": ("save_file",),
}
# For each audit event that changes or removes files: the positions of its paths.
_AUDITED = {"open": (0,), "os.remove": (0,), "os.rename": (0, 1), "os.truncate": (0,), "shutil.rmtree": (0,)}
_WRITE_FLAGS = os.O_WRONLY | os.O_RDWR
# Folders in which libraries keep what they can make again.
_CACHE_NAMES = (".cache", ".triton", "torchinductor_", "__pycache__")
_LOG_NAMES = (".log", ".txt", ".out", ".err", ".csv", ".jsonl", ".lock", "tfevents")


class Ending(Source):
    """Raises `SystemExit` in the user's script, so that its own cleanup runs, and the capture is closed as usual."""

    def __init__(self, request: Request) -> None:
        super().__init__()
        self._request, self._thread = request, threading.local()
        self._has_ended = False
        # The first call writes a file while it holds a lock, so it must not be made from the audit hook.
        self._temporary = Path(tempfile.gettempdir()).resolve()

    def install(self, pipeline: CapturePipeline) -> None:
        """Watch every way in which Python writes a file, for the rest of the process."""
        if not hasattr(self, "pipeline"):
            sys.addaudithook(self._audit)
            for name, functions in _WRITERS.items():
                ImportHook(name, partial(self._patch, functions), pipeline.internal_error)
        super().install(pipeline)

    def after_step(self) -> None:
        """End the process if that was the last step."""
        steps = self.pipeline.steps.completed
        append_event(self._request.folder, Progress(steps))
        if steps >= self._request.steps:
            self._end()

    def finish(self) -> None:
        """Count a last step that only the end of the program has ended, as in inference."""
        if not self._has_ended and self.pipeline.steps.has_begun:
            append_event(self._request.folder, Progress(self.pipeline.steps.completed + 1))

    def _end(self, saving: str = "") -> NoReturn:
        if not self._has_ended:
            self._has_ended = True
            append_event(self._request.folder, Ended(saving))
        raise SystemExit(0)

    def _patch(self, functions: tuple[str, ...], module: ModuleType) -> None:
        for name in functions:
            Patch(module, name, self._write)

    def _write(self, write: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        target = args[1] if len(args) > 1 else kwargs.get("f", kwargs.get("filename"))
        if isinstance(target, str | os.PathLike) and not self._is_disposable(Path(target).resolve()):
            self._end(os.fspath(target))
        return write(*args, **kwargs)

    def _audit(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event in ("tempfile.mkdtemp", "tempfile.mkstemp"):
            # All processes of the run may write what one of them has made, so it is noted in a file.
            if Path(arguments[0]).parent.resolve() == self._temporary:
                Path(self._request.folder, f"{Path(arguments[0]).name}.temporary").touch()
        elif event in _AUDITED and not hasattr(self._thread, "is_looking"):
            # A folder is opened for writing to make a file without a name in it.
            if event == "open" and (not arguments[2] & _WRITE_FLAGS or os.path.isdir(arguments[0])):
                return
            # A path that is relative to an open folder belongs to an `rmtree` that has been allowed.
            if event == "os.remove" and arguments[1] not in (None, -1):
                return
            self._thread.is_looking = True
            try:
                paths = [os.fsdecode(arguments[n]) for n in _AUDITED[event] if not isinstance(arguments[n], int)]
                saved = next((each for each in paths if self._is_checkpoint(Path(each).resolve())), None)
            finally:
                del self._thread.is_looking
            if saved is not None:
                self._end(saved)

    def _is_checkpoint(self, path: Path) -> bool:
        """Return whether the path is a checkpoint, a folder with one, or a file that has been saved beside one."""
        if self._is_disposable(path) or any(part.startswith(_CACHE_NAMES) for part in path.parts):
            return False
        if path.is_dir():
            return any(map(_has_checkpoint_suffix, path.rglob("*")))
        if _has_checkpoint_suffix(path):
            return True
        is_log = any(name in path.name for name in _LOG_NAMES) and "latest" not in path.name
        return path.is_file() and not is_log and any(map(_has_checkpoint_suffix, _neighbours(path)))

    def _is_disposable(self, path: Path) -> bool:
        """Return whether the path is a device, or something temporary that this run has made."""
        if path.is_char_device() or path.is_relative_to(self._request.folder):
            return True
        names = path.relative_to(self._temporary).parts[:1] if path.is_relative_to(self._temporary) else ()
        return any(Path(self._request.folder, f"{name}.temporary").exists() for name in names)


def _has_checkpoint_suffix(path: Path) -> bool:
    return not _CHECKPOINT_SUFFIXES.isdisjoint(path.suffixes)


def _neighbours(path: Path) -> list[Path]:
    return [*path.parent.glob("*"), *path.parent.glob("*/*")]
