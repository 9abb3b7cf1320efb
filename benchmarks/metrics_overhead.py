"""What Prometheus metrics cost, as a share of throughput.

    python benchmarks/metrics_overhead.py [--set local_workers=2] [--scrape-every 1]

Metrics do their work when a request ends and when /metrics is scraped. Both are timed, and their
sum is an upper bound: it is the loss if the whole cluster stood still for that long. As a check,
the same load runs with and without a scraper in turns, though its noise can exceed the effect.
"""

import argparse
import statistics
import sys
import threading
import timeit
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from functools import partial
from http.client import HTTPConnection
from pathlib import Path

from servers import HOST, Ours, add_cluster_options

from ftclient import load
from ftcluster.errors import UserError, exit_on_user_error
from ftcoord.api import metrics
from ftcoord.config import Config
from ftcoord.service import RequestRecord, Service

_WORKLOAD = load.WORKLOADS["batch"]


def seconds_a_call(function: Callable[[], None], calls: int) -> float:
    return statistics.median(timeit.repeat(function, number=calls, repeat=5)) / calls


def seconds_to_count_a_request(model: str) -> float:
    service = Service(Config(model=model))
    metrics.routes(service)
    (observe,) = service.observers
    record = RequestRecord("", 128, 1, "finished", new_tokens=64, first_token_s=1, total_s=9)
    return seconds_a_call(partial(observe, record), 2000)


def scrape(port: int) -> None:
    with closing(HTTPConnection(HOST, port, timeout=60)) as connection:
        connection.request("GET", "/metrics")
        if b"ftcluster_ready 1" not in (text := connection.getresponse().read()):
            raise UserError(f"/metrics shows no ready cluster: {text[:200]!r}")


@contextmanager
def scraping(port: int, period_s: float) -> Iterator[None]:
    done = threading.Event()

    def repeat() -> None:
        scrape(port)
        while not done.wait(period_s):
            scrape(port)

    with ThreadPoolExecutor(1) as pool:
        scraper = pool.submit(repeat)
        try:
            yield
        finally:
            done.set()
        scraper.result()


def measure(server: Ours, model: str, period_s: float, rounds: int) -> None:
    run = partial(load.run, send=server.send, vocab_size=server.client.model().vocab_size)
    run(load.WARM_UP)
    seconds: dict[bool, list[float]] = {False: [], True: []}
    for turn in range(2 * rounds):
        if turn % 4 in (1, 2):  # plain, scraped, scraped, plain: a steady drift cancels out
            with scraping(server.port, period_s):
                seconds[True].append(run(_WORKLOAD).seconds)
        else:
            seconds[False].append(run(_WORKLOAD).seconds)

    requests_per_s = _WORKLOAD.clients * _WORKLOAD.requests / statistics.median(seconds[False])
    costs = {
        "counting a request": (seconds_to_count_a_request(model), requests_per_s),
        "a scrape, round trip": (seconds_a_call(partial(scrape, server.port), 40), 1 / period_s),
    }
    for name, (cost_s, per_s) in costs.items():
        print(f"{name:22}{1e6 * cost_s:7.0f} µs, {per_s:6.2f} a second: {cost_s * per_s:.4%}")
    print(f"at most {sum(cost_s * per_s for cost_s, per_s in costs.values()):.4%} of throughput")
    ratios = [plain / scraped for plain, scraped in zip(seconds[False], seconds[True], strict=True)]
    print(
        f"throughput while scraped: {statistics.median(ratios):.3f}x "
        f"({min(ratios):.3f} to {max(ratios):.3f})"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add_cluster_options(parser)
    parser.add_argument(
        "--scrape-every", type=float, default=1, metavar="SECONDS", help="15 is usual; default 1"
    )
    parser.add_argument("--rounds", type=int, default=6, help="the ratio is the median of these")
    options = parser.parse_args()
    if options.rounds < 1 or not options.scrape_every > 0:
        raise UserError("--rounds and --scrape-every must be above 0")

    with Ours(options, "speculation=false") as server:
        measure(server, options.model, options.scrape_every, options.rounds)


if __name__ == "__main__":
    with exit_on_user_error(Path(sys.argv[0]).name):
        main()
