"""Only health checks are open, on either port, and both speak TLS."""

import http.client
import re
import ssl
from unittest.mock import Mock

import grpc
import openai
import pytest
from google.protobuf.descriptor_pool import DescriptorPool
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection_pb2
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import (
    ProtoReflectionDescriptorDatabase,
)

import ftclient
from ftcoord.api.server import client_gate, http_routes
from ftcoord.config import Config
from tests.api.support import KEY, TOKEN, call, connect, refusals
from tests.support.streams import outcome

DRAIN = "/ftcluster.v1.Admin/Drain"
HEALTH_CHECK = re.compile(r"Health/(Check|Watch)$|/Server(Live|Ready)$|/health/(live|ready)$")


def test_every_grpc_method_refuses_a_missing_or_wrong_secret(cluster, locked):
    reflected = ProtoReflectionDescriptorDatabase(cluster.channel)
    services = map(DescriptorPool(reflected).FindServiceByName, reflected.get_services())
    methods = [f"/{s.full_name}/{method.name}" for s in services for method in s.methods]
    assert {DRAIN, "/ftcluster.v1.Inference/Generate"} < set(methods)
    for method in methods:
        right, other = (TOKEN, KEY) if method == DRAIN else (KEY, TOKEN)
        admitted = [
            outcome(locked.channel, method, secret) != grpc.StatusCode.UNAUTHENTICATED
            for secret in (right, other, None, right[:-1])
        ]
        assert admitted == [True, *[bool(HEALTH_CHECK.search(method))] * 3], method


def test_every_http_route_refuses_a_missing_or_wrong_key(locked):
    routes = [(min(route.methods), route.path) for route in http_routes(Mock())]
    assert ("POST", "/v1/chat/completions") in routes
    for method, pattern in [*routes, ("GET", "/unknown"), ("GET", "/health/../v1/models")]:
        path = re.sub(r"{.*?}", "x", pattern)
        admitted = [
            call(locked, method, path, key=key)[0] != 401
            for key in (KEY, "another-key", TOKEN, None, KEY[:-1])
        ]
        assert admitted == [True, True, *[bool(HEALTH_CHECK.search(path))] * 3], path


def test_reflection_answers_under_both_of_its_names(cluster):
    question = reflection_pb2.ServerReflectionRequest(list_services="").SerializeToString()
    for version in ("v1", "v1alpha"):
        method = f"/grpc.reflection.{version}.ServerReflection/ServerReflectionInfo"
        [answer] = cluster.channel.stream_stream(method)(iter([question]))
        listed = reflection_pb2.ServerReflectionResponse.FromString(answer).list_services_response
        assert "ftcluster.v1.Inference" in [service.name for service in listed.service]


def exchange(cluster, method, path, **headers):
    connection = connect(cluster)
    connection.request(method, path, None, {k.replace("_", "-"): v for k, v in headers.items()})
    response = connection.getresponse()
    connection.close()
    return response


def test_a_key_may_come_in_anthropics_header(locked):
    def status(**headers):
        return exchange(locked, "GET", "/v1/models", **headers).status

    assert status(x_api_key=KEY) == status(x_api_key=KEY, authorization="Bearer other") == 200
    assert status(x_api_key="other", authorization=f"Bearer {KEY}") == 200
    assert status(x_api_key=TOKEN) == status(x_api_key="") == 401


def test_only_a_listed_origins_preflight_is_answered_and_it_needs_no_key(cluster, locked):
    def preflight(cluster, origin):
        asked = {"access_control_request_method": "POST", "origin": origin}
        asked["access_control_request_headers"] = "authorization,x-stainless-os"
        return exchange(cluster, "OPTIONS", "/v1/chat/completions", **asked)

    origin, allowed = "https://chat.example.com", "access-control-allow-origin"
    answer = preflight(locked, origin)
    assert (answer.status, answer.getheader(allowed)) == (200, origin)
    assert answer.getheader("access-control-allow-headers") == "authorization,x-stainless-os"
    before = refusals(locked)
    assert preflight(locked, "https://chat.example.com.other.test").getheader(allowed) is None
    assert refusals(locked) - before == {"invalid": 1}
    assert preflight(cluster, origin).getheader(allowed) is None

    refused = exchange(locked, "GET", "/v1/models", origin=origin)
    assert (refused.status, refused.getheader(allowed)) == (401, origin)


def test_health_needs_no_key(locked):
    check = health_pb2_grpc.HealthStub(locked.channel).Check
    for service in ("", "liveness", "ftcluster.v1.Inference"):
        answer = check(health_pb2.HealthCheckRequest(service=service))
        assert answer.status == health_pb2.HealthCheckResponse.SERVING
    assert [call(locked, "GET", path)[0] for path in ("/health", "/health/live")] == [200, 200]


def test_openais_package_works_over_tls_and_knows_a_wrong_key(locked):
    def models(key):
        trust = ssl.create_default_context(cafile=locked.settings["tls"]["ca"])
        with openai.DefaultHttpxClient(verify=trust) as https:
            client = openai.OpenAI(base_url=f"{locked.url}/v1", api_key=key, http_client=https)
            return client.models.list().data

    assert models(KEY)
    with pytest.raises(openai.AuthenticationError) as refusal:
        models("wrong-key-77")
    assert refusal.value.code == "invalid_api_key"
    assert not re.search(f"{KEY}|{TOKEN}|wrong-key-77", locked.coordinator.log)


def test_neither_port_answers_in_plain_text(locked):
    with (
        ftclient.Client(locked.address, api_key=KEY) as client,
        pytest.raises(ftclient.Error, match="TLS"),
    ):
        client.status()
    connection = http.client.HTTPConnection(locked.settings["http"], timeout=60)
    with pytest.raises((OSError, http.client.HTTPException)):
        connection.request("GET", "/health")
        connection.getresponse()


@pytest.mark.parametrize(
    ("settings", "is_open"),
    [
        ({}, True),
        ({"api_keys": [KEY]}, False),
        ({"listen": "0.0.0.0:1", "allow_anonymous": True}, False),
    ],
)
def test_with_no_cluster_token_drain_is_open_only_on_a_private_cluster(settings, is_open):
    gate = client_gate(Config(model="org/model", **settings))
    for authorization in (None, f"Bearer {KEY}", "Bearer "):
        assert (gate.refusal(DRAIN, authorization) is None) == is_open
