"""Trains a small model under mindstudio-probe's own client, as its manual says to: upstream_client.py CONFIG.

Step 0 is healthy. In step 1 `torch.tanh` is 1% off.
"""

import sys

import torch

torch.manual_seed(0)
real_tanh, step = torch.tanh, 0
# Upstream wraps what it finds at its import. `numpy` keeps the fault's own arithmetic out of its sight.
torch.tanh = lambda x: _tampered(real_tanh(x)) if step else real_tanh(x)


def _tampered(result):
    torch._C.TensorBase.numpy(result.data)[...] *= 1.01
    return result


from msprobe.pytorch import PrecisionDebugger  # noqa: E402

model = torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.LayerNorm(16), torch.nn.GELU())
inputs, targets = torch.randn(6, 8), torch.arange(6)
debugger = PrecisionDebugger(config_path=sys.argv[1])
for step in range(3):
    try:
        debugger.start()
    except Exception as ending:  # this is how 1.0.3 ends
        if "exit after iteration" not in str(ending):
            raise
        break
    with torch.autocast("cpu", torch.bfloat16):
        logits = model(inputs)
    loss = torch.nn.functional.cross_entropy(torch.tanh(logits.float()), targets)
    if step == 0:
        loss.backward()
    inputs.mul_(0.5)
    debugger.stop()
    debugger.step()
print("the script has ended")
