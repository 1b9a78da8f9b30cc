"""Tests that no code outside operators/ tests an operator's name. It must ask the operator's spec."""

import ast
import re

import pytest
from helpers.files import ROOT

PACKAGE = ROOT / "msprobe_lite"
# upstream/ reads another tool's names, and testing/ simulates kernels by name.
EXEMPT = ("operators", "upstream", "testing")
NAME_PARSERS = "msprobe_lite.operators.names"
# The ways in which the package gets at an operator or its name.
NAME_SOURCE = re.compile(
    r"(.*\.)?_?(op|func|overload|operator|(spec|kernel|_schema)\.(short_)?name)(\.(namespace|overloadpacket|__name__))*"
)
FULL_NAME = re.compile(r"(aten|npu|c10d|fsdp)(::|\.)\w+(\.\w+)?")
CONSTANT = re.compile(r"(.*\.)?_?[A-Z][A-Z_0-9]+")
PATTERN_METHODS = ("match", "fullmatch", "search")


def is_name(node, variables):
    """Return whether the expression is an operator's name, or is made from one."""
    match node:
        case ast.Call(func=ast.Name(id="str"), args=[inner]) | ast.Subscript(value=inner) | ast.NamedExpr(value=inner):
            return is_name(inner, variables)
        case ast.Call(func=ast.Attribute(value=inner)):
            return is_name(inner, variables)
        case ast.Name() | ast.Attribute():
            return (text := ast.unparse(node)) in variables or bool(NAME_SOURCE.fullmatch(text))
    return False


def is_literal(node):
    """Return whether the expression spells out a name, several names, or an operator."""
    match node:
        case ast.Constant(value=str(text)):
            return bool(text)
        case ast.Tuple(elts=items) | ast.List(elts=items) | ast.Set(elts=items):
            return any(map(is_literal, items))
    return isinstance(node, ast.Attribute) and "aten" in ast.unparse(node).split(".")


def is_full_name(node):
    """Return whether the expression is a string that starts with an operator's full name."""
    return isinstance(node, ast.Constant) and isinstance(node.value, str) and bool(FULL_NAME.match(node.value.strip()))


def is_table(node):
    return isinstance(node, ast.Dict) or bool(CONSTANT.fullmatch(ast.unparse(node)))


def is_name_test(node, variables):
    match node:
        case ast.ImportFrom(module=module, names=names):
            return NAME_PARSERS in (module, *(f"{module}.{alias.name}" for alias in names))
        case ast.Tuple(elts=items) | ast.List(elts=items) | ast.Set(elts=items) | ast.Dict(keys=items):
            return any(map(is_full_name, items))
        case ast.Assign(value=value) | ast.Attribute(value=value, attr="split"):
            return is_full_name(value)
        case ast.Compare(left=left, ops=[operator], comparators=[right]):
            if is_name(left, variables):
                return is_literal(right) or (isinstance(operator, ast.In | ast.NotIn) and is_table(right))
            is_search = isinstance(operator, ast.In | ast.NotIn)
            return is_name(right, variables) and (is_search or is_literal(left))
        case ast.Call(func=ast.Attribute(value=value, attr="startswith" | "endswith")):
            return is_name(value, variables)
        case ast.Call(func=ast.Attribute(value=value, attr=method), args=args):
            looks_up = method in PATTERN_METHODS or (method == "get" and is_table(value))
            return looks_up and any(is_name(argument, variables) for argument in args)
        case ast.Subscript(value=table, slice=key):
            return is_table(table) and is_name(key, variables)
        case ast.Match(subject=subject):
            return is_name(subject, variables)
    return False


def name_variables(function):
    """Return the local variables to which the function assigns an operator's name."""
    variables = set()
    for node in ast.walk(function):
        if isinstance(node, ast.Assign | ast.NamedExpr):
            target = node.targets[0] if isinstance(node, ast.Assign) else node.target
            both_tuples = isinstance(target, ast.Tuple) and isinstance(node.value, ast.Tuple)
            pairs = zip(target.elts, node.value.elts, strict=False) if both_tuples else [(target, node.value)]
            variables |= {ast.unparse(variable) for variable, value in pairs if is_name(value, variables)}
    return variables


def name_tests_in(source):
    """Return the numbers of the lines that test an operator's name."""
    module = ast.parse(source)
    scopes = [(module, set())]
    scopes += [(node, name_variables(node)) for node in ast.walk(module) if isinstance(node, ast.FunctionDef)]
    return sorted(
        {node.lineno for scope, variables in scopes for node in ast.walk(scope) if is_name_test(node, variables)}
    )


def test_no_code_outside_operators_tests_a_name():
    paths = [path for path in PACKAGE.rglob("*.py") if path.relative_to(PACKAGE).parts[0] not in EXEMPT]
    assert len(paths) > 100
    places = [f"{path.relative_to(ROOT)}:{line}" for path in paths for line in name_tests_in(path.read_text("utf-8"))]
    assert not places, "\n".join(["add a field to OpSpec in place of each of these tests:", *places])


@pytest.mark.parametrize(
    "source",
    [
        "from msprobe_lite.operators.names import bare_name",
        "from msprobe_lite.operators import names",
        "'attention' in replay.call.op",
        "any(word in kernel.name for word in WORDS)",
        "call.op.startswith(PREFIX)",
        "str(op).split('.')[1] == 'mm'",
        "spec.short_name in ('mm', 'bmm')",
        "replay.spec.name in _PRODUCTS",
        "_RULES.get(self._spec.name)",
        "RULES[call.op]",
        "op is torch.ops.aten.mm.default",
        "op.namespace != 'aten'",
        "_SWAPPED.match(self._kernel.name)",
        "DROPOUTS = ['npu::_npu_dropout']",
        "known = set('aten::mm aten::bmm'.split())",
        "def check(call):\n    name, size = call.op.lower(), 1\n    return name.endswith('_backward')",
        "match call.op:\n    case 'mm':\n        pass",
    ],
)
def test_each_kind_of_name_test_is_found(source):
    assert len(name_tests_in(source)) == 1


@pytest.mark.parametrize(
    "source",
    [
        "replay.spec.has(OpFlag.ATTENTION)",
        "last.name == spec.name",
        "counts[call.op] += 1",
        "result.op == GRADIENT_CHECK",
        "message = f'{call.op} is wrong; name it as in npu::npu_swiglu'",
        "path.name.startswith('.')",
    ],
)
def test_other_uses_of_a_name_are_allowed(source):
    assert name_tests_in(source) == []
