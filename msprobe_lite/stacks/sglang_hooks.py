"""Follows a scheduler of sglang: its model, its real batches, and the times at which it is idle.

Nothing is checked from the scheduler's start to its first batch, nor from when it becomes idle to the next one.
"""

import functools
import importlib
from collections.abc import Callable
from typing import Any

from msprobe_lite.capture.ranks import current_rank
from msprobe_lite.capture.sampling.kinds import Batch
from msprobe_lite.stacks.batches import graph_size, sampling_features
from msprobe_lite.stacks.worker import name_replica, worker

_SCHEDULER = "sglang.srt.managers.scheduler.Scheduler"
# The other forward modes keep their own names.
_PHASES = {"EXTEND": "prefill", "DECODE": "decode", "MIXED": "mixed"}
# An idle data-parallel rank runs a dummy batch, and a prebuilt one has been computed elsewhere.
_DUMMY_MODES = ("IDLE", "PREBUILT")


@functools.cache
def install() -> None:
    """Register the hooks. sglang applies them once all its plug-ins have run."""
    hooks = importlib.import_module("sglang.srt.plugins.hook_registry")
    for target, hook in HOOKS.items():
        hooks.HookRegistry.register(target, hook, hooks.HookType.AROUND)


def _start(init: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    worker.start()
    worker.suspend()
    return init(*args, **kwargs)


def _load_model(load: Callable[..., Any], runner: Any, *args: Any, **kwargs: Any) -> Any:
    with worker.passing_over():
        result = load(runner, *args, **kwargs)
    worker.add_model(lambda: runner.model)
    with worker.guard("reading sglang's configuration"):
        # Before release 1.0, `dp_size` also counted the groups of data-parallel attention, which share their ranks.
        if runner.server_args.dp_size > 1 and not getattr(runner.server_args, "enable_dp_attention", False):
            name_replica(runner.gpu_id - current_rank())
    return result


def _run_batch(run: Callable[..., Any], scheduler: Any, batch: Any, *args: Any, **kwargs: Any) -> Any:
    if getattr(getattr(batch, "forward_mode", None), "name", "") in _DUMMY_MODES:
        with worker.passing_over():
            return run(scheduler, batch, *args, **kwargs)
    worker.begin_batch(lambda: _describe(scheduler, batch))
    with worker.reporting_failure():
        result = run(scheduler, batch, *args, **kwargs)
    worker.end_batch()
    return result


def _on_idle(on_idle: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if not worker.is_suspended:
        worker.suspend()
        worker.rest()
    return on_idle(*args, **kwargs)


def _run_event_loop(run: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    result = run(*args, **kwargs)
    worker.suspend()
    worker.rest()
    return result


def _describe(scheduler: Any, batch: Any) -> Batch:
    mode = batch.forward_mode.name
    tokens = batch.batch_size() if mode == "DECODE" else batch.extend_num_tokens or batch.batch_size()
    graphs = getattr(scheduler.tp_worker.model_runner, "decode_cuda_graph_runner", None)
    # With speculation, a request has several rows, so a graph's size does not tell which of them are padding.
    sizes = getattr(graphs, "capture_bs", []) if mode == "DECODE" and batch.spec_algorithm.is_none() else []
    # A request that decodes has been in an earlier batch.
    features = sampling_features(request.sampling_params for request in batch.reqs if mode != "DECODE")
    features |= {"logprobs"} if batch.return_logprob else set()
    return Batch(_PHASES.get(mode, mode.lower()), tokens, graph_size(tokens, sizes), frozenset(features))


HOOKS: dict[str, Callable[..., Any]] = {
    f"{_SCHEDULER}.__init__": _start,
    f"{_SCHEDULER}.run_batch": _run_batch,
    f"{_SCHEDULER}.on_idle": _on_idle,
    f"{_SCHEDULER}.run_event_loop": _run_event_loop,
    "sglang.srt.model_executor.model_runner.ModelRunner.load_model": _load_model,
}
