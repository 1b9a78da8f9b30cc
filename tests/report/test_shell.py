"""What all pages share. `tests/browser` tries them in a browser."""

import json
import re

import pytest

from msprobe_lite.report.html.shell import ASSETS

STRING = r'"(?:[^"\\\n]|\\.)*"'
KINDS = sorted(each.name for each in ASSETS.iterdir() if each.is_dir() and each.name != "vendor")


def scripts_of(*folders):
    return "".join(path.read_text("utf-8") for folder in folders for path in (ASSETS / folder).glob("*.js"))


def pairs_in(function, scripts):
    """Return the keys and the strings of the tables that the scripts pass to a function."""
    tables = "".join(re.findall(rf"^{function}\(\{{\n(.*?)^\}}\);", scripts, re.DOTALL | re.MULTILINE))
    return [(key, json.loads(value)) for key, value in re.findall(rf"({STRING}|\w+):\s+({STRING})", tables)]


@pytest.mark.parametrize("kind", KINDS)
def test_every_text_has_a_chinese_translation_with_the_same_values(kind):
    scripts = scripts_of("shell", kind)
    chinese = {key if key.isidentifier() else json.loads(key): text for key, text in pairs_in("translations", scripts)}
    texts = {json.loads(each) for each in re.findall(rf"\bt\(\s*({STRING})", scripts)}
    texts |= {explanation for _, explanation in pairs_in("defineTerms", scripts)}
    assert len(texts) > 10 and not texts - chinese.keys()
    for english in texts:
        assert set(re.findall(r"\{\w+\}", english)) == set(re.findall(r"\{\w+\}", chinese[english])), english
