"""Opening our pages in a real Chromium."""

import os
import shutil
from contextlib import contextmanager
from pathlib import Path

import pytest

# Without these, Chromium itself calls its maker's servers.
FLAGS = [
    *("--disable-gpu", "--disable-quic", "--no-first-run"),
    *("--disable-background-networking", "--disable-component-update", "--disable-sync"),
]


@contextmanager
def chromium():
    path = shutil.which("chromium") or shutil.which("chromium-browser")
    if path is None:
        (pytest.fail if os.environ.get("REQUIRE_CHROMIUM") else pytest.skip)("needs chromium on PATH")
    with pytest.importorskip("playwright.sync_api").sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=FLAGS)


@contextmanager
def opened(browser, file, width=1200, **options):
    """The page, from disk. The test fails if the page logs anything, throws, or makes any request."""
    url, problems = Path(file).absolute().as_uri(), []
    with browser.new_context(viewport={"width": width, "height": 800}, offline=True, **options) as context:
        page = context.new_page()
        page.on("console", lambda message: problems.append(message.text))
        page.on("pageerror", lambda error: problems.append(error))
        page.on("request", lambda request: request.url == url or problems.append(request.url))
        page.goto(url)
        yield page
    assert not problems


def texts(page, selector):
    """Of the elements that can be seen."""
    return [text.strip() for text in page.locator(f"{selector} >> visible=true").all_inner_texts()]


def is_wider_than_the_window(page):
    return page.evaluate("document.documentElement.scrollWidth > innerWidth")
