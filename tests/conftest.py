import gc
import importlib
import os
import signal

import pytest
import torch
from helpers.processes import ServerProcess
from hypothesis import settings
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack

settings.register_profile("seeded", derandomize=True, max_examples=60, deadline=None, database=None)
settings.load_profile("seeded")

# A shell starts a background job with SIGINT ignored, and the processes that the tests start would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)
os.environ["GLOO_SOCKET_IFNAME"] = "lo"
STARTUP = os.path.join(os.path.dirname(__file__), "helpers", "startup")
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), STARTUP]))
for name in [name for name in os.environ if name.startswith("MSPROBE_")]:
    del os.environ[name]

if torch.__version__ < "2.2":
    # The first `torch.compile` removes the hooks from all optimizers. That must not reach the tests that run later.
    importlib.import_module("torch._dynamo.eval_frame").TorchPatcher.patch()
    for optimizer in torch.optim.Optimizer.__subclasses__():
        optimizer.step.hooked = False

# Tests that use what an older torch lacks: a part of the test's name, and a release that has it.
NEEDS_TORCH = {
    "test_the_demo_and_a_reproducer_of_its_fault": "2.13",  # a simulated NPU
    "'fused': True": "2.4",  # fused optimizers on a CPU
    "test_a_loss_scalers_skips": "2.3",  # a GradScaler on a CPU
    "found_in_the_first_step[F02]": "2.3",  # the faulty operator
    "found_in_the_first_step[F09]": "2.3",  # fp16 autocast on a CPU
    "found_in_the_first_step[F16]": "2.3",  # the faulty operator
    "found_in_the_first_step[F21]": "2.3",  # gloo's reduce-scatter
    "test_no_tensor_of_the_users_outlives_its_use": "2.13",  # weak references to storages, under two modes
    "test_tensors_without_data_are_passed_over": "2.2",  # FakeTensorMode beneath other modes
    "test_higher_order_operators_and_function_transforms_run": "2.3",  # torch.cond
}


# A test with none of these markers is a unit test.
NOT_UNIT = {"slow", "e2e", "gpu", "npu_sim", "upstream", "ray", "network"}


@pytest.hookimpl(tryfirst=True)  # before `-m` selects
def pytest_collection_modifyitems(items):
    for item in items:
        if "server" in item.fixturenames:
            item.add_marker(pytest.mark.e2e)
        if NOT_UNIT.isdisjoint(marker.name for marker in item.iter_markers()):
            item.add_marker(pytest.mark.unit)


def pytest_collection_finish():
    # Otherwise each full collection would visit all of torch and all the tests.
    gc.collect()
    gc.freeze()


def pytest_runtest_setup(item):
    for part, release in NEEDS_TORCH.items():
        if part in item.name and torch.__version__ < release:
            pytest.skip(f"needs torch {release}")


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
