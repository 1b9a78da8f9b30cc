"""mindstudio-probe's config.json, on both sides."""

import json
import re
import sys

import pytest
import torch
import torch.nn.functional as F
from helpers.calls import call_of, capturing
from helpers.files import read_csv
from helpers.processes import ServerProcess, run

import msprobe_lite
from msprobe_lite import MsprobeError
from msprobe_lite.compare.checking import check
from msprobe_lite.config.resolve import resolve_attach_options, resolve_server_options
from msprobe_lite.operators.names import bare_name
from msprobe_lite.records.result import Status
from msprobe_lite.upstream.config.api_lists import translate

LINK = {"host": "127.0.0.1", "port": 59208, "tls_path": "certs", "nfs_path": ""}
NPU = {"task": "tensor", "level": "L1", "rank": [0, 2], "step": [0, "3-4"], "tensor": {"online_run_ut": True, **LINK}}
GPU = {"task": "run_ut", "run_ut": {"is_online": True, "rank_list": [0, 1], "white_list": [], **LINK}}


@pytest.fixture
def config(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "etc").mkdir()

    def write(content, encoding="utf-8", **sections):
        if not isinstance(content, str):
            content = content | {name: content.get(name, {}) | keys for name, keys in sections.items()}
            content = json.dumps(content, indent=4, ensure_ascii=False).replace("\n", "\r\n")
        (path := tmp_path / "etc" / "config.json").write_bytes(content.encode(encoding))
        return path

    return write


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_each_side_reads_its_file(config, tmp_path, encoding):
    client = resolve_attach_options({"config": config(NPU, encoding)})
    assert (client.server, client.tls, client.notes) == ("127.0.0.1:59208", tmp_path / "certs", ())
    assert [[n for n in range(6) if n in numbers] for numbers in (client.ranks, client.steps)] == [[0, 2], [0, 3, 4]]
    server = resolve_server_options({"config": config(GPU, encoding)})
    assert (server.host, server.port, server.tls, server.notes) == ("127.0.0.1", 59208, tmp_path / "certs", ())
    assert server.policy.scope.ranks == ((0, 0), (1, 1))
    assert resolve_server_options({"port": 1, "config": config(GPU)}).port == 1


def test_one_file_may_serve_both_sides(config):
    assert resolve_server_options({"config": config(NPU)}).port == 59208
    client = resolve_attach_options({"config": config(GPU)})
    assert (client.server, 1 in client.ranks, 2 in client.ranks) == ("127.0.0.1:59208", True, False)


def test_the_nfs_path_overrides_the_address(config, tmp_path):
    client = resolve_attach_options({"config": config(NPU, tensor={"nfs_path": "share"})})
    assert (client.record, client.server, client.tls) == (tmp_path / "share", None, None)
    server = resolve_server_options({"config": config(GPU, run_ut={"nfs_path": "share"})})
    assert (server.nfs, server.tls) == (tmp_path / "share", None)
    assert "`run_ut.host`, `run_ut.port`, `run_ut.tls_path`" in server.notes[0]


def test_without_a_tls_path_the_working_directory_counts_if_it_has_the_certificate(config, tmp_path):
    path = config({"tensor": {"online_run_ut": True, "host": "127.0.0.1", "port": 1}})
    assert resolve_attach_options({"config": path}).tls is None
    (tmp_path / "client.crt").touch()
    assert resolve_attach_options({"config": path}).tls == tmp_path
    assert resolve_attach_options({"config": config(NPU, tensor={"tls_path": ""})}).tls is None


def test_every_key_that_is_not_supported_is_named(config):
    more = {"dump_path": "dump", "level": "L0", "seed": 0, "async_dump": False, "grad_probe": {"bounds": [0]}}
    tensor = {"scope": ["a", "b"], "data_mode": ["forward"], "list": [], "tls_pth": "x"}
    (note,) = resolve_attach_options({"config": config(NPU | more, tensor=tensor)}).notes
    named = "dump_path grad_probe level seed tensor.data_mode tensor.scope tensor.tls_pth tls_path"
    assert re.findall("`(.+?)`", note) == named.split()

    offline = resolve_attach_options({"config": config(NPU, tensor={"online_run_ut": False})})
    assert offline.server is None
    assert "`tensor.online_run_ut` is not true" in offline.notes[0]
    assert "`rank`, `step`" in resolve_server_options({"config": config(NPU)}).notes[0]


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (NPU | {"tensor": NPU["tensor"] | {"port": -1}}, "`tensor.port` is -1; it must be a number from 1"),
        (NPU | {"tensor": NPU["tensor"] | {"host": ""}}, "`tensor.host` is ''"),
        (NPU | {"tensor": {"online_run_ut": "false"}}, "it must be true or false"),
        (NPU | {"step": ["5-3"]}, "`step` is ['5-3']; it must be whole numbers"),
        (NPU | {"run_ut": {"black_list": "linear"}}, "it must be a list of names"),
        (NPU | {"tensor": []}, "it must be an object"),
        ({"hidden_size": 768}, "none of the keys of mindstudio-probe's"),
        ("[]", "one JSON object"),
        ("", "is not valid JSON"),
        ('{"step": [0], "step": [1]}', "`step` is given twice"),
        ('{"step": [0],\r\n}', "is not valid JSON"),
        ('{"step": [0]\uff0c "rank": []}', "line 1 column 13"),
        ('{\r\n"tensor": {"tls_path": "C:\\certs"}}', "line 2 column 27"),
    ],
)
def test_a_mistake_names_its_key_or_line(config, content, words):
    with pytest.raises(MsprobeError, match=re.escape(words)):
        resolve_attach_options({"config": config(content)})


def grad(*shape):
    return torch.randn(shape, requires_grad=True)


FUNCTIONS = {
    "linear": (lambda: F.linear(grad(2, 3), grad(4, 3), grad(4)), "addmm mm sum"),
    "__matmul__": (lambda: grad(2, 2, 3) @ grad(2, 3, 4), "bmm"),
    "conv2d": (lambda: F.conv2d(grad(1, 1, 4, 4), grad(1, 1, 2, 2)), "convolution convolution_backward"),
    "softmax": (lambda: grad(3).softmax(0), "_softmax _softmax_backward_data"),
    "layer_norm": (lambda: F.layer_norm(grad(3), [3]), "native_layer_norm native_layer_norm_backward"),
    "gelu": (lambda: F.gelu(grad(3)), "gelu gelu_backward"),
    "relu": (lambda: grad(3).relu(), "relu threshold_backward"),
    "__iadd__": (lambda: grad(3).exp().clone().__iadd__(1), "add_"),
    "__rsub__": (lambda: 1 - grad(3), "rsub neg"),
    "arcsin_": (lambda: (grad(3) / 9).arcsin_(), "asin_"),
    "embedding": (lambda: F.embedding(torch.tensor([0]), grad(2, 3)), "embedding embedding_dense_backward"),
    "max_pool2d": (lambda: F.max_pool2d(grad(1, 4, 4), 2), "max_pool2d_with_indices max_pool2d_with_indices_backward"),
    "cross_entropy": (
        lambda: F.cross_entropy(grad(1, 3), torch.tensor([0])),
        "_log_softmax _log_softmax_backward_data nll_loss_forward nll_loss_backward",
    ),
    "scaled_dot_product_attention": (
        lambda: F.scaled_dot_product_attention(*(grad(1, 1, 4, 8) for _ in range(3))),
        "_scaled_dot_product_flash_attention_for_cpu _scaled_dot_product_flash_attention_for_cpu_backward",
    ),
}


@pytest.mark.parametrize("function", FUNCTIONS)
def test_a_listed_function_picks_the_operators_that_torch_runs_for_it(function):
    (compute, due), picked = FUNCTIONS[function], translate([function])
    with capturing(include=picked.patterns) as calls:
        compute().sum().backward()
    assert {bare_name(call.op) for call in calls} == set(due.split())
    assert not any("no operator" in remark for remark in picked.notes)


def test_the_lists_say_what_they_do_and_cannot_do(config):
    lists = {"white_list": ["linear", "gelu", "normalize", "reshape", "sofmax"], "black_list": ["matmul", "gelu"]}
    options = resolve_server_options({"config": config(GPU, run_ut=lists)})
    white, black = options.notes
    assert "linear stands for addmm, mm" in white
    assert re.findall(r"(\w+) has no operator", white) == ["normalize", "reshape", "sofmax"]
    assert "did you mean softmax?" in white
    assert "matmul stands for bmm" in black

    x = torch.rand(2, 2)
    results = [check(call_of(*call), "cpu", options.policy) for call in ((torch.mm, x, x), (F.gelu, x), (torch.exp, x))]
    assert [result.status for result in results] == [Status.PASS, Status.SKIP, Status.SKIP]
    assert [result.message.split()[2] for result in results[1:]] == ["black_list", "white_list"]


def test_the_list_of_a_dump_matches_substrings_and_no_module(config):
    model = torch.nn.ModuleDict({"mm": torch.nn.Tanh(), "conv": torch.nn.Sigmoid(), "c": torch.nn.Conv1d(1, 1, 1)})
    lists = {"tensor": {"list": ["conv", "Torch.tanh.3.forward"]}, "run_ut": {"black_list": ["mm"]}}
    options = resolve_attach_options({"config": config(NPU, **lists)})
    with capturing(model, include=options.include, exclude=options.exclude) as calls:
        for module in model.values():
            module(torch.rand(1, 1, 2))
    assert [bare_name(call.op) for call in calls] == ["tanh", "convolution"]
    assert "is taken as every call of tanh" in options.notes[0]


@pytest.mark.e2e
def test_a_server_and_a_job_run_from_their_files(config, tmp_path):
    path = config(GPU | {"dump_path": "dump"}, run_ut={"black_list": ["conv2d"], "rank_list": [0]})
    program = """if True:
        import sys, torch, msprobe_lite
        with msprobe_lite.attach(config=sys.argv[1], sample="all") as session:
            for step in range(3):
                torch.conv2d(*[torch.tensor([[[[1.0]]]])] * 2).exp().tanh()
                session.step()
        assert session.summary.ok and not {"twisted", "pandas"} & sys.modules.keys()
    """
    with ServerProcess(tmp_path, "--config", path, "--headers", "en", tls=False) as server:
        path = config(NPU | {"step": [1]}, tensor={"port": server.port, "list": ["conv2d", "exp"]})
        job = run(sys.executable, "-c", program, path)
        assert job.returncode == 0, job.stderr
    assert "with mutual TLS" in server.output
    assert "not supported here: `dump_path`" in server.output
    rows = read_csv(next(server.out.glob("*details*")))
    assert [(row["Operator"], row["Step"], row["Status"]) for row in rows] == [
        ("aten.convolution.default", "1", "SKIP"),
        ("aten.exp.default", "1", "pass"),
    ]


@pytest.mark.e2e
def test_arguments_win_over_the_lists_on_this_machine_too(config, tmp_path):
    x = torch.rand(4)
    path = config({"task": "run_ut", "run_ut": {"white_list": ["tanh"]}})
    with msprobe_lite.attach(config=path, include="exp", out=tmp_path, sample="all") as session:
        x.exp().tanh()
    assert (session.summary.checked, session.summary.skipped, session.summary.not_sampled) == (1, 0, 1)
