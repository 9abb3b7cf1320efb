"""/metrics, read by Prometheus's own parser, and the logs agree with what clients saw."""

import json
import re
import signal
import socket
from collections import Counter
from pathlib import Path

import grpc
import httpx2 as httpx
import pytest
from prometheus_client.parser import text_string_to_metric_families

from ftcluster.network import Address
from ftcluster.security import bearer
from tests.support.checkpoints import tiny_checkpoint
from tests.support.cluster import PATIENCE_S, Cluster, request, wait_for

KEY, SPARE = "metrics-key", 'a "spare" \\ {x="1"}'


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    folder = tmp_path_factory.mktemp("metrics")
    model = tiny_checkpoint("gpt2", folder / "model")
    settings = {"api_keys": [KEY], "max_running": 2, "max_queued": 1, "speculation": False}
    settings |= {"failure_timeout_s": PATIENCE_S, "env": {"FT_LOG_FORMAT": "json"}}
    with Cluster(folder, model, workers=2, **settings) as cluster:
        cluster.start_worker(SPARE)
        yield cluster


def get(cluster, key=KEY):
    headers = {"authorization": f"Bearer {key}"}
    return httpx.get(f"{cluster.url}/metrics", headers=headers, trust_env=False)


def post(cluster, body, path="/v1/completions", key=KEY):
    headers = {"authorization": f"Bearer {key}"}
    return httpx.post(cluster.url + path, json=body, headers=headers, trust_env=False)


def scrape(cluster):
    """Each sample by its short name and its labels' values, in the order of the labels' names."""
    return Counter(
        {
            (s.name.removeprefix("ftcluster_"), *(v for _, v in sorted(s.labels.items()))): s.value
            for family in text_string_to_metric_families(get(cluster).text)
            for s in family.samples
        }
    )


def test_metrics_need_the_key(cluster):
    assert get(cluster, "wrong").status_code == 401


def test_requests_tokens_and_latencies_are_counted(cluster):
    cluster.wait_clean()
    before, prompt = scrape(cluster), list(range(40))
    cluster.generate(prompt, max_new_tokens=5)
    cluster.generate(prompt, max_new_tokens=3, n=2)  # two full blocks of it are cached

    grown = scrape(cluster) - before
    assert grown["requests_total", "finished"] == 2
    assert grown["prompt_tokens_total",] == 80
    assert grown["cached_tokens_total",] == 32
    assert grown["generated_tokens_total",] == 11
    assert grown["first_token_seconds_count",] == grown["request_seconds_bucket", "+Inf"] == 2
    assert grown["next_token_seconds_count",] == 1
    assert 0 < grown["first_token_seconds_sum",] < grown["request_seconds_sum",]

    stages = [(str(worker.stage), worker.name) for worker in cluster.stages()]
    wait_for(lambda: all((scrape(cluster) - before)["worker_stops_total", *s] >= 3 for s in stages))
    grown = scrape(cluster) - before
    for stage in stages:
        assert grown["worker_computed_tokens_total", *stage] >= 44
        assert grown["worker_busy_seconds_total", *stage] > 0
    assert grown["worker_hop_seconds_count", *stages[0]] >= 8
    assert grown["worker_hop_seconds_sum", *stages[0]] > 0


def test_a_request_leaves_one_json_record_with_its_id_and_none_of_its_text(cluster):
    cluster.generate("0123456789!", max_new_tokens=4, request_id="order-17")

    logs = "".join(daemon.log for daemon in (cluster.coordinator, *cluster.workers.values()))
    records = [json.loads(line) for line in logs.splitlines()]
    (record,) = (record for record in records if record.get("request_id") == "order-17")
    assert re.fullmatch(r"finished after [\d.]+ s: 11 tokens in, 4 out", record["message"])
    assert {record["program"] for record in records} == {"ftcoord", "ftworker"}
    assert "0123456789!" not in logs
    assert KEY not in logs


def test_every_refusal_is_counted_and_logged_without_the_clients_text(cluster):
    private, logged, before = "private-words", len(cluster.coordinator.log), scrape(cluster)
    post(cluster, {"prompt": private}, key=private)
    post(cluster, {"prompt": private, "top_p": 2})
    post(cluster, {"prompt": private, f"{private} {private}": 2})
    post(cluster, {"prompt": private, "model": private})
    post(cluster, {}, f"/{private}")
    with socket.create_connection(Address.parse(cluster.settings["http"])) as sock:
        sock.sendall(f"{private}\r\n\r\n".encode())
        assert sock.recv(12) == b"HTTP/1.1 400"
    generate = "/ftcluster.v1.Inference/Generate"
    for method, data, key in [
        (generate, b"", private),
        (generate, request(private, top_logprobs=999).SerializeToString(), KEY),
        (generate, private.encode(), KEY),
        (generate, bytes(17 << 20), KEY),
        (f"/{private}/{private}", b"", KEY),
    ]:
        with pytest.raises(grpc.RpcError):
            cluster.channel.unary_unary(method)(data, metadata=bearer(key))

    expected = {"unauthenticated": 2, "invalid": 5, "not_found": 1, "no_route": 2, "too_large": 1}
    wait_for(lambda: (scrape(cluster) - before)["refusals_total", "too_large"])
    grown = scrape(cluster) - before
    assert {key[1]: n for key, n in grown.items() if key[0] == "refusals_total"} == expected
    assert not grown["requests_total", "refused"]
    log = cluster.coordinator.log[logged:]
    assert Counter(re.findall(r"refused .* from 127.0.0.1 \((\w+)\)", log)) == expected
    assert "refused /v1/completions from 127.0.0.1 (invalid): top_p" in log
    assert private not in log


def test_with_no_pipeline_a_client_is_told_when_to_come_back(cluster, tmp_path):
    with Cluster(tmp_path, cluster.settings["model"], wait=False) as empty:
        empty.wait_until(lambda status: status.layers)
        answer = post(empty, {"prompt": [1]})
        assert (answer.status_code, answer.headers["retry-after"]) == (503, "5")
        assert scrape(empty)["refusals_total", "unavailable"] == 1


def test_a_full_cluster_shows_its_queue_its_refusals_and_its_cancels(cluster):
    before, last = scrape(cluster), cluster.workers[cluster.stages()[-1].name]
    last.send_signal(signal.SIGSTOP)  # so that nothing ends by itself
    streams = []
    for count in (1, 2):
        streams.append(cluster.stream([1, 2, count], max_new_tokens=2000))
        cluster.wait_until(lambda status: status.running == len(streams))
    streams.append(cluster.stream([3], max_new_tokens=2000))
    cluster.wait_until(lambda status: status.queued == 1)

    with pytest.raises(grpc.RpcError):
        cluster.generate([4], max_new_tokens=1)
    over_http = post(cluster, {"prompt": [4]})
    full = scrape(cluster)
    for stream in reversed(streams):
        stream.cancel()
    last.send_signal(signal.SIGCONT)
    cluster.wait_clean()

    assert (full["running_sequences",], full["queued_requests",]) == (2, 1)
    assert 2 <= full["kv_used_blocks",] < full["kv_capacity_blocks",]
    grown = scrape(cluster) - before
    assert (grown["requests_total", "refused"], grown["requests_total", "cancelled"]) == (2, 3)
    assert grown["refusals_total", "queue"] == 2
    assert (over_http.status_code, over_http.headers["retry-after"]) == (429, "1")
    assert grown["request_seconds_count",] == 0


def test_a_failover_moves_the_stage_label_to_the_spare(cluster):
    cluster.wait_until(lambda status: len(status.workers) == 3)
    before, lost = scrape(cluster), cluster.stages()[1]
    assert (before["workers", "serving"], before["workers", "spare"]) == (2, 1)
    assert ("worker_layers", "", SPARE) in before

    cluster.workers[lost.name].end()
    cluster.wait_until(lambda status: status.failovers and status.ready)

    after = scrape(cluster)
    assert (after["ready",], after["failovers_total",], after["workers", "spare"]) == (1, 1, 0)
    layers = {key[2]: value for key, value in after.items() if key[0] == "worker_layers"}
    assert lost.name not in layers
    assert sum(layers.values()) == 4
    assert any(("worker_layers", stage, SPARE) in after for stage in "01")
    members = {key[1:] for key in after if key[0] == "worker_replica_info"}
    assert members == {("0", str(worker.stage), worker.name) for worker in cluster.stages()}
    assert after["replica_ready", "0"] == 1
    assert after["replica_kv_capacity_blocks", "0"] == after["kv_capacity_blocks",] > 0


def test_the_manual_lists_exactly_the_metrics_that_exist(cluster):
    manual = (Path(__file__).parents[2] / "docs/monitoring.md").read_text()
    rows = re.findall(r"^\| (.*) \| (counter|gauge|histogram|summary) \|", manual, re.MULTILINE)
    listed = {(name, kind) for names, kind in rows for name in re.findall(r"`(\w+)", names)}
    assert listed == set(re.findall(r"# TYPE ftcluster_(\w+) (\w+)", get(cluster).text))
