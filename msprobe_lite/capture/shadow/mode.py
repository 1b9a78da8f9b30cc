"""Defines the dispatch mode of a shadow run, which keeps it harmless, and can widen or perturb what it computes."""

import math
import random
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.utils._pytree import tree_map_only

from msprobe_lite.capture import composites, devices
from msprobe_lite.capture.kernel import Args, Kwargs
from msprobe_lite.capture.shadow.generators import PrivateGenerators
from msprobe_lite.capture.shadow.isolation import Settings
from msprobe_lite.capture.shadow.memory import MemoryGuard, widened
from msprobe_lite.capture.torch_compat.capture_mode import CaptureMode
from msprobe_lite.capture.torch_compat.redispatching import redispatch
from msprobe_lite.capture.torch_compat.state import storage_id
from msprobe_lite.errors import NotCapturable
from msprobe_lite.operators import schema
from msprobe_lite.operators.libraries import acts_only_on_arguments, python_kernel_key
from msprobe_lite.operators.registry import lookup
from msprobe_lite.operators.spec import OpFlag, OpKind
from msprobe_lite.records.result import api_name
from msprobe_lite.records.shadow import perturbation_size
from msprobe_lite.records.tree import tensors_in

# A prime, so that the noise does not repeat with a tensor's rows.
_NOISE_LENGTH = 8191
_PERTURBED_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)

# By the position in the work, the lowest and highest integer that the native run has made from floating-point values.
IndexRanges = dict[int, tuple[int, int]]


class ProtectedWrite(NotCapturable):
    """The work writes a tensor that was not copied."""


class Perturbation:
    """Moves each result by a random share of `perturbation_size`. The same seed moves it by the same share."""

    def __init__(self, seed: int, direction: int, device: torch.device) -> None:
        self._offsets = random.Random(seed)
        noise = torch.rand(_NOISE_LENGTH, generator=torch.Generator().manual_seed(seed), device="cpu")
        self._noise = ((2 * noise - 1) * direction).to(device)

    def apply(self, tensor: Tensor, dtype: torch.dtype) -> None:
        """Perturb a tensor in place, as one that the real work has rounded to `dtype`."""
        count, offset = tensor.numel(), self._offsets.randrange(_NOISE_LENGTH)
        noise = self._noise.repeat(count // _NOISE_LENGTH + 2)[offset : offset + count].view(tensor.shape)
        change = tensor * noise.to(tensor.device) * perturbation_size(torch.finfo(dtype).eps)
        tensor.add_(change.masked_fill_(~change.isfinite(), 0))


class ShadowMode(CaptureMode):
    """Runs the operators of one shadow run. It refuses any that could have an effect on the user's run.

    Use it as a context. Whoever drives the run sets `position`, and may set `precision` and `rounding`, as it goes on.

    Args:
        settings: Has the states at which the run's own generators start.
        protected: The ids of the storages that must not be written.
        index_ranges: Filled in by the native run. In the others, it keeps a rounded index from leaving its table.
        perturbation: Applied to each result that is rounded.
    """

    def __init__(
        self, settings: Settings, protected: set[int], index_ranges: IndexRanges, perturbation: Perturbation | None
    ) -> None:
        super().__init__(_unused)
        self._settings, self._protected, self._index_ranges = settings, protected, index_ranges
        self._perturbation, self._memory = perturbation, MemoryGuard(settings.device)
        self.generators = PrivateGenerators(settings.generator_states)
        # Whether some operator may have drawn random numbers.
        self.has_drawn = False
        # While a Python kernel runs: the storages that it may write.
        self._kernel_storages: set[int] | None = None
        self.is_native = perturbation is None
        # Of the node or the noted call that is running.
        self.position = 0
        # The dtype that replaces the floating-point ones, and the one to which the real work rounds here.
        self.precision: torch.dtype | None = None
        self.rounding: torch.dtype | None = None

    def __enter__(self) -> "ShadowMode":
        self.handler = self.dispatch
        self.push_above_all()
        return self

    def __exit__(self, *_error: object) -> None:
        self.pop_if_topmost()
        self.handler = _unused  # or a cycle would keep the run's tensors until the next garbage collection

    def run_operator(self, op: OpOverload, args: Args, kwargs: Kwargs, arguments: Kwargs) -> Any:
        """Run an operator that has been admitted. `arguments` has them all by name, with the defaults."""
        spec = lookup(op)
        if spec.is_third_party and (key := _key_of_python_kernel(op, arguments)):
            return self._run_python_kernel(op, args, kwargs, key)
        return self.generators.run(op, args, kwargs) if spec.may_draw(arguments) else redispatch(op, args, kwargs)

    def after_operator(self, op: OpOverload, arguments: Kwargs, outputs: list[Tensor]) -> None:
        """Look at the tensors that an operator has returned or written."""

    def dispatch(self, op: Any, _types: tuple[type, ...], args: Args, kwargs: Kwargs) -> Any:
        """Handle one call."""
        if not isinstance(op, OpOverload):
            self.has_drawn = True  # its inside is not seen
            with self.generators.as_default(self._settings.device):
                return op(*args, **kwargs)
        spec, precision = lookup(op), self.precision if self._kernel_storages is None else None
        if precision is not None and spec.kind is not OpKind.VIEW:
            args, kwargs = tree_map_only(torch.dtype, lambda dtype: widened(dtype, precision), (args, kwargs))
        arguments = schema.with_defaults(op, schema.bind_arguments(op, args, kwargs))
        written = tensors_in([arguments.get(name) for name in spec.possibly_written(op)]) if spec.computes else []
        self._admit(op, arguments, written)
        if self._kernel_storages is not None:
            return self._run_in_kernel(self._kernel_storages, op, args, kwargs, arguments)
        result = self.run_operator(op, args, kwargs, arguments)
        if precision is not None and (spec.computes or spec.has(OpFlag.ALLOCATES)) and not written:
            result = tree_map_only(Tensor, lambda tensor: tensor.to(widened(tensor.dtype, precision)), result)
        outputs = [*{id(each): each for each in tensors_in([result, written]) if each.layout is torch.strided}.values()]
        if spec.has(OpFlag.ALLOCATES):  # so that the comparison leaves out what is never written
            for tensor in outputs:
                tensor.fill_(math.nan if tensor.dtype in _PERTURBED_DTYPES else int(self._perturbation is not None))
        elif spec.computes:
            self._adjust(op, arguments, [each for each in outputs if storage_id(each) not in self._protected])
        self.after_operator(op, arguments, outputs)
        return result

    def _run_python_kernel(self, op: OpOverload, args: Args, kwargs: Kwargs, key: Any) -> Any:
        """Run a kernel with this mode on, so that its draws are private and it writes only its arguments."""
        outer = self._kernel_storages
        self._kernel_storages = {*map(storage_id, tensors_in([args, kwargs]))} if outer is None else outer
        try:
            return composites.run_inside(self, op, args, kwargs, key)
        finally:
            self._kernel_storages = outer

    def _run_in_kernel(self, own: set[int], op: OpOverload, args: Args, kwargs: Kwargs, arguments: Kwargs) -> Any:
        if composites.should_decompose(op, args, kwargs):
            return composites.run_inside(self, op, args, kwargs)
        result = ShadowMode.run_operator(self, op, args, kwargs, arguments)
        given = () if lookup(op).has(OpFlag.ADOPTS_HOST_DATA) else map(storage_id, tensors_in(arguments))
        own |= {*map(storage_id, tensors_in(result))}.difference(given)
        return result

    def _admit(self, op: OpOverload, arguments: Kwargs, written: list[Tensor]) -> None:
        spec = lookup(op)
        if spec.computes and not acts_only_on_arguments(op):
            effect = "communicates" if spec.has(OpFlag.COMMUNICATES) else "may have an effect outside its arguments"
            raise NotCapturable(f"it cannot be run a second time, because {api_name(str(op))} in it {effect}")
        if any(storage_id(tensor) in self._protected for tensor in written):
            raise ProtectedWrite(f"{api_name(str(op))} in it writes a tensor that was not copied")
        if (own := self._kernel_storages) is not None and not own.issuperset(map(storage_id, written)):
            raise NotCapturable(
                "it cannot be run a second time, because a Python kernel in it writes outside its arguments"
            )
        if spec.may_draw(arguments):
            if arguments.get("generator") is not None:
                raise NotCapturable("it draws from a generator of its own")
            self.has_drawn = True

    def _adjust(self, op: OpOverload, arguments: Kwargs, outputs: list[Tensor]) -> None:
        spec = lookup(op)
        self._memory.reserve(sum(tensor.numel() * tensor.element_size() for tensor in outputs))
        if spec.kind is OpKind.CAST and any(each.is_floating_point() for each in tensors_in(arguments)):
            for tensor in outputs:
                if tensor.dtype in (torch.int32, torch.int64) and tensor.numel():
                    self._keep_in_range(tensor)
        is_rounded = spec.kind is OpKind.CAST or not (spec.is_exact(arguments) or spec.draw)
        if self._perturbation is not None and is_rounded:
            for tensor in outputs:
                if tensor.dtype in _PERTURBED_DTYPES and 0 not in tensor.stride():
                    self._perturbation.apply(tensor, self.rounding or tensor.dtype)

    def _keep_in_range(self, indices: Tensor) -> None:
        """Clamp integers to the native run's range. An index outside its table would stop the user's device."""
        low, high = self._index_ranges.get(self.position, (math.inf, -math.inf))
        if self.is_native:
            self._index_ranges[self.position] = (
                int(min(low, indices.min().item())),
                int(max(high, indices.max().item())),
            )
        elif low <= high:
            indices.clamp_(low, high)


def _key_of_python_kernel(op: OpOverload, arguments: Kwargs) -> Any:
    tensors = tensors_in(arguments)
    return composites.are_plain(tensors) and python_kernel_key(op, devices.device_of(tensors, None).type)


def _unused(*_call: Any) -> None:
    """Stand in for the handler of a mode that is not on."""
