"""Makes cases from the sample inputs in an operator's spec, for operators that torch's OpInfo does not know."""

import itertools
from dataclasses import replace

from torch.utils._pytree import tree_map

from msprobe_lite.config.sweep_file import DEFAULT_DTYPES
from msprobe_lite.errors import MsprobeError
from msprobe_lite.operators.registry import defined_specs
from msprobe_lite.operators.resolve import resolve_function, spec_of_function
from msprobe_lite.operators.samples import Sample, SampleInputs, SampleMaker
from msprobe_lite.sweep.cases import Case, Operand
from msprobe_lite.sweep.generators import as_operand
from msprobe_lite.sweep.grid import Grid, resolve_dtypes

# The NPU's attention reads these tensors on the host.
_HOST_KEYWORDS = ("actual_seq_qlen", "actual_seq_kvlen")


def find_sample_inputs(name: str) -> dict[str, SampleInputs]:
    """Return the sample inputs of every form of an operator, by the name under which that form is defined."""
    wanted = spec_of_function(name).name
    specs = defined_specs().items()
    return {defined_as: spec.sample_inputs for defined_as, spec in specs if spec.name == wanted and spec.sample_inputs}


def sample_cases(sample_inputs: dict[str, SampleInputs], grid: Grid) -> list[Case]:
    """Return a case for each sample in each dtype, apart from the forms of the operator that this process lacks.

    A sample's arguments depend on each other, so there are no cases for `--shape` or for a pair of dtypes. There is no
    backward pass either: a backward operator has samples of its own.

    Raises:
        MsprobeError: This process has no form of the operator.
    """
    dtypes = [group[0] for group in grid.dtypes or resolve_dtypes(DEFAULT_DTYPES) if len(group) == 1]
    cases, errors = [], []
    for dtype, defined_as in itertools.product(() if grid.shapes else dtypes, sample_inputs):
        for number, sample in enumerate(sample_inputs[defined_as](SampleMaker(dtype=dtype))):
            try:
                cases.append(_case_of(sample, defined_as, f"sample {number}"))
            except MsprobeError as error:
                errors.append(error)
    if errors and not cases:
        raise errors[0]
    return cases


def _case_of(sample: Sample, defined_as: str, variant: str) -> Case:
    namespace, _, name = sample.operator_name(defined_as).partition(".")
    function = resolve_function(f"{namespace}::{name}")
    args, kwargs = tree_map(as_operand, (sample.args, sample.kwargs))
    for keyword in _HOST_KEYWORDS:
        if isinstance(kwargs.get(keyword), Operand):
            kwargs[keyword] = replace(kwargs[keyword], on_host=True)
    spec = spec_of_function(defined_as.partition(".")[0])
    return Case(name, spec, function, args, kwargs, variant, is_valid=True, runs_backward=False)
