"""Which forward passes count as new. Nothing here needs torch."""

from msprobe_lite.capture.sampling.kinds import Novelty, PassKinds


def checked_lengths(lengths):
    kinds, checked = PassKinds(), []
    for length in lengths:
        if kinds.novelty("decoding", shapes := ((1, length),)) is not Novelty.NONE:
            kinds.mark_checked("decoding", shapes)
            checked.append(length)
    return checked


def test_the_first_few_shapes_are_checked_and_none_twice():
    assert checked_lengths([33, 35, 33, 38, 41, 35, 47]) == [33, 35, 38, 41, 47]


def test_among_growing_lengths_the_edges_of_tiles_and_powers_of_two_are_checked():
    checked = checked_lengths(range(300, 2100))
    assert checked == [300, 301, 302, 303, 304, 305, 512, 513, 528, 1024, 1025, 1040, 2048, 2049, 2064]


def test_each_mode_has_its_own_shapes():
    kinds = PassKinds()
    kinds.mark_checked("training", ((8, 16),))
    assert (kinds.novelty("training", ((8, 16),)), kinds.novelty("evaluation", ((8, 16),))) == (
        Novelty.NONE,
        Novelty.KIND,
    )
