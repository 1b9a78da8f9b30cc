"""`attach`, and the one session that a process has at a time."""

import os
from collections.abc import Iterable
from typing import Any

from torch import nn

from msprobe_lite.config.errors import MsprobeError
from msprobe_lite.config.options import attach_options
from msprobe_lite.session.announcing import say, spare_the_traceback, speak_on_stderr
from msprobe_lite.session.children import current_children, is_starting_a_loader
from msprobe_lite.session.session import Session

PathLike = str | os.PathLike[str]
NumbersLike = int | str | Iterable[int]

_current: Session | None = None
# In a forked child, the parent's sessions. To free their pinned memory or events there would call the device's driver.
_inherited: list[Session] = []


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
    overhead: float | str | None = None,
    step_bytes: int | str | None = None,
    config: PathLike | None = None,
) -> Session:
    """Checks this process's operator calls from now on. A second `attach` replaces the first.

    An option left unset comes from `MSPROBE_<OPTION>`, and then from the config file.

    Args:
        model: A module, or a list of chunks. It only supplies module names and step boundaries.
        server: `HOST:PORT` of an `msprobe-server`. Without one, a server is started on this machine.
        tls: The folder with `ca.crt`, `client.crt` and `client.key`.
        out: Where the server on this machine writes the reports; `msprobe_reports` by default.
        record: A folder to write the calls to, in place of sending them. `msprobe-lite check` judges it.
        run: A name under which the restarts of a job share their reports. With one, the job may start while the
            server is down.
        role: Tells two kinds of process in one run apart, such as a trainer and a rollout that each have a rank 0.
        sample: `"auto"` (the default) or `"all"`.
        steps: The steps to watch, as in `3`, `range(10)` or `"0-3,100-"`.
        ranks: The ranks to watch, written likewise.
        include: Patterns of the operators or modules to check, as in `"*mm"` or `"layers.0"`.
        exclude: Patterns of those to leave out.
        overhead: The share of the training time that `"auto"` may add after the first step; 0.02 by default.
        step_bytes: The most that `"auto"` sends for one step; `"1GB"` by default.
        config: A TOML file with these options under `[attach]`, or mindstudio-probe's `config.json`.

    Raises:
        MsprobeError: An option is wrong, or the server cannot be reached.
    """
    arguments = {name: value for name, value in locals().items() if name != "model"}
    global _current
    speak_on_stderr()
    try:
        models, options = _modules_in(model), attach_options(arguments)
        say(options.notes)
        if _current is not None:
            _current.close()
        _current = Session(models, options)
    except MsprobeError:
        spare_the_traceback()
        raise
    return _current


def current_session() -> Session | None:
    return _current


def attach_launched() -> None:
    """Called as soon as a process under `msprobe-lite run` has imported torch."""
    global _current
    speak_on_stderr()
    options = attach_options({})
    say(options.notes)
    _current = Session([], options, launched=True)


def _modules_in(model: Any) -> list[nn.Module]:
    if model is None:
        return []
    models = list(model) if isinstance(model, Iterable) and not isinstance(model, nn.Module) else [model]
    if not all(isinstance(item, nn.Module) for item in models):
        raise MsprobeError(f"model is a {type(model).__name__}; give a torch.nn.Module, a list of them, or nothing")
    return models


def _before_fork() -> None:
    if (children := current_children()) and not is_starting_a_loader():
        children.prepare()


def _after_fork() -> None:
    global _current
    inherited, _current = _current, None
    if inherited is not None:
        inherited._abandon()
        _inherited.append(inherited)
    if is_starting_a_loader():
        return
    if children := current_children():
        children.detect_work()
    elif inherited is not None and inherited._launched:
        _current = Session([], inherited._options, launched=True)


os.register_at_fork(before=_before_fork, after_in_child=_after_fork)
