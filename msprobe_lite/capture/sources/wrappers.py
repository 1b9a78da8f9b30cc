"""Enters an operator whose kernel is Python code, so that the calls inside it are checked."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch._C import DispatchKey
from torch._ops import OpOverload
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack

from msprobe_lite.capture import devices
from msprobe_lite.capture.composites import are_plain
from msprobe_lite.capture.kernel import Args, Kernel, Kwargs
from msprobe_lite.capture.pipeline import CapturePipeline
from msprobe_lite.capture.sampled_call import OnResult, SampledCall, with_skip_verdict
from msprobe_lite.capture.snapshot.host_copy import stored_bytes
from msprobe_lite.capture.torch_compat.capture_mode import CaptureMode, is_neutral
from msprobe_lite.capture.torch_compat.state import storage_id
from msprobe_lite.errors import SkipCause
from msprobe_lite.operators.libraries import operator_with_cpu_kernel, python_kernel_key
from msprobe_lite.records.tree import tensors_in


def key_to_enter(kernel: Kernel, args: Args, kwargs: Kwargs) -> Any:
    """Return the dispatch key of the call's kernel if the calls inside it should be checked, and otherwise None."""
    tensors = tensors_in([args, kwargs])
    if kernel.op is None or not tensors or not are_plain(tensors):
        return None
    # A mode of the user's beneath ours must get the wrapper, and not the calls inside it.
    stack = _get_current_dispatch_mode_stack()
    if any(each.takes_wrappers if isinstance(each, CaptureMode) else not is_neutral(each) for each in stack):
        return None
    device_type = devices.device_of(tensors, None).type
    if device_type == "meta" or operator_with_cpu_kernel(kernel.name, device_type) is not None:
        return None
    return python_kernel_key(kernel.op, device_type)


def inside_of_functional_form(op: Any, args: Args, kwargs: Kwargs) -> Callable[[], Any] | None:
    """Return the work of a higher-order operator in which a compiler has wrapped one that writes its arguments."""
    implementation = getattr(op, "py_kernels", {}).get(DispatchKey.CompositeExplicitAutograd)
    is_functional_form = args and isinstance(args[0], OpOverload)
    return partial(implementation, *args, **kwargs) if implementation and is_functional_form else None


def run_wrapper(
    pipeline: CapturePipeline, kernel: Kernel, args: Args, kwargs: Kwargs, run: Callable[[], Any], is_chosen: bool
) -> Any:
    """Return `run()`, which makes the calls inside a wrapper, and give the wrapper itself a row.

    It passes if all that it returns and writes came from calls that were seen. Otherwise it needs a reference, like
    any other operator. If the server has one, that decides in either case.
    """
    pending = pipeline.begin(kernel, args, kwargs, partial(_capture, pipeline), is_chosen=is_chosen)
    writes = pipeline.unseen_writes
    mark = writes.mark()
    result = run_enclosed(pipeline, kernel, args, kwargs, run)
    try:
        if _was_seen(pipeline, mark, kernel, kernel.named_arguments(args, kwargs), result):
            pending.mark_checked_inside()
        writes.mark_written([args, kwargs, result])
    except Exception as error:
        pipeline.internal_error(kernel.name, error)
    pending.finish(result)
    return result


def run_enclosed(pipeline: CapturePipeline, kernel: Kernel, args: Args, kwargs: Kwargs, run: Callable[[], Any]) -> Any:
    """Return `run()`, and give the calls that it makes the wrapper's name and layer."""
    enclosing = pipeline.enclosing
    outer = enclosing.op, enclosing.layer, enclosing.depth
    try:
        enclosing.op = kernel.name
        if layer := _layer_name(kernel, args, kwargs):
            enclosing.layer, enclosing.depth = layer, pipeline.module_depth
        return run()
    finally:
        enclosing.op, enclosing.layer, enclosing.depth = outer


def _layer_name(kernel: Kernel, args: Args, kwargs: Kwargs) -> str:
    """Return the path of the layer that a wrapper is given, since no module runs inside compiled code."""
    name = kernel.named_arguments(args, kwargs).get("layer_name")
    name = getattr(name, "value", name)  # vLLM hides the string from the compiler in an object
    return name if isinstance(name, str) and "." in name else ""


def _was_seen(pipeline: CapturePipeline, mark: int, kernel: Kernel, arguments: Kwargs, result: Any) -> bool:
    writes = pipeline.unseen_writes
    inputs = {storage_id(tensor) for tensor in tensors_in(arguments)}
    outputs = [each for each in tensors_in(result) if not are_plain([each]) or storage_id(each) not in inputs]
    # A wrapper may declare a write that it does not make, to keep a compiler from reordering its calls.
    written = [each for each in tensors_in([arguments.get(name) for name in kernel.written]) if each.numel()]
    has_written = not written or bool(outputs) or any(writes.is_written_since(mark, each) for each in written)
    has_computed = all(writes.is_written_since(mark, each) for each in outputs)
    return not writes.take_since(mark) and has_written and has_computed


def _capture(pipeline: CapturePipeline, sampled: SampledCall, args: Args, kwargs: Kwargs) -> OnResult:
    """Send the call with its tensors for a server that may have a reference, unless they are too large for that."""
    options, signature = pipeline.options, sampled.info.stats
    is_routine = signature.captures and signature.was_checked_inside
    limit = options.repeat_slice_bytes if is_routine else options.call_bytes
    is_small = options.sample_all or sum(map(stored_bytes, tensors_in([args, kwargs]))) <= limit
    send_whole = pipeline.default_capture(sampled, args, kwargs) if is_small else None

    def finish(result: Any) -> None:
        signature.was_checked_inside = sampled.is_checked_inside
        if send_whole is not None:
            return send_whole(result)
        sampled.charge()
        reason = "its kernel computes outside the dispatcher, and its tensors are too large to send"
        return sampled.send(with_skip_verdict(sampled.header, reason, SkipCause.TOO_LARGE))

    return finish
