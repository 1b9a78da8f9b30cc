"""Rewrites the tables of docs/operators.md from the registry. `make docs` runs it."""

import inspect
import sys
from collections import defaultdict
from pathlib import Path

from msprobe_lite import bench_functions
from msprobe_lite.bench_functions.registry import REFERENCES

PAGE = Path(__file__).parents[1] / "docs" / "operators.md"
MARK = "<!-- `make docs` writes the rest of this page from the references' docstrings. -->\n"


def first_line(thing):
    if not (text := inspect.getdoc(thing)):
        raise ValueError(f"{thing.__name__} needs a docstring that says what it covers")
    return text.splitlines()[0]


def tables():
    families = defaultdict(lambda: defaultdict(list))
    for name, reference in REFERENCES.items():
        function = getattr(reference.function, "func", reference.function)  # out of its `partial`
        if function.__module__.startswith(f"{bench_functions.__name__}."):  # and so no user's
            families[function.__module__][function].append(f"`{name}`")
    for module, functions in sorted(families.items()):
        yield f"\n### {module.rpartition('.')[2].replace('_', ' ').capitalize()}\n\n{first_line(sys.modules[module])}\n"
        yield "\n| Operator | What is covered |\n|---|---|\n"
        for function, names in functions.items():
            yield f"| {', '.join(sorted(names))} | {first_line(function)} |\n"


def current_page():
    return PAGE.read_text(encoding="utf-8").partition(MARK)[0] + MARK + "".join(tables())


if __name__ == "__main__":
    PAGE.write_text(current_page(), encoding="utf-8")
