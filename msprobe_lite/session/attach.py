"""Defines `attach`, and keeps the one attachment that a process has at a time, also across a fork."""

import contextlib
import os
from collections.abc import Iterable, Iterator
from typing import Any

from torch import nn

from msprobe_lite.config.options import AttachOptions
from msprobe_lite.config.resolve import resolve_attach_options
from msprobe_lite.errors import MsprobeError
from msprobe_lite.session.attachment import Attachment
from msprobe_lite.session.child_processes import current_child_monitor, is_starting_dataloader
from msprobe_lite.session.messages import configure_logging, hide_traceback, log_notes
from msprobe_lite.session.session import Session

PathLike = str | os.PathLike[str]
NumbersLike = int | str | Iterable[int]

_current: Attachment | None = None
# A forked child keeps its parent's attachments alive, because freeing their pinned memory or events calls the driver.
_inherited: list[Attachment] = []


def attach(
    model: nn.Module | Iterable[nn.Module] | None = None,
    *,
    server: str | None = None,
    tls: PathLike | None = None,
    out: PathLike | None = None,
    record: PathLike | None = None,
    run: str | None = None,
    role: str | None = None,
    sample: str | None = None,
    steps: NumbersLike | None = None,
    ranks: NumbersLike | None = None,
    include: str | Iterable[str] | None = None,
    exclude: str | Iterable[str] | None = None,
    replace: str | Iterable[str] | None = None,
    overhead: float | str | None = None,
    step_bytes: int | str | None = None,
    config: PathLike | None = None,
) -> Session:
    """Check this process's operator calls from now on. A second `attach` replaces the first.

    An option left unset comes from `MSPROBE_<OPTION>`, and then from the config file.

    Args:
        model: A module, or a list of chunks. It only supplies module names and step boundaries.
        server: `HOST:PORT` of an `msprobe-server`. Without one, a server is started on this machine.
        tls: The folder with `ca.crt`, `client.crt` and `client.key`.
        out: Where the server on this machine writes the reports; `msprobe_reports` by default.
        record: A folder to write the calls to, in place of sending them. `msprobe-lite check` checks them.
        run: A name under which the restarts of a job share their reports. With one, the job may start while the
            server is down.
        role: Distinguishes two kinds of process in one run, such as a trainer and a rollout that each have a rank 0.
        sample: `"auto"` (the default) or `"all"`.
        steps: The steps to check, as in `3`, `range(10)` or `"0-3,100-"`.
        ranks: The ranks to check, written like `steps`.
        include: Patterns of the operators or modules to check, as in `"*mm"` or `"layers.0"`.
        exclude: Patterns of the operators or modules to leave out.
        replace: Patterns of the operators or modules to run by their references. This changes the run's values.
        overhead: The fraction of the training time that `"auto"` may add after the first step; 0.02 by default.
        step_bytes: The most that `"auto"` sends for one step; `"1GB"` by default.
        config: A TOML file with these options under `[attach]`, or mindstudio-probe's `config.json`.

    Returns:
        The session. It closes at the end of a `with` block, or else when the process exits.

    Raises:
        MsprobeError: An option is wrong, or the server cannot be reached.

    Example:
        msprobe_lite.attach(model, server="gpu-host:8000", tls="certs/")
        train(model)  # a table of the findings is printed at exit
    """
    arguments = {name: value for name, value in locals().items() if name != "model"}
    global _current
    with reporting_errors():
        models, options = as_modules(model), resolve_attach_options(arguments)
        log_notes(options.notes)
        if _current is not None:
            _current.close()
        _current = Attachment(models, options)
    return Session(_current)


def attach_suspended(options: AttachOptions) -> Attachment:
    """Replace the attachment with one that checks nothing until its controller resumes, and has not connected yet."""
    global _current
    launched = _current is not None and _current.launched
    if _current is not None:
        _current.close()
    _current = Attachment([], options, launched=launched, suspended=True)
    return _current


@contextlib.contextmanager
def reporting_errors() -> Iterator[None]:
    """Make our warnings visible, and have an `MsprobeError` from the block print only its message if it is uncaught."""
    configure_logging()
    try:
        yield
    except MsprobeError:
        hide_traceback()
        raise


def attach_launched() -> None:
    """Attach with the options in the environment, in a process of `msprobe-lite run` or Ray that has imported torch."""
    global _current
    configure_logging()
    options = resolve_attach_options({})
    log_notes(options.notes)
    _current = Attachment([], options, launched=True)


def current_attachment() -> Attachment | None:
    """Return this process's latest attachment, which may be closed."""
    return _current


def as_modules(model: Any) -> list[nn.Module]:
    """Return what the user has given as a model as a list, or raise `MsprobeError`."""
    if model is None:
        return []
    models = list(model) if isinstance(model, Iterable) and not isinstance(model, nn.Module) else [model]
    if not all(isinstance(item, nn.Module) for item in models):
        raise MsprobeError(f"model is a {type(model).__name__}; give a torch.nn.Module, a list of them, or nothing")
    return models


def _before_fork() -> None:
    if (monitor := current_child_monitor()) and not is_starting_dataloader():
        monitor.create_log()


def _after_fork_in_child() -> None:
    """Drop the parent's attachment. Under the launcher the child then attaches; otherwise its work is a gap."""
    global _current
    inherited, _current = _current, None
    if inherited is not None:
        inherited.detach_after_fork()
        _inherited.append(inherited)
    if is_starting_dataloader():
        return
    if monitor := current_child_monitor():
        monitor.detect_work()
    elif inherited is not None and inherited.launched:
        _current = Attachment([], inherited.options, launched=True)


os.register_at_fork(before=_before_fork, after_in_child=_after_fork_in_child)
