"""How many KV blocks a GPU can hold, found by running the largest step on it."""

from array import array
from collections.abc import Callable

from ftcluster.errors import UserError
from ftcluster.sampling import Sampling
from ftcluster.spec import blocks_for
from ftcluster.steps import Row, SequenceStart
from ftops.cuda_device import Gpu, is_out_of_memory
from ftworker.history import History

# Kept free for the graphs, for kernels that load later, and for steps that fragment the memory.
_HEADROOM = 768 << 20
# Ranks capture their graphs after the cache is sized, when there is no second attempt.
_COLLECTIVES_HEADROOM = 1 << 30
# Shares of the estimate to try in turn, since another process may take memory in the meantime.
_ATTEMPTS = (1.0, 0.9, 0.7, 0.4, 0.1)


def largest_step(
    tokens: int, rows: int, max_context: int, block: int
) -> tuple[list[Row], dict[int, History]]:
    """The step that takes the most memory, with every sampling option on. It uses one block."""
    count = min(rows, tokens)
    length = min(-(-tokens // count), max_context)
    row = Row(0, 0, array("i", [0]) * length, array("i", [block]) * blocks_for(length), length)
    sampling = Sampling(temperature=1.0, logit_bias=((0, 1.0),))
    return [row] * count, {0: History(SequenceStart(0, row.tokens, 0, sampling, top=1, branches=1))}


def fit_blocks(
    gpu: Gpu,
    wanted: int,
    block_bytes: int,
    kept_bytes: int,
    ranks: int,
    prepare: Callable[[int], None],
) -> int:
    """The capacity, at most `wanted`, for which `prepare` was last called and did not run out.

    `prepare(blocks)` allocates all that a plan of that capacity holds, and runs its largest step.
    `kept_bytes` of the cache are on the card already, from the plan before.
    """

    def fits(blocks: int) -> bool:
        try:
            prepare(blocks)
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise
            return False
        return True

    if fits(0):
        # torch keeps the memory that the step used, so that part does not count as free.
        free = gpu.free_memory() - _HEADROOM
        if ranks > 1:
            free -= _COLLECTIVES_HEADROOM
        estimate = min(wanted, (free + kept_bytes) // block_bytes)
        for share in _ATTEMPTS:
            if (blocks := int(estimate * share)) > 0 and fits(blocks):
                return blocks
    raise UserError(
        f"GPU {gpu.index} has no memory left for a KV cache beside its weights: stop other "
        "programs on it, give the worker a lower --memory, add a worker, or use a quantised model"
    )
