"""The dashboard at moments that a real cluster cannot be made to hold, in both browsers."""

import re

import pytest
from playwright.sync_api import expect

from tests.monitoring.browsers import (
    BROWSERS,
    LAPTOP,
    PHONE,
    ask,
    button,
    configure,
    launched,
    pasted,
    send,
    tab,
)
from tests.monitoring.scripted_coordinator import (
    HANG_UP,
    TOKENS_PER_S,
    ScriptedCoordinator,
    end,
    refusal,
    text,
    worker,
)

pytestmark = pytest.mark.slow

TOO_LONG = refusal(400, "This model's maximum context length is 1000", "context_length_exceeded")


@pytest.fixture(scope="module")
def browsers():
    with launched() as browsers:
        yield browsers


@pytest.fixture
def server():
    with ScriptedCoordinator() as server:
        yield server


@pytest.fixture(params=BROWSERS)
def page(request, browsers, server):
    with tab(browsers[request.param], server.url) as page:
        page.goto(server.url)
        expect(page.locator("#health")).to_have_text("Ready")
        yield page


def last_messages(server):
    return [message["content"] for message in server.requests[-1]["messages"]]


def test_sending_never_stops_an_answer_and_stop_always_does(page, server):
    field = page.get_by_label("Message")
    server.say(text("one"))
    field.fill("first")
    button(page, "Send").dblclick(delay=60)
    expect(page.locator(".text")).to_have_text("one")
    field.fill("second")
    for keys in ("Enter", "Control+Enter"):
        field.press(keys)
    button(page, "Send").click(force=True)
    server.say(text(" two"))
    expect(page.locator(".text")).to_have_text("one two")
    expect(field).to_have_value("second")

    field.fill("")
    configure(page, limit=-1)
    button(page, "Stop").dblclick()
    expect(page.locator(".outcome")).to_have_text("Stopped.")
    assert len(server.requests) == 1

    configure(page, limit="")
    turn = send(page, "before any token")
    page.keyboard.press("Escape")
    expect(turn.locator(".outcome")).to_have_text("Stopped.")


def test_a_long_answer_stays_in_view_until_one_scrolls_up(page, server):
    log = page.locator("#log")
    lines = iter(range(10_000))

    def grow():
        numbers = [next(lines) for _ in range(40)]
        server.say(text("".join(f"line {number}\n\n" for number in numbers)))
        latest = page.get_by_text(f"line {numbers[-1]}", exact=True)
        expect(latest).to_be_attached()
        return latest

    send(page, "Go on and on")
    server.status = {"reason": "a banner takes room too", "join_command": "ftworker"}
    expect(page.locator("#join")).to_be_visible()
    for screen in (PHONE, LAPTOP):
        page.set_viewport_size(screen)
        for part in (grow(), page.get_by_label("Message"), button(page, "Stop")):
            expect(part).to_be_in_viewport(ratio=0.9)
        assert page.evaluate("document.documentElement.scrollWidth") <= screen["width"]

    def by_wheel():
        log.hover()
        page.mouse.wheel(0, -60)

    def by_keyboard():
        page.get_by_label("Message").press("Shift+Tab")
        expect(log).to_be_focused()
        page.keyboard.press("PageUp")

    def by_dragging():
        log.dispatch_event("pointerdown")
        log.evaluate("log => log.scrollTop -= 30")

    for scroll_up in (by_wheel, by_keyboard, by_dragging):
        scroll_up()
        expect(button(page, "Jump to the latest")).to_be_visible()
        expect(grow()).not_to_be_in_viewport()
        button(page, "Jump to the latest").click()
        expect(grow()).to_be_in_viewport()


def test_each_way_to_fail_gets_a_sentence_and_a_failed_turn_is_forgotten(page, server):
    crash = {"error": {"message": "this request keeps crashing a worker"}}
    configure(page, limit=3)
    for script, words in [
        ([refusal(429, "the queue is full")], "too many requests waiting. Try again"),
        ([refusal(503, "no worker has joined")], "cannot answer now: no worker has joined."),
        ([refusal(400, "temperature is wrong")], "refused this message: temperature is wrong."),
        ([(502, "<html>Bad gateway</html>")], "something on the way answered with status 502."),
        (end(), "The model gave an empty answer."),
        ([text("a"), HANG_UP], "The connection was lost, so the answer is incomplete."),
        ([text("b"), crash, HANG_UP], "is incomplete: this request keeps crashing a worker."),
        ([text("c"), *end("length", 3)], "cut off at the limit of 3 tokens"),
        ([text("d"), *end("length", 2)], "cut off at the end of the model's context."),
    ]:
        server.say(*script)
        expect(ask(page, "q").locator(".outcome")).to_contain_text(words)

    server.say(text("e"), *end())
    button(page, "Retry").click()
    expect(page.locator(".turn").last.locator(".text")).to_have_text("e")
    expect(page.locator(".turn").last.locator(".outcome")).to_be_hidden()
    assert "".join(last_messages(server)) == "qaqbqcq"


def test_a_full_context_drops_old_turns_but_a_message_too_long_drops_none(page, server):
    configure(page, system="S")
    for message in "abcd":
        server.say(text(message.upper()), *end())
        ask(page, message)
    server.say(*[TOO_LONG] * 4)
    expect(ask(page, "huge").locator(".outcome")).to_contain_text("context of 1,000 tokens")
    expect(page.get_by_label("Message")).to_have_value("huge")

    server.say(TOO_LONG, text("E"), *end(total_tokens=900))
    expect(ask(page, "e").locator(".dropped")).to_contain_text("oldest 2 turns were dropped")
    assert "".join(last_messages(server)) == "ScCdDe"
    server.say(text("F"), *end())
    expect(ask(page, "f").locator(".dropped")).to_contain_text("oldest turn was dropped")
    assert "".join(last_messages(server)) == "SdDeEf"


def test_markdown_is_drawn_and_markup_stays_text(page, server):
    markup = "<img src=x onerror=alert(1)> [link](javascript:alert(1))"
    code = "if a:\n    b = '**<b>**'"
    reply = (
        f"## Title\n**bold `x`** *it* 2*3*4 a * b {markup}\n\n3. three\n- dot\n\n"
        f"| h | i |\n|---|---|\n| 1 | 2 |\n```py\n{code}\n```\nend"
    )
    server.say(text(markup, "reasoning_content"), *map(text, reply), *end())
    turn = ask(page, markup)

    drawn = {
        ".question": [markup],
        ".reasoning": [markup],
        ".text h3": ["Title"],
        ".text p": [f"bold x it 2*3*4 a * b {markup}", "end"],
        "strong code": ["x"],
        "em": ["it"],
        ".text li": ["three", "dot"],
        "td": ["1", "2"],
        "pre": [code],
        "img, a, b": [],
    }
    assert {part: turn.locator(part).all_text_contents() for part in drawn} == drawn
    turn.locator(".code button").click()
    assert pasted(page) == code
    turn.locator(".copy").click()
    assert pasted(page) == reply


def plotted(page):
    """The plot's separate lines, each as its heights in tokens a second."""
    top = float(page.locator("#scale").text_content())
    lines = page.locator("#line").get_attribute("d").split("M")[1:]
    return [[round(top * (1 - float(y) / 100)) for y in re.findall(r" ([\d.]+)", s)] for s in lines]


def test_an_outage_is_a_gap_and_late_figures_are_marked_stale(browsers, server):
    """Both browsers at once, since it is mostly waiting."""
    with (
        ScriptedCoordinator() as other,
        tab(browsers["chromium"], server.url) as chromium,
        tab(browsers["firefox"], other.url) as firefox,
    ):
        pages = {chromium: server, firefox: other}

        def change(health, **fields):
            for each in pages.values():
                vars(each).update(fields)
            for page in pages:
                expect(page.locator("#health")).to_have_text(health)

        def expect_lines(count):
            for page in pages:
                pattern = re.compile(f"^(M[^M]+){{{count - 1}}}M[^M]+L[^M]+$")
                expect(page.locator("#line")).to_have_attribute("d", pattern)

        for page, each in pages.items():
            page.goto(each.url)
            expect(page.locator(".share")).to_have_text("50%")
        serving = server.status

        change("Unreachable", reachable=False)
        for page in pages:
            expect(page.locator("#reason")).to_contain_text("The figures are stale")
            expect(page.locator("#cluster")).to_have_class("stale")
        change("Ready", reachable=True)
        expect_lines(2)
        change("Not ready", status=serving | {"ready": False})
        change("Ready", status=serving)
        expect_lines(3)

        change("Slow", delay_s=3.2)
        for page in pages:
            expect(page.locator("#cluster")).to_have_class("stale")
        change("Ready", delay_s=0)
        expect_lines(4)
        for page in pages:
            expect(page.locator("#rate")).to_have_text(str(TOKENS_PER_S))
            expect(page.locator("#cluster")).not_to_have_class("stale")
            assert {rate for line in plotted(page) for rate in line} == {TOKENS_PER_S}


def test_replicas_and_quarantine_show_and_a_coordinator_may_know_of_neither(page, server):
    ready = {"ready": True, "running": 3, "kv_blocks_used": 1, "kv_blocks_total": 4}
    server.status = {
        "ready": True,
        "replicas": [ready, {"index": 2}],
        "workers": [
            worker("a", stage=0, replica=0),
            worker("b", stage=0, replica=2, state="WORKER_STATE_LOADING"),
            worker("c", quarantine_s=41.5),
        ],
    }
    titles = [re.compile("Replica 0.*3 running.*25%"), re.compile("Replica 2.*not ready")]
    expect(page.locator(".title")).to_have_text(titles)
    expect(page.locator(".replica").last.locator(".name")).to_have_text(["b"])
    expect(page.locator(".quarantine:visible")).to_have_text(["quarantined for 42 s"])

    # A failover between two polls is an outage only if no replica served right through it.
    server.status = server.status | {"failovers": 1}
    expect(page.locator("#failovers")).to_have_text("1")
    page.evaluate("document.querySelector('#outages').removeAttribute('d')")  # until it is redrawn
    expect(page.locator("#outages")).to_have_attribute("d", "")
    server.status = server.status | {"failovers": 2, "replicas": [ready | {"epoch": 7}]}
    expect(page.locator("#outage-key")).to_be_visible()

    server.unknown_fields = ("replicas", "join_command", "replica", "quarantine_s")
    server.status = {"reason": "loading", "workers": [worker("old", stage=0), worker("spare")]}
    expect(page.locator(".name")).to_have_text(["old"])
    expect(page.locator(".title:visible, .quarantine:visible, #join:visible")).to_have_count(0)


def test_a_jump_to_the_latest_outlasts_a_scroll_that_is_still_gliding(page, server):
    log = page.locator("#log")
    send(page, "Go on and on")
    server.say(text("".join(f"line {number}\n\n" for number in range(200))))
    expect(page.get_by_text("line 199", exact=True)).to_be_in_viewport()
    log.evaluate(
        """log => log.addEventListener("keydown", () => {
          const jump = () => document.querySelector("#latest").click();
          log.addEventListener("scroll", () => (window.jumped = !jump()), { once: true });
        })"""
    )
    log.press("PageUp")
    page.wait_for_function("() => window.jumped")
    page.wait_for_timeout(500)  # longer than a glide, whose end not every browser reports
    server.say(text("the end"))
    expect(page.get_by_text("the end", exact=True)).to_be_in_viewport()
