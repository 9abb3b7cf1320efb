"""Streams take turns to write, and lose nothing by waiting."""

import asyncio
from functools import partial
from types import SimpleNamespace

import pytest

from ftcluster.network import Address
from ftcluster.steps import SampledToken
from ftcoord.calls import Calls, Pool
from ftcoord.engine.request import Finish, Request, Update
from ftcoord.errors import Unavailable
from ftcoord.pacer import AT_ONCE, BURST_S, TURNS_PER_S, Pacer
from ftcoord.service import Generation


def test_turns_come_in_order_a_few_at_once_and_no_faster_than_the_rate():
    async def main():
        loop, pacer, woken = asyncio.get_running_loop(), Pacer(), []
        began, count = loop.time(), 300
        for number in range(count):
            pacer.add(partial(woken.append, number))
        assert not woken
        while (before := len(woken)) < count:
            await asyncio.sleep(0)
            assert len(woken) - before <= AT_ONCE
            assert len(woken) <= AT_ONCE + (loop.time() - began + BURST_S) * TURNS_PER_S
        assert woken == list(range(count))

    asyncio.run(main())


class Reader:
    """Reads one Generation. The test plays its engine and its pacer."""

    def __init__(self):
        self.messages, self.turns = [], []
        self._cluster = SimpleNamespace(submit=self._submit)

    async def read(self):
        service = SimpleNamespace(
            accepting=lambda: self._cluster,
            pacer=SimpleNamespace(add=self.turns.append),
            observers=[],
            tokens_generated=0,
        )
        async with Calls(1 << 20, 60).admit(Pool(1), Address("127.0.0.1", 1)):
            with Generation(service, Request("", [1])) as generation:
                async for update in generation:
                    self.messages.append([sample.token for sample in update.sampled])

    async def sample(self, token, finish=None):
        self.listener(Update(0, [SampledToken(token, 0.0)], finish=finish))
        await settle()

    def _submit(self, request, listener):
        self.listener = listener


async def settle():
    for _ in range(5):
        await asyncio.sleep(0)


@pytest.mark.parametrize("fails", [False, True])
def test_tokens_gather_until_a_streams_turn_but_its_first_and_its_end_do_not_wait(fails):
    async def main():
        reader = Reader()
        reading = asyncio.create_task(reader.read())
        await settle()
        for token in (1, 2, 3):
            await reader.sample(token)
        assert reader.messages == [[1]]

        [wake] = reader.turns
        wake()
        await settle()
        await reader.sample(4)
        assert reader.messages == [[1], [2, 3]]

        await reader.sample(5, None if fails else Finish.LENGTH)
        if fails:
            reader.listener(Unavailable("no workers"))
            await settle()
        assert reader.messages == [[1], [2, 3], [4, 5]]
        assert isinstance(reading.exception(), Unavailable) if fails else not reading.result()

    asyncio.run(main())
