"""The dashboard in a browser."""

from contextlib import contextmanager

from playwright.sync_api import expect

from tests.support.programs import ANY_PORTS, running

PAGES = ("", "deployment", "incident", "request", "gpus", "sla", "runs", "setup")


@contextmanager
def up(folder, *more):
    with running(
        folder, "tailgauge", "up", "--data-dir", folder, *ANY_PORTS, "--dashboard-port=0", *more
    ) as program:
        yield program
    # A page turns any exception into words, so only the logs can show that there was one.
    assert "Traceback" not in (folder / "dashboard.log").read_text() + program.output


def follow(page, address):
    """As a link on the page does, without a reload."""
    page.evaluate(
        """address => {
          const link = Object.assign(document.createElement('a'), {href: './' + address});
          document.querySelector('.tg nav').append(link);
          link.click();
        }""",
        address,
    )


def title(page):
    return expect(page.get_by_role("heading", level=1))


def downloaded(page, button):
    with page.expect_download() as download:
        page.get_by_role("button", name=button, exact=True).click()
    return download.value.suggested_filename, download.value.path().read_bytes()


def charts(page):
    return page.get_by_test_id("stVegaLiteChart")
