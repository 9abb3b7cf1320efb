"""`ftcoord plan`: the split that workers of given sizes, and equal speed, would get."""

from collections import Counter
from collections.abc import Sequence

from ftcluster.errors import UserError
from ftcluster.sizes import format_bytes
from ftcluster.spec import BLOCK_TOKENS, ModelSpec, blocks_for
from ftcoord.checkpoints import describe_checkpoint
from ftcoord.cluster.cluster import placer_for
from ftcoord.config import Config
from ftcoord.engine.layout import Worker
from ftcoord.engine.placement import Capacity, DoesNotFit
from ftcoord.engine.stage_policy import StagePolicy


def describe_plan(config: Config, memories: Sequence[int]) -> str:
    spec = describe_checkpoint(config)
    placer = placer_for(config, spec)
    written = config.stages if isinstance(config.stages, tuple) else ()
    names = [name for stage in written for name in stage.workers]
    names += [f"worker-{number + 1}" for number in range(len(names), len(memories))]
    workers = [Worker(name, Capacity(size)) for name, size in zip(names, memories, strict=False)]
    try:
        layout = StagePolicy(placer, config.stages, launched=0).choose(workers, lambda *_: True)
    except DoesNotFit as error:
        raise UserError(f"with this --memory: {error}") from None

    blocks = layout.placement.blocks
    context = min(placer.context, blocks * BLOCK_TOKENS)
    table = [["stage", "worker", "layers", "weights", "needs", "with all KV", "offers"]]
    for worker, stage, role in layout.assignments():
        weights = placer.weight_bytes(role)
        needs, full = (
            weights + placer.kv_bytes(role.layers, count) for count in (blocks_for(context), blocks)
        )
        sizes = map(format_bytes, (weights, needs, full, worker.capacity.memory_bytes))
        table.append([str(stage), worker.name, f"{role.layers[0]}-{role.layers[-1]}", *sizes])
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    return "\n".join(
        [
            f"{config.name}: {placer.layers} layers, {_formats(spec)}",
            *("  ".join(map(str.ljust, row, widths)).rstrip() for row in table),
            f"A stage needs its weights and the KV of one whole context, {context} tokens.",
            f"The KV cache holds {blocks * BLOCK_TOKENS} tokens in all.",
            *(f"{worker.name} is a spare." for worker in workers if worker not in layout),
        ]
    )


def _formats(spec: ModelSpec) -> str:
    """Those of the layers' matrices, with the one that takes the most memory first."""
    sizes: Counter[str] = Counter()
    for weight in spec.weights(ends=False).values():
        if len(weight.shape) > 1:
            sizes[weight.format.name] += weight.bytes_on(1)
    return ", ".join(name for name, _ in sizes.most_common())
