"""Takes the readings of each step, and sends those of many steps as one chunk."""

import math
import time
import weakref
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import cache, partial
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn

from msprobe_lite.capture import devices
from msprobe_lite.capture.context.modules import ModuleStack
from msprobe_lite.capture.monitors.step_warnings import StepInfo
from msprobe_lite.capture.padding import Padding
from msprobe_lite.capture.ranks import current_rank, world_size
from msprobe_lite.capture.sources.graphs.memory import View
from msprobe_lite.capture.torch_compat.state import no_modes, plain_torch
from msprobe_lite.capture.torch_compat.versions import autocast_dtype
from msprobe_lite.capture.trace import checksums, settings
from msprobe_lite.capture.trace.norms import NormLauncher, Norms
from msprobe_lite.capture.trace.readback import Pending, Readback
from msprobe_lite.capture.trace.replays import ReplayOutputs
from msprobe_lite.capture.values import naming
from msprobe_lite.capture.values.recorder import SendValues
from msprobe_lite.capture.values.sampling import has_plain_values
from msprobe_lite.records.call import torch_name
from msprobe_lite.records.trace import Reading, Series, StepReadings, TraceChunk, TraceRole, add_reading, is_traced
from msprobe_lite.records.tree import tensors_in
from msprobe_lite.util.precision import REDUCED_ROUNDOFF

# A pass without gradients may be one token of decoding, so only its first input is read.
_MAX_BATCH_TENSORS = 4
# By whether gradients are enabled: the weights are read in one of so many steps, and about so many tensors of them.
_WEIGHT_TURNS = {True: (8, 64), False: (16, 16)}
# A turn may read this many times the bytes that a step may read of its gradients.
_WEIGHT_BYTES_FACTOR = 4
_MAX_OPTIMIZERS, _MAX_DESCRIBED = 4, 32
_SEND_SECONDS, _MAX_CHUNK_READINGS = 2.0, 8192

_dtype_name = cache(torch_name)


class TraceRecorder:
    """Records the trace. It reads the batch, the weights and the optimizer itself, and `GradientMonitor` adds the rest.

    Args:
        readback: Brings the numbers to the host.
        norms: Launches the norms of the weights.
        modules: Gives each model's path.
        send: Receives each chunk. With None, nothing is recorded.
    """

    def __init__(self, readback: Readback, norms: NormLauncher, modules: ModuleStack, send: SendValues | None) -> None:
        self._readback, self._norms, self._modules, self._send = readback, norms, modules, send
        self.is_on = send is not None
        self._signed_sums = checksums.SignedSums()
        self._replay_outputs = ReplayOutputs()
        self._unsent: dict[int, StepReadings] = {}
        self._unsent_count, self._sent_at = 0, time.monotonic()
        self._settings: dict[str, str] = {}
        self._sent_settings: set[str] = set()
        self._roundoff, self._rank, self._world_size = 0.0, 0, 0
        # By id: the step in which each model's weights were last read, and the models that the settings describe.
        self._weights_read: dict[int, int] = {}
        self._described: set[tuple[int, bool]] = set()
        self._optimizers: list[weakref.ref[Any]] = []

    def traces(self, step: StepInfo) -> bool:
        """Return whether the step's readings are wanted."""
        return self.is_on and is_traced(step.number)

    def on_model_start(
        self, step: StepInfo, model: nn.Module, args: Any, frame: FrameType, padding: Padding | None
    ) -> None:
        """Read the inputs of an outermost forward pass. `frame` calls its hooks, and has its keyword arguments."""
        if not self.traces(step):
            return
        path, has_gradients = self._path_of(model), torch.is_grad_enabled()
        arguments = naming.forward_arguments(naming.unwrap(model), args, frame.f_locals.get("kwargs") or {})
        with no_modes():
            inputs = naming.labelled_tensors(arguments, _MAX_BATCH_TENSORS if has_gradients else 1)
            for position, (label, tensor) in enumerate(inputs):
                series = Series("batch" if has_gradients else "input", path, label if position else "")
                self._read_input(step, series, padding.cut(tensor) if padding else tensor)
        if (id(model), has_gradients) not in self._described and len(self._described) < _MAX_DESCRIBED:
            self._described.add((id(model), has_gradients))
            self._describe(model, path)

    def on_model_end(self, step: StepInfo, model: nn.Module, max_bytes: float, has_gradients: bool) -> None:
        """Read the weights whose turn it is. Before the pass, a framework may still have been gathering them."""
        is_full, (period, max_count) = max_bytes == math.inf, _WEIGHT_TURNS[has_gradients]
        is_due = (is_full or not step.number % period) and self._weights_read.get(id(model)) != step.number
        if is_due and self.traces(step):
            limits = (_WEIGHT_BYTES_FACTOR * max_bytes, math.inf if is_full else max_count)
            with plain_torch():
                norms = self._norms.of_weights(model, step.number // period, *limits)
            self._weights_read[id(model)] = step.number
            self.add_norms(step, "weight", norms)

    def note_if_captured(self, module: nn.Module, output: Any) -> None:
        """Remember where an outermost module leaves its output, if a graph is capturing it."""
        if self.is_on and (module._modules or module._parameters):
            with no_modes():
                floats = (tensor for tensor in tensors_in(output) if tensor.is_floating_point() and tensor.dim())
                first = self._norms.reducible(next(floats, None))
                if first is not None and devices.is_capturing_graph(first.device):
                    self._replay_outputs.note_captured(module, first)

    def on_replay(self, step: StepInfo, outputs: Sequence[View], padding: Padding | None, max_bytes: float) -> None:
        """Read the output of a graph that was replayed outside any module, and the weights of its model."""
        if not self.traces(step):
            return
        with no_modes():
            output, model = self._replay_outputs.find(outputs)
            output = padding.cut(output) if padding else output
            if (output := self._norms.reducible(output)) is not None and self._norms.may_launch(
                output.device, output.dtype
            ):
                self.read_output(step, model, output)
        if model is not None:
            self.on_model_end(step, model, max_bytes, has_gradients=False)

    def on_optimizer_step(self, step: StepInfo, optimizer: Any) -> None:
        """Read the learning rate, and at an optimizer's first step its settings."""
        number = next((at for at, known in enumerate(self._optimizers) if known() is optimizer), len(self._optimizers))
        if number >= _MAX_OPTIMIZERS or not self.traces(step):
            return
        label = str(number + 1) if number else ""
        rates = [group["lr"] for group in optimizer.param_groups if group["params"] and group.get("lr") is not None]
        with no_modes():
            if number == len(self._optimizers):
                self._optimizers.append(weakref.ref(optimizer))
                self._settings |= settings.optimizer_settings(optimizer, f"optimizer {label}".strip())
            tensors = [rate for rate in rates if isinstance(rate, Tensor)]
            if not rates or any(devices.is_capturing_graph(rate.device) for rate in tensors):
                return
            copies = [self._readback.read(rate.detach().reshape(()).clone())[0] for rate in tensors]
        numbers = [float(rate) for rate in rates if not isinstance(rate, Tensor)]

        def add() -> None:
            values = numbers + [copy.value for copy in copies]
            self.add(step, Series("learning rate", "", label), Reading((min(values), max(values))))

        self._readback.then(add)

    def read_output(self, step: StepInfo, model: nn.Module | None, output: Tensor) -> Pending:
        """Read the real, dense output of a model or a graph, and return its norm. Call this inside `no_modes`."""
        norm, *signed = self._readback.read(checksums.wide_norm(output), *self._signed_sums.launch(output))
        series = Series("output", "", "graph") if model is None else Series("output", self._path_of(model))
        size, dtype = output.numel(), _dtype_name(output.dtype)
        # The sums of a part of the elements stand for those of all.
        factor = math.sqrt(checksums.sampling_stride(size))

        def add() -> None:
            sums = [factor * each for each in signed[0].value] if signed else []
            self.add(step, series, Reading((norm.value * norm.value, *sums), size, 1, dtype))

        self._readback.then(add)
        return norm

    def add_norms(self, step: StepInfo, role: TraceRole, launched: Iterable[Norms]) -> None:
        """Add the norms to the step, once they have reached the host."""
        for norms in launched if self.traces(step) else ():
            self._readback.then(partial(self._add_norms, step, role, norms))

    def add(self, step: StepInfo, series: Series, reading: Reading) -> None:
        """Add a reading that is on the host. Call this from a callback of the `Readback`."""
        if self.traces(step):
            add_reading(self._readings_of(step, 1), series, reading)

    def end_step(self, is_urgent: bool) -> None:
        """Start the copies to the host if it is time to. With `is_urgent`, do so now, and then send the chunk."""
        if is_urgent or not self._world_size:
            self._note_rank()
        if is_urgent:
            self._readback.then(self._send_chunk)
            self._readback.flush()
        else:
            self._readback.flush_if_due()

    def _readings_of(self, step: StepInfo, count: int) -> StepReadings:
        """Return the step's unsent readings, to which so many are about to be added."""
        if step.number not in self._unsent:
            if self._unsent_count >= _MAX_CHUNK_READINGS or time.monotonic() - self._sent_at >= _SEND_SECONDS:
                self._send_chunk()
            self._unsent[step.number] = {}
        self._unsent_count += count
        return self._unsent[step.number]

    def _add_norms(self, step: StepInfo, role: TraceRole, norms: Norms) -> None:
        squares, sizes = defaultdict[tuple[str, str], float](float), defaultdict[tuple[str, str], int](int)
        for norm, part, size in zip(norms.values.value, norms.parts, norms.sizes, strict=True):
            squares[key := part[:2]] += norm * norm
            sizes[key] += size
        readings, dtype = self._readings_of(step, len(sizes)), _dtype_name(norms.dtype)
        for key, size in sizes.items():
            add_reading(readings, Series(role, *key), Reading((squares[key],), size, 1, dtype))

    def _read_input(self, step: StepInfo, series: Series, tensor: Tensor) -> None:
        if tensor.dtype in checksums.INTEGER_DTYPES:
            is_readable = has_plain_values(tensor) and not tensor.is_nested
            if not (is_readable and tensor.numel() <= checksums.MAX_SUMMED_INTEGERS):
                return
            if not self._norms.may_launch(tensor.device, torch.float32):
                return
            sums = self._readback.read(tensor.sum())
        elif (values := self._norms.reducible(tensor)) is not None and self._norms.may_launch(
            values.device, values.dtype
        ):
            tensor, sums = values, self._readback.read(checksums.wide_norm(values), checksums.wide_sum(values))
        else:
            return
        size, dtype = tensor.numel(), _dtype_name(tensor.dtype)

        def add() -> None:
            *norm, total = (float(each.value) for each in sums)
            self.add(step, series, Reading((*(each * each for each in norm), total), size, 1, dtype))

        self._readback.then(add)

    def _describe(self, model: nn.Module, path: str) -> None:
        with torch._C.DisableTorchFunction():
            device = devices.device_of((each for each in model.parameters() if not each.is_meta), None)
            found = settings.model_settings(model, path) | settings.process_settings(device)
        if dtype := autocast_dtype(device.type):
            found["autocast"], self._roundoff = torch_name(dtype), max(self._roundoff, torch.finfo(dtype).eps / 2)
        if "reduced products" in found:
            self._roundoff = max(self._roundoff, REDUCED_ROUNDOFF)
        self._settings = found | self._settings
        self._note_rank()

    def _note_rank(self) -> None:
        """Remember the rank, since the last chunk may be sent after the process has left its group."""
        if world_size() >= self._world_size:
            self._rank, self._world_size = current_rank(), world_size()

    def _path_of(self, model: nn.Module) -> str:
        path = self._modules.path_in_model(model)
        return naming.unwrapped_path(path) if path else ""

    def _send_chunk(self) -> None:
        steps, self._unsent, self._unsent_count, self._sent_at = self._unsent, {}, 0, time.monotonic()
        if not steps or self._send is None:
            return
        positions: dict[Series, int] = {}
        readings = {
            step: {positions.setdefault(series, len(positions)): reading for series, reading in found.items()}
            for step, found in steps.items()
        }
        new = {name: value for name, value in self._settings.items() if name not in self._sent_settings}
        self._send(
            TraceChunk(self._rank, min(steps), self._world_size, self._roundoff, new, [*positions], readings), b""
        )
        self._sent_settings.update(new)
