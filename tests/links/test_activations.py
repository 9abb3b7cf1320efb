"""The residual stream on its way from one device, through a link, to the next."""

import queue
from array import array
from contextlib import closing
from functools import partial

import pytest
import torch

from ftcluster import codec
from ftcluster.steps import Row, Step
from ftcluster.v1.cluster_pb2 import Peer
from ftops.cuda_device import Gpu
from ftworker.hops import STEPS, Link, receive_steps
from ftworker.links import Dialer, Port
from ftworker.model.activations import export_stream, import_stream
from ftworker.stage import Counters
from tests.cuda.card import Card
from tests.support.cluster import PATIENCE_S


@pytest.fixture
def hop(monkeypatch):
    """Takes a stream from one make-believe GPU to another, and counts the bytes of a value."""
    Card().install(monkeypatch)
    gpu, arrived = Gpu(0), queue.SimpleQueue()

    def hop(x, dtype):
        row = Row(1, 0, array("i", [1] * len(x)), array("i", [0]))
        link.send(Step(1, 1, [row], activations=export_stream(x, dtype, gpu)))
        message, payload = arrived.get(timeout=PATIENCE_S)
        assert isinstance(payload.obj.base, torch.Tensor), "it must arrive in torch's pinned memory"
        activations = codec.decode_step(message, payload).activations
        return import_stream(activations, gpu.device), len(payload) / x.numel()

    with closing(Port("b", "127.0.0.1", 0, None, None)) as port:
        port.serve(STEPS, partial(receive_steps, lambda *step: arrived.put(step), gpu=gpu))
        dialer = Dialer("a", "127.0.0.1", None, None, PATIENCE_S)
        peer = Peer(name="b", address=str(port.address))
        with closing(Link(dialer, peer, Counters(), print)) as link:
            yield hop


@pytest.fixture
def stream():
    return torch.randn(5, 96, generator=torch.Generator().manual_seed(0)) * 100


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_a_stream_is_rounded_once_and_travels_in_that_type(hop, stream, dtype):
    received, width = hop(stream, dtype)
    torch.testing.assert_close(received, stream.to(dtype).float(), rtol=0, atol=0)
    assert width == dtype.itemsize


@pytest.mark.parametrize("outlier", [70_000.0, -1e6])
def test_a_stream_that_float16_cannot_hold_travels_whole(hop, stream, outlier):
    stream[3, 7] = outlier
    received, width = hop(stream, torch.float16)
    assert torch.equal(received, stream)
    assert width == 4
