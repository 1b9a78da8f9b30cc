"""Tries our hooks against the sources of the stacks that cannot run without an accelerator.

    python benchmarks/stack_sources.py FOLDER

FOLDER holds any of the packages sglang, verl, mindspeed and vllm_ascend, as `pip install --no-deps --target` or a
checkout leaves them. For sglang's plug-in, each name that a hook uses is looked up in the source. For the debugger,
each stack's own calling code is run around a small model that has a wrong kernel, with stand-ins for what it imports.
"""

import ast
import importlib.util
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import MagicMock

import torch

import msprobe_lite
from msprobe_lite.session.attach import current_attachment
from msprobe_lite.stacks import sglang_hooks
from msprobe_lite.testing import inject
from msprobe_lite.testing.stripes import StripeNet, train

# By class, what the hooks read besides their targets.
SGLANG_NAMES = {
    "Scheduler": "tp_worker",
    "TpModelWorker": "model_runner",
    "ModelRunner": "model server_args gpu_id decode_cuda_graph_runner",
    "DecodeCudaGraphRunner": "capture_bs",
    "ScheduleBatch": "forward_mode batch_size extend_num_tokens spec_algorithm reqs return_logprob",
    "Req": "sampling_params",
    "ForwardMode": "EXTEND DECODE MIXED IDLE PREBUILT",
    "SpeculativeAlgorithm": "is_none",
    "HookRegistry": "register",
    "HookType": "AROUND",
}


def load(path, *absent):
    sys.modules.update({name: MagicMock() for name in absent})
    spec = importlib.util.spec_from_file_location(path.stem, path)
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module


def find_class(text, name):
    return next((n for n in ast.parse(text).body if isinstance(n, ast.ClassDef) and n.name == name), None)


def members_of(definition):
    names = set()
    for node in ast.walk(definition):
        is_stored = isinstance(getattr(node, "ctx", None), ast.Store)
        if isinstance(node, ast.FunctionDef) or is_stored:
            names.add(getattr(node, "name", None) or getattr(node, "attr", None) or getattr(node, "id", None))
    return names


def run_statements(path, mentioning, variables):
    """Run the innermost `if` statements of a file whose conditions mention this text, one after another."""
    for node in sorted(ast.walk(ast.parse(path.read_text())), key=lambda node: getattr(node, "lineno", 0)):
        if isinstance(node, ast.If) and mentioning in ast.unparse(node.test):
            yield lambda node=node: exec(compile(ast.Module([node], []), path, "exec"), variables)


def sglang_plugin(root, _config):
    texts = [path.read_text() for path in (root / "srt").rglob("*.py")]
    wanted = {(owner, name) for owner, names in SGLANG_NAMES.items() for name in names.split()}
    for target in sglang_hooks.HOOKS:
        module, owner, name = target.rsplit(".", 2)
        source = root.parent.joinpath(*module.split(".")).with_suffix(".py").read_text()
        assert name in members_of(find_class(source, owner)), target
    for owner, name in sorted(wanted):
        found = filter(None, (find_class(text, owner) for text in texts if f"\nclass {owner}" in text))
        assert any(name in members_of(each) for each in found), f"{owner}.{name}"
    print(f"{len(sglang_hooks.HOOKS)} targets and {len(wanted)} other names exist")


def sglang_debugger(root, config):
    from msprobe.pytorch import PrecisionDebugger, seed_all

    seed_all(mode=True)
    runner = SimpleNamespace(msprobe_debugger=PrecisionDebugger(config_path=config), model=StripeNet(), gpu_id=0)
    runner.server_args = runner.ps = parallel = SimpleNamespace(dp_size=1, attn_dp_size=1)
    variables = {"self": runner, "get_parallel": lambda: parallel}
    start, stop = run_statements(root / "srt/model_executor/model_runner.py", "msprobe_debugger is not", variables)
    for _ in range(2):
        start()
        train(runner.model, 1)
        stop()


def vllm_ascend_debugger(root, config, mode="NONE"):
    path, sys.modules["vllm_ascend"] = root / "worker/model_runner_v1.py", MagicMock()
    methods = [n for n in find_class(path.read_text(), "NPUModelRunner").body if "_dump_data" in getattr(n, "name", "")]
    exec(compile(ast.Module(methods, []), path, "exec"), namespace := {})
    runner = type("Runner", (), namespace)()
    runner.model, runner.compilation_config = StripeNet(), SimpleNamespace(cudagraph_mode=mode)
    variables = {"self": runner, "dump_cfg": config, "CUDAGraphMode": SimpleNamespace(NONE="NONE")}
    next(run_statements(path, "dump_cfg is not None", variables))()
    if mode != "NONE":
        runner._start_dump_data()
    train(runner.model, 1)
    runner._finalize_dump_data(dump=False)
    for _ in range(2):
        runner._start_dump_data(scheduled_tokens={"request": 1000})
        train(runner.model, 1)
        runner._finalize_dump_data()


def vllm_ascend_graph_dumper(root, config):
    vllm_ascend_debugger(root, config, "FULL")


def mindspeed_debugger(root, _config):
    """It uses the config.json that comes with MindSpeed."""
    wrappers = load(root / "functional/npu_datadump/npu_datadump.py", "torch_npu")
    del sys.modules["torch_npu"]
    chunks = [StripeNet()]
    for _ in range(2):
        wrappers.dump_start_wrapper(lambda _forward, _data, model: train(model[0], 1))(None, None, chunks)
        wrappers.dump_end_wrapper(lambda: None)()


def verl_debugger(root, config):
    absent = ("verl.utils.import_utils", "verl.utils.profiler.config")
    module = load(root / "utils/profiler/precision_debugger_profile.py", *absent)
    module.PrecisionDebuggerToolConfig = SimpleNamespace
    settings = SimpleNamespace(config_path=config, steps=None, stages=None, strict=True)
    profiler, worker = module.PrecisionDebuggerProfiler(settings), SimpleNamespace(actor_module=StripeNet())
    for worker.global_step in (3, 4):
        profiler.annotate(role="actor_update")(lambda worker: train(worker.actor_module, 1))(worker)


TRIALS = {
    "sglang": [sglang_plugin, sglang_debugger],
    "vllm_ascend": [vllm_ascend_debugger, vllm_ascend_graph_dumper],
    "mindspeed": [mindspeed_debugger],
    "verl": [verl_debugger],
}


def run_trial(trial, root):
    Path("config.json").write_text(json.dumps({"task": "statistics", "dump_path": "dump", "level": "mix"}))
    torch.manual_seed(0)
    with inject("F01"):
        trial(root, "config.json")
    if attachment := current_attachment():
        attachment.close()
        calls = msprobe_lite.load(attachment.options.out)
        errors = calls[calls.status == "error"]
        assert set(errors.operator) == {"Aten.hardswish_backward"} and not attachment.summary.open_gaps
        folder = os.path.relpath(attachment.options.out)
        print(f"the fault is named in {errors.module.iloc[0]}, first in step {errors.step.min()}, under {folder}")


if __name__ == "__main__":
    if len(sys.argv) == 3:  # a process has one debugger, so each trial gets its own
        sys.exit(run_trial(globals()[sys.argv[2]], Path(sys.argv[1])))
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    failures = 0
    for package, trials in TRIALS.items():
        for each_trial in trials if (package_root := Path(sys.argv[1], package).absolute()).is_dir() else ():
            with tempfile.TemporaryDirectory() as scratch:
                command = [sys.executable, Path(__file__).absolute(), package_root, each_trial.__name__]
                done = subprocess.run(command, cwd=scratch, capture_output=True, text=True)
            failures += bool(done.returncode)
            print(f"{each_trial.__name__}: {done.stderr if done.returncode else done.stdout.strip()}", flush=True)
    sys.exit(bool(failures))
