"""Runs a model's batches as vllm-ascend's model runner does: dummy runs first, then padding, graphs and sampling."""

import math
from collections import defaultdict
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from msprobe_lite.testing.npu.kernels.layouts import CAUSAL_MASK_SIZE
from msprobe_lite.testing.npu.memory import DEVICE
from msprobe_lite.testing.npu.serving.compilation import GraphWrapper, compile_decoder
from msprobe_lite.testing.npu.serving.context import (
    Batch,
    ForwardContext,
    GraphMode,
    Task,
    backend,
    forward_context,
    npu,
)
from msprobe_lite.testing.npu.serving.latent_attention import ROPE_WIDTH
from msprobe_lite.testing.npu.serving.layers import DTYPE, rotary_angles
from msprobe_lite.testing.npu.serving.models import CausalModel
from msprobe_lite.testing.npu.serving.scheduler import (
    BLOCKS_PER_REQUEST,
    DEFAULT_REQUESTS,
    MAX_REQUESTS,
    MAX_TOKENS,
    Schedule,
    Scheduler,
)

# The numbers of rows that have graphs. A larger batch runs the compiled code without one.
_GRAPH_SIZES = {GraphMode.PIECEWISE: (2, 4, 8), GraphMode.FULL: (2, MAX_REQUESTS)}
_TOP_K, _TOP_P = 20, 0.9


class ModelRunner:
    """Serves one model.

    Args:
        model: One of `models`.
        graphs: Whether to compile it and capture graphs, as `FULL_AND_PIECEWISE` does. If not, nothing is padded.
        debugger: A `PrecisionDebugger`, or with graphs an `AclGraphDumper`.
        stale_value: What the rows of padding hold where no kernel writes them.

    Example:
        tokens = ModelRunner(qwen3_moe(), graphs=True).serve()
    """

    def __init__(
        self, model: CausalModel, *, graphs: bool, debugger: Any = None, stale_value: float = math.nan
    ) -> None:
        self.model, self._has_graphs, self._stale_value = model, graphs, stale_value
        self._debugger, self._is_debugging = debugger, False
        self._layers = {str(module.layer_name): module for module in model.modules() if hasattr(module, "layer_name")}
        # Graphs read these at their addresses. Rows of padding keep the tokens and positions of earlier batches.
        self._input_ids, self._slots = (torch.zeros(MAX_TOKENS, dtype=torch.int32, device=DEVICE) for _ in range(2))
        self._positions = torch.zeros(MAX_TOKENS, dtype=torch.int64, device=DEVICE)
        self._block_table = torch.zeros(MAX_REQUESTS, BLOCKS_PER_REQUEST, dtype=torch.int32, device=DEVICE)
        self._rotary_rows = [torch.zeros(MAX_TOKENS, 1, 1, ROPE_WIDTH, dtype=DTYPE, device=DEVICE) for _ in range(2)]
        angles = rotary_angles(ROPE_WIDTH).repeat(1, 2)[:, None, None]
        self._rotary_tables = [table.to(DTYPE).to(DEVICE) for table in (angles.cos(), angles.sin())]
        self._mask = torch.ones(CAUSAL_MASK_SIZE, CAUSAL_MASK_SIZE, dtype=torch.int8).triu(1).to(DEVICE)
        self._tasks: defaultdict[int, list[Task]] = defaultdict(list)
        self._update_stream, self._run_model = backend.Stream(), GraphWrapper(model, GraphMode.FULL)
        if graphs:
            model.compiled = compile_decoder(model.model)
            self._start_debugger()
        self._dummy_run(MAX_TOKENS)  # the profile of the memory
        for mode, sizes in _GRAPH_SIZES.items() if graphs else ():
            for rows in reversed(sizes):
                self._dummy_run(rows, has_attention=mode is GraphMode.FULL)
                self._dummy_run(rows, mode, has_attention=mode is GraphMode.FULL)

    def serve(self, arrivals: Sequence[tuple[int, int, int]] = DEFAULT_REQUESTS) -> list[list[int]]:
        """Run requests, which are written like `DEFAULT_REQUESTS`, and return the tokens of each."""
        backend.manual_seed(0)
        scheduler = Scheduler(arrivals)
        for schedule in scheduler:
            for (request, count), token in zip(
                schedule, self._sample_tokens(self._execute_model(schedule)), strict=True
            ):
                request.computed += count
                request.tokens += [] if request.pending else [token]
        return [request.tokens for request in scheduler.requests]

    @torch.inference_mode()
    def _execute_model(self, schedule: Schedule) -> Any:
        """Run one batch, and return the logits of each request's last token."""
        self._start_debugger(scheduled_tokens={request.name: count for request, count in schedule})
        counts = [count for _, count in schedule]
        mode, rows = self._choose_graph(counts)
        tokens = [(request, request.computed + index) for request, count in schedule for index in range(count)]
        _fill(self._input_ids, [request.tokens[position] for request, position in tokens])
        _fill(self._positions, [position for _, position in tokens])
        _fill(self._slots, [request.slot(position) for request, position in tokens])
        _fill(self._block_table, [request.blocks for request, _ in schedule])
        lengths = [request.computed + count for request, count in schedule]
        if mode is GraphMode.FULL and rows > len(tokens):
            self._slots[len(tokens) : rows].fill_(-1)
            self._block_table[len(tokens) : rows].fill_(0)
            counts, lengths = [1] * rows, lengths + [0] * (rows - len(tokens))
        hidden = self._forward(self._batch(counts, lengths), rows, mode)
        last_tokens = torch.tensor([*accumulate(counts[: len(schedule)])]).sub(1).to(DEVICE)
        return self.model.lm_head(hidden[last_tokens])

    @torch.inference_mode()
    def _sample_tokens(self, logits: Tensor) -> list[int]:
        k, p = (torch.full((len(logits),), value).to(DEVICE) for value in (_TOP_K, _TOP_P))
        probabilities = npu.npu_top_k_top_p(logits.float(), p, k.int()).softmax(-1)
        tokens: list[int] = probabilities.div_(torch.empty_like(probabilities).exponential_()).argmax(-1).tolist()
        self._finish_debugger()
        return tokens

    @torch.inference_mode()
    def _dummy_run(self, rows: int, mode: GraphMode = GraphMode.NONE, *, has_attention: bool = False) -> None:
        if has_attention:
            self._slots.fill_(-1)
        self._forward(self._batch([1] * rows, [1] * rows) if has_attention else None, rows, mode)
        self._finish_debugger(dump=False)

    def _choose_graph(self, counts: list[int]) -> tuple[GraphMode, int]:
        """Return how a batch with these tokens for each request runs, and with how many rows."""
        mode = GraphMode.FULL if max(counts) == 1 else GraphMode.PIECEWISE
        sizes = [size for size in _GRAPH_SIZES[mode] if size >= sum(counts)]
        return (mode, sizes[0]) if sizes and self._has_graphs else (GraphMode.NONE, sum(counts))

    def _batch(self, counts: list[int], lengths: list[int]) -> Batch:
        tokens = sum(counts)
        cos, sin = (
            rows[:tokens].copy_(table[self._positions[:tokens]])
            for rows, table in zip(self._rotary_rows, self._rotary_tables, strict=True)
        )
        places = self._slots[:tokens], self._block_table[: len(counts)]
        return Batch(counts, lengths, counts.count(1), *places, self._mask, cos, sin)

    def _forward(self, batch: Batch | None, rows: int, mode: GraphMode) -> Any:
        context = ForwardContext(self._layers, batch, rows, mode, self._stale_value, self._tasks[rows])
        with forward_context(context):
            hidden = self._run_model(self._input_ids[:rows], self._positions[:rows])
            if mode is GraphMode.FULL and not context.is_capturing:
                context.update_tasks(self._update_stream)
        return hidden

    def _start_debugger(self, **options: Any) -> None:
        if self._debugger is not None and not self._is_debugging:
            self._debugger.start(self.model, **options)
            self._is_debugging = True

    def _finish_debugger(self, **options: Any) -> None:
        if self._is_debugging:
            if hasattr(self._debugger, "stop"):
                self._debugger.stop()
                self._is_debugging = False
            self._debugger.step(**options)


def _fill(buffer: Tensor, values: list[Any]) -> None:
    buffer[: len(values)].copy_(torch.tensor(values, dtype=buffer.dtype), non_blocking=True)
