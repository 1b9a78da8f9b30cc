"""Checks that the user's saved-tensor hooks give back what they were given, as those that offload must."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

from torch import Tensor

from msprobe_lite.capture.invariants.context import CheckContext, Site
from msprobe_lite.capture.invariants.fingerprints import Fingerprint, local_values
from msprobe_lite.capture.invariants.saved_tensors import is_written_by_design, writes_what_it_saves
from msprobe_lite.capture.torch_compat.state import current_autograd_node, storage_id
from msprobe_lite.records.invariants import Invariant
from msprobe_lite.records.tree import tensors_in

# A copy in the same dtype may have been rounded on its way. An opaque one may have been quantized to a few bits.
_ALLOWED_ERROR = {"alias": -1.0, "copy": 0.2, "opaque": 0.5}
_MAX_KINDS = 4096


@dataclass(eq=False, slots=True)
class Packed:
    """What is known of a tensor that a hook has packed."""

    fingerprint: Fingerprint
    # What the hook has kept: the tensor's own memory, a tensor of its dtype, or something that does not show.
    kept: Literal["alias", "copy", "opaque"]
    hook: str
    site: Site
    step: int
    name: str


class SavedHookCheck:
    """Compares what a hook unpacks with what it has packed. A hook that compresses is left alone."""

    def __init__(self, context: CheckContext, name_of: Callable[[Tensor], str]) -> None:
        self._context, self._name_of = context, name_of
        # The hooks, shapes and dtypes of which a tensor has come back exactly.
        self._lossless: set[tuple[Any, ...]] = set()

    def on_packed(self, hook: str, tensor: Tensor, fingerprint: Fingerprint, packed: Any) -> Packed | None:
        """Return the record for `on_unpacked`, or None if the tensor need not come back as it is."""
        name, values = self._name_of(tensor), local_values(tensor)
        inside = tensors_in([packed, getattr(packed, "__dict__", None)])
        alike = [each for each in inside if each.dtype == tensor.dtype and each.numel() >= tensor.numel()]
        if values is None or is_written_by_design(name) or (inside and not alike):
            return None
        is_alias = any(storage_id(each) == storage_id(values) for each in map(local_values, alike) if each is not None)
        kept: Any = "alias" if is_alias else "copy" if alike else "opaque"
        return Packed(fingerprint, kept, hook, self._context.here(), self._context.steps.number, name)

    def on_unpacked(self, packed: Packed, tensor: Tensor) -> None:
        """Compare a tensor with what it was."""
        node = current_autograd_node()
        if node is None or writes_what_it_saves(node):
            return
        if (now := self._context.take(tensor)) is not None and now.shape == packed.fingerprint.shape:
            self._context.judge_later([packed.fingerprint, now], partial(self._judge, packed, now, node.name()))

    def _judge(self, packed: Packed, now: Fingerprint, node: str) -> None:
        self._context.counts[Invariant.SAVED_TENSORS.value] += 1
        kind = (packed.hook, now.shape, now.dtype)
        if packed.fingerprint.equals(now):
            if len(self._lossless) < _MAX_KINDS and len(set(now.bits)) > 16:  # any quantization keeps a mask
                self._lossless.add(kind)
            return
        difference = packed.fingerprint.difference(now)
        if difference.error_by_spread <= _ALLOWED_ERROR[packed.kept] or now.dtype != packed.fingerprint.dtype:
            return
        if packed.kept == "opaque" and kind not in self._lossless:
            return
        advice = "look for a staging buffer that is used twice, or a copy that is not waited for"
        if packed.kept == "alias":
            advice = "the hook keeps no copy, and under a hook torch does not notice an in-place write"
        what = f"the tensor {packed.name}".rstrip()
        message = (
            f"{packed.site} gets wrong gradients in step {packed.step}: {what} that {node} saved changed "
            f"{difference} on its way through the saved-tensor hook {packed.hook}; {advice}"
        )
        label = packed.name or node
        self._context.report(Invariant.SAVED_TENSORS, packed.site, packed.step, "backward", now.device, label, message)
