"""Avoids a deadlock in torch that our threads make more likely.

Freeing DDP after `destroy_process_group` joins gloo's threads with the GIL held, and they need the GIL to drop their
last collective.
"""

import time
import weakref

from torch import nn

_PAUSE_SECONDS = 0.1
_registered: weakref.WeakSet[nn.Module] = weakref.WeakSet()


def pause_before_freeing(module: nn.Module) -> None:
    """If the module is a DistributedDataParallel, release the GIL for a moment just before it is freed."""
    if isinstance(module, nn.parallel.DistributedDataParallel) and module not in _registered:
        _registered.add(module)
        weakref.finalize(module, time.sleep, _PAUSE_SECONDS).atexit = False
