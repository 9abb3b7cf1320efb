"""The dashboard of a real cluster, in Chromium and in Firefox."""

import re
import signal
from contextlib import ExitStack

import pytest
from playwright.sync_api import expect

import ftclient
from tests.monitoring.browsers import BROWSERS, ask, button, configure, launched, pasted, send, tab
from tests.support.cluster import Cluster

pytestmark = pytest.mark.slow

MODEL, KEY = "HuggingFaceTB/SmolLM2-135M-Instruct", "dashboard-key"
SPARE = "<img src=x onerror=alert(1)>&amp;"
CONTEXT = 4096


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dashboard")
    with Cluster(folder, MODEL, workers=2, api_keys=[KEY], max_context=CONTEXT) as cluster:
        cluster.start_worker(SPARE)
        yield cluster


@pytest.fixture(scope="module")
def browsers():
    with launched() as browsers:
        yield browsers


@pytest.fixture(params=BROWSERS)
def locked(request, browsers, cluster):
    with tab(browsers[request.param], cluster.url, KEY) as page:
        yield page


@pytest.fixture
def page(locked, cluster):
    return log_in(locked, cluster)


@pytest.fixture
def pages(browsers, cluster):
    """One in each browser, to watch what the cluster can go through only once."""
    with ExitStack() as stack:
        tabs = [stack.enter_context(tab(each, cluster.url, KEY)) for each in browsers.values()]
        yield [log_in(page, cluster) for page in tabs]


def log_in(page, cluster):
    page.goto(cluster.url)
    enter_key(page, KEY)
    expect(page.locator("#health")).to_have_text("Ready")
    return page


def enter_key(page, key):
    page.get_by_label("API key").fill(key)
    button(page, "Open").click()


def expect_health(pages, health):
    for page in pages:
        expect(page.locator("#health")).to_have_text(health)


def test_it_shows_nothing_of_the_cluster_until_the_key_is_right(locked, cluster):
    assert locked.goto(cluster.url).status == 401
    enter_key(locked, "wrong")
    expect(locked.get_by_text("That key was refused.")).to_be_visible()
    assert "SmolLM2" not in locked.content()

    enter_key(locked, f" {KEY} ")
    expect(locked.locator("h1")).to_have_text(MODEL)
    locked.reload()
    expect(locked.locator("h1")).to_have_text(MODEL)


def test_a_conversation_goes_on_over_a_reload_until_one_starts_anew(page, cluster):
    def expected(*texts):
        roles = ("user", "assistant", "user")
        chat = [{"role": role, "content": text} for role, text in zip(roles, texts, strict=False)]
        with ftclient.Client(cluster.address, api_key=KEY) as client:
            return client.generate(chat, temperature=0, max_new_tokens=10).outputs[0].text

    def answer(message):
        return ask(page, message).locator(".text").text_content()

    opening, question = "My name is Zork.", "What is my name?"
    configure(page, temperature=0, limit=10)
    first = answer(opening)
    page.reload()
    assert answer(question) == expected(opening, first, question).strip()

    button(page, "New chat").click()
    expect(page.get_by_label("Message")).to_be_focused()
    assert answer(question) == expected(question).strip() != expected(opening, first, question)
    expect(page.locator(".turn")).to_have_count(1)


def test_markup_from_the_model_stays_text(page, cluster):
    prompt = "<b>one</b>\n<b>two</b>\n<b>three</b>\n"
    expected = cluster.generate(prompt, max_new_tokens=12).text
    assert "<b>" in expected

    configure(page, mode="text", temperature=0, limit=12)
    turn = ask(page, prompt)

    expect(turn.locator(".outcome")).to_contain_text("cut off at the limit of 12 tokens")
    assert turn.locator(".text").text_content() == expected
    expect(turn.locator("b")).to_have_count(0)


def test_a_chat_can_be_refused_or_stopped(page, cluster):
    refused = ask(page, "long " * CONTEXT).locator(".outcome")
    expect(refused).to_contain_text("does not fit the model's context of 4,096 tokens")

    before = cluster.status().tokens_generated
    configure(page, mode="text", temperature=0, limit=4000)
    turn = send(page, "1, 2, 3, 4, 5, 6, 7, 8,")
    expect(turn.locator(".text")).not_to_be_empty()
    button(page, "Stop").click()
    expect(turn.locator(".outcome")).to_have_text("Stopped.")
    assert cluster.wait_clean().tokens_generated - before < 4000


def test_it_shows_a_failover_as_it_happens_and_names_stay_text(pages, cluster):
    kept, lost = cluster.stages()
    spare, dash = cluster.workers[SPARE], "\N{EN DASH}"
    stream = cluster.stream("Once upon a time", max_new_tokens=4000)
    for page in pages:
        expect(page.locator(".stage .name")).to_have_text([kept.name, lost.name])
        expect(page.locator(".range")).to_have_text(
            [f"layers 0{dash}{kept.layer_count - 1}", f"layers {kept.layer_count}{dash}29"]
        )
        expect(page.locator("#spares b")).to_have_text([SPARE])
        expect(page.locator("#rate")).to_have_text(re.compile("[1-9]"))
        expect(page.locator(".share").first).to_have_text(re.compile("[1-9]"))

    spare.send_signal(signal.SIGSTOP)  # holds the failover open for the pages to see
    cluster.workers[lost.name].end()
    expect_health(pages, "Not ready")
    spare.send_signal(signal.SIGCONT)

    expect_health(pages, "Ready")
    for page in pages:
        names = page.locator(".stage .name")
        expect(names).to_have_count(2)
        assert set(names.all_text_contents()) == {kept.name, SPARE}
        expect(page.locator("#failovers")).not_to_have_text("0")
        expect(page.locator("#reserve")).to_be_hidden()
        expect(page.locator("#events")).to_contain_text(f"lost {lost.name}")
        expect(page.locator("#events")).to_contain_text(SPARE)
        expect(page.locator("img")).to_have_count(0)
        expect(page.locator("#outages")).to_have_attribute("d", re.compile("M"))
    stream.cancel()


def test_it_outlives_the_coordinator_says_how_workers_join_and_shows_replicas(pages, cluster):
    for daemon in (cluster.coordinator, *cluster.workers.values()):
        daemon.end()
    expect_health(pages, "Unreachable")
    cluster.settings |= {"stages": 1, "replicas": 2}
    cluster.start_coordinator()
    expect_health(pages, "Not ready")

    for page in pages:
        expect(page.locator("#reason")).to_have_text(re.compile("0 of 2 workers are here$"))
        expect(page.locator("#join")).to_be_in_viewport(ratio=1)
        page.locator("#join button").click()
        assert pasted(page) == f"FT_COORDINATOR={cluster.settings['cluster_listen']} ftworker"
    for name in ("w0", "w1"):
        cluster.start_worker(name)
    expect_health(pages, "Ready")
    for page in pages:
        expect(page.locator("#join")).to_be_hidden()
        titles = [re.compile(f"Replica {index}.*0 running") for index in (0, 1)]
        expect(page.locator(".title")).to_have_text(titles)
        for replica, worker in zip(page.locator(".replica").all(), cluster.stages(), strict=True):
            expect(replica.locator(".name")).to_have_text([worker.name])
