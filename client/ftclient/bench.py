"""`ftctl bench`: what clients see under a load, and what each stage does meanwhile."""

import json
import statistics
import time
from collections.abc import Iterator
from dataclasses import asdict
from functools import partial
from itertools import groupby
from typing import Annotated

import typer
from typer import Option

from ftclient import Client, ClusterStatus, load
from ftclient.load import WORKLOADS, Figures, Spread, Workload
from ftclient.stage_load import Drafts, StageLoad, drafts_between, layout, stage_loads
from ftclient.terminal import plain_line
from ftcluster.errors import UserError

_COUNTERS_AGE_S = 1.0  # the oldest that GetStatus may give them
_MAX_CLIENTS = 1024  # each is a thread
_NAMED = WORKLOADS | {"chat": load.CHAT}


def bench(
    context: typer.Context,
    names: Annotated[
        list[str] | None,
        typer.Argument(metavar="[WORKLOAD]...", help=f"Any of {', '.join(_NAMED)}."),
    ] = None,
    clients: Annotated[
        int | None, Option(min=1, max=_MAX_CLIENTS, help="Requests at once.")
    ] = None,
    prompt_tokens: Annotated[int | None, Option(min=1, help="In each request.")] = None,
    new_tokens: Annotated[int | None, Option(min=1, help="In each answer.")] = None,
    requests: Annotated[int | None, Option(min=1, help="From each client, in turn.")] = None,
    as_json: Annotated[bool, Option("--json", help="Print a line of JSON for each.")] = False,
) -> None:
    """Measure throughput, latency and each stage's load.

    With no workload named it runs solo, batch and prefill, or, given a size, one of that size. A
    size that is not given is the named workload's, or else solo's. Only chat asks real questions,
    so it is the one that shows what a draft model gains.
    """
    sizes = zip(Workload._fields, (clients, prompt_tokens, new_tokens, requests), strict=True)
    workloads = _choose(names or [], {name: size for name, size in sizes if size})
    client = context.with_resource(Client(**context.obj))
    if not (status := client.status()).ready:
        raise UserError(f"the cluster is not ready: {status.reason}")
    prompts = {}
    if "chat" in workloads:
        prompts["chat"] = load.questions(client)
        usual = round(statistics.mean(map(len, prompts["chat"])))
        workloads["chat"] = workloads["chat"]._replace(prompt_tokens=usual)
    for name, workload in workloads.items():
        if (needed := workload.prompt_tokens + workload.new_tokens) > status.max_context:
            raise UserError(
                f"{name} needs a context of {needed} tokens, and the cluster's is "
                f"{status.max_context}: name other workloads, or lower --prompt-tokens"
            )

    pieces: list[int] = []  # how many each answer came in
    send = partial(_send, client, pieces)
    run = partial(load.run, send=send, vocab_size=client.model().vocab_size)
    run(load.WARM_UP._replace(clients=len(status.replicas) or 1))
    after = _settled_status(client)
    for name, workload in workloads.items():
        pieces.clear()
        before = after
        figures = run(workload, prompts=prompts.get(name, ()))
        after = _settled_status(client)
        if layout(after) != layout(before):
            raise UserError(f"the pipeline changed during {name}: see `ftctl status`, and repeat")
        stages = stage_loads(before, after, workload, figures.seconds, min(pieces))
        drafts = drafts_between(before, after)
        if as_json:
            fields = {"workload": name, **workload._asdict(), **asdict(figures), **asdict(drafts)}
            print(json.dumps(fields | {"stages": list(map(asdict, stages))}), flush=True)
        else:
            lines = _report(name, workload, figures, drafts, stages)
            print(*lines, sep="\n", end="\n\n", flush=True)


def _choose(names: list[str], sizes: dict[str, int]) -> dict[str, Workload]:
    if unknown := [name for name in names if name not in _NAMED]:
        raise UserError(f"there is no workload {unknown[0]!r}: name any of {', '.join(_NAMED)}")
    if "chat" in names and "prompt_tokens" in sizes:
        raise UserError("chat asks questions of its own: run it without --prompt-tokens")
    if sizes and not names:
        return {"custom": WORKLOADS["solo"]._replace(**sizes)}
    return {name: _NAMED[name]._replace(**sizes) for name in names or WORKLOADS}


def _send(client: Client, pieces: list[int], prompt: list[int], new_tokens: int) -> Iterator[int]:
    count = 0
    # A greedy answer to random tokens soon repeats itself, which speculation would race through.
    for response in client.stream(
        prompt, max_new_tokens=new_tokens, ignore_eos=True, temperature=1, top_k=0, top_p=1
    ):
        if tokens := sum(len(output.token_ids) for output in response.outputs):
            count += 1
            yield tokens
    pieces.append(count)


def _settled_status(client: Client) -> ClusterStatus:
    time.sleep(_COUNTERS_AGE_S)
    return client.status()


def _report(
    name: str, workload: Workload, figures: Figures, drafts: Drafts, stages: list[StageLoad]
) -> Iterator[str]:
    def waits(spread: Spread) -> str:
        return f"{spread.median * 1e3:,.1f} ms median, {spread.p99 * 1e3:,.1f} ms 99th percentile"

    yield (
        f"{name}: {workload.clients * workload.requests} x ({workload.prompt_tokens} tokens in, "
        f"{workload.new_tokens} out), {workload.clients} at a time, in {figures.seconds:.2f} s"
    )
    yield f"  throughput      {figures.tokens_per_s:,.1f} tokens/s, in and out"
    yield f"  first token     {waits(figures.first_token_s)}"
    if figures.between_tokens_s:
        yield f"  between tokens  {waits(figures.between_tokens_s)}"
        yield f"  decoding        {figures.decoded_per_s:,.1f} tokens/s in each stream"
    if drafts.draft_tokens:
        kept = drafts.draft_tokens_accepted / drafts.draft_tokens
        yield f"  draft tokens    {kept:.0%} accepted, of {drafts.draft_tokens:,}"
    if any(each.busy_share is None for each in stages):
        yield "  other clients used the cluster meanwhile, so the stages have no figures"
        return
    several = len({each.replica for each in stages}) > 1
    for replica, its_stages in groupby(stages, lambda each: each.replica):
        if several:
            yield f"  replica {replica}"
        for each in its_stages:
            title = f"  stage {each.stage}" if several else f"stage {each.stage}"
            yield f"  {title:16}{', '.join(_facts(each))} ({plain_line(each.worker)})"


def _facts(stage: StageLoad) -> Iterator[str]:
    yield f"{stage.busy_share:.0%} busy"
    if stage.step_s:
        yield f"{stage.step_s * 1e3:,.1f} ms a step"
    if stage.weight_bytes_per_s:
        yield f"reading at least {stage.weight_bytes_per_s / 1e9:,.1f} GB/s of weights"
    if stage.bandwidth_share:
        yield f"{stage.bandwidth_share:.0%} of its bandwidth"
