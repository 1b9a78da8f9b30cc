"""Lists the rules for the outputs of a deterministic call, in the order in which they are tried.

Three checks do not compare one output with its expected value, so they have entry points of their own:
`random/rule.py` for random draws, `collective.py` for calls of several ranks, and `unchanged.py` for memory that
a call must not write.
"""

from msprobe_lite.compare.context import CheckContext
from msprobe_lite.compare.outputs import Output
from msprobe_lite.compare.rules.base import Rule
from msprobe_lite.compare.rules.exact import ExactRule, ScalarRule, UnsortedValuesRule
from msprobe_lite.compare.rules.factorization import FactorizationRule
from msprobe_lite.compare.rules.floating import BoundRule
from msprobe_lite.compare.rules.indices import TiedIndicesRule
from msprobe_lite.compare.rules.layout import EmptyTensorRule, LayoutRule
from msprobe_lite.compare.rules.quantized import QuantizedRule

RULES: tuple[Rule, ...] = (
    LayoutRule(),
    ScalarRule(),
    EmptyTensorRule(),
    # From here on, the output is a tensor with elements, and its shape and dtype are correct.
    FactorizationRule(),
    TiedIndicesRule(),
    UnsortedValuesRule(),
    QuantizedRule(),
    BoundRule(),
    ExactRule(),
)


def rule_for(context: CheckContext, output: Output) -> Rule:
    """Return the first rule that applies to the output. The last rule applies to any."""
    return next(rule for rule in RULES if rule.applies(context, output))
