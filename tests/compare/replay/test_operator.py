"""Only operators that compute are replayed, and with the defaults of the client's schema."""

import json
import sys
from dataclasses import replace

import pytest
import torch
from helpers.calls import call_of
from helpers.files import PROGRAMS
from helpers.processes import run
from helpers.user_references import forget_references  # noqa: F401
from helpers.verdicts import assert_verdict

from msprobe_lite.compare.checking import check
from msprobe_lite.operators.registry import lookup
from msprobe_lite.operators.schema import find_overload
from msprobe_lite.operators.user_references import bench
from msprobe_lite.records.call import Call
from msprobe_lite.records.result import Status


@pytest.mark.parametrize(
    ("call", "reason"),
    [
        (Call("npu.npu_unheard_of.default"), "there is no reference for this operator"),
        (Call("aten.from_the_future.default"), "has no such operator"),
        (Call("aten.mm.default"), "cannot replay it in fp64"),
        (Call("aten.from_file.default", arguments={"filename": "no-such-file"}), "only operators that compute"),
        (Call("aten.manual_seed.default", arguments={"seed": 1}), "only operators that compute"),
        (Call("aten.__class__.__init__"), "has no such operator"),
    ],
)
def test_what_cannot_be_replayed_is_a_skip_with_the_reason(call, reason):
    assert_verdict(call, Status.SKIP, reason)


def test_the_defaults_of_the_schema_override_those_of_the_reference():
    library = torch.library.Library("defaults", "DEF")
    library.define("scaled(Tensor x, float factor=3.0, bool fast=True) -> Tensor")
    library.impl("scaled", lambda x, factor=3.0, fast=True: x * factor, "CPU")
    bench("defaults::scaled")(lambda x, factor=2.0: x * factor)
    call = call_of(torch.ops.defaults.scaled, torch.randn(5))
    assert call.defaults == {"factor": 3.0, "fast": True}
    assert_verdict(call, Status.PASS)
    assert_verdict(replace(call, defaults={}), Status.ERROR)


# Each string argument of a replayed operator selects a mode, or is an error message. None is a path.
STRING_ARGUMENTS = """
    padding assert_msg UPLO driver activation reduce algorithm rounding_mode equation norm approximate p ord mode
    indexing interpolation padding_side side pad_mode
"""


SIDE_EFFECTS = {
    "aten.manual_seed.default": ["seed"],
    "aten._print.default": ["output"],
    "aten.from_file.default": ["files"],
}


@pytest.mark.e2e
def test_no_operator_that_is_replayed_does_more_than_compute():
    done = run(sys.executable, PROGRAMS / "every_operator.py", *SIDE_EFFECTS, env={"TORCH_CPP_LOG_LEVEL": "ERROR"})
    effects = dict(map(json.loads, done.stdout.splitlines()))
    assert {op: changes for op, changes in effects.items() if changes} == SIDE_EFFECTS
    assert sum(changes is not None for changes in effects.values()) > 2000
    schemas = (find_overload(op)._schema for op in effects.keys() - SIDE_EFFECTS)
    assert {each.name for schema in schemas for each in schema.arguments if "str" in str(each.type)} <= set(
        STRING_ARGUMENTS.split()
    )


@pytest.mark.parametrize(
    "name",
    [
        "manual_seed",
        "_print",
        "from_file",
        "save",
        "_cufft_set_plan_cache_max_size",
        "_cufft_clear_plan_cache",
        "_backward",
        "set_data",
        "fbgemm_linear_fp16_weight",
        "_reshape_alias_copy",
        "_test_warn_in_autograd",
    ],
)
def test_an_operator_that_acts_on_the_server_is_not_replayed(name):
    assert not lookup(f"aten.{name}.default").is_safe_to_replay
    assert check(Call(f"aten.{name}.default")).message == "only operators that compute are replayed"
