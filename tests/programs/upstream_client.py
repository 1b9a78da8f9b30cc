"""Trains a small model under mindstudio-probe's own client, as its manual says to: upstream_client.py CONFIG."""

import sys

import torch
from msprobe.pytorch import PrecisionDebugger

torch.manual_seed(0)
real_tanh = torch.tanh
# The one wrong kernel. It is there before upstream wraps the function.
torch.tanh = lambda x: real_tanh(x) * 1.01 if "tampered" in sys.argv else real_tanh(x)

model = torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.LayerNorm(16), torch.nn.GELU(), torch.nn.Linear(16, 4))
inputs, targets = torch.randn(2, 3, 8), torch.tensor([0, 1, 2, 3, 0, 1])
debugger = PrecisionDebugger(config_path=sys.argv[1])
for _ in range(2):
    try:
        debugger.start()
    except Exception as ending:  # this is how 1.0.3 ends
        if "exit after iteration" not in str(ending):
            raise
        break
    with torch.autocast("cpu", torch.bfloat16):
        logits = model(inputs)
    logits = torch.tanh(logits.float()).reshape(6, 4)
    torch.nn.functional.cross_entropy(logits, targets).backward()
    inputs.mul_(0.5)
    debugger.stop()
    debugger.step()
print("the script has ended")
