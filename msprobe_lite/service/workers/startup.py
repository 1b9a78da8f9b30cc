"""Sets up the environment of a new worker process, and then loads the checker.

The server's main process imports this module too, to name `make_checker`. So torch is not imported at the top.
"""

import gc
import os
import sys
import warnings

from msprobe_lite.dispatch.worker import CheckFn
from msprobe_lite.records.policy import Policy
from msprobe_lite.util.memory import cap_memory, total_memory


def make_checker(policy: Policy, device_name: str) -> CheckFn:
    """Load torch and the user's references, and return the function that checks a body. Call it in a worker only."""
    # torch reads these when it is imported.
    os.environ["TORCH_DEVICE_BACKEND_AUTOLOAD"] = "0"  # torch_npu cannot load without Ascend's drivers
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # page faults are half the cost of a large call on a CPU
    os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")  # some warnings bypass Python and would fill the server's log
    warnings.simplefilter("ignore")  # the user has seen them already, from the call itself
    gc.disable()  # a collection that visits all the objects of torch's modules takes as long as hundreds of calls
    from msprobe_lite.service.workers.checker import Checker

    if any(not module.endswith(".py") for module in policy.bench_modules):  # find them as `python -m` would
        sys.path.append(os.getcwd())
    checker = Checker(policy, device_name)
    gc.freeze()
    gc.enable()
    cap_memory(total_memory() // 2)
    return checker.check_body
