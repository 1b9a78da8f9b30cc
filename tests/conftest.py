import importlib
import os

import pytest
import torch
from hypothesis import settings
from support import ServerProcess
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack

settings.register_profile("seeded", derandomize=True, max_examples=60, deadline=None, database=None)
settings.load_profile("seeded")

os.environ["GLOO_SOCKET_IFNAME"] = "lo"
for name in [name for name in os.environ if name.startswith("MSPROBE_")]:
    del os.environ[name]

if torch.__version__ < "2.2":
    # The first `torch.compile` removes the hooks from all optimizers. That must not reach the tests that run later.
    importlib.import_module("torch._dynamo.eval_frame").TorchPatcher.patch()
    for optimizer in torch.optim.Optimizer.__subclasses__():
        optimizer.step.hooked = False


@pytest.fixture(autouse=True)
def seeded_and_left_clean():
    torch.manual_seed(0)
    yield
    assert not _get_current_dispatch_mode_stack()


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    with ServerProcess(tmp_path_factory.mktemp("server")) as process:
        yield process


@pytest.fixture(params=["cpu", *["cuda"] * torch.cuda.is_available()])
def device(request):
    """The one that judges."""
    return request.param
