"""A fetch is always answered, and neither it nor the end of a plan waits for a stuck step."""

import queue
from contextlib import closing, nullcontext
from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np
import pytest
import torch

from ftcluster.kv import decode_fetch, encode_fetch
from ftcluster.v1 import cluster_pb2 as wire
from ftops.reference import ReferenceOps
from ftworker.kv.keeper import Keeper
from ftworker.kv.memory import Memory
from ftworker.kv.store import Piece
from ftworker.kv.transfer import BLOCKS, send_pieces
from ftworker.links import Dialer, Port
from ftworker.session import Session
from tests.engine.symbolic import LAYERS, make_spec
from tests.support.cluster import PATIENCE_S
from tests.support.kv_holder import fetch_of

RIGHT = Piece(0, np.array([0]), 0, torch.zeros(1, 16, dtype=torch.int64))


@pytest.mark.parametrize(
    "wrong",
    [{}, {"layer": LAYERS}, {"interleave": 3}, {"blocks": torch.zeros(1, 15, dtype=torch.int64)}],
)
def test_a_piece_with_a_right_checksum_must_still_be_what_was_asked_for(wrong, caplog):
    def serve(connection):
        fetch = decode_fetch(wire.Fetch.FromString(connection.receive().head))
        send_pieces(connection, fetch, [RIGHT._replace(**wrong)])

    spec, keeper, answers = make_spec(), Keeper(ReferenceOps()), queue.SimpleQueue()
    keeper.open(spec, keep_blocks=False)
    with closing(Port("source", "127.0.0.1", 0, None, None)) as port:
        port.serve(BLOCKS, serve)
        peer = wire.Peer(name="source", address=str(port.address))
        dialer = Dialer("taker", "127.0.0.1", None, None, PATIENCE_S)
        keeper.fetch(encode_fetch(fetch_of(spec, [0, 1]), peer), dialer, answers.put)
        assert answers.get(timeout=PATIENCE_S).fetched.failed == bool(wrong)
    assert ("not asked for" in caplog.text) == bool(wrong)


def test_a_gpu_reads_blocks_after_its_own_writes_and_not_after_the_steps(monkeypatch):
    memory, stream = Memory(ReferenceOps(), make_spec()), Mock()
    memory._stream, steps = stream, SimpleNamespace(record_event=lambda: "written")
    monkeypatch.setattr(torch.cuda, "stream", nullcontext)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda _: steps)
    rows = torch.tensor([0])
    memory.scatter(Mock(is_cuda=True, device="cpu"), rows, RIGHT.blocks)
    memory.gather(RIGHT.blocks, rows)
    assert stream.method_calls == [("wait_event", ("written",), {})]


def test_a_plans_end_aborts_its_collectives_before_it_takes_a_layers_lock():
    parts = Mock()
    parts.executor.loaded.epoch = 7
    session = Session(parts.executor, None, parts.keeper, None, None, "", None)
    session._obey(wire.Order(seal=wire.Generations(epoch=7)))
    assert [call[0] for call in parts.method_calls] == [
        "executor.loaded.close",
        "keeper.store.seal",
    ]
