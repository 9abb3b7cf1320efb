"""What the clients do with a list, when the coordinators in it are of little use."""

import asyncio
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import grpc
import psutil
import pytest
from grpc_health.v1 import health, health_pb2_grpc

import ftclient
from ftclient import calls
from ftcluster import network
from ftcluster.v1 import inference_pb2 as pb
from ftcluster.v1 import inference_pb2_grpc
from tests.api.support import KEY, ftctl
from tests.support.cluster import free_port, wait_for


def nowhere():
    return f"127.0.0.1:{free_port()}"


class Scripted(inference_pb2_grpc.InferenceServicer):
    """Each call gets the next of these messages, and then breaks off. A status refuses it."""

    def __init__(self, *messages):
        self.messages, self.requests = iter(messages), []

    def GenerateStream(self, request, context):
        self.requests.append(request)
        message = next(self.messages, None)
        if isinstance(message, grpc.StatusCode):
            context.abort(message, "refused")
        if message:
            yield message
        context.abort(grpc.StatusCode.UNAVAILABLE, "it broke off")


@contextmanager
def serving(servicer, verdicts=()):
    server = grpc.server(ThreadPoolExecutor(2))
    inference_pb2_grpc.add_InferenceServicer_to_server(servicer, server)
    checks = health.HealthServicer()
    for service, status in dict(verdicts).items():
        checks.set(service, status)
    health_pb2_grpc.add_HealthServicer_to_server(checks, server)
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    try:
        yield f"127.0.0.1:{port}"
    finally:
        server.stop(None)


def token(number, **fields):
    return pb.GenerateResponse(outputs=[{"token_ids": [number]}], **fields)


def until_it_fails(address, **options):
    tokens = []
    with ftclient.Client(address, **options) as client, pytest.raises(ftclient.Error) as raised:
        for response in client.stream("a"):
            tokens += response.outputs[0].token_ids
    return tokens, raised.value.code.name, str(raised.value)


def test_with_one_address_nothing_is_tried_again():
    with serving(Scripted(token(1, seed=5), token(2, seed=5))) as address:
        assert until_it_fails(address) == ([1], "UNAVAILABLE", "it broke off")


def test_a_stream_that_named_no_seed_is_not_resumed():
    with serving(Scripted(token(1), token(1))) as address:
        assert until_it_fails(f"{address},{nowhere()}") == ([1], "UNAVAILABLE", "it broke off")


def test_a_coordinator_that_ignores_resume_repeats_no_token():
    script = Scripted(None, token(1, seed=5, request_id="r"), token(2, seed=5), token(1))
    with serving(script) as address:
        tokens, code, text = until_it_fails(f"{nowhere()},{address}")
    assert (tokens, code) == ([1, 2], "FAILED_PRECONDITION")
    assert f"{address} is too old to resume" in text
    assert script.requests[-1].resume == pb.Resume(seed=5, outputs=[{"token_ids": [1, 2]}])
    assert script.requests[-1].request_id == "r"


def test_a_stream_that_breaks_off_after_its_last_token_is_whole():
    last = pb.GenerateResponse(seed=5, outputs=[{"token_ids": [1], "finish_reason": 3}])
    script = Scripted(last)
    with serving(script) as address, ftclient.Client(f"{address},{nowhere()}") as client:
        assert [response.outputs for response in client.stream("a")] == [last.outputs]
    assert len(script.requests) == 1


def test_a_full_queue_is_waited_out_only_by_a_call_that_was_broken_off():
    full = grpc.StatusCode.RESOURCE_EXHAUSTED
    script = Scripted(full, token(1, seed=5), full, token(2, seed=5), grpc.StatusCode.INTERNAL)
    with serving(script) as address:
        assert until_it_fails(f"{address},{nowhere()}") == ([], full.name, "refused")
        assert until_it_fails(f"{address},{nowhere()}") == ([1, 2], "INTERNAL", "refused")


def test_while_none_is_ready_a_call_goes_to_the_one_with_the_workers():
    idle, busy = Scripted(grpc.StatusCode.NOT_FOUND), Scripted(grpc.StatusCode.INTERNAL)
    with (
        serving(idle, {"": "NOT_SERVING", "workers": "NOT_SERVING"}) as first,
        serving(busy, {"": "NOT_SERVING", "workers": "SERVING"}) as second,
    ):
        assert until_it_fails(f"{first},{second}")[1] == "INTERNAL"


def test_trying_again_ends_at_the_timeout_or_else_with_the_last_reason(monkeypatch):
    with serving(Scripted()) as address:
        listed = f"{address},{nowhere()}"
        assert until_it_fails(listed, timeout_s=0.3)[1] == "DEADLINE_EXCEEDED"
        monkeypatch.setattr(calls, "_PATIENCE_S", 0.2)
        assert until_it_fails(listed) == ([], "UNAVAILABLE", "it broke off")


def test_when_none_can_be_reached_all_are_named(monkeypatch):
    monkeypatch.setattr(calls, "_UNREACHABLE_S", 0.2)
    one, other = nowhere(), nowhere()
    assert f"cannot reach {one} or {other}:" in until_it_fails(f"{one}, {other}")[2]


def test_a_list_works_with_keys_and_tls_and_its_refusals_are_final(locked):
    listed, ca = f"{nowhere()},{locked.address}", locked.settings["tls"]["ca"]
    assert until_it_fails(listed, tls_ca=ca)[1] == "UNAUTHENTICATED"

    async def main():
        async with ftclient.AsyncClient(listed, api_key=KEY, tls_ca=ca) as client:
            assert len((await client.generate([1], max_new_tokens=2)).outputs) == 1
            endless = asyncio.create_task(client.generate([1], ignore_eos=True))
            await asyncio.to_thread(locked.wait_until, lambda status: status.running)
            endless.cancel()
            with pytest.raises(asyncio.CancelledError):
                await endless

    asyncio.run(main())
    locked.wait_clean()


@pytest.mark.slow
def test_a_client_closes_an_idle_connection_but_not_a_quiet_stream(monkeypatch):
    class Quiet(inference_pb2_grpc.InferenceServicer):
        def GenerateStream(self, request, context):
            yield token(1)
            time.sleep(float(request.prompt))
            yield token(2)

    def is_connected():
        peers = [each.raddr for each in psutil.Process().net_connections() if each.raddr]
        return any(peer.port == network.Address.parse(address).port for peer in peers)

    monkeypatch.setattr(network, "_IDLE_MS", 1000)  # the least that gRPC takes
    with serving(Quiet()) as address, ftclient.Client(address) as client:
        assert list(client.stream("2.5")) == [token(1), token(2)]
        assert is_connected()
        wait_for(lambda: not is_connected(), timeout_s=15)
        assert list(client.stream("0")) == [token(1), token(2)]


def test_a_mistake_in_a_list_is_named(cluster):
    result = ftctl(cluster, "--address", f"{cluster.address},standby", "status")
    assert result.returncode == 2
    assert "'standby' is not an address" in result.stderr
