"""Headless Chromium and Firefox, and what a user does on the dashboard."""

import shutil
from contextlib import contextmanager

from playwright.sync_api import expect, sync_playwright

from tests.support.cluster import PATIENCE_S

BROWSERS = ["chromium", "firefox"]
LAPTOP, PHONE = {"width": 1280, "height": 800}, {"width": 375, "height": 667}


@contextmanager
def launched():
    """Both browsers, by name. They are the system's own, not Playwright's builds."""
    chromium, firefox = shutil.which("chromium"), shutil.which("firefox-esr")
    assert chromium and firefox, "these tests need: apt-get install chromium firefox-esr"
    expect.set_options(timeout=1000 * PATIENCE_S)
    with sync_playwright() as playwright:
        yield {
            "chromium": playwright.chromium.launch(
                executable_path=chromium, args=["--no-proxy-server"]
            ),
            "firefox": playwright.firefox.launch(
                executable_path=firefox,
                channel="moz-firefox",
                firefox_user_prefs={"network.proxy.type": 0},
            ),
        }


@contextmanager
def tab(browser, origin, secret="no secret"):
    """Whatever a test does in it, the page must not fail or reach for another host."""
    page, faults, urls = browser.new_page(viewport=LAPTOP), [], []
    page.on("pageerror", lambda error: faults.append(error))
    page.on("console", lambda message: "Policy" in message.text and faults.append(message.text))
    page.on("request", lambda request: urls.append(request.url))
    try:
        yield page
    finally:
        page.close()
    assert not faults
    assert all(url.startswith((f"{origin}/", "data:")) and secret not in url for url in urls)


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def configure(page, **settings):
    button(page, "Settings").click()
    for name, value in settings.items():
        if name == "mode":
            page.locator("#mode").select_option(value)
        else:
            page.locator(f"#{name}").fill(str(value))
    button(page, "Settings").click()


def send(page, message):
    page.get_by_label("Message").fill(message)
    page.get_by_label("Message").press("Enter")
    return page.locator(".turn").last


def ask(page, message):
    """The turn, once its answer has ended."""
    turn = send(page, message)
    expect(turn.locator(".retry")).to_be_visible()
    return turn


def pasted(page):
    """What the clipboard holds."""
    page.get_by_label("Message").fill("")
    page.get_by_label("Message").press("Control+v")
    expect(page.get_by_label("Message")).not_to_have_value("")
    return page.get_by_label("Message").input_value()
