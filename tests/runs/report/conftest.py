import shutil

import pytest
from playwright.sync_api import sync_playwright

from jaxagents.runs.report.page import write_report
from tests.programs import require


@pytest.fixture(scope="module")
def browser():
    chromium = shutil.which("chromium")
    require("Chromium", problem="" if chromium else "chromium is not on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium)


@pytest.fixture
def page(browser):
    """A page that must log no error and ask for nothing but its own file."""
    page, trouble = browser.new_page(), []
    page.set_default_timeout(20_000)
    page.on("console", lambda message: trouble.append(message.text))
    page.on("pageerror", trouble.append)
    page.on("request", lambda sent: ".html" in sent.url or trouble.append(sent.url))
    yield page
    page.close()
    assert trouble == []


@pytest.fixture
def show(page, tmp_path):
    """Opens the report of all that the test has written."""

    def show():
        write_report([tmp_path], tmp_path / "report.html")
        page.goto((tmp_path / "report.html").as_uri())

    return show
