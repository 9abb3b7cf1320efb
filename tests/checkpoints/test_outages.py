"""A trouble with the hub that may pass is waited out. Only a user's mistake is status 2."""

import pytest

from tests.checkpoints.mock_hub import NAME, NO_PAUSES, ftcoord_after, succeeded
from tests.support.cluster import Cluster, wait_for

LOGIN = b"<html><body>Please sign in</body></html>"
PAGES = [(200, LOGIN), (200, b"<p>acc\xe8s refus\xe9"), (200, b"{}"), (403, LOGIN), (404, LOGIN)]


def start_waiting(hub, said, *settings, **options):
    process = hub.start_fetch(*settings, **options)
    wait_for(lambda: "trying again in" in process.log or process.poll() is not None)
    assert process.poll() is None, process.log
    assert said in process.log
    return process


def recover(hub, process):
    hub.outage = hub.page = None
    assert "Traceback" not in succeeded(process)


@pytest.mark.parametrize(
    "pages", [PAGES[:1], pytest.param(PAGES[1:], marks=pytest.mark.slow)], ids=["login", "others"]
)
def test_a_proxys_page_is_as_if_the_hub_were_down(hub, llama, pages):
    hub.publish(llama)
    hub.page = pages[0]
    recover(hub, start_waiting(hub, "such as a proxy"))
    for hub.page in pages:
        assert f"such as a proxy), so the cached copy of {NAME} is used" in hub.fetch()


def test_a_command_gives_up_at_last_with_one_line_and_status_1(hub):
    hub.outage = 503
    process = hub.start_fetch(program=ftcoord_after(NO_PAUSES))
    assert process.wait() == 1
    *waits, last = process.log.splitlines()
    assert len(waits) == 8
    assert all("(status 503)" in line and "trying again in" in line for line in waits)
    assert last.startswith(f"ftcoord: error: {NAME} is not in the cache")


@pytest.mark.slow
def test_a_coordinator_waits_for_the_hub_and_its_status_says_so(hub, llama, tmp_path):
    hub.publish(llama)
    hub.outage = 503
    with Cluster(tmp_path / "cluster", NAME, workers=1, wait=False, env=hub.env) as cluster:
        for hub.outage in (503, 429, 0):
            said = f"(status {hub.outage})" if hub.outage else "disconnected"
            status = cluster.wait_until(lambda status, said=said: said in status.reason)
            assert "trying again in" in status.reason
        hub.outage = None
        cluster.wait_ready()


@pytest.mark.slow
@pytest.mark.parametrize("name", ["tokenizer.json", "model.safetensors"])
def test_an_outage_that_begins_between_two_files_is_waited_out(hub, llama, name):
    hub.publish(llama)
    hub.page, hub.troubled = PAGES[0], name
    recover(hub, start_waiting(hub, f"fetching {NAME} failed"))
    assert sorted(hub.downloads) == sorted(set(hub.downloads))


@pytest.mark.slow
def test_half_a_cached_copy_is_no_mistake_while_the_hub_is_down(hub, llama):
    revision = f"revision={hub.publish(llama)}"
    hub.fetch(revision)
    next(hub.cache.glob("*/snapshots/*/model.safetensors")).unlink()
    assert "has no model.safetensors" in hub.refused(revision, HF_HUB_OFFLINE="1")
    hub.outage = 503
    recover(hub, start_waiting(hub, "has no model.safetensors", revision))


@pytest.mark.slow
def test_a_refusal_or_a_malformed_address_is_not_waited_for(hub, llama):
    hub.publish(llama)
    assert "HF_ENDPOINT" in hub.refused(HF_ENDPOINT=f"127.0.0.1:{hub.server_port}")
    hub.outage = 403
    for hub.troubled in ("", "config.json"):
        assert f"the hub refused {NAME} with status 403" in hub.refused()
