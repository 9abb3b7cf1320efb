"""A tiny chat model that can be made to say anything, and plain HTTP."""

import http.client
import json
import os
import re
import ssl
import subprocess
from collections import Counter

import transformers

from tests.support.checkpoints import END_ID, tiny_checkpoint
from tests.support.cluster import BIN

VOCAB_SIZE = 528
CONTEXT = 32_768  # so long that a request which fills it is still running when a test looks
END_IDS = [END_ID, 525, 526, 527]  # of the tokenizer, of config.json, and two of generation_config
KEY, TOKEN = "client-key-5f1d", "cluster-token-9c2e"

NAME, ARGUMENTS, PARAMETERS = '{"name": "weather", ', '"arguments": ', '"parameters": '
PARIS = '{"city": "Paris"}}'
PIECES = ["<think>", "</think>", "<tool_call>", "</tool_call>", NAME, ARGUMENTS, PARAMETERS, PARIS]
QWEN_CALL = ["<tool_call>", NAME, ARGUMENTS, PARIS, "</tool_call>"]
LLAMA_CALL = [NAME, PARAMETERS, PARIS]
WHOLE_CALL = '<tool_call>{"name": "weather", "arguments": {"city": "Rome"}}</tool_call>'
WEATHER = {
    "name": "weather",
    "description": "Look it up",
    "parameters": {"type": "object", "properties": {"city": {"type": "string", "maxLength": 9}}},
}
HELLO = [{"role": "user", "content": "hello"}]

TEMPLATE = (
    "{% if tools and not hide_tools %}{{ tools | tojson }}{% endif %}"
    "{% for m in messages %}"
    "{% if m.role == 'narrator' %}{{ raise_exception('no narrators') }}{% endif %}"
    "<|turn|>{{ m.role }}{{ m.tool_call_id }}\n{{ m.reasoning_content }}{{ m.content }}"
    "{% if 'tool_calls' in m %}{{ m.tool_calls[0].function | tojson }}{% endif %}<|end|>\n"
    "{% endfor %}"
    "<|turn|>assistant\n{% if think %}<think>\n{% endif %}"
)


def chat_checkpoint(folder):
    sizes = {"vocab_size": VOCAB_SIZE, "max_position_embeddings": CONTEXT}
    tiny_checkpoint("llama", folder, eos_token_id=END_IDS[1], **sizes)
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": END_IDS[2:]}))
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    tokenizer.add_tokens([*PIECES, WHOLE_CALL])
    tokenizer.chat_template = TEMPLATE
    tokenizer.save_pretrained(folder)
    return folder


def say(tokenizer, *pieces):
    """Settings that make the model write the tokens of these pieces, which must all differ.

    Each token is favoured over the next, until the presence penalty strikes it out.
    """
    ids = [token for piece in pieces for token in tokenizer.encode(piece, add_special_tokens=False)]
    assert len(set(ids)) == len(ids)
    bias = {token: 1000.0 * (len(ids) - place) for place, token in enumerate(ids)}
    return {"logit_bias": bias, "presence_penalty": 1e6, "temperature": 0}


def no_thinking(tokenizer):
    """A logit_bias for a constrained chat: a random model that begins to think never stops."""
    return dict.fromkeys(tokenizer.encode("\n<think><", add_special_tokens=False), -50)


def connect(cluster):
    host = cluster.settings["http"]
    if tls := cluster.settings.get("tls"):
        context = ssl.create_default_context(cafile=tls["ca"])
        return http.client.HTTPSConnection(host, timeout=60, context=context)
    return http.client.HTTPConnection(host, timeout=60)


def call(cluster, method, path, body=None, key=None):
    """The status and the body of one exchange. A dict is sent as JSON, and JSON is parsed."""
    connection = connect(cluster)
    try:
        headers = {"authorization": f"Bearer {key}"} if key else {}
        connection.request(method, path, json.dumps(body) if type(body) is dict else body, headers)
        response = connection.getresponse()
        is_json = response.getheader("content-type") == "application/json"
        return response.status, (json.loads if is_json else bytes.decode)(response.read())
    finally:
        connection.close()


def named_events(stream):
    """The data of server-sent events, each of which must be named for its type."""
    *events, rest = stream.split("\n\n")
    pairs = [re.fullmatch(r"event: (.+)\ndata: (.+)", event).groups() for event in events]
    assert not rest and all(json.loads(data)["type"] == name for name, data in pairs)
    return [json.loads(data) for _, data in pairs]


def metric(cluster, name):
    text = call(cluster, "GET", "/metrics", key=KEY)[1]
    return float(re.search(rf"^ftcluster_{name} (.*)", text, re.MULTILINE)[1])


def refusals(cluster):
    text = call(cluster, "GET", "/metrics", key=KEY)[1]
    rows = re.findall(r'^ftcluster_refusals_total{reason="(\w+)"} (.*)', text, re.MULTILINE)
    return Counter({reason: int(float(count)) for reason, count in rows})


def environment(cluster, **variables):
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("FT_")}
    return inherited | {"FT_ADDRESS": cluster.address} | variables


def ftctl(cluster, *arguments, stdin="", **variables):
    return subprocess.run(
        [BIN / "ftctl", *map(str, arguments)],
        env=environment(cluster, **variables),
        input=stdin,
        capture_output=True,
        text=True,
        timeout=120,
    )
