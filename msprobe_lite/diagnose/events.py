"""Defines what `diagnose` asks of the processes of one run, and the events with which they answer.

Each process appends its events to a file of its own, so one that is killed loses none.
"""

import os
from enum import Enum
from pathlib import Path

import msgspec

from msprobe_lite.records.metadata import Origin

# Holds a `Request` as JSON.
REQUEST_VARIABLE = "MSPROBE_DIAGNOSIS"
_SUFFIX = ".events"


class Request(msgspec.Struct, frozen=True):
    """What the processes of one run should do."""

    # Where the events go.
    folder: str
    steps: int
    # Each is a `module:name` in `changes/`, which is called with the request and may return a source.
    changes: tuple[str, ...] = ()


class Feature(Enum):
    """Something that a program has, and that makes an experiment apply to it."""

    FRESH_MEMORY = "allocates memory without filling it"
    ASYNCHRONY = "uses an accelerator or a collective"
    COMPILER = "compiles"
    GRAPHS = "replays graphs of modules"
    REFERENCES = "has fused kernels with a reference"
    CUSTOM_KERNELS = "has custom kernels"
    CUSTOM_BACKWARD = "has a custom backward"
    LOW_PRECISION = "computes in 16 bits"
    RANDOMNESS = "draws random numbers in its modules"
    MASKED_ROWS = "has attention rows in which every key is masked"


class Event(msgspec.Struct, frozen=True, tag=True):
    """One line of a process's file."""


class Progress(Event, frozen=True):
    """The process has completed this many steps."""

    steps: int


class Ended(Event, frozen=True):
    """We have ended the process: after its last step, or before it could write the checkpoint in `saving`."""

    saving: str = ""


class Found(Event, frozen=True):
    """The program has a feature. For references, `name` is a pattern that matches a kernel of `module`."""

    feature: Feature
    name: str = ""
    module: str = ""


class Reading(Event, frozen=True):
    """The script has read a number from a tensor, or a tensor with this norm from the device. None is not finite."""

    origin: Origin
    value: float | None


class Observation(Event, frozen=True):
    """Something that a change has seen at one place."""

    origin: Origin
    module_class: str
    message: str
    # Whether it is a fault by itself. Otherwise it only explains results that have moved.
    is_proof: bool = False


AnyEvent = Progress | Ended | Found | Reading | Observation


def append_event(folder: str, event: AnyEvent) -> None:
    """Add an event to the calling process's file."""
    with Path(folder, f"{os.getpid()}{_SUFFIX}").open("ab") as file:
        file.write(msgspec.json.encode(event) + b"\n")


def read_events(folder: Path) -> dict[int, list[AnyEvent]]:
    """Return the events so far, by the id of their process."""
    decoder = msgspec.json.Decoder(AnyEvent)
    # A line without its end is still being written.
    lines = {int(path.stem): path.read_bytes().split(b"\n")[:-1] for path in folder.glob(f"*{_SUFFIX}")}
    return {pid: [*map(decoder.decode, each)] for pid, each in sorted(lines.items())}
