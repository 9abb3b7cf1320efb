"""`ftctl status`, drawn. Every string from the cluster goes in as Text, never as markup."""

import math
import time
from collections.abc import Callable, Iterable
from typing import NamedTuple

from rich.console import Console, Group
from rich.live import Live
from rich.table import Table
from rich.text import Text

from ftclient.terminal import plain_line
from ftcluster.v1 import admin_pb2 as pb

_PERIOD_S = 1.0
_EVENTS = 8
_BAR_CELLS = 10
_STATE_STYLES = {"serving": "green", "loading": "yellow", "draining": "magenta"}


class Earlier(NamedTuple):
    """A previous status, from which rates follow."""

    status: pb.ClusterStatus
    seconds_ago: float

    def rate(self, now: float, then: float) -> float:
        return max(0, now - then) / self.seconds_ago  # a restart sets a counter back


def show(status: pb.ClusterStatus) -> None:
    _console().print(draw(status))


def watch(status: pb.ClusterStatus, poll: Callable[[], pb.ClusterStatus]) -> None:
    # Workers report about once a second, so rates are taken over a few reports.
    recent = [(status, time.monotonic())]
    console = _console()
    with Live(draw(status), console=console, auto_refresh=False) as live:
        while True:
            time.sleep(_PERIOD_S)
            status, now = poll(), time.monotonic()
            oldest, then = recent[0]
            picture = draw(status, Earlier(oldest, now - then) if oldest.model else None)
            if console.is_terminal:
                live.update(picture, refresh=True)
            else:
                console.print(picture, "")
            recent = [*recent[-2:], (status, now)]


def _console() -> Console:
    console = Console(highlight=False)
    if not console.is_terminal:
        console.width = 1000  # a script must see whole names
    return console


def draw(status: pb.ClusterStatus, earlier: Earlier | None = None) -> Group:
    parts: list[Text | Table] = [_headline(status)]
    if status.kv_blocks_total:
        parts.append(_load(status, earlier))
    if status.workers:
        parts += [Text(), _pipelines(status), Text(), _workers(status, earlier)]
    elif status.join_command not in status.reason:
        parts.append(Text(f"a worker joins with: {plain_line(status.join_command)}"))
    if status.events:
        parts += [Text(), *map(_event, status.events[-_EVENTS:])]
    return Group(*parts)


def _headline(status: pb.ClusterStatus) -> Text:
    state = ("ready", "green") if status.ready else (f"not ready: {status.reason}", "yellow")
    name = f"{plain_line(status.model)}  " if status.model else ""
    return Text.assemble((name, "bold"), (plain_line(state[0]), state[1]))


def _load(status: pb.ClusterStatus, earlier: Earlier | None) -> Text:
    facts = [
        f"running {status.running}",
        f"queued {status.queued}",
        f"KV {_bar(status.kv_blocks_used / status.kv_blocks_total)}",
        f"context {status.max_context}",
        f"failovers {status.failovers}",
    ]
    if status.kv_blocks_mirrored:
        facts.insert(3, f"mirrored {status.kv_blocks_mirrored / status.kv_blocks_full:.0%}")
    if earlier:
        speed = earlier.rate(status.tokens_generated, earlier.status.tokens_generated)
        facts.insert(0, f"{speed:.1f} tokens/s")
    return Text("   ".join(facts))


def _pipelines(status: pb.ClusterStatus) -> Text:
    if len(status.replicas) <= 1:
        return _pipeline(status.workers)
    lines = []
    for replica in status.replicas:
        facts = Text("not ready", "yellow")
        if replica.ready:
            share = replica.kv_blocks_used / (replica.kv_blocks_total or 1)
            facts = Text(f"running {replica.running}   KV {_bar(share)}")
        pipeline = _pipeline(w for w in status.workers if w.replica == replica.index)
        lines.append(Text.assemble(f"replica {replica.index}  ", pipeline, "   ", facts))
    return Text("\n").join(lines)


def _pipeline(workers: Iterable[pb.WorkerStatus]) -> Text:
    stages: dict[int, list[str]] = {}
    for worker in workers:
        if worker.HasField("stage"):
            stages.setdefault(worker.stage, []).append(plain_line(worker.name))
    boxes = (f"[{' + '.join(names)}]" for names in stages.values())
    return Text(" -> ".join(["prompt", *boxes, "tokens"]) if stages else "no pipeline yet", "cyan")


def _workers(status: pb.ClusterStatus, earlier: Earlier | None) -> Table:
    table = Table(box=None, pad_edge=False, header_style="dim")
    places = ["replica", "stage"] if len(status.replicas) > 1 else ["stage"]
    for title in (*places, "worker", "state", "device", "layers", "memory"):
        table.add_column(title, overflow="fold")
    table.add_column("busy" if earlier else "tokens")
    before = {worker.name: worker for worker in earlier.status.workers} if earlier else {}
    for worker in status.workers:
        work = str(worker.tokens_computed)
        if earlier:
            work = _bar(earlier.rate(worker.busy_s, before.get(worker.name, worker).busy_s))
        last_layer = worker.first_layer + worker.layer_count - 1
        table.add_row(
            *(str(getattr(worker, place)) if worker.HasField("stage") else "-" for place in places),
            Text(plain_line(worker.name)),
            _state(worker),
            Text(plain_line(f"{worker.device} {worker.kernels}")),
            f"{worker.first_layer}-{last_layer}" if worker.layer_count else "-",
            f"{_gib(worker.weight_bytes + worker.kv_bytes)}/{_gib(worker.memory_bytes)} GiB",
            Text(work),
        )
    return table


def _state(worker: pb.WorkerStatus) -> Text:
    name = pb.WorkerState.Name(worker.state).removeprefix("WORKER_STATE_").lower()
    progress = f" {worker.load_progress:.0%}" if worker.state == pb.WORKER_STATE_LOADING else ""
    state = Text(name + progress, _STATE_STYLES.get(name, ""))
    if worker.quarantine_s:
        state.append(f", quarantined for {math.ceil(worker.quarantine_s)} s", "red")
    return state


def _event(event: pb.Event) -> Text:
    clock = time.strftime("%H:%M:%S  ", time.localtime(event.unix_time_s))
    return Text.assemble((clock, "dim"), plain_line(event.text))


def _bar(share: float) -> str:
    share = min(share, 1)
    return f"{'#' * round(share * _BAR_CELLS):.<{_BAR_CELLS}} {share:.0%}"


def _gib(size: int) -> str:
    return f"{size / (1 << 30):.1f}"
