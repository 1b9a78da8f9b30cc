"""Reports the kernels that compute outside the dispatcher, and checks those that have a reference."""

import gc
import sys
from collections.abc import Callable
from importlib.machinery import EXTENSION_SUFFIXES, ExtensionFileLoader
from types import BuiltinFunctionType, ModuleType
from typing import Any

from msprobe_lite.capture.context.callee import allocates, callee_at
from msprobe_lite.capture.monitors.unseen_writes import Place, UnseenWrite
from msprobe_lite.capture.pipeline import CapturePipeline
from msprobe_lite.capture.sources.base import Source
from msprobe_lite.capture.sources.function import with_watch
from msprobe_lite.capture.sources.function_kernels import DescribedFunctions
from msprobe_lite.capture.sources.function_reference import WatchedFunction
from msprobe_lite.capture.torch_compat.patching import Patch
from msprobe_lite.operators.definitions.extensions.calls import EXTENSION_FUNCTIONS
from msprobe_lite.operators.user_references import references_of_kind
from msprobe_lite.records.call_kind import CallKind

# Their extension modules launch kernels only through the dispatcher, or through a source of ours.
_KNOWN_PACKAGES = ("torch", "torch_npu", "functorch", "triton")


class ExtensionSource(Source):
    """Turns what `UnseenWrites` has found into gaps, and watches the extension functions that have a reference."""

    def __init__(self) -> None:
        super().__init__()
        self._loader_patch: Patch | None = None
        self._described = DescribedFunctions(self)
        # The globals of a module, a name in them, the extension's function, and the wrapper that is there in its place.
        self._replaced: list[tuple[dict[str, Any], str, Any, Any]] = []

    def install(self, pipeline: CapturePipeline) -> None:
        """Watch the functions that have a reference, in the extensions that are loaded now and later."""
        super().install(pipeline)
        self._loader_patch = Patch(ExtensionFileLoader, "exec_module", self._load)
        # A module that torch has built at run time need not be in `sys.modules`. The search for it is slow.
        may_be_hidden = references_of_kind(CallKind.EXTENSION) or "torch.utils.cpp_extension" in sys.modules
        found = gc.get_objects() if may_be_hidden else [*sys.modules.values()]
        modules = [each for each in found if type(each) is ModuleType]
        for module in filter(is_extension, modules):
            self._watch_functions(module, modules)

    def flush(self) -> None:
        """Send a SKIP row for each place at which something has computed out of sight."""
        for write in self.pipeline.unseen_writes.take_all():
            op, reason = (write.op, write.reason) if write.op else _describe(write)
            self.pipeline.report_unchecked(op, write.place, reason)

    def uninstall(self) -> None:
        """Put the extensions' own functions back."""
        super().uninstall()
        if self._loader_patch is not None:
            self._loader_patch.remove()
        while self._replaced:
            names, name, original, wrapper = self._replaced.pop()
            if names.get(name) is wrapper:
                names[name] = original

    def _load(self, execute: Callable[[Any, ModuleType], None], loader: Any, module: ModuleType) -> None:
        execute(loader, module)
        if isinstance(module, ModuleType):  # an extension may create any object in its module's place
            self._watch_functions(module, [module])

    def _watch_functions(self, extension: ModuleType, users: list[ModuleType]) -> None:
        """Replace the extension's functions that have a reference, also in the `users` that have imported them."""
        references = references_of_kind(CallKind.EXTENSION)
        for name in (*references, *EXTENSION_FUNCTIONS) if is_extension(extension) else ():
            if isinstance(original := vars(extension).get(name), BuiltinFunctionType):
                if name in references:
                    wrapper = with_watch(original, WatchedFunction(name, references[name], CallKind.EXTENSION))
                else:
                    wrapper = self._described.wrap(original, EXTENSION_FUNCTIONS[name])
                for names in map(vars, users):
                    for alias in [alias for alias, value in [*names.items()] if value is original]:
                        names[alias] = wrapper
                        self._replaced.append((names, alias, original, wrapper))


def may_have_extensions() -> bool:
    """Return whether the process has loaded an extension whose functions take tensors."""
    extensions = (each for each in [*sys.modules.values()] if type(each) is ModuleType and is_extension(each))
    functions = (value for each in extensions for value in vars(each).values() if type(value) is BuiltinFunctionType)
    return any(map(takes_tensors, functions))


def takes_tensors(function: BuiltinFunctionType) -> bool:
    """Return whether an extension's function takes a tensor. pybind11 writes its signature into its docstring."""
    return any(name in (function.__doc__ or "") for name in ("torch.Tensor", "at::Tensor"))


def is_extension(module: ModuleType) -> bool:
    """Return whether a module is compiled code whose kernels no source sees."""
    path, name = vars(module).get("__file__"), vars(module).get("__name__", "")
    is_compiled = isinstance(path, str) and path.endswith(tuple(EXTENSION_SUFFIXES))
    return is_compiled and name.partition(".")[0] not in _KNOWN_PACKAGES


def _describe(write: UnseenWrite) -> tuple[str, str]:
    """Return the `op` and the message of the row for memory that no call has written."""
    _, filename, line, _ = write.place.location
    where = f"{filename.rpartition('/')[2]}:{line}"
    if write.function:
        function, what = f"{write.function}.apply", f"the result of {write.function}, which {where} reads,"
    else:
        function, what = _function_that_fills(write.place), f"the tensor that {where} allocates"
    name = function.removesuffix(".apply").rpartition(".")[2].strip("<>")
    line_to_paste = f"{function} = msprobe_lite.watch({function}, reference=plain_{name})"
    reason = f"{what} is computed outside the dispatcher, or is read before it is written. To check it: {line_to_paste}"
    return CallKind.EXTENSION.op(name), reason


def _function_that_fills(place: Place) -> str:
    """Return the compiled function that has allocated a tensor, or else the Python function that has."""
    if (code := place.code) is None:
        return "function"
    callee = callee_at(code, place.instruction)
    if callee and not allocates(callee):
        return callee
    owner, _, name = getattr(code, "co_qualname", code.co_name).rpartition("<locals>.")[2].rpartition(".")
    is_autograd_function = name in ("forward", "backward") and code.co_varnames[:1] != ("self",)
    return f"{owner}.apply" if owner and is_autograd_function else ".".join(filter(None, (owner, name)))
