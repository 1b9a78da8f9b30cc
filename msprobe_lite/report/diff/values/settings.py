"""Compares the settings of two runs, and tells which of them make the runs differ whatever their numbers show."""

from collections.abc import Iterable

from msprobe_lite.records.trace import ALTERNATIVES
from msprobe_lite.report.diff.values.result import SettingDifference

# These are in the formula of an update. Others, such as `fused`, only choose its kernels.
_UPDATE_RULE = frozenset(
    {"betas", "eps", "weight_decay", "momentum", "dampening", "nesterov", "amsgrad", "maximize", "alpha", "rho"}
    | {"centered", "lr_decay", "momentum_decay", "decoupled_weight_decay"}
)
_NARROW_DTYPES = frozenset({"bfloat16", "float16"})


def merged_settings(parts: Iterable[dict[str, str]]) -> dict[str, str]:
    """Return the settings of several ranks, each with all the values that it has on any of them."""
    values: dict[str, set[str]] = {}
    for settings in parts:
        for name, value in settings.items():
            values.setdefault(name, set()).update(value.split(ALTERNATIVES))
    return {name: ALTERNATIVES.join(sorted(each)) for name, each in values.items()}


def differing_settings(old: dict[str, str], new: dict[str, str]) -> list[SettingDifference]:
    """Return the settings that differ, the optimizer's first. There are none if a run has recorded none."""
    names = sorted(old | new, key=lambda name: "optimizer" not in name) if old and new else []
    return [SettingDifference(name, old.get(name), new.get(name)) for name in names if old.get(name) != new.get(name)]


def changed_update_rule(old: dict[str, str], new: dict[str, str]) -> SettingDifference | None:
    """Return the first setting with which the two optimizers compute different updates."""
    for difference in differing_settings(old, new):
        optimizer, _, key = difference.name.partition(".")
        has_no_effect = key == "decoupled_weight_decay" and old.get(f"{optimizer}.weight_decay") == "0"
        if optimizer.startswith("optimizer") and key in _UPDATE_RULE and None not in difference and not has_no_effect:
            return difference
    return None


def narrow_updates(old: dict[str, str], new: dict[str, str]) -> SettingDifference | None:
    """Return the dtypes of the updated weights, if only one run keeps them in 16 bits and so loses small updates."""
    for difference in differing_settings(old, new):
        are_wide = {_NARROW_DTYPES.isdisjoint(each.split(ALTERNATIVES)) for each in difference[1:] if each}
        if difference.name.startswith("dtype that optimizer") and len(are_wide) > 1:
            return difference
    return None
