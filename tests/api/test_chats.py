"""Tools, constraints and stops in a chat, over gRPC."""

import json

import jsonschema
import pytest

import ftclient
from tests.api.support import CONTEXT, HELLO, QWEN_CALL, WEATHER, say
from tests.support.cluster import Cluster

END = "<|end|>"
SCHEMA = {
    "type": "object",
    "properties": {"city": {"enum": ["Oslo", "Rome"]}, "days": {"type": "boolean"}},
    "required": ["city"],
}
TOOLS = [{"name": "weather", "parameters": SCHEMA}, {"name": "time"}]
Finish = ftclient.FinishReason


def sampled(tokenizer, **settings):
    """At random, but a thought or a reply ends as soon as it may."""
    bias = dict.fromkeys(tokenizer.convert_tokens_to_ids(["</think>", END]), 1e3)
    return {"n": 4, "temperature": 1, "seed": 5, "logit_bias": bias, **settings}


@pytest.mark.parametrize("hidden", [False, True], ids=["listed", "plain form"])
def test_a_forced_call_meets_its_schema(client, tokenizer, hidden):
    settings = sampled(tokenizer, tools=TOOLS, chat_template_kwargs={"hide_tools": hidden})
    for choice, names in [
        ({"tool_choice": "required"}, {"weather", "time"}),
        ({"tool_name": "weather"}, {"weather"}),
    ]:
        outputs = client.generate(HELLO, max_new_tokens=200, **choice, **settings).outputs
        for output in outputs:
            [call] = output.tool_calls
            assert (output.text, output.finish_reason) == ("", Finish.FINISH_REASON_END_ID)
            assert call.name in names
            schema = SCHEMA if call.name == "weather" else {"const": {}}
            jsonschema.validate(json.loads(call.arguments), schema)


def test_a_strict_tool_is_held_once_the_model_decides_to_call_it(client, tokenizer):
    script = say(tokenizer, "A", *QWEN_CALL, END) | {"max_new_tokens": 200}
    [free] = client.generate(HELLO, tools=TOOLS[:1], **script).outputs
    [held] = client.generate(HELLO, tools=[TOOLS[0] | {"strict": True}], **script).outputs
    assert free.text == held.text == "A"
    assert json.loads(free.tool_calls[0].arguments) == {"city": "Paris"}
    jsonschema.validate(json.loads(held.tool_calls[0].arguments), SCHEMA)


@pytest.mark.parametrize("opened", [False, True])
def test_a_model_thinks_freely_before_a_constrained_answer(client, tokenizer, opened):
    script = say(tokenizer, "" if opened else "<think>", "AB</think>CD")
    variables = {"think": opened}
    answer = client.generate(HELLO, choices=["yes", "no"], chat_template_kwargs=variables, **script)
    [output] = answer.outputs
    assert output.reasoning == "AB"
    assert output.text in ("yes", "no")


def test_a_stop_matches_only_the_answer(client, tokenizer):
    script = say(tokenizer, "<think>A", "B</think>", *QWEN_CALL, "CDE", END)
    script |= {"tools": [WEATHER], "max_new_tokens": 20}
    [output] = client.generate(HELLO, stop=["AB", "Paris", "D"], **script).outputs
    assert (output.reasoning, len(output.tool_calls), output.text) == ("AB", 1, "C")
    assert (output.matched_stop, len(output.token_ids)) == ("D", 11)


def test_a_chat_s_length_is_cut_to_the_context(client, tokenizer):
    [output] = client.generate(HELLO, max_new_tokens=CONTEXT, **say(tokenizer, "AB", END)).outputs
    assert output.text == "AB"


def test_beams_that_only_score_the_prompt_give_no_token(client):
    settings = {"max_new_tokens": 0, "prompt_logprobs": True}
    answer = client.generate([5, 6, 7], beam_width=2, n=2, **settings)
    assert [list(output.token_ids) for output in answer.outputs] == [[], []]
    assert answer.prompt_logprobs == client.generate([5, 6, 7], **settings).prompt_logprobs


@pytest.mark.slow
def test_a_real_model_with_no_tool_template_makes_a_round_trip(tmp_path):
    messages = [
        {"role": "system", "content": "You help travellers. " * 30},
        {"role": "user", "content": "What is the weather in Oslo?"},
    ]
    with (
        Cluster(tmp_path, "HuggingFaceTB/SmolLM2-135M-Instruct", workers=1) as cluster,
        ftclient.Client(cluster.address) as client,
    ):
        first = client.generate(messages, tools=TOOLS, tool_name="weather", max_new_tokens=80)
        [call] = first.outputs[0].tool_calls
        assert json.loads(call.arguments)["city"] == "Oslo"
        sent = {"id": call.id, "name": call.name, "arguments": call.arguments}
        messages += [
            {"role": "assistant", "tool_calls": [sent]},
            {"role": "tool", "tool_call_id": call.id, "content": "17 degrees"},
        ]
        second = client.generate(messages, tools=TOOLS, max_new_tokens=8)
        assert second.usage.cached_tokens >= first.usage.prompt_tokens // 16 * 16
