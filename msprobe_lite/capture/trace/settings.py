"""Reads the settings that can change a run's numbers. Everything here is an allow-list, so no secret is recorded."""

import os
import platform
import re
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from msprobe_lite.capture import devices
from msprobe_lite.capture.ranks import world_size
from msprobe_lite.records.call import torch_name
from msprobe_lite.records.trace import ALTERNATIVES
from msprobe_lite.util.secrets import may_name_a_secret

_LIBRARIES = (
    *("torch", "torch_npu", "triton", "numpy", "transformers", "accelerate", "peft", "trl", "timm", "diffusers"),
    *("deepspeed", "megatron.core", "mindspeed", "transformer_engine", "flash_attn", "vllm", "vllm_ascend", "sglang"),
)
_VARIABLES = (
    *("CUBLAS_WORKSPACE_CONFIG", "CUDA_DEVICE_MAX_CONNECTIONS", "CUDA_LAUNCH_BLOCKING", "NVIDIA_TF32_OVERRIDE"),
    *("TORCH_ALLOW_TF32_CUBLAS_OVERRIDE", "TORCHDYNAMO_DISABLE", "TORCH_COMPILE_DISABLE", "TRITON_INTERPRET"),
    *("NCCL_ALGO", "NCCL_PROTO", "NCCL_NVLS_ENABLE", "NVTE_ALLOW_NONDETERMINISTIC_ALGO", "NVTE_FLASH_ATTN"),
    *("NVTE_FUSED_ATTN", "ATEN_CPU_CAPABILITY", "OMP_NUM_THREADS", "MKL_NUM_THREADS", "MKL_CBWR", "PYTHONHASHSEED"),
    *("ASCEND_LAUNCH_BLOCKING", "TASK_QUEUE_ENABLE", "COMBINED_ENABLE", "INF_NAN_MODE_ENABLE", "HCCL_DETERMINISTIC"),
    *("INF_NAN_MODE_FORCE_DISABLE", "TORCH_NPU_USE_COMPATIBLE_IMPL", "HCCL_OP_EXPANSION_MODE", "LCCL_DETERMINISTIC"),
    *("CLOSE_MATMUL_K_SHIFT", "ATB_MATMUL_SHUFFLE_K_ENABLE", "ACCELERATE_MIXED_PRECISION", "VLLM_ATTENTION_BACKEND"),
    *("VLLM_BATCH_INVARIANT", "VLLM_ASCEND_ENABLE_NZ"),
)
# An option's value is recorded only if its name has one of these words, and it is a number or a known word.
_NUMERICS_WORDS = re.compile(
    r"(^|[-_.])(lr|learning|rate|decay|wd|warmup|beta\d?s?|eps|epsilon|momentum|clip|norm|batch|bs|accum\w*|steps?|iters"
    r"|epochs?|seed|dropout|dtype|precision|amp|[bt]?fp?(8|16|32)|quantization|optim\w*|sched\w*|attn|attention|backend"
    r"|activation|loss|scale|smoothing|temperature|top|rope|rotary|len|length|size|layers|heads|experts|parallel|[tpdec]p"
    r"|compile|eager|fused|deterministic|shuffle|device|tokens|alpha|rank|std|stage)($|[-_.])"
)
_NUMBER = r"[-+]?(\d{1,10}\.?\d*|\.\d+)(e[-+]?\d+)?"
_KNOWN_WORD = (
    r"true|false|yes|no|on|off|none|auto|mixed|half|(b?float|[bt]?fp?|int|o)\d{1,2}|adamw?|sgd|lion|muon|adafactor|torch"
    r"|fused|foreach|cosine|linear|constant|polynomial|wsd|with|warmup|restarts|eager|sdpa|flash|flex|attention|inductor"
    r"|aot|cpu|cuda|npu|nccl|hccl|gloo|[grs][ei]lu|swiglu|tanh|mean|sum|awq|gptq|yarn|\d"
)
_KNOWN_VALUE = re.compile(rf"{_NUMBER}(,{_NUMBER})*|({_KNOWN_WORD})([-_:.]({_KNOWN_WORD}))*", re.IGNORECASE)
_OPTION = re.compile(r"--[a-z][a-z0-9_.-]{0,60}|-[a-z]")
_ASSIGNMENT = re.compile(r"(?:--|\+{0,2})([a-z][a-z0-9_.-]{0,60})=(.+)")
_VARIABLE_VALUE = re.compile(r"[\w.,:^+-]{1,24}", re.ASCII)
_NOT_RECORDED = "given"
_MAX_ARGUMENTS = 512


def process_settings(device: torch.device) -> dict[str, str]:
    """Return the device, the versions, torch's switches, the environment and the arguments."""
    info = devices.describe(device)
    versions = {name: vars(module).get("__version__") for name in _LIBRARIES if (module := sys.modules.get(name))}
    return {
        "device": f"{info.type} {info.chip}".strip(),
        "ranks": str(world_size()),
        "default dtype": torch_name(torch.get_default_dtype()),
        "deterministic algorithms": str(torch.are_deterministic_algorithms_enabled()),
        **info.modes,
        "version of python": platform.python_version(),
        **{f"version of {name}": str(version) for name, version in versions.items() if version},
        **environment_settings(os.environ),
        **argument_settings(sys.argv[1:]),
    }


def environment_settings(environment: Mapping[str, str]) -> dict[str, str]:
    """Return the variables that change numerics."""
    return {f"${name}": _if_matches(_VARIABLE_VALUE, environment[name]) for name in _VARIABLES if name in environment}


def argument_settings(arguments: Sequence[str]) -> dict[str, str]:
    """Return the names of the options, and the values of those that are known to concern numerics."""
    values: dict[str, list[str]] = {}
    option = ""
    for word in arguments[:_MAX_ARGUMENTS]:
        if option.startswith("-") and may_name_a_secret(option):  # its value may look like an option
            option = ""
        elif _OPTION.fullmatch(word):
            values[option := word] = []
        elif assignment := _ASSIGNMENT.fullmatch(word):
            option = ""
            if word.startswith("--") or _has_recorded_value(assignment[1]):
                values[word.partition("=")[0]] = [assignment[2]]
        elif option in values and (not values[option] or _is_fraction(word)):
            values[option].append(word)
        else:
            option = word
    return {
        f"argument {name}": " ".join(_if_matches(_KNOWN_VALUE, each) for each in words)
        if words and _has_recorded_value(name)
        else _NOT_RECORDED
        for name, words in values.items()
    }


def model_settings(model: nn.Module, path: str) -> dict[str, str]:
    """Return the dtypes of a model's weights."""
    name = f"dtype of the weights of {path}" if path else "dtype of the weights"
    return {name: _alternatives(torch_name(parameter.dtype) for parameter in model.parameters())}


def optimizer_settings(optimizer: Any, name: str) -> dict[str, str]:
    """Return an optimizer's class, its numbers and switches, and the dtypes of the weights that it updates."""
    groups = [group for group in optimizer.param_groups if group["params"]]
    values: dict[str, list[str]] = {}
    for key, value in (item for group in groups for item in group.items()):
        if key not in ("params", "lr") and (text := ", ".join(_numbers_in(value))):
            values.setdefault(f"{name}.{key}", []).append(text)
    dtypes = (torch_name(parameter.dtype) for group in groups for parameter in group["params"])
    found = {name: type(optimizer).__name__, f"dtype that {name} updates": _alternatives(dtypes)}
    return found | {key: _alternatives(texts) for key, texts in values.items()}


def _numbers_in(value: Any) -> Iterator[str]:
    for item in value if isinstance(value, tuple | list) and len(value) <= 4 else [value]:
        if isinstance(item, bool):
            yield str(item)
        elif isinstance(item, int | float):
            yield f"{item:.7g}"


def _alternatives(texts: Iterable[str]) -> str:
    return ALTERNATIVES.join(sorted(set(texts)))


def _has_recorded_value(option: str) -> bool:
    return _NUMERICS_WORDS.search(option) is not None and not may_name_a_secret(option)


def _if_matches(pattern: re.Pattern[str], value: str) -> str:
    return value if pattern.fullmatch(value) else _NOT_RECORDED


def _is_fraction(word: str) -> bool:
    return re.fullmatch(r"-?\d*\.\d+", word) is not None
