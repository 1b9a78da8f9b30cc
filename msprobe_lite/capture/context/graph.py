"""Finds the autograd nodes that were made at some time, among those that a backward pass is about to run."""

from collections.abc import Iterator
from typing import Any

# Every AccumulateGrad node has this sequence number, so that it runs as early as possible.
_ACCUMULATE_GRAD = 2**64 - 1


def nodes_made_in(roots: Any, numbers: range) -> Iterator[Any]:
    """Yield the nodes with these sequence numbers, and the nodes that add their results to a weight's gradient.

    Args:
        roots: What was passed to `backward` or `grad`: a tensor or a gradient edge, or a sequence of them.
        numbers: Sequence numbers of the calling thread.
    """
    outputs = roots if isinstance(roots, list | tuple) and not hasattr(roots, "node") else [roots]
    starts = (getattr(output, "grad_fn", None) or getattr(output, "node", None) for output in outputs)
    waiting = [node for node in starts if node is not None and node._sequence_nr() != _ACCUMULATE_GRAD]
    visited = set(waiting)
    while waiting:
        node = waiting.pop()
        if is_wanted := node._sequence_nr() in numbers:
            yield node
        for earlier, _ in node.next_functions:
            if earlier is None or earlier in visited:
                continue
            number = earlier._sequence_nr()
            if number == _ACCUMULATE_GRAD:
                if is_wanted:
                    visited.add(earlier)
                    yield earlier
            elif number >= numbers.start:  # a node's inputs were made before it
                visited.add(earlier)
                waiting.append(earlier)
