"""Lets users register references for their own operators, and loads the modules in which they do.

Whoever starts the checker chooses those modules. A client cannot.
"""

import importlib
import inspect
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from importlib.metadata import entry_points
from pathlib import Path
from typing import Any, TypeVar

from msprobe_lite.errors import MsprobeError
from msprobe_lite.operators import error_model
from msprobe_lite.operators.reference import Reference
from msprobe_lite.operators.registry import USER_DEFINITIONS, add_user_definition
from msprobe_lite.operators.slicing.arguments import BoundArguments
from msprobe_lite.operators.slicing.plan import WHOLE, SlicePlan, require, with_entry
from msprobe_lite.operators.slicing.rules import pointwise
from msprobe_lite.operators.spec import Amplifier, OpFlag, OpKind
from msprobe_lite.records.call_kind import CallKind
from msprobe_lite.records.tree import leaves

Function = TypeVar("Function", bound=Callable[..., Any])

_OUTPUT_LABEL = re.compile(r"output \d+")
ENTRY_POINT = "msprobe_lite.bench"


def bench(
    *names: str,
    writes: str = "",
    exact: bool = False,
    elementwise: bool = False,
    attention: bool = False,
    partial_sums: bool = False,
    random: bool = False,
    unspecified_outputs: Iterable[int] = (),
    slice_dims: Mapping[str, int] | None = None,
) -> Callable[[Function], Function]:
    """Return a decorator that registers a function as the reference of these operators.

    The function takes the operator's arguments by their names in the schema, and computes in the dtype of the tensors
    that it is given. Only the options here affect the verdict. The operator's name does not.

    Args:
        *names: Each is `namespace::name`, or `namespace::name.overload` for one overload. A Triton kernel is
            `triton::name`, and a function of a compiled extension is `extension::name`.
        writes: The arguments that the operator and the function write in place, separated by spaces.
        exact: The operator only moves or selects data, so every element must equal the reference's.
        elementwise: Each output element depends on one element of each broadcast input. This tightens the bound, and
            lets a large call be sliced.
        attention: Allow for attention weights that underflow in fp16, -inf as a mask, and a NaN that tiles spread.
        partial_sums: Allow for a long sum that is joined from 16-bit partial totals, as in a weight's gradient.
        random: The operator draws random numbers. A call is skipped unless `p`, `dropout_p` or `dropout` is 0, or
            `train` or `training` is false.
        unspecified_outputs: The positions of outputs that may hold anything, such as workspaces.
        slice_dims: For arguments, and for "output 0", "output 1" and so on, the dimension along which the operator
            works independently. A large call is then checked in slices, which hold the other arguments whole.

    Raises:
        ValueError: A name is malformed or already has a reference, or `slice_dims` does not fit the function.

    Example:
        @msprobe_lite.bench("myops::add_rms_norm", slice_dims={"x": 0, "residual": 0, "output 0": 0})
        def add_rms_norm(x, residual, weight, eps):
            total = x + residual
            return total * (total.square().mean(-1, keepdim=True) + eps).rsqrt() * weight
    """
    for name in names:
        if not isinstance(name, str) or not re.fullmatch(r"\w+::\w+(\.\w+)?", name):
            raise ValueError(f"{name!r} is not an operator's name; write it as in @bench('myops::fused_thing')")
    # An option that is off sets nothing, so that an operator of torch or torch_npu keeps its built-in definition.
    fields: dict[str, Any] = {"flags": OpFlag.NONE}
    if exact:
        fields["kind"] = OpKind.EXACT
    if elementwise:
        fields |= {"flags": OpFlag.ELEMENTWISE, "slicing": pointwise.broadcasting}
    if random:
        fields["flags"] |= OpFlag.CAN_DRAW
    if partial_sums:
        fields["error"] = error_model.GRADIENT_SUM
    if attention:
        error = error_model.ATTENTION_GRADIENT if partial_sums else error_model.ATTENTION
        fields |= {"flags": fields["flags"] | OpFlag.ATTENTION, "error": error, "amplifies": Amplifier.SOFTMAX}
    if positions := tuple(unspecified_outputs):
        fields["unspecified"] = positions
    if slice_dims:
        fields["slicing"] = partial(_slice_along, dims=dict(slice_dims))

    def register(function: Function) -> Function:
        reference = Reference(function, frozenset(writes.split()))
        if slice_dims:
            _validate_slice_dims(slice_dims, reference)
        for name in names:
            add_user_definition(name, fields | {"reference": reference})
        return function

    return register


def _validate_slice_dims(dims: Mapping[str, int], reference: Reference) -> None:
    outputs = {label for label in dims if _OUTPUT_LABEL.fullmatch(label)}
    inputs = dims.keys() - outputs
    if unknown := sorted(inputs - {"self", *inspect.signature(reference.function).parameters}):
        raise ValueError(f"slice_dims names {unknown[0]!r}, which is neither a parameter nor an output like 'output 0'")
    if not inputs or not (outputs or reference.writes):
        raise ValueError("slice_dims needs an argument and an output, as in {'x': 0, 'output 0': 0}")
    # A slice would write only its share into an argument that is sent whole.
    if unsliced := sorted(reference.writes - inputs):
        raise ValueError(f"slice_dims must name {unsliced[0]!r}, because the operator writes it")
    if any(dims[label] < 0 for label in outputs):
        raise ValueError(
            "slice_dims counts an output's dimensions from 0, because its rank is not known before the call"
        )


def _slice_along(args: BoundArguments, dims: Mapping[str, int]) -> Iterator[SlicePlan]:
    """Slice the tensors named in `dims` along one shared axis."""
    sliced = {name: tensor for name, tensor in args.operands().items() if name in dims}
    require(sliced)
    inputs = {label.partition("[")[0]: WHOLE for label, _ in leaves(dict(args))}
    inputs |= {name: with_entry(tuple(tensor.shape), dims[name], "index") for name, tensor in sliced.items()}
    require(all(name in sliced or args[name] is None for name in dims.keys() & args.keys()))
    # The other lengths of an output only serve to estimate a slice's size, so the widest input's stand in for them.
    width = max(tensor.numel() // tensor.shape[dims[name]] for name, tensor in sliced.items())
    output_dims = (dims.get(f"output {position}") for position in range(args.schema.returns))
    yield SlicePlan(inputs, [None if dim is None else (*[1] * dim, "index", width) for dim in output_dims])


def load_bench_modules(modules: Iterable[str]) -> None:
    """Import these modules, and those that installed packages name in the entry point.

    Args:
        modules: Each is a module's name, or the path of its file.

    Raises:
        MsprobeError: A module cannot be imported, or registers nothing.
    """
    for entry in entry_points(group=ENTRY_POINT):
        _import_module(entry.module, f"the entry point {entry.name!r} of {ENTRY_POINT}", "fix or uninstall its package")
    for module in modules:
        name = module
        if module.endswith(".py"):
            sys.path.append(str(Path(module).parent))
            name = Path(module).stem
        known, is_new = len(USER_DEFINITIONS), name not in sys.modules
        _import_module(name, f"the bench module {module}", "check --bench-module")
        found = getattr(sys.modules[name], "__file__", None) or "a built-in module"
        if module.endswith(".py") and Path(found).resolve() != Path(module).resolve():
            raise MsprobeError(f"the bench module {module} has the name of {found}; rename it")
        if is_new and len(USER_DEFINITIONS) == known:
            raise MsprobeError(f"the bench module {module} registers nothing; put @msprobe_lite.bench on its functions")


def references_of_kind(kind: CallKind) -> dict[str, Callable[..., Any]]:
    """Return the user's references for kernels that are no operators, as `triton::NAME` is, each by its NAME."""
    names = (name.partition("::") for name in [*USER_DEFINITIONS])
    return {
        name: USER_DEFINITIONS[f"{namespace}::{name}"]["reference"].function
        for namespace, _, name in names
        if namespace == kind.value
    }


def registered_bench_modules() -> tuple[str, ...]:
    """Return the modules of this process that have registered a reference, for a server on this machine to load.

    The main script is left out, because importing it would run it again.
    """
    names = {fields["reference"].module for fields in USER_DEFINITIONS.values()} - {"__main__", "__mp_main__"}
    files = {name: getattr(sys.modules.get(name), "__file__", None) for name in names}
    return tuple(sorted(_name_or_path(name, Path(file)) for name, file in files.items() if file))


def _name_or_path(name: str, file: Path) -> str:
    return str(file.absolute()) if file.name == f"{name}.py" else name


def _import_module(name: str, what: str, advice: str) -> None:
    try:
        importlib.import_module(name)
    except (Exception, SystemExit) as error:
        cause = str(error).strip().partition("\n")[0]
        raise MsprobeError(f"cannot load {what} ({type(error).__name__}: {cause}); {advice}") from None
