"""Defines `Reference`, which calls a plain function in place of an operator."""

import inspect
from collections.abc import Callable, Mapping, Sequence, Set
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from msprobe_lite import bench_functions
from msprobe_lite.bench_functions.results import NotModelled, Rounding, no_rounding
from msprobe_lite.operators.schema import Arguments

# Takes a call's arguments, and names each behaviour that an operator's documentation and sources leave open for them.
VariantsFn = Callable[[Arguments], Sequence[str]]


@dataclass(frozen=True)
class Reference:
    """A function that computes what an operator should, in the dtype of the tensors that it is given.

    Args:
        function: Takes the operator's arguments by their names in the schema.
        writes: The names of the arguments that it writes in place.
        variants: If it names any, `function` takes one of them as `variant`, and a call is correct if any one fits.
        renames: The function's parameter for each argument that this operator's schema names differently.
    """

    function: Callable[..., Any]
    writes: Set[str] = frozenset()
    variants: VariantsFn = lambda arguments: ()
    renames: Mapping[str, str] = field(default_factory=dict, hash=False)

    @property
    def plain_function(self) -> Callable[..., Any]:
        """The function, taken out of its `functools.partial` if it is in one."""
        return getattr(self.function, "func", self.function)

    @property
    def module(self) -> str:
        """The name of the module that defines the function."""
        return getattr(self.plain_function, "__module__", None) or ""

    @property
    def is_built_in(self) -> bool:
        """Whether it ships with msprobe_lite. Any other reference is a user's."""
        return self.module.startswith(f"{bench_functions.__name__}.")

    @property
    def marks_roundings(self) -> bool:
        """Whether the function takes a `Rounding`."""
        return self.is_built_in and "rounding" in self._parameters

    def accepted_arguments(self, arguments: Arguments) -> Arguments:
        """Return the arguments for which the function has a parameter of that name."""
        return {name: value for name, value in arguments.items() if self.renames.get(name, name) in self._parameters}

    def __call__(self, arguments: Arguments, variant: str = "", rounding: Rounding = no_rounding) -> Any:
        """Call the function, binding by name because the order of arguments changes between releases.

        Raises:
            NotModelled: An argument has a value, and the function has no parameter for it, or the function needs an
                argument that this release of the operator lacks.
        """
        takes_all = any(parameter.kind is parameter.VAR_KEYWORD for parameter in self._parameters.values())
        bound: Arguments = {"variant": variant} if variant else {}
        if self.marks_roundings:
            bound["rounding"] = rounding
        for name, value in arguments.items():
            # torch_npu also renames `self` to `input`.
            parameter_name = self.renames.get(
                name, "input" if name == "self" and name not in self._parameters else name
            )
            if parameter_name in self._parameters or takes_all:
                bound[parameter_name] = value
            elif value is not None and not (isinstance(value, list) and not value):
                raise NotModelled(f"the reference does not model the argument `{name}`")
        if self.is_built_in and (missing := self._required - bound.keys()):
            raise NotModelled(f"the reference needs the argument `{min(missing)}`, which this call lacks")
        return self.function(**bound)

    @cached_property
    def _required(self) -> set[str]:
        named = (each for each in self._parameters.values() if each.kind is not each.VAR_KEYWORD)
        return {each.name for each in named if each.default is each.empty}

    @cached_property
    def _parameters(self) -> Mapping[str, inspect.Parameter]:
        return inspect.signature(self.function).parameters
