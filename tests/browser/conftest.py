from urllib.parse import urlsplit

import pytest
from helpers.browser import DESKTOP, chromium


@pytest.fixture(scope="session")
def browser():
    with chromium() as started:
        yield started


@pytest.fixture
def tab(browser):
    """A tab that fails its test if a script fails, or if a page asks for more than its own file or server."""
    context = browser.new_context(viewport=DESKTOP, locale="en-US", permissions=["clipboard-read", "clipboard-write"])
    page, problems = context.new_page(), []
    page.set_default_timeout(15_000)

    def note_console(message):
        # The browser also logs each refused request, which a page handles and some tests provoke.
        if message.type == "error" and not message.text.startswith("Failed to load resource"):
            problems.append(message.text)

    def note_request(request):
        is_own_file = request.url.startswith("file:") and request.is_navigation_request()
        if not is_own_file and urlsplit(request.url).hostname not in ("127.0.0.1", "localhost"):
            problems.append(f"requested {request.url}")

    page.on("pageerror", lambda error: problems.append(error.stack))
    page.on("console", note_console)
    page.on("request", note_request)
    yield page
    context.close()
    assert not problems
