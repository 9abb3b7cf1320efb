"""The dashboard of a real cluster, in headless Chromium."""

import shutil
import signal

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.support.cluster import PATIENCE_S, Cluster

pytestmark = pytest.mark.slow

MODEL, KEY = "HuggingFaceTB/SmolLM2-135M-Instruct", "dashboard-key"
SPARE = "<img src=x onerror=alert(1)>&amp;"


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dashboard")
    with Cluster(folder, MODEL, workers=2, api_keys=[KEY]) as cluster:
        cluster.start_worker(SPARE)
        yield cluster


@pytest.fixture(scope="module")
def browser():
    chromium = shutil.which("chromium")
    assert chromium, "these tests need Chromium: apt-get install chromium"
    expect.set_options(timeout=1000 * PATIENCE_S)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=["--no-proxy-server"])


@pytest.fixture
def locked(browser, cluster):
    """A fresh tab. Whatever a test does in it, it must not fail or reach for another host."""
    page, faults, urls = browser.new_page(), [], []
    page.on("pageerror", lambda error: faults.append(error))
    page.on("console", lambda message: "Policy" in message.text and faults.append(message.text))
    page.on("request", lambda request: urls.append(request.url))
    yield page
    page.close()
    assert not faults
    assert all(url.startswith(f"{cluster.url}/") and KEY not in url for url in urls)


@pytest.fixture
def page(locked, cluster):
    locked.goto(cluster.url)
    enter_key(locked, KEY)
    expect(locked.locator("#health")).to_have_text("Ready")
    return locked


def enter_key(page, key):
    page.get_by_label("API key").fill(key)
    page.get_by_role("button", name="Open").click()


def ask(page, prompt, mode, limit):
    page.get_by_label("Try a prompt").fill(prompt)
    page.get_by_label("Mode").select_option(mode)
    page.get_by_label("Up to").fill(str(limit))
    page.get_by_role("button", name="Generate").click()


def test_it_shows_nothing_of_the_cluster_until_the_key_is_right(locked, cluster):
    assert locked.goto(cluster.url).status == 401
    enter_key(locked, "wrong")
    expect(locked.get_by_text("That key was refused.")).to_be_visible()
    assert "SmolLM2" not in locked.content()

    enter_key(locked, f" {KEY} ")
    expect(locked.locator("h1")).to_have_text(MODEL)
    locked.reload()
    expect(locked.locator("h1")).to_have_text(MODEL)


def test_markup_from_the_model_stays_text(page, cluster):
    prompt = "<b>one</b>\n<b>two</b>\n<b>three</b>\n"
    expected = cluster.generate(prompt, max_new_tokens=12).text
    assert "<b>" in expected

    page.route("**/v1/completions", greedy)
    ask(page, prompt, "text", 12)

    expect(page.locator("#outcome")).to_contain_text("12 tokens")
    assert page.locator("#answer").text_content() == expected
    expect(page.locator("#answer b")).to_have_count(0)


def greedy(route):
    route.continue_(post_data=route.request.post_data_json | {"temperature": 0})


def test_a_chat_can_be_refused_or_stopped(page, cluster):
    ask(page, "Hello", "chat", 10**6)
    expect(page.locator("#outcome")).to_contain_text("maximum context length")

    page.route("**/v1/chat/completions", greedy)
    ask(page, "Count from 1 to 1000, with commas.", "chat", 4000)
    expect(page.locator("#answer")).not_to_be_empty()
    page.get_by_role("button", name="Stop").click()
    expect(page.locator("#outcome")).to_have_text("Stopped.")
    cluster.wait_clean()


def test_it_shows_a_failover_as_it_happens_and_names_stay_text(page, cluster):
    kept, lost = cluster.stages()
    names, spare = page.locator(".stage .name"), cluster.workers[SPARE]
    expect(names).to_have_text([kept.name, lost.name])
    expect(page.locator(".range")).to_have_text(
        [f"layers 0\N{EN DASH}{kept.layer_count - 1}", f"layers {kept.layer_count}\N{EN DASH}29"]
    )
    expect(page.locator("#spares b")).to_have_text([SPARE])
    stream = cluster.stream("Once upon a time", max_new_tokens=4000)
    expect(page.locator("#rate")).not_to_have_text("0")
    expect(page.locator(".share").first).not_to_have_text("0%")

    spare.send_signal(signal.SIGSTOP)  # holds the failover open for the page to see
    cluster.workers[lost.name].end()
    expect(page.locator("#health")).to_have_text("Not ready")
    spare.send_signal(signal.SIGCONT)

    expect(page.locator("#health")).to_have_text("Ready")
    expect(names).to_have_count(2)
    assert set(names.all_text_contents()) == {kept.name, SPARE}
    expect(page.locator("#failovers")).not_to_have_text("0")
    expect(page.locator("#reserve")).to_be_hidden()
    expect(page.locator("#events")).to_contain_text(f"lost {lost.name}")
    expect(page.locator("#events")).to_contain_text(SPARE)
    expect(page.locator("img")).to_have_count(0)
    assert page.locator("#outages").get_attribute("d")
    stream.cancel()


def test_it_outlives_the_coordinator(page, cluster):
    cluster.coordinator.end()
    expect(page.locator("#health")).to_have_text("Unreachable")
    cluster.start_coordinator()
    expect(page.locator("#health")).to_have_text("Ready")
