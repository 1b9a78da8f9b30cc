"""Starts Chromium, and checks a page's accessibility. `make test-browser` installs what this needs."""

import contextlib
import shutil
import sys
from pathlib import Path

from playwright.sync_api import sync_playwright

AXE = Path(sys.prefix, "browser", "node_modules", "axe-core", "axe.min.js")
PHONE, DESKTOP = {"width": 390, "height": 844}, {"width": 1280, "height": 860}
_FLAGS = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]
_RULES = ["wcag2a", "wcag2aa", "wcag21a", "wcag21aa", "wcag22aa"]


@contextlib.contextmanager
def chromium():
    executable = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=executable, args=_FLAGS)


def accessibility_violations(tab):
    """Return a line for each element that breaks a rule of WCAG 2.2 AA, according to axe-core."""
    if not tab.evaluate("'axe' in window"):
        tab.evaluate(AXE.read_text("utf-8"))
    options = {"runOnly": _RULES, "resultTypes": ["violations"]}
    violations = tab.evaluate("async (options) => (await axe.run(options)).violations", options)
    return [f"{each['id']}: {node['html']}: {node['failureSummary']}" for each in violations for node in each["nodes"]]


def scrolls_sideways(tab):
    return tab.evaluate("document.documentElement.scrollWidth > innerWidth")
