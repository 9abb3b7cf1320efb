"""Live streams to disturb, and what they should say."""

import random
from itertools import chain

import grpc

from ftcluster.security import bearer


def varied_requests(count=16, new_tokens=120, vocabulary=500):
    """Prompts and settings, half of them greedy and half seeded."""
    rng = random.Random(7)
    seeded = {"temperature": 0.9, "top_k": 50, "top_p": 0.95, "repetition_penalty": 1.1}
    return [
        {
            "prompt": [rng.randrange(vocabulary) for _ in range(rng.randint(3, 90))],
            "max_new_tokens": new_tokens,
            "sampling": seeded | {"seed": index} if index % 2 else None,
        }
        for index in range(count)
    ]


def transcript(responses):
    """For each output: its text, and each token with the exact bits of its log-probability."""
    outputs = {}
    for output in chain.from_iterable(response.outputs for response in responses):
        text, tokens = outputs.get(output.index, ("", []))
        assert list(output.token_ids) == [entry.id for entry in output.logprobs]
        tokens += [(entry.id, entry.logprob.hex()) for entry in output.logprobs]
        outputs[output.index] = text + output.text, tokens
    return outputs


def alone(cluster, requests):
    return [transcript(cluster.stream(**request)) for request in requests]


def together(cluster, requests):
    return [transcript(stream) for stream in [cluster.stream(**request) for request in requests]]


def outcome(channel, method, secret):
    """The status with which any method, called by its path, answers an empty message."""
    try:
        next(channel.stream_stream(method)(iter([b""]), metadata=bearer(secret), timeout=60), None)
    except grpc.RpcError as error:
        return error.code()
    return grpc.StatusCode.OK


class LiveStreams:
    """Streams that have each delivered a token, and are all still running."""

    def __init__(self, cluster, requests):
        self._streams = [cluster.stream(**request) for request in requests]
        self._firsts = [next(stream) for stream in self._streams]
        assert cluster.status().running >= len(requests), "a stream ended before its disturbance"

    def finish(self):
        return [
            transcript([first, *rest])
            for first, rest in zip(self._firsts, self._streams, strict=True)
        ]
