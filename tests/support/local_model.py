"""A checkpoint run in this process, with no daemons."""

import threading
from array import array
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import pairwise
from pathlib import Path

import grpc
import torch

from ftcluster.sampling import Sampling
from ftcluster.shards import Role
from ftcluster.spec import blocks_for
from ftcluster.steps import Row, SequenceStart
from ftworker.history import History
from ftworker.model.decoder import Decoder
from ftworker.model.loader import Loader
from ftworker.model.runner import Alone, Runner
from ftworker.weights import WeightStore
from tests.support.checkpoints import open_model


def load_decoder(checkpoint, ops, role):
    with grpc.insecure_channel("127.0.0.1:0") as unused:  # the files are visible
        read = partial(WeightStore(unused, (), Path()).read, checkpoint.manifest)
        decoder = Decoder(ops, checkpoint.spec)
        decoder.load(Loader(ops, checkpoint.spec, role, read))
    return decoder


class LocalModel:
    """A checkpoint on the given Ops, as a pipeline of Runners in this process."""

    def __init__(self, model, ops, *, stages=1, max_context=256, **settings):
        self.checkpoint = open_model(model, **settings)
        self.spec, self.blocks = self.checkpoint.spec, blocks_for(max_context)
        allowed = self.spec.cuts
        cuts = sorted({allowed[(len(allowed) - 1) * n // stages] for n in range(stages + 1)})
        self.decoders = [
            load_decoder(self.checkpoint, ops, Role(range(*cut))) for cut in pairwise(cuts)
        ]
        limits = {"step_tokens": max_context, "step_rows": 1, "max_context": max_context}
        self.runners = [
            Runner(decoder, blocks=self.blocks, ranks=Alone(), slots=1, **limits)
            for decoder in self.decoders
        ]

    def scores(self, ids):
        """The log-probability of each of the ids but the first."""
        tokens, blocks = array("i", ids), array("i", range(self.blocks))
        row = Row(0, 0, tokens[:-1], blocks, samples=len(ids) - 1, long=self._is_long(ids))
        return [sample.logprob for sample in self._step(row, tokens, len(ids))]

    def greedy(self, prompt_ids, n):
        """The next n tokens and their log-probabilities, past any end id."""
        tokens, logprobs, computed = array("i", prompt_ids), [], 0
        blocks, marks = array("i", range(self.blocks)), self.spec.prefix_marks
        span = marks.span_of(tokens) if marks else ()
        for _ in range(n):
            if len(tokens) == self.spec.long_after + 1:
                computed = 0
            row = Row(0, computed, tokens[computed:], blocks, 1, *span, long=self._is_long(tokens))
            [sample] = self._step(row, tokens, len(prompt_ids))
            computed = len(tokens)
            tokens.append(sample.token)
            logprobs.append(sample.logprob)
        return tokens[len(prompt_ids) :].tolist(), logprobs

    def _is_long(self, tokens):
        return len(tokens) > self.spec.long_after > 0

    def _step(self, row, tokens, prompt_length):
        history = History(SequenceStart(0, tokens[:], prompt_length, Sampling()))
        activations = None
        for runner in self.runners[:-1]:
            activations = runner.forward([row], activations)
        return self.runners[-1].sample([row], activations, {0: history})


class ThreadRanks:
    """Two ranks in one process. A collective that only one of them makes times out."""

    size = 2

    def __init__(self, rank, barrier, offered):
        self._rank, self._barrier, self._offered = rank, barrier, offered

    def broadcast(self, x):
        return self._combine(x, lambda first, second: first.clone())

    def reduce(self, x):
        return self._combine(x, torch.add)

    def _combine(self, x, combine):
        self._offered[self._rank] = x
        self._barrier.wait()
        result = combine(*self._offered)
        self._barrier.wait()
        return x.copy_(result)


class TwoRanks(LocalModel):
    """One stage under tensor parallelism. Each rank has a thread, and Ops of its own."""

    def __init__(self, model, new_ops, max_context=64, **settings):
        self.checkpoint = open_model(model, tensor_parallel=2, **settings)
        self.spec, self.blocks = self.checkpoint.spec, blocks_for(max_context)
        limits = {"step_tokens": max_context, "step_rows": 1, "max_context": max_context}
        shared, self.runners = (threading.Barrier(2, timeout=60), [None, None]), []
        for rank in range(2):
            role = Role(range(len(self.spec.layers)), rank, 2)
            decoder, ranks = (
                load_decoder(self.checkpoint, new_ops(), role),
                ThreadRanks(rank, *shared),
            )
            self.runners.append(Runner(decoder, blocks=self.blocks, ranks=ranks, slots=1, **limits))

    def _step(self, row, tokens, prompt_length):
        history = History(SequenceStart(0, tokens[:], prompt_length, Sampling()))
        leader, follower = self.runners
        with ThreadPoolExecutor(1) as pool:
            followed = pool.submit(follower.forward, [row], None)
            sampled = leader.sample([row], None, {0: history})
            followed.result()
        return sampled
