"""What only a second device can show. These run where there is a GPU."""

import copy
import shutil
import socket
import sys
import warnings

import pytest
import torch
from helpers.calls import call_of, capturing
from helpers.files import DATA, ROOT, read_csv, status_of
from helpers.ported_model import MISTAKES, assert_agree, assert_differ, compared, model_of, trained
from helpers.processes import ServerProcess, run, wait_until
from helpers.reproducers import exit_status, reproducer_of, worst_of_each_operator, write_script
from helpers.upstream import frame, pickled
from torch import nn
from torch.utils._pytree import tree_map_only
from torch.utils.checkpoint import checkpoint

import msprobe_lite as msprobe
from msprobe_lite.compare.checking import check
from msprobe_lite.records.codec.call import encode_call
from msprobe_lite.records.result import Status
from msprobe_lite.testing import FAULTS, inject
from msprobe_lite.testing.stripes import StripeNet, train
from msprobe_lite.upstream.protocol.stream import STOP

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")]


class Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(3000, 256), nn.Linear(256, 3000)
        layer = nn.TransformerEncoderLayer(256, 4, 1024, batch_first=True, activation="gelu")
        layer.self_attn.dropout = 0.0
        self.layers = nn.TransformerEncoder(layer, 4)

    def forward(self, tokens):
        return nn.functional.cross_entropy(self.head(self.layers(self.embed(tokens))).flatten(0, 1), tokens.flatten())


def fit(model):
    torch.manual_seed(1)
    optimizer, losses = torch.optim.AdamW(model.parameters(), 1e-3), []
    for _ in range(5):
        with torch.autocast("cuda", torch.bfloat16):
            loss = model(torch.randint(3000, (4, 64), device="cuda"))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses, torch.cuda.get_rng_state().tolist()


@pytest.mark.parametrize("devices", ["cpu", "cuda:0"])
def test_a_transformer_on_the_gpu_through_a_real_server(tmp_path, devices):
    plain = Transformer().cuda()
    watched, stripes = copy.deepcopy(plain), StripeNet().cuda()
    with ServerProcess(tmp_path, "--devices", devices) as server:
        with msprobe.attach(watched, **server.options) as healthy:
            outcome = fit(watched)
        with inject("F01"), msprobe.attach(stripes, **server.options, sample="all") as faulty:
            train(stripes, 4)
    assert (healthy.summary.ok, healthy.summary.skipped) == (True, 0)
    assert outcome == fit(plain)
    assert all(map(torch.equal, plain.parameters(), watched.parameters()))
    modules = {row["Module"] for row in read_csv(healthy.summary.files[0]) if "gelu_backward" in row["Operator"]}
    assert "layers.layers.3" in modules
    assert faulty.summary.wrong_operators == ["Aten.hardswish_backward"]
    assert faulty.summary.findings[0].repeats


@pytest.mark.parametrize("reentrant", [True, False])
def test_checkpointing_on_the_backward_thread_keeps_its_modules(reentrant):
    model = nn.Sequential(nn.Linear(4, 4), nn.Sequential(nn.Tanh(), nn.Linear(4, 4), nn.Softplus())).cuda()
    with capturing(model) as calls:
        for _ in range(2):
            checkpoint(model[1], model[0](torch.ones(2, 4, device="cuda")), use_reentrant=reentrant).sum().backward()
    assert [call.origin.module for call in calls.named("tanh", "recompute")] == ["1.0"] * 2
    assert [call.origin.module for call in calls.named("tanh_backward")] == ["1.0"] * 2
    assert [call.origin.module for call in calls.named("mm")] == ["1.1", "1.1", "0"] * 2


def test_calls_on_the_host_are_left_alone_and_copies_are_checked():
    with capturing() as calls:
        pinned = torch.randn(1000).exp().pin_memory()
        pinned.copy_(pinned.to("cuda", non_blocking=True).sin(), non_blocking=True)
    assert [call.op.split(".")[1] for call in calls] == ["_to_copy", "sin", "copy_"]
    assert calls.not_passing() == []


def test_a_graph_can_be_captured_during_a_checked_step():
    x, graph = torch.ones(4, device="cuda"), torch.cuda.CUDAGraph()
    with capturing() as calls:
        with torch.cuda.graph(graph):
            y = x.exp()
        graph.replay()
    assert torch.equal(y, x.exp())
    assert not calls.tally.capture_faults


def test_tf32_is_a_warning_that_names_its_switch(monkeypatch):
    x = torch.randn(256, 256, device="cuda")
    monkeypatch.setattr(torch.backends.cuda.matmul, "allow_tf32", True)
    with capturing() as calls:
        x @ x
    result = check(calls.one("mm"))
    assert result.status is Status.WARNING
    assert "torch.backends.cuda.matmul.allow_tf32" in result.message


def test_a_triton_kernel_is_checked_through_watch(tmp_path):
    script = ROOT / "examples" / "own_kernels" / "triton_kernel.py"
    healthy, faulty = (run(sys.executable, script, *flags, cwd=tmp_path) for flags in ([], ["--faulty"]))
    print(healthy.stderr, faulty.stderr)
    assert (healthy.returncode, faulty.returncode) == (0, 1)
    assert "1 wrong operator, in 1 call" in faulty.stderr
    assert "the gradient of `x`" in faulty.stderr


def syncs_in(work):
    torch.cuda.set_sync_debug_mode("warn")
    try:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            work()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    return [f"{each.filename}:{each.lineno}" for each in caught if "synchroniz" in str(each.message)]


def test_auto_never_waits_for_the_device():
    model, tokens = Transformer().cuda(), torch.randint(3000, (8, 256), device="cuda")
    optimizer = torch.optim.AdamW(model.parameters())

    def steps():
        for _ in range(3):
            with torch.autocast("cuda", torch.bfloat16):
                model(tokens).backward()
            optimizer.step()

    with torch.autograd.set_multithreading_enabled(False):
        own = syncs_in(steps)
        with capturing(model, sample_all=False, step_bytes=10**8) as calls:
            assert [place for place in syncs_in(steps) if "forwarding" not in place][len(own) :] == []
    assert sum(bool(call.slices) for call in calls) > 30
    assert calls.tally.capture_faults == 0
    assert [found for found in calls.not_passing() if "random numbers" not in found[2]] == []


@pytest.mark.parametrize("work", [torch.mm, torch.add, lambda x, y: x.bfloat16(), lambda x, y: x.softmax(1)])
def test_a_call_that_is_clearly_correct_takes_one_wait_on_the_server(work):
    call = call_of(work, *torch.randn(2, 64, 64, device="cuda"))
    assert check(call, "cuda").status is Status.PASS
    assert len(syncs_in(lambda: check(call, "cuda"))) == 1


def test_a_whole_step_can_be_captured_while_copies_are_on_their_way():
    model, x, graph = nn.Linear(512, 512).cuda(), torch.randn(4096, 512, device="cuda"), torch.cuda.CUDAGraph()
    optimizer, stream = torch.optim.AdamW(model.parameters(), capturable=True), torch.cuda.Stream()

    def step():
        optimizer.zero_grad()
        model(x).square().mean().backward()
        optimizer.step()

    torch.cuda.synchronize()
    with capturing(model, sample_all=False, steps=range(9)) as calls:
        with torch.cuda.stream(stream):
            step()
            step()
        with torch.cuda.graph(graph, stream=stream):
            step()
        before = model.weight.clone()
        graph.replay()
    assert not torch.equal(model.weight, before)
    assert (calls.tally.capture_faults, calls.tally.dropped) == (0, 0)
    assert not calls.not_passing()


def test_nccls_collectives_are_read_only_once_they_are_done():
    dist = torch.distributed
    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1, device_id=torch.device("cuda:0"))
    try:
        model = nn.parallel.DistributedDataParallel(nn.Linear(2048, 2048).cuda())
        with capturing(model, sample_all=False, include=("C10d.*",)) as calls:
            model(x := torch.randn(4096, 2048, device="cuda")).square().mean().backward()
            work = dist.all_gather_into_tensor(gathered := torch.zeros_like(x), x @ x[:2048], async_op=True)
            work.wait()
            dist.reduce_scatter_tensor(torch.zeros_like(x), gathered + 1, dist.ReduceOp.AVG)
    finally:
        dist.destroy_process_group()
    assert {call.collective.pattern for call in calls} == {"all_reduce", "all_gather", "reduce_scatter"}
    assert (calls.not_passing(), calls.tally.capture_faults) == ([], 0)


def test_the_loop_from_a_sweep_to_a_fix(tmp_path):
    def command(*words):
        return run("msprobe-lite", *words, cwd=tmp_path)

    sweep = ["sweep", ROOT / "configs" / "sweeps" / "hardswish.toml", "--device", "cuda"]
    assert command(*sweep, "--fault", "F01", "--out", "old").returncode == 1
    shrunk = command("repro", "old", "hardswish_backward", "--shrink", "--fault", "F01")
    assert shrunk.returncode == 0 and "[1]: [3.0]" in shrunk.stdout.replace("-3.0", "3.0"), shrunk
    assert (exit_status(tmp_path / "repro.py", inject("F01")), exit_status(tmp_path / "repro.py")) == (1, 0)
    assert command(*sweep, "--out", "new").returncode == 0
    assert "fixed" in command("diff", "old", "new").stdout


def pools_wrongly():
    image, gradients = torch.randn(2, 8, 10, 10), []
    for device in ("cpu", "cuda"):
        leaf = image.to(device, memory_format=torch.channels_last).requires_grad_()
        nn.functional.avg_pool2d(leaf, 3, 1, padding=1).square().sum().backward()
        gradients.append(leaf.grad.cpu())
    return not torch.allclose(*gradients, atol=1e-5)


@pytest.mark.parametrize("fault", sorted(FAULTS.keys() - {"F15b", "F21"}))
def test_each_fault_of_the_catalogue_is_reproduced(fault, tmp_path):
    # Torch 2.11's own kernel has F19, so there the script must fail without our injection too.
    stock = int(fault == "F19" and pools_wrongly())
    with inject(fault), capturing() as calls:
        FAULTS[fault].workload("cuda")
    for call in worst_of_each_operator(calls, FAULTS[fault].operators):
        script = write_script(reproducer_of(call), tmp_path)
        assert (exit_status(script, inject(fault), runs=2000), exit_status(script)) == (1, stock), call.op


@pytest.mark.parametrize("precision", ["float32", "bfloat16", "autocast"])
def test_values_agree_with_the_cpus(tmp_path, precision):
    runs = (trained(model_of(), device, precision, steps=3) for device in ("cpu", "cuda"))
    assert "step 0-2" in assert_agree(compared(tmp_path, *runs))


@pytest.mark.parametrize("mistake", MISTAKES)
def test_values_differ_from_the_cpus_at_a_mistake(tmp_path, mistake):
    change, where, words = MISTAKES[mistake]
    assert_differ(compared(tmp_path, trained(model_of()), trained(model_of(change), "cuda")), where, words)


def statuses_in(folder):
    (path,) = folder.glob("api_precision_compare_result_*.csv")
    return [(row["API Name"], status_of(row)) for row in read_csv(path)]


@pytest.mark.parametrize("devices", ["cpu", "cuda:0"])
def test_a_statistics_dump_is_run_on_the_gpu(tmp_path, devices):
    dump = DATA / "upstream_dumps" / "statistics"
    done = run("msprobe-lite", "check", dump, "--device", "cuda", "--devices", devices, "--out", tmp_path)
    assert (done.returncode, [status for _, status in statuses_in(tmp_path)]) == (0, ["pass"] * 29), done


def test_a_tensor_dump_is_checked_on_the_gpu(tmp_path):
    dump = shutil.copytree(DATA / "upstream_dumps" / "tensor", tmp_path / "dump")
    (path,) = dump.rglob("Functional.linear.0.forward.output.0.pt")
    torch.save(torch.load(path) * 1.02, path)
    run("msprobe-lite", "check", dump, "--devices", "cuda:0", "--out", tmp_path)
    rows = statuses_in(tmp_path)
    assert (len(rows), sorted(status for _, status in rows if status != "pass")) == (29, ["SKIP", "error"])
    assert ("Functional.linear.0", "error") in rows


@pytest.mark.parametrize("release", ["1.0.3", "8.1.2"])
def test_upstreams_frames_are_checked_on_the_gpu(tmp_path, release):
    x, weight = torch.randn(2, 64, 64, device="cuda").bfloat16()
    calls = [
        ("Functional.linear.0", (x, weight), nn.functional.linear(x, weight)),
        ("Torch.softmax.0", (x, 1), x.softmax(1)),
        ("Torch.tanh.0", (x,), x.tanh() * 1.05),
    ]
    bodies = [
        pickled(name, tree_map_only(torch.Tensor, torch.Tensor.cpu, args), {}, result.cpu(), release=release)
        for name, args, result in calls
    ]
    with ServerProcess(tmp_path, "--devices", "cuda:0", tls=False) as server:
        with socket.create_connection(("127.0.0.1", server.port), 60) as connection:
            connection.sendall(b"".join(frame(body, n, release=release) for n, body in enumerate([*bodies, STOP])))
            assert b"KILL_" in connection.makefile("rb").read()
        wait_until(lambda: "result_" in server.output)
    assert [status for _, status in statuses_in(server.out)] == ["pass", "pass", "error"]


def test_the_cap_on_a_workers_memory_leaves_it_the_gpus(tmp_path):
    call = call_of(torch.mm, *torch.randn(2, 512, 512, device="cuda"))
    (tmp_path / "call").write_bytes(b"".join(encode_call(call, 1)))
    program = """
import torch
from msprobe_lite.records.policy import Policy
from msprobe_lite.service.workers.startup import make_checker
from msprobe_lite.util.memory import cap_memory
check = make_checker(Policy(), "cuda:0")
cap_memory(2 << 30)
held = torch.ones(4 << 30, dtype=torch.uint8, device="cuda")
print(check(bytearray(open("call", "rb").read()))[0].status.label, flush=True)
held.cpu()
"""
    done = run(sys.executable, "-c", program, cwd=tmp_path)
    assert done.stdout == "pass\n" and "can't allocate memory" in done.stderr, done
