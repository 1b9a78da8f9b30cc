"""One call of a watched port. Its original is code, which never travels, so it is judged here."""

import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any

import torch
from msgspec.structs import replace as replace_origin
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten

from msprobe_lite.capture import devices
from msprobe_lite.capture.gradients import GradientTap, Incoming, Inseparable, Outgoing
from msprobe_lite.capture.modules import looking_away
from msprobe_lite.capture.recorder import Recorder
from msprobe_lite.capture.snapshots import Copier, snapshot_of, stored_bytes
from msprobe_lite.capture.staging import Unrecordable
from msprobe_lite.capture.unseen import OWN_THREAD_PREFIX
from msprobe_lite.records.call import Call, Snapshot
from msprobe_lite.records.policy import Policy
from msprobe_lite.records.result import OutputResult, Result, Status
from msprobe_lite.session.port_binding import Binding, Forward, Port

# The original runs several times in fp64 on this host, while training waits.
MAX_PORT_BYTES = 256 << 20


class PortCall:
    """Nothing here raises into the user's code."""

    def __init__(self, recorder: Recorder, policy: Policy, call: Call, binding: Binding) -> None:
        self._recorder, self._policy, self._call, self._binding = recorder, policy, call, binding
        binding.require_harmless()
        if sum(map(stored_bytes, binding.tensors.values())) > MAX_PORT_BYTES:
            raise Unrecordable(f"its tensors exceed {MAX_PORT_BYTES >> 20} MiB; watch it on a smaller batch")
        self._autocast = devices.autocast_dtype(call.device.type)
        self._copier: Copier | None = Copier(binding.tensors)
        self._tap = GradientTap(binding.tensors if torch.is_grad_enabled() else {})

    @classmethod
    def begin(
        cls, recorder: Recorder, policy: Policy, port: Port, module: nn.Module | None, args: Any, kwargs: Any
    ) -> "PortCall | None":
        call = None
        try:
            binding = Binding(port, module, args, kwargs)
            call = recorder.admit_port(f"watch.{port.name}.default", binding.tensors, binding.settings)
            return cls(recorder, policy, call, binding) if call else None
        except Exception as error:
            recorder.send_unrecorded(call, error)
            return None

    def end(self, result: Any) -> None:
        outputs, copier = tree_flatten(result)[0], self._copier
        try:
            assert copier is not None
            copied, changed = copier.after(outputs)
            self._call = replace(self._call, arguments=copier.arguments)
            call = replace(self._call, result=copied, changed=changed)
            names = [f"output {position}" for position in range(len(outputs))]
            self._send(call, lambda: self._judged_forward(call, names))
        except Exception as error:
            self._recorder.send_unrecorded(self._call, error)
            return
        finally:
            self._copier, self._binding.tensors = None, {}
        if self._tap.names:
            try:
                self._tap.listen(outputs, self._judge_gradients, self._skip_gradients)
            except Exception as error:
                self._skip_gradients(error)

    def _judged_forward(self, call: Call, names: list[str]) -> Result:
        def original(tensors: dict[str, Tensor], forward: Forward) -> list[Any]:
            with torch.no_grad():
                return self._binding.outputs(tensors, forward)

        result = self._check(call, original, names)
        floats = [each for each in call.result if isinstance(each, Snapshot) and each.dtype.is_floating_point]
        cut_off = self._tap.names and floats and not any(each.requires_grad for each in floats)
        if not cut_off or result.status in (Status.SKIP, Status.ERROR) or not self._original_has_gradient(call):
            return result
        message = "no gradient flows through it, as one does through its reference: it needs a backward"
        lost = OutputResult("the gradients", Status.ERROR, "layout", message)
        return Result(call.op, call.origin, Status.ERROR, message, (*result.outputs, lost))

    def _original_has_gradient(self, call: Call) -> bool:
        from msprobe_lite.compare.originals import OriginalReplay

        def flows(tensors: dict[str, Tensor], forward: Forward) -> bool:
            return any(getattr(output, "requires_grad", False) for output in self._traced(tensors, forward)[1])

        return bool(OriginalReplay(call, flows, None).wide["output 0"])

    def _traced(self, tensors: dict[str, Tensor], forward: Forward) -> tuple[dict[str, Tensor], list[Any]]:
        leaves = {name: tensors[name].detach().requires_grad_() for name in self._tap.names}
        # Clones, since the original may write its inputs.
        given = {name: leaves.get(name, tensor).clone() for name, tensor in tensors.items()}
        return leaves, self._binding.outputs(given, forward)

    def _judge_gradients(self, incoming: Incoming, outgoing: Outgoing) -> None:
        if not (incoming and outgoing):
            return
        given = {f"the gradient of output {place}": grad for place, grad in incoming.items()}

        def original(tensors: dict[str, Tensor], forward: Forward) -> list[Tensor]:
            leaves, outputs = self._traced(tensors, forward)
            pairs = [(outputs[place], tensors[label]) for place, label in zip(incoming, given, strict=True)]
            total = torch.stack([(output * grad.conj()).real.sum().double() for output, grad in pairs]).sum()
            wanted = [leaves[name] for name in outgoing]
            grads = torch.autograd.grad(total, wanted, allow_unused=True)
            return [
                torch.zeros_like(leaf) if grad is None else grad.to_dense()
                for leaf, grad in zip(wanted, grads, strict=True)
            ]

        inputs = self._call.arguments
        totals = [_total(parts, inputs[name]) for name, parts in outgoing.items()]
        call = replace(self._backward_call(), arguments=inputs | given, result=totals)
        names = [f"the gradient of `{name}`" for name in outgoing]
        self._send(call, lambda: self._check(call, original, names))

    def _skip_gradients(self, error: Exception) -> None:
        cause = Unrecordable(str(error)) if isinstance(error, Inseparable) else error
        self._recorder.send_unrecorded(self._backward_call(), cause)

    def _backward_call(self) -> Call:
        return replace(self._call, origin=replace_origin(self._call.origin, phase="backward"))

    def _check(self, call: Call, original: Any, names: list[str]) -> Result:
        from msprobe_lite.compare.checking import check_port

        return check_port(call, original, self._autocast, self._policy, names)

    def _send(self, call: Call, judged: Callable[[], Result]) -> None:
        # A fresh thread has none of the user's modes, autocast or saved-tensor hooks.
        began = time.perf_counter()
        with ThreadPoolExecutor(1, f"{OWN_THREAD_PREFIX}-reference", initializer=_set_apart) as apart:
            verdict = apart.submit(judged).result()
        self._recorder.sampler.seconds += time.perf_counter() - began
        if verdict.status is Status.ERROR and self._binding.left_out_hooks:
            reason = "it differs from its reference, which runs without the hooks on its submodules"
            verdict = Result.skipped(call.op, call.origin, f"{reason}: {verdict.message}")
        self._recorder.ledger.send(Call(call.op, call.origin, call.device, signature=call.signature, verdict=verdict))


def _set_apart() -> None:
    looking_away()
    # All threads share autocast's cache of cast weights, which the end of an outermost block would clear.
    torch.set_autocast_cache_enabled(False)
    torch.autocast_increment_nesting()


def _total(parts: list[Snapshot], like: Snapshot) -> Snapshot:
    """What autograd makes of the parts: it adds them up, and undoes any broadcast."""
    total = torch.zeros(like.shape, dtype=like.dtype, device="cpu")
    for part in parts:
        total += part.tensor().sum_to_size(like.shape)
    return replace(snapshot_of(total), device=like.device)
