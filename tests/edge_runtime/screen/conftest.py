import shutil
from contextlib import ExitStack

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.support.tiny_model import TIMEOUT_S

expect.set_options(timeout=1000 * TIMEOUT_S)


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium")):
        pytest.skip("needs chromium on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium)


@pytest.fixture
def create_page(browser):
    """Open a page with its own cookies. A script error or an external request fails the test."""
    errors, urls = [], []

    def create_page(width=1024, height=600, **options):
        viewport = {"width": width, "height": height}
        context = browser.new_context(viewport=viewport, has_touch=True, **options)
        stack.enter_context(context).set_default_timeout(1000 * TIMEOUT_S)
        page = context.new_page()
        page.on("pageerror", lambda error: errors.append(error))
        page.on("console", lambda line: "Security Policy" in line.text and errors.append(line))
        page.on("request", lambda request: urls.append(request.url.removeprefix("blob:")))
        return page

    with ExitStack() as stack:
        yield create_page
    assert not errors
    assert all(url.startswith("http://127.0.0.1:") for url in urls)


@pytest.fixture
def page(create_page):
    return create_page()
