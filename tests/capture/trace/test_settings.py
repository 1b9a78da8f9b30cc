"""The settings have what changes numerics, and never a token or a password."""

import sys

import pytest
import torch
from helpers.ported_model import recording_values, trace_of
from torch import nn

from msprobe_lite.capture.trace.settings import argument_settings, optimizer_settings

SECRET = "s3cr3t"


def test_options_that_concern_numerics_keep_their_values():
    words = "data.json --lr 3e-4 --adam_beta2=0.95 --betas 0.9 0.99 --bf16 --max-tokens 8 optim.warmup=10 --out here -v"
    assert argument_settings(words.split()) == {
        "argument --lr": "3e-4",
        "argument --adam_beta2": "0.95",
        "argument --betas": "0.9 0.99",
        "argument --bf16": "given",
        "argument --max-tokens": "8",
        "argument optim.warmup": "10",
        "argument --out": "given",
        "argument -v": "given",
    }


@pytest.mark.parametrize(
    "words",
    [
        *("--hub_token {}", "--password={}", "-p {}", "-p{}", "{}", "--wandb-key --{}", "--login {}", "{}=="),
        *("db.password={}", "--seed-token {}", "--lr 0.1 {}", "--backend https://me:{}@host", "--bf16 {}"),
        *("--env HF_TOKEN={}", "--seed -p{}", "--Password --{}", "--token lr={}"),
    ],
)
def test_no_secret_among_the_arguments_is_recorded(words):
    assert SECRET not in repr(argument_settings(words.format(SECRET).split()))


def test_no_body_has_a_secret(monkeypatch):
    for name in ("HF_TOKEN", "NCCL_PASSWORD", "TORCH_SECRET", "MSPROBE_PASSWORD"):
        monkeypatch.setenv(name, SECRET)
    monkeypatch.setenv("HCCL_DETERMINISTIC", "true")
    monkeypatch.setattr(sys, "argv", ["train.py", "--hf_token", SECRET, "--seed", "7"])
    model = nn.Linear(2, 2)
    model.api_key = SECRET
    optimizer = torch.optim.SGD([{"params": model.parameters(), "login": SECRET}], 0.1)
    with recording_values(model) as recorded:
        model(torch.ones(2)).sum().backward()
        optimizer.step()
    assert not any(SECRET.encode() in body for body in (recorded[0].body, *recorded.chunks))
    settings = trace_of(recorded).settings
    assert (settings["$HCCL_DETERMINISTIC"], settings["argument --seed"]) == ("true", "7")


def test_an_optimizers_settings_do_not_depend_on_its_groups():
    first, second = (nn.Parameter(torch.ones(2)) for _ in range(2))
    one = torch.optim.AdamW([first, second], weight_decay=0)
    two = torch.optim.AdamW([{"params": [second]}, {"params": [first]}, {"params": [], "eps": 1}], weight_decay=0.0)
    assert optimizer_settings(one, "optimizer") == optimizer_settings(two, "optimizer")
    two.param_groups[0]["weight_decay"] = 0.1
    assert optimizer_settings(two, "optimizer")["optimizer.weight_decay"] == "0 | 0.1"
