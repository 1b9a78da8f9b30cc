"""Describes what a collective does, and which of its arguments hold its tensors."""

from typing import NamedTuple

from msprobe_lite.records.metadata import CollectivePattern


class Collective(NamedTuple):
    """One collective. `input`, `output` and `root_only_list` are names of its arguments."""

    pattern: CollectivePattern
    input: str
    # Empty if the output is returned.
    output: str = ""
    # Whether its arguments are lists of collectives that go together. One of them is checked.
    is_coalesced: bool = False
    # Of a gather or a scatter, the list that only the root has. It is checked as an all-to-all with empty segments.
    root_only_list: str = ""
    # Whether it sends or receives messages. Each is checked as an all-to-all of its two ends, with one segment.
    is_point_to_point: bool = False
    # Of a fused operator that also computes: the arguments of each member that its reference needs. It is checked by
    # that reference and its slicing rule, on the joined slices of all members.
    shared: tuple[str, ...] = ()
    # The position of a fused operator's output whose counts show that the members' records are of one call.
    receipt: int | None = None

    @property
    def has_equal_lengths(self) -> bool:
        """Whether every member passes as many elements. They need not if each has segments of its own."""
        return self.pattern != "all_to_all" and self.input != "input_tensors"


# Recorded as the reduction if the client's torch does not reveal it.
UNKNOWN_REDUCTION = "unknown"
# The patterns in which a rank has a segment for each member, in its input and in its output.
SENDS_TO_EACH = ("reduce_scatter", "all_to_all")
RECEIVES_FROM_EACH = ("all_gather", "all_to_all")
