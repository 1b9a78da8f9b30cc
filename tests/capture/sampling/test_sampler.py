"""Which call sites of a step are captured. Nothing here needs torch."""

import pytest

from msprobe_lite.capture.options import CaptureOptions
from msprobe_lite.capture.sampling.sampler import FRAME_BYTES, MissReason, Sampler, SignatureStats


def new_signature(sampler, key, op="aten.tanh.default"):
    return sampler.stats_for(key, key, lambda: SignatureStats(key, op))


def captured_sites(sampler, signature, calls, suspects=(), nbytes=0):
    sites = []
    for site in range(calls):
        signature.calls += 1
        if sampler.should_capture(signature, site, suspects):
            sampler.charge(signature, site, 0.001, nbytes)
            sites.append(site)
    return sites


def sampler_after_one_capture(**options):
    sampler = Sampler(CaptureOptions(**options))
    signature = new_signature(sampler, 1)
    sampler.begin_step(0, 0.0, ())
    assert captured_sites(sampler, signature, 16) == [0]
    return sampler, signature


@pytest.mark.parametrize(("rank", "sites"), [(0, [1, 2]), (1, [9, 10])])
def test_each_rank_continues_at_another_call_site(rank, sites):
    sampler, signature = sampler_after_one_capture()
    sampler.begin_step(1, 0.002, (), rank=rank, world_size=2)
    assert captured_sites(sampler, signature, 16) == sites
    assert sampler.coverage() == (1, 1, 3, 16)


def test_a_wrong_signature_is_captured_for_its_rerun_and_at_four_more_sites():
    sampler, signature = sampler_after_one_capture(repeat_share=4.5 * FRAME_BYTES / 10**9)
    sampler.begin_step(1, 1.0, {signature.key})
    assert sampler.should_capture(signature, 0, {signature.key})
    signature.was_rerun = True
    assert captured_sites(sampler, signature, 16, {signature.key}) == [1, 2, 3, 4]


def test_a_signature_that_finds_no_bytes_left_is_missed_until_a_later_step_captures_it():
    sampler = Sampler(CaptureOptions(step_bytes=100_000))
    large, late = new_signature(sampler, 1), new_signature(sampler, 2, "aten.exp.default")
    sampler.begin_step(0, 1.0, ())
    assert (captured_sites(sampler, large, 1, nbytes=99_000), captured_sites(sampler, late, 1)) == ([0], [])
    assert (sampler.has_missed, sampler.missed_operators(MissReason.BYTES)) == (True, {"aten.exp.default"})
    sampler.begin_step(1, 0.0, ())
    assert (captured_sites(sampler, late, 1), sampler.missed_operators(MissReason.BYTES)) == ([0], set())


def test_a_full_step_without_time_left_still_captures_an_operator_that_has_never_been_captured():
    sampler, _ = sampler_after_one_capture()
    sampler.begin_step(1, 0.0, ())
    other_shape, other_operator = new_signature(sampler, 2), new_signature(sampler, 3, "aten.exp.default")
    assert (captured_sites(sampler, other_shape, 2), captured_sites(sampler, other_operator, 2)) == ([], [0])
