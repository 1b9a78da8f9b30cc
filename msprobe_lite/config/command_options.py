"""Declares the options of `sweep`, `repro`, `selftest` and `prune`. They have no variables and no config keys."""

import keyword
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, TypeVar

from msgspec import Meta, Struct

from msprobe_lite.config.options import DEFAULT_OUT
from msprobe_lite.config.parsers import Age, Bytes, DtypeGroups, Name, Rank, Shapes, UserPath
from msprobe_lite.config.schema import Option, Syntax, convert_values, option_fields, option_types, plain_word
from msprobe_lite.errors import MsprobeError

_Options = TypeVar("_Options", bound=Struct)
# Unlike a `UserPath` it stays as it was typed, since it is printed in the command that runs the script.
_RelativePath = Annotated[Path, Syntax("a path", Path)]
_Seconds = Annotated[int, Meta(ge=1, le=86_400), Syntax("a whole number of seconds, from 1 to 86400", plain_word)]


class KernelOptions(Struct, frozen=True, kw_only=True):
    """The options that change which kernels the device under test runs."""

    library: Annotated[
        Name | None, Option("Use the kernels of a library, as in flag_gems:use_gems.", "MODULE:NAME")
    ] = None
    simulate: Annotated[bool, Option("Simulate an NPU on this machine's CPU.")] = False
    fault: Annotated[Name | None, Option("Inject a known fault into the device, as in F01.", "KEY")] = None


class SweepOptions(KernelOptions, frozen=True, kw_only=True):
    """The options of `msprobe-lite sweep`, apart from those that it shares with `attach`."""

    device: Annotated[Name | None, Option("The device under test: npu, cuda:1, cpu.", "NAME")] = None
    recording: Annotated[UserPath | None, Option("Take the inputs from this recording.", "PATH", flag="--from")] = None
    dtypes: Annotated[
        DtypeGroups,
        Option("The dtypes, as in bf16, or fp32+bf16 for mixed operands.", "LIST", flag="--dtype", combine=",".join),
    ] = ()
    shapes: Annotated[
        Shapes, Option("The shapes, as in 17x33,4096x4096.", "LIST", flag="--shape", combine=",".join)
    ] = ()
    function: Annotated[Name | None, Option("Try your own function in place of the operator.", "MODULE:NAME")] = None
    time: Annotated[bool, Option("Also time the correct cases, and compare with a baseline.")] = False
    baseline_device: Annotated[
        Name | None, Option("The baseline's device.", "NAME", default="--device with --function or --library, else cpu")
    ] = None
    baseline_function: Annotated[
        Name | None, Option("The baseline's function.", "MODULE:NAME", default="the operator")
    ] = None
    memory: Annotated[Bytes | None, Option("The most memory for one case.", "SIZE", default="half of what is free")] = (
        None
    )

    def __post_init__(self) -> None:
        if not (self.device or self.simulate):
            raise MsprobeError("name the device under test, as in --device npu, or give --simulate")
        if self.recording and self.shapes:
            raise MsprobeError("a recording has its own shapes; leave out --shape or --from")
        if (self.baseline_device or self.baseline_function) and not self.time:
            raise MsprobeError("a baseline is only timed; add --time")


class ReproOptions(KernelOptions, frozen=True, kw_only=True):
    """The options of `msprobe-lite repro`, apart from those that it shares with the server."""

    out: Annotated[
        _RelativePath | None,
        Option(
            "The script. Its data goes beside it, in FILE.pt.", "FILE.py", default="repro.py, then repro_2.py and so on"
        ),
    ] = None
    rank: Annotated[Rank | None, Option("The rank that made the call.", "N", default="any")] = None
    shrink: Annotated[bool, Option("Make the call smaller while it stays wrong. Needs the device.")] = False
    device: Annotated[Name | None, Option("The device to shrink on.", "NAME", default="the recorded type")] = None

    def __post_init__(self) -> None:
        if self.out and (self.out.suffix != ".py" or self.out.is_dir()):
            raise MsprobeError(f"--out names the script, as in repro.py; {self.out} cannot be one")
        if (self.device or self.simulate or self.fault) and not self.shrink:
            raise MsprobeError("a device is only used to shrink; add --shrink")
        if self.library is not None and not _is_function_name(self.library):
            raise MsprobeError(f"--library {self.library!r} names no function; write it as in flag_gems:use_gems")


class SelftestOptions(KernelOptions, frozen=True, kw_only=True):
    """The options of `msprobe-lite selftest`."""

    device: Annotated[
        Name | None, Option("The device under test: npu:3, cuda, cpu.", "NAME", default="the NPU, else the GPU")
    ] = None
    out: Annotated[_RelativePath, Option("Where selftest.json goes.", "DIR")] = Path(DEFAULT_OUT)
    timeout: Annotated[_Seconds, Option("A call that takes longer counts as hung.", "SECONDS")] = 120


class PruneOptions(Struct, frozen=True, kw_only=True):
    """The options of `msprobe-lite prune`."""

    older_than: Annotated[
        Age | None, Option("Delete the evidence of runs that ended over this long ago, as in 30d or 12h.", "AGE")
    ] = None
    max_bytes: Annotated[
        Bytes | None, Option("Delete the oldest runs' evidence until this much is left, as in 20GB.", "SIZE")
    ] = None
    dry_run: Annotated[bool, Option("Only show what would be deleted.")] = False


def options_from_flags(struct: type[_Options], flags: Mapping[str, Any]) -> _Options:
    """Convert a command's flags to its options, and raise `MsprobeError` if one is wrong or two conflict."""
    return struct(**convert_values(flags, option_types(struct), lambda key: option_fields(struct)[key].flag))


def _is_function_name(name: str) -> bool:
    """Check only the form `MODULE:NAME`: the name becomes code in the script, and need not be installed here."""
    module, _, path = name.partition(":")
    return all(part.isidentifier() and not keyword.iskeyword(part) for part in f"{module}.{path}".split("."))
