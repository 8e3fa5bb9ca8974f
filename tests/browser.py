"""A page in real Chromium, for tests of the playground and the HTML reports."""

import shutil
from contextlib import contextmanager
from urllib.parse import urlsplit

import pytest

_PROGRAMS = ("chromium", "chromium-browser", "google-chrome")
_QUIET = [  # Chromium would otherwise call its makers at every start
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]
# The playground draws its seeds with this.
_SEEDED_RANDOM = "{ let x = 1; Math.random = () => (x = (x * 48271) % 2147483647) / 2147483647; }"


@contextmanager
def chromium():
    """Starting it takes a second, so several pages may share one."""
    api = pytest.importorskip("playwright.sync_api", reason="playwright is not installed")
    program = next(filter(None, map(shutil.which, _PROGRAMS)), None)
    if program is None:
        pytest.skip("there is no Chromium on PATH")
    with api.sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=program, args=_QUIET)
        try:
            yield browser
        finally:
            browser.close()


@contextmanager
def open_page(browser, url, *, expected_errors=(), **settings):
    """Fails on an error in the console, a dialog, or a request beyond the page's own origin or file.

    `expected_errors` are parts of console messages to allow. `settings` are those of playwright's
    `new_context`, such as `viewport` and `color_scheme`.
    """
    problems = []

    def is_foreign(address):
        own, other = urlsplit(url), urlsplit(address)
        return other.scheme not in ("data", "blob") and (
            own[:3] != other[:3] if own.scheme == "file" else own[:2] != other[:2]
        )

    def on_request(request):
        if is_foreign(request.url):
            problems.append(f"a request for {request.url}")

    def on_console(message):
        if message.type == "error" and not any(part in message.text for part in expected_errors):
            problems.append(f"in the console: {message.text}")

    def on_dialog(dialog):
        problems.append(f"a dialog: {dialog.message}")
        dialog.dismiss()

    with browser.new_context(**settings) as context:
        context.route(is_foreign, lambda route: route.abort())
        context.add_init_script(_SEEDED_RANDOM)
        page = context.new_page()
        page.on("request", on_request)
        page.on("console", on_console)
        page.on("dialog", on_dialog)
        page.on("pageerror", lambda error: problems.append(f"uncaught: {error}"))
        page.goto(url)
        yield page
        page.evaluate("0")  # lets the last events arrive
    assert not problems, problems


def is_in_view(page, selector):
    """Whether the last match can be seen: it is in the window, and not scrolled away or covered."""
    script = """element => {
        const { left, right, top, bottom } = [...element.getClientRects()].at(-1);
        const shows = (y) => element.contains(document.elementFromPoint((left + right) / 2, y));
        return shows(top + 2) && shows(bottom - 2);
    }"""
    return page.locator(selector).last.evaluate(script)
