"""Rewrites the tables of docs/operators.md from the references' docstrings. `make docs` runs it."""

import inspect
import sys
from collections import defaultdict
from pathlib import Path

from msprobe_lite.operators.registry import built_in_references, defined_specs

PAGE = Path(__file__).parents[1] / "docs" / "operators.md"
MARK = "<!-- `make docs` writes the rest of this page from the references' docstrings. -->\n"


def summary(documented):
    """Return the first line of a module's or function's docstring."""
    if not (text := inspect.getdoc(documented)):
        raise ValueError(f"{documented.__name__} needs a docstring that says what it covers")
    return text.splitlines()[0]


def tables(references, confirmed):
    """Yield the text of one table for each module, with one row for each function in the order of its source.

    `confirmed` has, by an operator's name, the vendor's test that its reference agrees with.
    """
    modules = defaultdict(lambda: defaultdict(list))
    for name, reference in references.items():
        modules[reference.module][reference.plain_function].append(name)
    for module, functions in sorted(modules.items()):
        yield f"\n### {module.rpartition('.')[2].replace('_', ' ').capitalize()}\n\n{summary(sys.modules[module])}\n"
        yield "\n| Operator | What the reference does | Confirmed against |\n|---|---|---|\n"
        for function in sorted(functions, key=lambda function: function.__code__.co_firstlineno):
            names = sorted(functions[function])
            sources = {name: confirmed[name] for name in names if confirmed.get(name)}
            # A test of one operator says nothing about another that shares its row.
            notes = [source if len(names) == 1 else f"`{name}`: {source}" for name, source in sources.items()]
            yield f"| {', '.join(f'`{name}`' for name in names)} | {summary(function)} | {'; '.join(notes)} |\n"


def current_page():
    """Return what the page should contain."""
    confirmed = {name: spec.confirmed for name, spec in defined_specs().items()}
    prose = PAGE.read_text(encoding="utf-8").partition(MARK)[0]
    return prose + MARK + "".join(tables(built_in_references(), confirmed))


if __name__ == "__main__":
    PAGE.write_text(current_page(), encoding="utf-8")
