"""A worker whose card gets a fast kernel wrong serves with a plain one, and says so."""

import pytest
import torch

from ftcluster.errors import UserError
from ftops import cuda_products
from ftops.cases import CASES
from ftops.check import check
from ftops.cuda import CudaOps
from ftworker.device import open_device
from tests.cuda.card import Card
from tests.support.checkpoints import reference_greedy, tiny_checkpoint
from tests.support.local_model import LocalModel

pytestmark = pytest.mark.slow

PROMPT = list(range(40, 61))


@pytest.fixture
def open_with(builder, emulated_library, monkeypatch, request):
    """Opens a card on which one piece of a file's source is another."""

    def open_card(file, old, new):
        library = builder.planted(request.node.name, file, file, old, new, sanitized=False)
        Card(library).install(monkeypatch)
        return open_device(gpu=0, cpu=False, threads=None, memory=None)

    threads = torch.get_num_threads()
    yield open_card
    torch.set_num_threads(threads)


def test_a_card_with_wrong_tensor_cores_serves_the_right_tokens(open_with, tmp_path, caplog):
    device = open_with("warp.cc", "a[m][k] * b[k][n]", "a[m][k] * b[k ^ 1][n]")
    wrong = ["few_rows", "flash", "quantised_few_rows", "quantised_tiled", "tiled"]
    assert device.offer.kernels == f"sm_90 (WRONG on this card, not used: {', '.join(wrong)})"
    errors = [record.message for record in caplog.records if record.levelname == "ERROR"]
    assert sorted(message.split()[1] for message in errors) == wrong

    folder = tiny_checkpoint("mixtral", tmp_path, head_dim=16)
    model = LocalModel(folder, device.ops, max_context=32, dtype="float16")
    assert model.greedy(PROMPT, 5)[0] == reference_greedy(folder, PROMPT, 5)[0]


def test_only_the_wrong_kernel_is_set_aside(open_with):
    ops = open_with("tiled.cu", "rows[0], rows[1], pair", "rows[1], rows[0], pair").ops
    assert list(ops.tuner.wrong) == ["tiled"]
    for case in CASES:
        if case.op == "linear" and case.settings.get("int8") and case.settings["tokens"] == 300:
            case.verify(ops)

    ops.tuner.wrong.clear()  # as if it had gone wrong only now
    with pytest.raises(UserError, match="kernel for linear gives wrong results"):
        check(ops)


def test_a_wrong_kernel_with_none_to_take_its_place_is_refused(open_with):
    with pytest.raises(UserError, match="kernel for angles gives wrong results"):
        open_with("rotary.cu", "scale * sine;", "scale * -sine;")


def test_the_check_at_a_workers_start_meets_every_product_and_attention(card):
    ops = CudaOps(0)
    met = ops.tuner.variants_of(lambda: [case.run(ops) for case in CASES if case.small])
    tables = cuda_products._FOR_16_BITS, cuda_products._FOR_INT8, cuda_products._FOR_CODES
    products = {variant for table in tables for row in table.values() for variant in row}
    assert products - set(met) == {cuda_products.CUBLAS}
    assert {"flash/128", "flash/512", "flash/2048", "torch_attention"} <= set(map(str, met))
