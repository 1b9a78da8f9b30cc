"""Lists the OpInfo samples that are taken for a kernel outside the dispatcher. There should be none. Needs expecttest.

python benchmarks/unseen_writes.py --device cuda

Each sample runs in a module, forward and backward and under `inference_mode`, and its results are then read.
"""

import argparse
import contextlib
import itertools
import logging
import sys
import warnings

import torch
from harness import Calls
from torch.utils._pytree import tree_leaves
from undisturbed import database

from msprobe_lite.capture.controller import CaptureController
from msprobe_lite.capture.options import CaptureOptions
from msprobe_lite.capture.sources.extensions import ExtensionSource


class Sample(torch.nn.Module):
    def forward(self, op, sample):
        return [
            each * 2 for each in tree_leaves(op(sample.input, *sample.args, **sample.kwargs)) if torch.is_tensor(each)
        ]


def gaps_of(info, device, samples):
    calls, count = Calls(), 0
    controller = CaptureController(
        [], CaptureOptions(True, include=("Extension.*",)), calls, lambda: None, None, [ExtensionSource()]
    )
    inputs = [
        *itertools.islice(info.sample_inputs(device, torch.float32, requires_grad=info.supports_autograd), samples)
    ]
    controller.start()
    for sample, block in itertools.product(inputs, (torch.enable_grad, torch.inference_mode)):
        with contextlib.suppress(Exception), block():
            outputs, count = Sample()(info.op, sample), count + 1
            leaves = [each for each in tree_leaves(sample.input) if each.requires_grad]
            for gradient in torch.autograd.grad([each.sum().real for each in outputs if each.requires_grad], leaves):
                gradient.mul(2)
    controller.stop()
    controller.finish()
    return count, [call.verdict.message for call in calls if call.op.startswith("extension.")], controller.tally()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--samples", type=int, default=3)
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    logging.disable()
    infos = [info for info in database() if torch.float32 in info.supported_dtypes(options.device)]
    runs = wrong = 0
    for info in infos:
        count, messages, tally = gaps_of(info, options.device, options.samples)
        runs, wrong = runs + count, wrong + bool(messages or tally.capture_faults)
        if messages or tally.capture_faults:
            print(f"{info.full_name}: {tally.capture_faults} internal errors; {messages[:1]}", flush=True)
    print(f"torch {torch.__version__} on {options.device}: {wrong} of {len(infos)} entries, in {runs:,} runs")
    sys.exit(wrong > 0)


if __name__ == "__main__":
    main()
