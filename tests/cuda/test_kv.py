"""KV blocks move into, within and out of the emulated card."""

import pytest

from ftops.cpu import CpuOps
from ftops.cuda import CudaOps
from tests.support.checkpoints import open_model, reference_greedy, tiny_checkpoint
from tests.support.kv_holder import PROMPT, Holder, by_block, fetch_of

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("family", ["llama", "deepseek_v3"])
def test_blocks_pass_from_a_cpu_through_two_plans_on_a_card_and_back(card, tmp_path, family):
    folder = tiny_checkpoint(family, tmp_path)
    checkpoint, ([token], [logprob]) = open_model(folder), reference_greedy(folder, PROMPT, 1)
    first, gpu, last = (Holder(checkpoint, ops) for ops in (CpuOps(1), CudaOps(0), CpuOps(1)))

    def goes_on(holder, epoch, capacity, ids):
        assert holder.serve(epoch, capacity, ids) == sorted(ids)
        assert holder.sample(ids, start=32)[:2] == (token, pytest.approx(logprob, abs=1e-3))

    first.serve(1, capacity=8)
    first.sample([7, 1])
    gpu.copy_from(first, fetch_of(checkpoint.spec, [7, 1]))
    goes_on(gpu, 2, capacity=8, ids=[7, 1])
    gpu.store.seal(2, by_block([7, 1]))
    goes_on(gpu, 3, capacity=3, ids=[2, 1])
    last.copy_from(gpu, fetch_of(checkpoint.spec, [2, 1], epoch=3))
    goes_on(last, 4, capacity=8, ids=[2, 1])
