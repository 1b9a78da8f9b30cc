"""What the tests of the references share."""

import torch

from msprobe_lite.bench_functions import reference_for
from msprobe_lite.capture.snapshots import Copier
from msprobe_lite.records.call import Call


def randn(*shape):
    return torch.randn(shape, dtype=torch.float64, requires_grad=True)


def reference(op, **arguments):
    return reference_for(op if op.count(".") == 2 else f"{op}.default")(arguments)


def recorded(op, kernel, **arguments):
    """The call that a device with this kernel would have sent."""
    copier = Copier(arguments)
    result, changed = copier.after(kernel(*arguments.values()))
    return Call(op, arguments=copier.arguments, result=result, changed=changed)
