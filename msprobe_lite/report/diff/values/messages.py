"""Describes in words what the comparison of one step has found."""

import math
from collections.abc import Iterable, Iterator

from msprobe_lite.records.module_values import OUTSIDE, ErrorSource, ModuleCall, Sample
from msprobe_lite.report.diff.values.distance import distance_between, factor_between, rms, transposed_sample
from msprobe_lite.report.diff.values.divergence import Difference, NotCompared, StepComparison
from msprobe_lite.report.diff.values.matching import Matching, Pair, StepIndex, owner_of
from msprobe_lite.util.text import pluralize

_MAX_LISTED = 5
# A difference in at most this fraction of the sampled elements is said to be in few of them.
_FEW_ELEMENTS = 0.25
_RUN_NAMES = ("old", "new")
_NOT_COMPARED = {
    NotCompared.NOT_SAMPLED: "they are empty, or of a kind that is not sampled",
    NotCompared.SHARDED_DIFFERENTLY: "the runs shard them differently",
    NotCompared.ROUTED_DIFFERENTLY: "rounding changed a selection, such as a router's, so their modules got other rows",
    NotCompared.FORWARD_NOT_COMPARED: "they are gradients of tensors that were not compared, or differ in form",
    NotCompared.PASSES_DIFFER: "they are gradients that add up a different number of passes in each run",
    NotCompared.BATCH_SPLIT_DIFFERENTLY: "the runs divide the batch differently, so their activations are other rows",
}


def short_list(names: Iterable[str]) -> str:
    """Join the first few names, and count the rest."""
    every = list(names)
    return ", ".join(every[:_MAX_LISTED]) + (f" and {len(every) - _MAX_LISTED:,} more" if every[_MAX_LISTED:] else "")


def percent(fraction: float) -> str:
    """Format a fraction as a percentage, or in scientific notation if it is tiny."""
    if fraction >= 0.1:
        return f"{100 * fraction:.0f}%"
    return f"{100 * fraction:.2g}%" if fraction >= 1e-4 else f"{fraction:.1e}"


def tensors_of(matching: Matching, pair: Pair) -> str:
    """Return a phrase such as "the outputs of layers.0"."""
    return f"the {pair.role}s of {_short_name(matching.old.calls[pair.call])}"


def difference_lines(comparison: StepComparison, difference: Difference) -> list[str]:
    """Describe the first difference: a phrase that says where it is, then the evidence, the likely cause and hints."""
    matching, pair = comparison.matching, difference.pair
    where, cause = _place_and_cause(matching, pair)
    lines = [where, _evidence(matching, difference), *_pattern(comparison, pair), *_few_elements(matching, difference)]
    if later := comparison.consequence:
        effect = f"{tensors_of(matching, later.pair)} then differ: {_evidence(matching, later)}"
        lines.append(f"that may be only another form of the same data, but {effect}")
        return [*lines, *_hints(matching, matching.producer_of(later.pair), is_forward=True)]
    is_weight = pair.role.startswith("weight")
    ties = list(tie_lines(matching, pair.old.label)) if is_weight else []
    lines.append("; ".join(ties) or cause)
    if others := comparison.later_differences:
        total = comparison.compared[pair.role] + len(others) + 1
        names = short_list(f"`{other.pair.old.label}`" for other in others)
        lines.append(f"{len(others):,} more of the {total:,} {pair.role}s differ too: {names}")
    if not is_weight:
        lines += _hints(matching, matching.producer_of(pair), is_forward=not pair.old.is_gradient)
    earlier = [each for each in comparison.unresolved if each.pair.old_position < pair.old_position]
    return lines + [f"before that, {_located_evidence(matching, each)}" for each in earlier[-3:]]


def draw_lines(matching: Matching, draw: ErrorSource, pair: Pair) -> list[str]:
    """Describe a random operator that has made the pair differ, and say how to avoid it."""
    return [
        f"{_full_name(matching, draw.call)} draws different random numbers in each run ({draw.name})",
        f"the runs agree up to the {pair.role}s of {_full_name(matching, pair.call)}, and so do all their weights",
        "two devices draw differently from one seed; set dropout to 0 or call model.eval(), and run both again",
    ]


def tie_lines(matching: Matching, weight: str) -> Iterator[str]:
    """Yield a line for each run that ties this weight to another one, if the other run does not."""
    both = (run.values.tied_weights.items() for run in (matching.old, matching.new))
    return _only_in_one_run("ties", *([f"`{a}` to `{b}`" for a, b in ties if weight in (a, b)] for ties in both))


def structure_notes(comparison: StepComparison) -> Iterator[str]:
    """Yield notes on how the two models differ in their modules, settings, calls and weights."""
    matching = comparison.matching
    old, new = matching.old, matching.new
    for line in _only_in_one_run("calls", _unmatched_modules(old, new), _unmatched_modules(new, old)):
        yield f"{line}; such a module counts as a part of its caller"
    # The values of both are ordered sets of modules.
    replaced: dict[tuple[str, str], dict[str, None]] = {}
    settings: dict[str, dict[str, None]] = {}
    for old_call, new_call in map(matching.both_calls, matching.calls):
        if old_call.class_name != new_call.class_name and old_call.module:
            replaced.setdefault((old_call.class_name, new_call.class_name), {})[old_call.module] = None
        for line in () if comparison.first_difference else _setting_lines(old_call, new_call, only_factors=True):
            settings.setdefault(line, {})[_short_name(old_call)] = None
    for (old_class, new_class), modules in replaced.items():
        yield f"{new_class} replaces {old_class} in {short_list(modules)}"
    for line, modules in settings.items():
        effect = "" if comparison.drifted else "; with these inputs, its effect is within rounding error"
        yield f"{line}, in {short_list(modules)}{effect}"
    if uneven := [key[1] for key, calls in old.calls_of.items() if len(new.calls_of.get(key, calls)) != len(calls)]:
        yield f"not compared, since one run calls them more often: {short_list(dict.fromkeys(uneven))}"
    if matching.passes_differ:
        yield f"the step has {old.passes.total()} outermost calls in the old run, and {new.passes.total()} in the new"
    weights = ([f"`{name}`" for name in (*run.weights, *run.values.tied_weights)] for run in (old, new))
    yield from _only_in_one_run("has the weights", *weights)
    if harmless := comparison.harmless:
        others = f", as with {pluralize(len(harmless) - 1, 'other tensor')}" if harmless[1:] else ""
        yield f"{_located_evidence(matching, harmless[0])}; what is computed from it agrees{others}"


def coverage_notes(comparison: StepComparison) -> Iterator[str]:
    """Yield notes on what was left out of the comparison, or corrected before it."""
    if comparison.loss_scale != 1:
        yield f"the new run scales its loss by {comparison.loss_scale:g} relative to the old; that was divided out"
    for reason, count in comparison.not_compared.items():
        yield f"{pluralize(count, 'tensor')} not compared: {_NOT_COMPARED[reason]}"
    runs = (comparison.matching.old, comparison.matching.new)
    have_gradients = [any(sample.is_gradient for sample in run.samples) for run in runs]
    for name, run, has_gradients in zip(_RUN_NAMES, runs, have_gradients, strict=True):
        if run.values.left_out:
            yield f"the {name} run had no room for {run.values.left_out:,} of its calls and tensors"
        if any(have_gradients) and not has_gradients:
            yield f"the {name} run's step has no gradients"
        elif has_gradients and not run.weight_gradients:
            yield f"the {name} run's weights had no `grad` when its step ended"


def _short_name(call: ModuleCall) -> str:
    return call.module or call.class_name


def _full_name(matching: Matching, call: int) -> str:
    """Return a name such as "layers.0.mlp (Mlp, call 2 of 2, pass 3)"."""
    if call == OUTSIDE:
        return "the code outside the modules"
    old = matching.old.calls[call]
    details = [old.class_name]
    if matching.is_replaced(call):
        details = [f"{old.class_name} in the old run, {matching.both_calls(call)[1].class_name} in the new"]
    pass_number = matching.old.pass_of[call]
    if len(calls := matching.old.calls_of[pass_number, old.module]) > 1:
        details.append(f"call {calls.index(call) + 1} of {len(calls)}")
    if pass_number > 1:
        details.append(f"pass {pass_number}")
    return f"{old.module or 'the model'} ({', '.join(details)})"


def _place_and_cause(matching: Matching, pair: Pair) -> tuple[str, str]:
    """Return a phrase for where the runs first differ, and a line on where to look for the cause."""
    if lone := matching.lone_producer(pair):
        cause = (
            "its inputs agree, so the cause is in it, or in what the other run has in its place, such as compiled code"
        )
        return f"the outputs of {lone.module} ({lone.class_name}), which only one run calls", cause
    path, module = matching.old.calls[pair.call].module, _full_name(matching, pair.call)
    if pair.role.startswith("weight") and owner_of(pair.old.label) != path:
        module = owner_of(pair.old.label)
    producer, is_outermost = matching.producer_of(pair), matching.is_outermost(pair)
    code = _full_name(matching, producer)
    code = code if producer == OUTSIDE else f"the code of {code} itself"
    is_data = is_outermost and path == matching.old.calls[0].module
    return {
        "weight": (f"the weights of {module}", "give both runs the same checkpoint, and check how it is converted"),
        "input": (
            f"the inputs of {module}" if is_outermost else f"{code}, at the inputs of {module}",
            "give both runs the same data; two devices draw different random numbers from one seed"
            if is_data
            else f"everything before agrees, so the cause is in {code}",
        ),
        "output": (f"the outputs of {module}", "its inputs and weights agree, so the cause is in its own code"),
        "input gradient": (
            f"the gradients that {module} passes back",
            "the forward pass and the gradients that reach it agree, so the cause is in its own backward",
        ),
        "output gradient": (
            f"{code}, at the gradients of the outputs of {module}",
            "the forward pass agrees, so look at the loss, its labels and its scale"
            if is_outermost
            else "the forward pass agrees, so the cause is in that code's backward",
        ),
        "weight gradient": (
            f"the gradients of the weights of {module}",
            "all before it agrees, so look at its backward, and at what adds up, averages or clips gradients",
        ),
    }[pair.role]


def _dtype_and_shape(sample: Sample) -> str:
    return f"{sample.dtype} {list(sample.shape)}"


def _evidence(matching: Matching, difference: Difference) -> str:
    """Say which tensor differs, and by how much."""
    pair, measurement = difference.pair, difference.measurement
    old_form, new_form = _dtype_and_shape(pair.old), _dtype_and_shape(pair.new)
    tensor = f"the gradient of `{pair.old.label}`" if pair.old.is_gradient else f"`{pair.old.label}`"
    if pair.old.shape != pair.new.shape or (measurement is None and pair.old.dtype != pair.new.dtype):
        return f"{tensor} is {old_form} in the old run and {new_form} in the new"
    tensor += f" ({old_form})" if old_form == new_form else f" ({pair.old.dtype} and {new_form})"
    old, new = matching.numbers(pair)
    if measurement is None:
        if differing := sum(a != b for a, b in zip(old, new, strict=True)):
            return f"{tensor} differs in {differing} of {pluralize(len(old), 'sampled element')}"
        return f"{tensor} sums to {pair.old.total:,} in the old run and {pair.new.total:,} in the new"
    if math.isinf(measurement.error):
        counts = [sum(not math.isfinite(number) for number in numbers) for numbers in (old, new)]
        return f"{tensor} has NaN or inf in {counts[0]} sampled elements of the old run, and {counts[1]} of the new"
    error = percent(measurement.error)
    if measurement.error <= measurement.tolerance:
        return f"{tensor} differs by {error}, all in one direction, which rounding does not do"
    return f"{tensor} differs by {error}, and rounding explains at most {percent(measurement.tolerance)}"


def _located_evidence(matching: Matching, difference: Difference) -> str:
    pair = difference.pair
    where = "" if pair.role == "weight" else f"in {_short_name(matching.old.calls[pair.call])}, "
    return where + _evidence(matching, difference)


def _pattern(comparison: StepComparison, pair: Pair) -> Iterator[str]:
    """Yield a line if one tensor is the transpose of the other, all zeros, or a multiple of the other."""
    if pair.old.numel != pair.new.numel or not pair.is_floating:
        return
    (old, new), shape = comparison.matching.numbers(pair), pair.old.shape
    if len(shape) == 2 and shape[::-1] == pair.new.shape:
        if shape[0] != shape[1]:
            yield "one has the shape of the other's transpose"
            return
        distance = distance_between(transposed_sample(old, shape[0]), new)
        if distance.error < 0.02 * distance.scale:
            yield "one is the transpose of the other"
            return
    if not (rms(old) and rms(new)):
        yield f"its sample is all zeros in the {'new' if rms(old) else 'old'} run"
    elif factor := factor_between(old, new) if pair.old.numel > 1 else new[0] / old[0]:
        factor /= comparison.loss_scale if pair.role in ("input gradient", "output gradient") else 1
        digits = 3 + max(0, -math.floor(math.log10(abs(factor - 1) or 1)) - 1)
        yield f"the new run's is {factor:.{digits}g} times the old one's"


def _few_elements(matching: Matching, difference: Difference) -> Iterator[str]:
    """Yield a line if only a few elements of an activation differ, and a hint if a softmax went into it."""
    pair, measurement = difference.pair, difference.measurement
    if measurement is None or pair.role not in ("input", "output"):
        return
    if not measurement.tolerance < measurement.error < math.inf:
        return
    old, new = matching.numbers(pair)
    limit = measurement.tolerance * rms(old)
    differing = sum(abs(b - a) > limit for a, b in zip(old, new, strict=True))
    if 0 < differing <= _FEW_ELEMENTS * len(old):
        yield f"the difference is in {differing} of {len(old)} sampled elements"
        producer = matching.producer_of(pair)
        softmax_calls = {source.call for source in matching.old.values.error_sources if source.effect == "sharpens"}
        if producer != OUTSIDE and producer in softmax_calls:
            yield "attention and softmax kernels treat a fully masked row differently; try a batch without padding"


def _hints(matching: Matching, call: int, is_forward: bool) -> Iterator[str]:
    """Yield how the call differs between the runs in its settings, arguments, submodules and operators."""
    if call not in matching.calls:
        return
    old, new = matching.both_calls(call)
    yield from _setting_lines(old, new)
    if is_forward:
        arguments = ([f"`{name}`" for name in names] for names in matching.unpaired[call, "input"])
        yield from _only_in_one_run("passes it", *arguments)
        children = matching.old.children(call), matching.new.children(matching.calls[call])
        yield from _only_in_one_run("makes it call", *children)
        yield from _only_in_one_run("makes it compute", old.operators, new.operators)


def _setting_lines(old: ModuleCall, new: ModuleCall, *, only_factors: bool = False) -> Iterator[str]:
    """Yield a line for each setting that differs, or only for epsilons and scales. Any name for an epsilon matches."""
    old_settings, new_settings = (
        {"eps" if "eps" in name.lower() else name: value for name, value in call.settings.items()}
        for call in (old, new)
    )
    for name, value in old_settings.items():
        is_factor = name == "eps" or "scal" in name
        if new_settings.get(name, value) != value and (is_factor or not only_factors):
            yield f"`{name}` is {value} in the old run and {new_settings[name]} in the new"


def _only_in_one_run(verb: str, old: Iterable[str], new: Iterable[str]) -> Iterator[str]:
    both = (list(old), list(new))
    for run, own, other in zip(_RUN_NAMES, both, map(set, both[::-1]), strict=True):
        if names := [name for name in own if name not in other]:
            yield f"only the {run} run {verb} {short_list(names)}"


def _unmatched_modules(run: StepIndex, other: StepIndex) -> list[str]:
    """Return the modules that the other run never calls, without those inside them."""
    known = {call.module for call in other.calls}
    unmatched = (call for call in run.calls if call.module not in known)
    outermost = (call for call in unmatched if call.caller == OUTSIDE or run.calls[call.caller].module in known)
    return list(dict.fromkeys(map(_short_name, outermost)))
