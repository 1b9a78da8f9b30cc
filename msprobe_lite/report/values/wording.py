"""What a walk through one step found, in words."""

import math
from collections.abc import Iterable, Iterator

from msprobe_lite.records.values import OUTSIDE, Sample, Visit
from msprobe_lite.report.values.gaps import UNITS, factor_between, gap_between, rms, transposed
from msprobe_lite.report.values.pairing import Pair, Pairing, Track, owner_of
from msprobe_lite.report.values.walk import Difference, Outcome
from msprobe_lite.util.text import counted

_LISTED = 5
_FEW_APART = 0.25
_SIDES = ("old", "new")


def listed(names: Iterable[str]) -> str:
    every = list(names)
    return ", ".join(every[:_LISTED]) + (f" and {len(every) - _LISTED:,} more" if every[_LISTED:] else "")


def percent(share: float) -> str:
    return f"{100 * share:.0f}%" if share >= 0.1 else f"{100 * share:.2g}%" if share >= 1e-4 else f"{share:.1e}"


def name_of(visit: Visit) -> str:
    return visit.module or visit.kind


def _module(pairing: Pairing, visit: int) -> str:
    if visit == OUTSIDE:
        return "the code outside the modules"
    old = pairing.old.visits[visit]
    new = pairing.new.visits[pairing.visits[visit]] if visit in pairing.visits else old
    kinds = old.kind if old.kind == new.kind else f"{old.kind} in the old run, {new.kind} in the new"
    number, calls = pairing.old.pass_of[visit], pairing.old.calls[pairing.old.pass_of[visit], old.module]
    which = [f"call {calls.index(visit) + 1} of {len(calls)}"] * (len(calls) > 1) + [f"pass {number}"] * (number > 1)
    return f"{old.module or 'the model'} ({', '.join([kinds, *which])})"


def parting_lines(outcome: Outcome, difference: Difference) -> list[str]:
    """The first says where."""
    pairing, pair = outcome.pairing, difference.pair
    role, caller = pair.old.role, pairing.old.visits[pair.visit].caller
    module, owner = _module(pairing, pair.visit), owner_of(pair.old.label)
    if role.startswith("weight") and owner != pairing.old.visits[pair.visit].module:
        module = owner
    blamed = pairing.code_of(pair)
    own_code = f"the own code of {_module(pairing, blamed)}" if blamed != OUTSIDE else _module(pairing, OUTSIDE)
    first = pair.visit == 0 or pairing.old.visits[pair.visit].module == pairing.old.visits[0].module
    where, why = {
        "weight": (f"the weights of {module}", "give both runs the same checkpoint, and see how it is converted"),
        "input": (
            f"the inputs of {module}" if caller == OUTSIDE else f"{own_code}, at the inputs of {module}",
            "give both runs the same data; a device draws other random numbers from the same seed"
            if caller == OUTSIDE and first
            else f"what came before agrees, so the cause is in {own_code}",
        ),
        "output": (f"the outputs of {module}", "what it is given agrees, so the cause is in its own code"),
        "input gradient": (
            f"the gradients that {module} passes back",
            "the forward pass and the gradients that reach it agree, so the cause is in its own backward",
        ),
        "output gradient": (
            f"{own_code}, at the gradients of the outputs of {module}",
            "the forward pass agrees, so the cause is in that code's backward"
            if caller != OUTSIDE
            else "the forward pass agrees, so look at the loss, its labels and its scale",
        ),
        "weight gradient": (
            f"the gradients of the weights of {module}",
            "the other gradients agree, so look at its backward, and at what adds up, averages or clips gradients",
        ),
    }[role]
    lines = [where, _evidence(outcome, difference), *_pattern(outcome, pair), *_few(pairing, difference), why]
    if after := outcome.consequence:
        place = f"the {after.pair.old.role}s of {name_of(pairing.old.visits[after.pair.visit])}"
        lines[-1] = f"that may be only another form of it, but then {place} part: {_evidence(outcome, after)}"
        lines += _hints(pairing, pairing.code_of(after.pair), is_forward=True)
        return lines
    if outcome.others:
        total = outcome.compared[role] + len(outcome.others) + 1
        names = listed(f"`{other.pair.old.label}`" for other in outcome.others)
        lines.append(f"{len(outcome.others):,} more of the {total:,} {role}s differ too: {names}")
    if not role.startswith("weight"):
        lines += _hints(pairing, blamed, is_forward=not role.endswith("gradient"))
    elif ties := list(other_ties(pairing, pair.old.label)):
        lines[lines.index(why)] = "; ".join(ties)
    earlier = [each for each in outcome.suspects if each.pair.old_position < pair.old_position]
    return lines + [f"before that, {form_words(outcome, suspect)}" for suspect in earlier[-3:]]


def draw_lines(outcome: Outcome) -> list[str]:
    assert outcome.draw is not None
    remark, pair = outcome.draw
    pairing = outcome.pairing
    return [
        f"{_module(pairing, remark.visit)} draws other random numbers in each run ({remark.words})",
        f"the runs agree up to the {pair.old.role}s of {_module(pairing, pair.visit)}, and so do all their weights",
        "two devices draw differently from one seed; set dropout to 0 or call model.eval(), and run both again",
    ]


def form_words(outcome: Outcome, difference: Difference) -> str:
    pair = difference.pair
    of = "" if pair.old.role == "weight" else f"in {name_of(outcome.pairing.old.visits[pair.visit])}, "
    return of + _evidence(outcome, difference)


def _form(sample: Sample) -> str:
    return f"{sample.dtype} {list(sample.shape)}"


def _evidence(outcome: Outcome, difference: Difference) -> str:
    pair, measure = difference.pair, difference.measure
    old, new = _form(pair.old), _form(pair.new)
    tensor = f"{'the gradient of ' * pair.old.role.endswith('gradient')}`{pair.old.label}`"
    if pair.old.shape != pair.new.shape or (measure is None and pair.old.dtype != pair.new.dtype):
        return f"{tensor} is {old} in the old run and {new} in the new"
    tensor += f" ({old})" if old == new else f" ({pair.old.dtype} and {new})"
    ones, twos = outcome.pairing.old.numbers(pair.old), outcome.pairing.new.numbers(pair.new)
    if measure is None:
        differing = sum(one != two for one, two in zip(ones, twos, strict=True))
        if differing:
            return f"{tensor} differs in {differing} of {counted(len(ones), 'sampled element')}"
        return f"{tensor} sums to {pair.old.total:,} in the old run and {pair.new.total:,} in the new"
    if math.isinf(measure.gap):
        counts = [sum(not math.isfinite(number) for number in numbers) for numbers in (ones, twos)]
        return f"{tensor} has NaN or inf in {counts[0]} sampled elements of the old run, and {counts[1]} of the new"
    if measure.gap <= measure.allowed:
        return f"{tensor} is {percent(measure.gap)} apart, and all to one side, which rounding is not"
    return f"{tensor} is {percent(measure.gap)} apart, where rounding explains {percent(measure.allowed)}"


def _pattern(outcome: Outcome, pair: Pair) -> Iterator[str]:
    ones, twos = outcome.pairing.old.numbers(pair.old), outcome.pairing.new.numbers(pair.new)
    shape = pair.old.shape
    if pair.old.numel != pair.new.numel or pair.old.dtype not in UNITS or pair.new.dtype not in UNITS:
        return
    if len(shape) == 2 and shape[::-1] == pair.new.shape:
        gap = gap_between(transposed(ones, shape[0]), twos) if shape[0] == shape[1] else None
        if gap is None or gap.error < 0.02 * gap.size:
            yield "one is the transpose of the other" if gap else "one has the shape of the other's transpose"
            return
    if not (rms(ones) and rms(twos)):
        yield f"its sample is all zeros in the {'new' if rms(ones) else 'old'} run"
    elif factor := factor_between(ones, twos) if pair.old.numel > 1 else twos[0] / ones[0]:
        factor /= outcome.loss_scale if pair.old.role in ("input gradient", "output gradient") else 1
        digits = 3 + max(0, -math.floor(math.log10(abs(factor - 1) or 1)) - 1)
        yield f"the new run's is {factor:.{digits}g} times the old one's"


def _few(pairing: Pairing, difference: Difference) -> Iterator[str]:
    pair, measure = difference.pair, difference.measure
    if measure is None or not measure.allowed < measure.gap < math.inf or pair.old.role not in ("input", "output"):
        return
    ones, twos = pairing.old.numbers(pair.old), pairing.new.numbers(pair.new)
    limit = measure.allowed * rms(ones)
    apart = sum(abs(two - one) > limit for one, two in zip(ones, twos, strict=True))
    if 0 < apart <= _FEW_APART * len(ones):
        yield f"the gap lies in {apart} of {len(ones)} sampled elements"
        code = pairing.code_of(pair)
        if code != OUTSIDE and any("attention" in name for name in pairing.old.visits[code].operators):
            yield "attention kernels differ in what they give a row that is wholly masked; try a batch without padding"


def _only(what: str, ones: Iterable[str], twos: Iterable[str]) -> Iterator[str]:
    both = (list(ones), list(twos))
    for side, own, other in zip(_SIDES, both, map(set, both[::-1]), strict=True):
        if names := [name for name in own if name not in other]:
            yield f"only the {side} run {what} {listed(names)}"


def other_ties(pairing: Pairing, weight: str | None = None) -> Iterator[str]:
    both = (track.values.ties.items() for track in (pairing.old, pairing.new))
    tied = ([f"`{one}` to `{two}`" for one, two in ties if weight in (None, one, two)] for ties in both)
    return _only("ties", *tied)


def _other_settings(old: Visit, new: Visit, *, only_factors: bool = False) -> Iterator[str]:
    ones, twos = ({"eps" if "eps" in k.lower() else k: v for k, v in each.settings.items()} for each in (old, new))
    for name, one in ones.items():
        is_factor = name == "eps" or "scal" in name
        if twos.get(name, one) != one and (is_factor or not only_factors):
            yield f"`{name}` is {one} in the old run and {twos[name]} in the new"


def _hints(pairing: Pairing, visit: int, is_forward: bool) -> Iterator[str]:
    if visit not in pairing.visits:
        return
    other = pairing.visits[visit]
    old, new = pairing.old.visits[visit], pairing.new.visits[other]
    yield from _other_settings(old, new)
    if is_forward:
        yield from _only("passes it", *([f"`{name}`" for name in side] for side in pairing.unpaired[visit, "input"]))
        yield from _only("has it call", pairing.old.children(visit), pairing.new.children(other))
        yield from _only("has it compute", old.operators, new.operators)


def _outermost(track: Track, other: Track) -> list[str]:
    """The modules that the other run never calls, without those inside them."""
    known = {visit.module for visit in other.visits}
    alone = (visit for visit in track.visits if visit.module not in known)
    inner = (visit for visit in alone if visit.caller == OUTSIDE or track.visits[visit.caller].module in known)
    return list(dict.fromkeys(map(name_of, inner)))


def structure_notes(outcome: Outcome) -> Iterator[str]:
    pairing = outcome.pairing
    old, new = pairing.old, pairing.new
    for line in _only("calls", _outermost(old, new), _outermost(new, old)):
        yield f"{line}; such a module counts as a part of its caller"
    visits = [(old.visits[one], new.visits[two]) for one, two in pairing.visits.items()]
    replaced: dict[tuple[str, str], dict[str, None]] = {}
    settings: dict[str, dict[str, None]] = {}
    for one, two in visits:
        if one.kind != two.kind and one.module:
            replaced.setdefault((one.kind, two.kind), {})[one.module] = None
        for words in () if outcome.parting else _other_settings(one, two, only_factors=True):
            settings.setdefault(words, {})[name_of(one)] = None
    for (was, now), modules in replaced.items():
        yield f"{now} takes the place of {was} in {listed(modules)}"
    for words, modules in settings.items():
        yield f"{words}, in {listed(modules)}; with these inputs that does no more than rounding could"
    uneven = [key[1] for key, ones in old.calls.items() if len(new.calls.get(key, ones)) != len(ones)]
    if uneven:
        yield f"not compared, since one run calls them more often: {listed(dict.fromkeys(uneven))}"
    if any(new.passes.get(module, count) != count for module, count in old.passes.items()):
        yield f"the step has {old.passes.total()} outermost calls in the old run, and {new.passes.total()} in the new"
    weights = ([f"`{name}`" for name in (*track.held[OUTSIDE, "weight"], *track.values.ties)] for track in (old, new))
    yield from _only("has the weights", *weights)
    if outcome.harmless:
        others = f", as with {counted(len(outcome.harmless) - 1, 'other tensor')}" if outcome.harmless[1:] else ""
        yield f"{form_words(outcome, outcome.harmless[0])}; what is made of it agrees{others}"


def coverage_notes(outcome: Outcome) -> Iterator[str]:
    tracks = (outcome.pairing.old, outcome.pairing.new)
    if outcome.loss_scale != 1:
        yield f"the new run scales its loss by {outcome.loss_scale:g} beside the old, which is allowed for"
    for reason, count in outcome.passed_over.items():
        yield f"{counted(count, 'tensor')} not compared: {reason}"
    for side, track in zip(_SIDES, tracks, strict=True):
        if track.values.left_out:
            yield f"the {side} run had no room for {track.values.left_out:,} of its calls and tensors"
        if not any(sample.role.endswith("gradient") for sample in track.samples):
            yield f"the {side} run's step has no gradients"
        elif not track.held[OUTSIDE, "weight gradient"]:
            yield f"the {side} run's weights had no `grad` when its step ended"
