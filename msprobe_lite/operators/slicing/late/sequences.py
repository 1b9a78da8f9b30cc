"""Slices the CTC loss and its gradient by sequence. Their kernels read the lengths on the host, and so does this."""

from collections.abc import Iterator

from torch import Tensor

from msprobe_lite.operators.slicing.arguments import BoundArguments
from msprobe_lite.operators.slicing.late.rule import LONG_INPUT, FinishedCall, LateRule, LateSlice


def _is_long(args: BoundArguments) -> bool:
    return bool(args["log_probs"].dim() == 3 and args["log_probs"].numel() > LONG_INPUT and not args.schema.outs)


def _ctc_slices(call: FinishedCall) -> Iterator[LateSlice]:
    args, targets, lengths = call.args, call.args["targets"], call.args["target_lengths"]
    position = call.start_of(args["log_probs"].shape[1], 1)
    one, lengths = slice(position, position + 1), lengths.tolist() if isinstance(lengths, Tensor) else lengths
    # The targets are padded rows, or one after another.
    row = targets[position] if targets.dim() == 2 else targets[sum(lengths[:position]) :]
    arguments = {name: args[name][one] for name in ("input_lengths", "target_lengths")}
    arguments |= {"log_probs": args["log_probs"][:, one], "targets": row[: lengths[position]]}
    if args["grad"] is None:
        yield LateSlice(arguments, [call.outputs[0][one], None])
        return
    arguments |= {name: args[name][one] for name in ("grad", "neg_log_likelihood")}
    arguments["log_alpha"] = args["log_alpha"][one, :, : 2 * lengths[position] + 1]
    yield LateSlice(arguments, [call.outputs[0][:, one]])


ctc_loss = LateRule(_is_long, _ctc_slices)
