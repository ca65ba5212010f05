import shutil
from urllib.parse import urlsplit

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.support.needs import need

expect.set_options(timeout=60_000)


@pytest.fixture(scope="module")
def browser():
    names = ["chromium", "chromium-browser", "google-chrome"]
    path = need(next(filter(None, map(shutil.which, names)), None), "Chromium")
    with sync_playwright() as playwright:
        quiet = ["--disable-background-networking", "--disable-component-update"]
        # One context for all, so that Streamlit's scripts are fetched and compiled once.
        launched = playwright.chromium.launch(executable_path=path, args=quiet)
        yield launched.new_context(timezone_id="Asia/Tokyo", viewport={"width": 1300, "height": 1000})


@pytest.fixture
def page(browser):
    opened, hosts, errors = browser.new_page(), set(), []
    opened.set_default_timeout(60_000)
    opened.on("request", lambda request: hosts.add(urlsplit(request.url).hostname))
    opened.on("pageerror", lambda error: errors.append(error.message))
    opened.on("dialog", lambda dialog: errors.append(dialog.message))
    yield opened
    expect(opened.get_by_test_id("stException")).to_have_count(0)
    opened.close()
    assert errors == []
    assert hosts <= {"127.0.0.1", None}  # No usage statistics, and nothing from other sites.
