"""`ftcoord plan`: the split that workers of given sizes, and equal speed, would get."""

from collections import Counter
from collections.abc import Sequence

from ftcluster.errors import UserError
from ftcluster.sizes import format_bytes
from ftcluster.spec import BLOCK_TOKENS, ModelSpec, blocks_for
from ftcoord.checkpoints import describe_checkpoint, describe_draft
from ftcoord.cluster.cluster import placer_for
from ftcoord.config import Config
from ftcoord.engine.layout import Layout, Worker
from ftcoord.engine.placement import Capacity, DoesNotFit, Placer
from ftcoord.engine.replica_policy import ReplicaPolicy


def describe_plan(config: Config, memories: Sequence[int], bytes_per_s: int) -> str:
    spec = describe_checkpoint(config)
    placer = placer_for(config, spec, describe_draft(config, spec))
    written = config.stages if isinstance(config.stages, tuple) else ()
    names = [name for stage in written for name in stage.workers]
    names += [f"worker-{number + 1}" for number in range(len(names), len(memories))]
    workers = [
        Worker(name, Capacity(size, bytes_per_s))
        for name, size in zip(names, memories, strict=False)
    ]
    policy = ReplicaPolicy(placer, config.stages, config.replicas)
    try:
        layouts = policy.choose(workers, lambda *_: True, (), strict=True)
    except DoesNotFit as error:
        raise UserError(f"with this --memory: {str(error).partition(';')[0]}") from None

    placements = [layout.placement for layout in layouts]
    context = min(placement.context for placement in placements)
    tokens = sum(placement.blocks for placement in placements) * BLOCK_TOKENS
    slots = sum(placement.slots for placement in placements)
    states = f", and the recurrent states of {slots} sequences" if slots else ""
    weights = sum(weight.bytes_on(1) for weight in spec.weights().values())
    speed = 1 / min(placement.token_s for placement in placements)
    used = {worker for layout in layouts for worker in layout.workers}
    lines = [
        f"{config.name}: {placer.layers} layers, {_formats(spec)}, {format_bytes(weights)}",
        *_table(placer, layouts, context),
        f"A stage needs its weights and the KV of one whole context, {context} tokens.",
        f"The KV cache holds {tokens} tokens in all{states}.",
        f"Expect about {speed:.0f} tokens/s for one stream, if each worker reads its memory at "
        f"{bytes_per_s / 1e9:g} GB/s (--bandwidth).",
    ]
    if placer.draft_bytes:
        size = format_bytes(placer.draft_bytes)
        lines.append(f"The last stage's weights include {size} for the draft model and its cache.")
    if advice := policy.advice(workers, layouts):
        lines.append(f"{advice[0].upper()}{advice[1:]}.")
    lines += [f"{worker.name} is a spare." for worker in workers if worker not in used]
    return "\n".join(lines)


def _table(placer: Placer, layouts: Sequence[Layout], context: int) -> list[str]:
    table = [["replica", "stage", "worker", "layers", "weights", "needs", "with all KV", "offers"]]
    for replica, layout in enumerate(layouts):
        blocks, slots = layout.placement.blocks, layout.placement.slots
        for worker, stage, role in layout.assignments():
            held = placer.weight_bytes(role)
            needs = held + placer.kv_bytes(role.layers, blocks_for(context), slots=1)
            full = held + placer.kv_bytes(role.layers, blocks, slots)
            sizes = map(format_bytes, (held, needs, full, worker.capacity.memory_bytes))
            layers = f"{role.layers[0]}-{role.layers[-1]}"
            table.append([str(replica), str(stage), worker.name, layers, *sizes])
    if len(layouts) == 1:
        table = [row[1:] for row in table]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in table]


def _formats(spec: ModelSpec) -> str:
    """Those of the layers' matrices, with the one that takes the most memory first."""
    sizes: Counter[str] = Counter()
    for weight in spec.weights(ends=False).values():
        if weight.fewest_bits == 4:
            sizes[weight.format.name] += weight.bytes_on(1)
    return ", ".join(name for name, _ in sizes.most_common())
