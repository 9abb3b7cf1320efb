"""The clusters that the API's tests share. Each has two stages."""

import json

import anthropic
import openai
import pytest
import transformers

import ftclient
from tests.api.support import CONTEXT, KEY, TOKEN, chat_checkpoint
from tests.support.certificates import self_signed
from tests.support.checkpoints import tiny_checkpoint
from tests.support.cluster import Cluster


@pytest.fixture(scope="package")
def model(tmp_path_factory):
    return chat_checkpoint(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="package")
def tokenizer(model):
    return transformers.AutoTokenizer.from_pretrained(model)


@pytest.fixture(scope="package")
def reference(model):
    return transformers.AutoModelForCausalLM.from_pretrained(model).requires_grad_(False)


@pytest.fixture(scope="package")
def cluster(tmp_path_factory, model):
    """Open to all, with a chat model."""
    settings = {"aliases": ["tiny"], "kv_cache_tokens": 2 * CONTEXT}
    with Cluster(tmp_path_factory.mktemp("open"), model, workers=2, **settings) as cluster:
        yield cluster


@pytest.fixture(scope="package")
def client(cluster):
    with ftclient.Client(cluster.address, timeout_s=120) as client:
        yield client


@pytest.fixture(scope="package")
def oai(cluster):
    with openai.OpenAI(base_url=f"{cluster.url}/v1", api_key="none", max_retries=0) as client:
        yield client


@pytest.fixture(scope="package")
def claude(cluster):
    with anthropic.Anthropic(base_url=cluster.url, api_key="none", max_retries=0) as client:
        yield client


@pytest.fixture(scope="package")
def locked(tmp_path_factory):
    """Keys, TLS and a short queue, with a model that samples by default and has no tokenizer."""
    folder = tmp_path_factory.mktemp("locked")
    model = tiny_checkpoint("llama", folder / "model", max_position_embeddings=CONTEXT)
    for file in model.glob("tokenizer*"):
        file.unlink()
    defaults = {"do_sample": True, "temperature": 1.5, "top_k": 7, "repetition_penalty": 1.3}
    (model / "generation_config.json").write_text(json.dumps(defaults))
    settings = {
        "api_keys": [KEY, "another-key"],
        "cluster_token": TOKEN,
        "tls": self_signed(folder),
        "cors_origins": ["https://Chat.example.com/"],
        "max_running": 2,
        "max_queued": 2,
        "kv_cache_tokens": 2 * CONTEXT,
    }
    with Cluster(folder, model, workers=2, **settings) as cluster:
        yield cluster


@pytest.fixture(scope="package")
def keyholder(locked):
    ca = locked.settings["tls"]["ca"]
    with ftclient.Client(locked.address, api_key=KEY, tls_ca=ca, timeout_s=120) as client:
        yield client
