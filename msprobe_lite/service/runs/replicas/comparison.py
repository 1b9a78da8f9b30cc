"""Gathers the samples of the weights that the ranks of a run send, and gives each message its verdict."""

from dataclasses import dataclass, field
from typing import Any

import msgspec

from msprobe_lite.errors import FormatError, SkipCause
from msprobe_lite.records.codec.envelope import BodyKind, pack_envelope, read_raw_header
from msprobe_lite.records.codec.escaping import to_msgpack
from msprobe_lite.records.codec.limits import truncate_strings
from msprobe_lite.records.invariants import SAMPLES_ARGUMENT, Invariant, WeightSamples
from msprobe_lite.records.metadata import Origin
from msprobe_lite.records.result import Result, Status
from msprobe_lite.service.runs.replicas.pair import Drift, Evidence, RankPair
from msprobe_lite.service.runs.run import QueuedCall

MAX_BODY_BYTES = 8 << 20
# The samples that wait for slower ranks. Recordings are read one after another, so a whole rank may have to wait.
_MAX_HELD_BYTES = 256 << 20
# Among so many ranks all are compared. Beyond, each is compared with rank 0 and with those a power of two away.
_ALL_PAIRS_BELOW = 8
_MAX_SERIES = 16
_MAX_NAMED = 3


class _Arguments(msgspec.Struct):
    arguments: dict[str, str]


@dataclass
class _Job:
    """The ranks of one role, since they last started."""

    # By rank: its client's id.
    clients: dict[int, str] = field(default_factory=dict)
    finished: set[int] = field(default_factory=set)
    # By series, and then by the lower and the higher rank.
    pairs: dict[str, dict[tuple[int, int], RankPair]] = field(default_factory=dict)
    # By series and number of updates, oldest first, and then by rank: the samples and their size.
    held: dict[tuple[str, int], dict[int, tuple[WeightSamples, int]]] = field(default_factory=dict)
    held_bytes: int = 0
    reported: set[str] = field(default_factory=set)


class ReplicaComparison:
    """Compares each rank's samples with those that its partners have sent for the same update. Nothing waits."""

    def __init__(self) -> None:
        self._jobs: dict[str, _Job] = {}

    def add(self, call: QueuedCall) -> Result:
        """Return the verdict on a message: an error if it completes the evidence that some weight has drifted."""
        try:
            if call.entry.size > MAX_BODY_BYTES:
                raise FormatError(f"it has {call.entry.size:,} bytes, and the limit is {MAX_BODY_BYTES:,}")
            text = read_raw_header(call.entry.read(), _Arguments).arguments.get(SAMPLES_ARGUMENT, "")
            samples = msgspec.json.decode(text, type=WeightSamples)
        except (FormatError, OSError, ValueError) as error:
            return call.skipped(f"the server cannot read the samples of the weights: {error}"[:300], SkipCause.OTHER)
        hello = call.client.hello
        return self.add_samples(hello.role, hello.client, call.header.origin, samples, call.entry.size)

    def add_samples(self, role: str, client: str, origin: Origin, samples: WeightSamples, size: int = 0) -> Result:
        """Work like `add`, for a message of `size` bytes that has been decoded."""
        job, rank = self._jobs.setdefault(role, _Job()), origin.rank
        if job.clients.setdefault(rank, client) != client:  # the job has started again
            job = self._jobs[role] = _Job({rank: client})
        found = _finish(job, rank) if samples.is_last else _compare(job, origin, samples, size)
        for ranks, drifts in found:
            if new := [each for each in drifts if not {each.weight.name, each.other_name} & job.reported]:
                job.reported |= {name for each in new for name in (each.weight.name, each.other_name)}
                return truncate_strings(_error(origin, ranks, new))
        return Result(Invariant.REPLICAS.op, origin, Status.PASS)


def encode_verdict(result: Result) -> bytes:
    """Return the body of a call that only carries this verdict, so that a worker can apply the user's policy to it."""
    empty: dict[str, Any] = {"device": {}, "tensors": [], "arguments": {}, "result": None, "changed": {}}
    header = {"op": result.op, "origin": result.origin, "verdict": result, **empty}
    return pack_envelope(BodyKind.CALL, 0, to_msgpack(header))


def _compare(job: _Job, origin: Origin, samples: WeightSamples, size: int) -> list[tuple[tuple[int, int], list[Drift]]]:
    if samples.series not in job.pairs and len(job.pairs) >= _MAX_SERIES:
        return []
    pairs, rank = job.pairs.setdefault(samples.series, {}), origin.rank
    held, found = job.held.setdefault((samples.series, samples.updates), {}), []
    job.held_bytes += size - held.get(rank, (None, 0))[1]
    held[rank] = samples, size
    for other in held:
        low, high = ranks = min(rank, other), max(rank, other)
        if other != rank and (high < _ALL_PAIRS_BELOW or not low or (high - low).bit_count() == 1):
            pair = pairs.get(ranks) or pairs.setdefault(ranks, RankPair(ranks))
            if samples.updates > pair.updates:
                found.append((ranks, pair.compare(held[low][0], held[high][0], origin.step)))
    while job.held_bytes > _MAX_HELD_BYTES and len(job.held) > 1:
        job.held_bytes -= sum(size for _, size in job.held.pop(next(iter(job.held))).values())
    return found


def _finish(job: _Job, rank: int) -> list[tuple[tuple[int, int], list[Drift]]]:
    job.finished.add(rank)
    pairs = (item for pairs in job.pairs.values() for item in pairs.items())
    return [(ranks, pair.finish()) for ranks, pair in pairs if rank in ranks and job.finished.issuperset(ranks)]


def _error(origin: Origin, ranks: tuple[int, int], drifts: list[Drift]) -> Result:
    drifts = sorted(drifts, key=lambda each: (each.step, each.weight.position, each.weight.name.endswith("bias")))
    first, weight = drifts[0], drifts[0].weight
    history = (
        "and never were equal" if first.equal_step is None else f"after they were equal in step {first.equal_step}"
    )
    if first.has_same_gradients and first.equal_step is None:
        advice = "their gradients are the same, so broadcast the first weights"
    elif first.has_same_gradients:
        advice = "their gradients agree, so look at each rank's learning rate, clipping, optimizer state and own writes"
    elif first.evidence is Evidence.TIED:
        advice = f"rank {ranks[1]} holds it as {first.other_name}, so sum the gradients of the two"
    elif first.evidence is Evidence.DECLARED:
        advice = f"{weight.declared_by} should keep them equal, so look for a pass that bypasses its reduction"
    else:
        advice = "look for a missing all-reduce of its gradient"
    percent = float(f"{100 * first.error:.2g}")
    others = [each.weight.name for each in drifts[1:]]
    more = f" and {len(others) - _MAX_NAMED:,} more" if len(others) > _MAX_NAMED else ""
    message = (
        f"the copies of {weight.name} (in {weight.module_class}) on ranks {ranks[0]} and {ranks[1]} differ from step "
        f"{first.step} on, {history}, by now by {percent:g}% of its norm; {advice}"
    ) + (f"; likewise {', '.join(others[:_MAX_NAMED])}{more}" if others else "")
    place = msgspec.structs.replace(origin, step=first.step, module=weight.module)
    return Invariant.REPLICAS.broken(place, weight.name, message)
