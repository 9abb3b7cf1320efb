"""Prometheus metrics. Nothing runs per token, only when a request ends and on a scrape."""

from collections.abc import Iterator
from typing import get_args

import prometheus_client as prometheus
from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    Metric,
    SummaryMetricFamily,
)
from prometheus_client.registry import Collector
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from ftcluster.v1.admin_pb2 import WorkerState, WorkerStatus
from ftcoord.api.statuses import REFUSAL_REASONS
from ftcoord.service import Outcome, RequestRecord, Service

_Gauge = GaugeMetricFamily
_Counter = CounterMetricFamily
_Table = list[tuple[type[_Gauge | _Counter], str, str, str]]  # kind, name, status field, help

_CLUSTER: _Table = [
    (_Gauge, "ready", "ready", "1 while a whole pipeline stands."),
    (_Gauge, "running_sequences", "running", "Sequences in the batch."),
    (_Gauge, "queued_requests", "queued", "Requests that wait for a place in the batch."),
    (_Gauge, "kv_used_blocks", "kv_blocks_used", "KV blocks that sequences hold."),
    (_Gauge, "kv_capacity_blocks", "kv_blocks_total", "KV blocks in all."),
    (_Gauge, "kv_full_blocks", "kv_blocks_full", "KV blocks that a new plan could keep."),
    (_Gauge, "kv_mirrored_blocks", "kv_blocks_mirrored", "Those that would outlive any worker."),
    (_Counter, "recomputed_tokens", "tokens_recomputed", "Positions that were computed again."),
    (_Counter, "generated_tokens", "tokens_generated", "Output tokens."),
    (_Counter, "failovers", "failovers", "Pipelines lost to a failure."),
]

_REPLICA: _Table = [
    (_Gauge, "ready", "ready", "1 while it serves."),
    (_Gauge, "running_sequences", "running", "Sequences in its batch."),
    (_Gauge, "kv_used_blocks", "kv_blocks_used", "KV blocks that its sequences hold."),
    (_Gauge, "kv_capacity_blocks", "kv_blocks_total", "Its KV blocks in all."),
]

_WORKER: _Table = [
    (_Gauge, "layers", "layer_count", "Layers in its stage."),
    (_Gauge, "live_sequences", "live_sequences", "Sequences that it has not released."),
    (_Gauge, "memory_bytes", "memory_bytes", "Memory that it offers."),
    (_Gauge, "weight_bytes", "weight_bytes", "The most that its weights take."),
    (_Gauge, "kv_bytes", "kv_bytes", "Memory for its KV cache, when full."),
    (_Gauge, "mirror_bytes", "mirror_bytes", "Host memory for copies of others' KV blocks."),
    (_Gauge, "quarantine_seconds", "quarantine_s", "How much longer it is only a last resort."),
    (_Counter, "busy_seconds", "busy_s", "Time spent computing. Its rate is the busy share."),
    (_Counter, "computed_tokens", "tokens_computed", "Positions that its layers ran."),
    (_Counter, "stops", "stops_received", "Sequences for which it received a Stop."),
    (_Counter, "skipped_rows", "rows_skipped", "Queued rows that a Stop made it drop."),
    (_Counter, "draft_tokens", "draft_tokens", "Draft tokens that it checked."),
    (_Counter, "accepted_draft_tokens", "draft_tokens_accepted", "Those that were right."),
    (_Counter, "received_weight_bytes", "weight_bytes_received", "Weights streamed to it."),
    (_Counter, "received_kv_bytes", "kv_bytes_received", "KV blocks copied to it."),
]

_SECONDS = [round(m * 10.0**e, 4) for e in range(-3, 3) for m in (1, 1.5, 2.5, 4, 6.5)]


def routes(service: Service) -> list[Route]:
    prometheus.disable_created_metrics()  # type: ignore[no-untyped-call]
    registry = prometheus.CollectorRegistry()
    registry.register(_StatusCollector(service))
    registry.register(_ClientsCollector(service))
    prometheus.ProcessCollector(registry=registry)
    service.observers.append(_RequestMetrics(registry).observe)

    async def scrape(_: Request) -> Response:
        text = prometheus.generate_latest(registry)
        return Response(text, media_type="text/plain; version=0.0.4")

    return [Route("/metrics", scrape)]


class _RequestMetrics:
    def __init__(self, registry: prometheus.CollectorRegistry) -> None:
        def counter(name: str, text: str, *labels: str) -> prometheus.Counter:
            return prometheus.Counter(f"ftcluster_{name}", text, labels, registry=registry)

        def seconds(name: str, text: str) -> prometheus.Histogram:
            name = f"ftcluster_{name}_seconds"
            return prometheus.Histogram(name, text, buckets=_SECONDS, registry=registry)

        requests = counter("requests", "Requests that have ended.", "outcome")
        self._requests = {outcome: requests.labels(outcome) for outcome in get_args(Outcome)}
        self._prompt = counter("prompt_tokens", "Prompt tokens of requests that gave output.")
        self._cached = counter("cached_tokens", "Of those, tokens found in the prefix cache.")
        self._first_token = seconds("first_token", "Time to the first token, queueing included.")
        self._next_token = seconds("next_token", "A request's mean time between tokens.")
        self._duration = seconds("request", "Time to the end of a finished request.")

    def observe(self, record: RequestRecord) -> None:
        self._requests[record.outcome].inc()
        if record.first_token_s is None:
            return
        self._prompt.inc(record.prompt_tokens)
        self._cached.inc(record.cached_tokens)
        self._first_token.observe(record.first_token_s)
        if record.outcome != "finished":
            return
        self._duration.observe(record.total_s)
        if record.sequences == 1 and record.new_tokens > 1:
            decoding_s = record.total_s - record.first_token_s
            self._next_token.observe(decoding_s / (record.new_tokens - 1))


class _ClientsCollector(Collector):
    def __init__(self, service: Service) -> None:
        self._service = service

    def collect(self) -> Iterator[Metric]:
        calls = self._service.calls
        yield _Gauge("ftcluster_calls", "Calls in progress, this one included.", len(calls))
        yield _Gauge("ftcluster_client_memory_bytes", "Requests and unsent answers.", calls.held)
        yield _Gauge("ftcluster_client_memory_limit_bytes", "max_client_memory.", calls.max_bytes)
        refusals = _Counter("ftcluster_refusals", "Calls refused or cut off.", labels=["reason"])
        for reason in REFUSAL_REASONS:
            refusals.add_metric([reason], self._service.refusals[reason])
        yield refusals


class _StatusCollector(Collector):
    def __init__(self, service: Service) -> None:
        self._service = service

    def collect(self) -> Iterator[Metric]:
        status = self._service.status()
        for kind, name, field, text in _CLUSTER:
            yield kind(f"ftcluster_{name}", text, getattr(status, field))

        states = _Gauge("ftcluster_workers", "Workers in each state.", labels=["state"])
        for name, state in WorkerState.items()[1:]:
            count = sum(worker.state == state for worker in status.workers)
            states.add_metric([name.removeprefix("WORKER_STATE_").lower()], count)
        yield states

        for kind, name, field, text in _REPLICA:
            family = kind(f"ftcluster_replica_{name}", text, labels=["replica"])
            for replica in status.replicas:
                family.add_metric([str(replica.index)], getattr(replica, field))
            yield family

        labels = ["worker", "stage"]
        for kind, name, field, text in _WORKER:
            family = kind(f"ftcluster_worker_{name}", text, labels=labels)
            for worker in status.workers:
                family.add_metric(_labels(worker), getattr(worker, field))
            yield family

        text = "Time spent handing a step on."
        hops = SummaryMetricFamily("ftcluster_worker_hop_seconds", text, labels=labels)
        for worker in status.workers:
            hops.add_metric(_labels(worker), worker.hops, worker.hop_s)
        yield hops

        text = "1 for each worker of a replica."
        members = _Gauge("ftcluster_worker_replica_info", text, labels=[*labels, "replica"])
        for worker in status.workers:
            if worker.HasField("replica"):
                members.add_metric([*_labels(worker), str(worker.replica)], 1)
        yield members


def _labels(worker: WorkerStatus) -> list[str]:
    return [worker.name, str(worker.stage) if worker.HasField("stage") else ""]
