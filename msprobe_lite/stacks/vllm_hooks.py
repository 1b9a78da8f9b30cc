"""Follows a vLLM worker on any platform: its model, its real batches, and the work around them.

An executor reaches a worker through `WorkerWrapperBase`. Every request but those of a batch is passed over: loading,
profiling, warm-up, graph capture, dummy batches, sleep and weight updates. Batches are followed on the model runner,
which Ray's compiled graphs call directly.
"""

import functools
import inspect
import os
from collections.abc import Callable
from typing import Any

from msprobe_lite.capture.context.frames import frames
from msprobe_lite.capture.sampling.kinds import Batch
from msprobe_lite.capture.torch_compat.imports import ImportHook
from msprobe_lite.capture.torch_compat.patching import Patch
from msprobe_lite.stacks.batches import graph_size, sampling_features
from msprobe_lite.stacks.vllm_weights import follow_packed_weights
from msprobe_lite.stacks.worker import name_replica, worker

_AOT_VARIABLE = "VLLM_USE_AOT_COMPILE"
# The class and the main function of each process that vLLM starts for itself.
_OWN_PROCESSES = {"vllm.v1.engine.core": "EngineCoreProc", "vllm.v1.executor.multiproc_executor": "WorkerProc"}
_OWN_MAINS = ("run_engine_core", "worker_main")
_BATCH_METHODS = ("execute_model", "sample_tokens")


@functools.cache
def install() -> None:
    """Patch the workers' wrapper once it has been imported. A forked worker inherits the patches."""
    # Otherwise vLLM compiles ahead of time or loads the result from disk, and the graph's source is never seen.
    os.environ.setdefault(_AOT_VARIABLE, "0")
    ImportHook("vllm.v1.worker.worker_base", _patch_wrapper, worker.report_error)
    ImportHook("vllm._custom_ops", follow_packed_weights, worker.report_error)
    for module, name in _OWN_PROCESSES.items():
        ImportHook(module, functools.partial(_patch_own_process, name), worker.report_error)
    # A spawned process loads its plug-ins when it has already begun, too late for the patches.
    if _is_called_by(*_OWN_MAINS, "init_worker"):
        worker.suspend()


def _is_called_by(*functions: str) -> bool:
    return any(frame.f_code.co_name in functions for frame in frames())


def _patch_own_process(name: str, module: Any) -> None:
    Patch(getattr(module, name), "__init__", _start_own_process)


def _start_own_process(init: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Check nothing before the first batch. An engine whose workers are other processes never has one."""
    worker.suspend()
    return init(*args, **kwargs)


def _patch_wrapper(module: Any) -> None:
    wrapper = module.WorkerWrapperBase
    Patch(wrapper, "init_worker", _pass_over)
    Patch(wrapper, "init_device", _init_device)
    Patch(wrapper, "initialize_from_config", _pass_over)
    Patch(wrapper, "shutdown", _shutdown)
    Patch(wrapper, "__getattr__", _get_method)


def _pass_over(method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    with worker.passing_over():
        return method(*args, **kwargs)


def _init_device(method: Callable[..., Any], wrapper: Any, *args: Any, **kwargs: Any) -> Any:
    worker.start()
    if not _is_called_by(*_OWN_MAINS):  # the process may also train
        worker.resume()
    with worker.guard("reading vLLM's configuration"):
        parallel = wrapper.vllm_config.parallel_config
        # The replicas of a mixture of experts share one process group, and keep their `data_parallel_size`.
        name_replica(getattr(parallel, "data_parallel_index", 0) * (parallel.data_parallel_size == 1))
    return _pass_over(method, wrapper, *args, **kwargs)


def _shutdown(method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    worker.end_batch()
    worker.rest()
    return _pass_over(method, *args, **kwargs)


def _get_method(get: Callable[..., Any], wrapper: Any, name: str) -> Any:
    """Return an attribute of the worker. Its methods, but those of a batch, are made to run unchecked."""
    attribute = get(wrapper, name)
    if name in _BATCH_METHODS or not inspect.ismethod(attribute):
        return attribute

    @functools.wraps(attribute)
    def run_unchecked(*args: Any, **kwargs: Any) -> Any:
        result = _pass_over(attribute, *args, **kwargs)
        if name == "load_model":
            _follow_runner(wrapper)
        return result

    return attribute if inspect.iscoroutinefunction(attribute) else run_unchecked


def _follow_runner(wrapper: Any) -> None:
    worker.add_model(lambda: wrapper.worker.get_model())
    with worker.guard("following vLLM's model runner"):
        runner = wrapper.worker.model_runner
        if "execute_model" not in vars(runner):
            Patch(runner, "execute_model", functools.partial(_execute_model, wrapper.vllm_config))
            Patch(runner, "sample_tokens", _sample_tokens)
        if os.environ.get(_AOT_VARIABLE) == "1" and wrapper.vllm_config.compilation_config.mode:
            worker.report_unseen_graph(f"with {_AOT_VARIABLE}=1, vLLM's compiled graph cannot be seen; unset it")


def _execute_model(config: Any, execute: Callable[..., Any], scheduler_output: Any, *args: Any, **kwargs: Any) -> Any:
    if worker.is_passing_over:
        return execute(scheduler_output, *args, **kwargs)
    # The scheduler sends an empty batch when the last request has finished.
    if not getattr(scheduler_output, "total_num_scheduled_tokens", 1):
        worker.end_batch()
        result = _pass_over(execute, scheduler_output, *args, **kwargs)
        worker.rest()
        return result
    worker.begin_batch(lambda: _describe(scheduler_output, config.compilation_config))
    with worker.reporting_failure():
        result = execute(scheduler_output, *args, **kwargs)
    if result is not None:  # otherwise `sample_tokens` follows
        worker.end_batch()
    return result


def _sample_tokens(sample: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if worker.is_passing_over:
        return sample(*args, **kwargs)
    with worker.reporting_failure():
        result = sample(*args, **kwargs)
    worker.end_batch()
    return result


def _describe(output: Any, compilation: Any) -> Batch:
    has_graphs = getattr(compilation.cudagraph_mode, "name", "NONE") != "NONE"
    sizes = (has_graphs and compilation.cudagraph_capture_sizes) or []
    features = sampling_features(request.sampling_params for request in output.scheduled_new_reqs)
    features |= {"encoder"} if output.scheduled_encoder_inputs else set()
    features |= {"lora"} if any(request.lora_request for request in output.scheduled_new_reqs) else set()
    drafts = [*map(len, output.scheduled_spec_decode_tokens.values())]
    return Batch.of_requests(
        output.num_scheduled_tokens.values(),
        drafts,
        graph_size=graph_size(output.total_num_scheduled_tokens, sizes),
        features=frozenset(features | ({"drafts"} if drafts else set())),
    )
