"""OpenAI's own package works against the cluster, and gets what gRPC gets."""

import json

import openai
import pytest

from tests.api.support import CONTEXT, HELLO, LLAMA_CALL, QWEN_CALL, WEATHER, WHOLE_CALL, call, say
from tests.support.cluster import Cluster

# The package calls /v1/completions deprecated. Evaluation and load tools still depend on it.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")

END = "<|end|>"
TOOLS = [{"type": "function", "function": WEATHER}]
GREEDY = {"model": "tiny", "temperature": 0, "max_tokens": 8}


def chat(oai, stream, **body):
    """The completion, put together by the package's own code if it is streamed."""
    body = {"model": "tiny", "messages": HELLO} | body
    if not stream:
        return oai.chat.completions.create(**body)
    with oai.chat.completions.stream(stream_options={"include_usage": True}, **body) as events:
        for _ in events:
            pass
        return events.current_completion_snapshot


either_way = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])


def test_models_lists_the_name_and_its_aliases(oai, model):
    assert [entry.id for entry in oai.models.list()] == [str(model), "tiny"]
    assert oai.models.retrieve(str(model)).max_model_len == CONTEXT
    with pytest.raises(openai.NotFoundError) as refusal:
        oai.models.retrieve("gpt-4")
    assert refusal.value.code == "model_not_found"
    with pytest.raises(openai.NotFoundError, match="gpt-4"):
        oai.completions.create(model="gpt-4", prompt="a")


def test_every_setting_means_what_it_does_on_grpc(oai, client):
    shared = {"temperature": 1.7, "top_p": 0.95, "seed": 3, "n": 2, "logit_bias": {66: 4}}
    shared |= {"presence_penalty": 0.3, "frequency_penalty": 0.2}
    extra = {"top_k": 50, "min_p": 0.01, "repetition_penalty": 1.2, "ignore_eos": True}
    expected = client.generate("the", max_new_tokens=60, **shared, **extra)
    completion = oai.completions.create(
        model="tiny",
        prompt="the",
        max_tokens=60,
        extra_body=extra | {"return_token_ids": True},
        **shared,
    )
    assert [(c.index, c.text, c.token_ids, c.finish_reason) for c in completion.choices] == [
        (o.index, o.text, list(o.token_ids), "length") for o in expected.outputs
    ]
    assert completion.usage.total_tokens == expected.usage.prompt_tokens + 120


def test_openais_defaults_apply_where_the_model_has_none(oai):
    def complete(**settings):
        extra = {"ignore_eos": True}
        return oai.completions.create(
            model="tiny", prompt="a", seed=-5, extra_body=extra, **settings
        )

    default = complete(stop=None, suffix=None, best_of=1, user="me")
    assert default.usage.completion_tokens == 16
    assert default.choices == complete(temperature=1).choices != complete(temperature=0).choices
    assert complete(top_p=0).choices == complete(temperature=0).choices


def test_stops_go_by_their_openai_names(oai, tokenizer):
    def text(**body):
        body = say(tokenizer, END, "ABCDE") | {"min_tokens": 5} | body
        [choice] = oai.completions.create(model="tiny", prompt="a", extra_body=body).choices
        assert choice.finish_reason == "stop"
        return choice.text

    assert text() == "ABCDE"
    assert text(min_tokens=0, ignore_eos=True, stop="CD") == "AB"
    assert text(min_tokens=0, ignore_eos=True, stop_token_ids=[ord("B")]) == "A"


@pytest.mark.parametrize("prompts", [["one", "two", "three"], [[1, 2], [3], [4, 5, 6]]])
def test_a_list_of_prompts_gives_n_choices_each_whole_or_streamed(oai, prompts):
    body = GREEDY | {"n": 2, "temperature": 2, "seed": 1, "echo": True}
    alone = [oai.completions.create(prompt=prompt, **body) for prompt in prompts]
    expected = [choice.text for completion in alone for choice in completion.choices]
    whole = oai.completions.create(prompt=prompts, **body)
    assert [(choice.index, choice.text) for choice in whole.choices] == list(enumerate(expected))
    assert whole.usage.total_tokens == sum(completion.usage.total_tokens for completion in alone)

    options = {"stream": True, "stream_options": {"include_usage": True}}
    *chunks, last = oai.completions.create(prompt=prompts, **body, **options)
    texts = [""] * 6
    for chunk in chunks:
        texts[chunk.choices[0].index] += chunk.choices[0].text
    assert texts == expected
    assert sum(chunk.choices[0].finish_reason is not None for chunk in chunks) == 6
    assert (last.choices, last.usage) == ([], whole.usage)
    assert len({chunk.id for chunk in [*chunks, last]}) == 1


def test_a_stream_is_server_sent_events_that_end_with_done(cluster):
    status, text = call(
        cluster, "POST", "/v1/completions", GREEDY | {"prompt": "a", "stream": True}
    )
    *events, done, rest = text.split("\n\n")
    assert (status, done, rest) == (200, "data: [DONE]", "")
    assert all(json.loads(event.removeprefix("data: "))["choices"] for event in events)


@pytest.mark.slow
def test_a_stream_that_fails_midway_raises_in_the_client(tmp_path, model):
    with (
        Cluster(tmp_path, model, workers=1, recovery_timeout_s=1) as cluster,
        openai.OpenAI(base_url=f"{cluster.url}/v1", api_key="none", max_retries=0) as oai,
    ):
        endless = {"stream": True, "extra_body": {"ignore_eos": True}}
        chunks = oai.chat.completions.create(model=str(model), messages=HELLO, **endless)
        next(chunks)
        cluster.workers["w0"].end()
        with pytest.raises(openai.APIError, match="w0") as failure:
            list(chunks)
        assert failure.value.type == "server_error"


@pytest.mark.parametrize("new_tokens", [0, 2])
def test_echo_scores_the_prompt_and_places_each_token(oai, client, tokenizer, new_tokens):
    prompt = "<|start|>Zé the"
    body = say(tokenizer, "AB") | {"echo": True, "logprobs": 2, "max_tokens": new_tokens}
    [choice] = oai.completions.create(model="tiny", prompt=prompt, **body).choices
    tokens = ["<|start|>", "Z", "bytes:\\xc3", "bytes:\\xa9", " t", "he", *"AB"[:new_tokens]]
    assert choice.text == prompt + "AB"[:new_tokens]
    assert choice.logprobs.tokens == tokens
    assert choice.logprobs.text_offset == [0, 9, 10, 10, 11, 13, 15, 16][: len(tokens)]

    scored = client.generate(choice.text, max_new_tokens=0, prompt_logprobs=True, top_logprobs=2)
    assert choice.logprobs.token_logprobs == [None, *(e.logprob for e in scored.prompt_logprobs)]
    first, *tops = choice.logprobs.top_logprobs
    assert first is None
    for token, top, entry in zip(tokens[1:], tops, scored.prompt_logprobs, strict=True):
        assert top[token] == entry.logprob
        assert max(top.values()) == entry.top[0].logprob


def test_usage_counts_cached_tokens(oai):
    body = GREEDY | {"prompt": list(range(100, 170))}
    details = [oai.completions.create(**body).usage.prompt_tokens_details for _ in range(2)]
    assert [entry.cached_tokens for entry in details] == [0, 64]


@either_way
def test_chat_renders_the_prompt_as_transformers_does(oai, client, tokenizer, stream):
    function = {"name": "weather", "arguments": {"city": "Oslo"}}
    plain = [
        {"role": "system", "content": "Be\nbrief"},
        {"role": "assistant", "reasoning_content": "hm", "tool_calls": [{"function": function}]},
        {"role": "tool", "tool_call_id": "call_1", "content": "rain"},
    ]
    ids = tokenizer.apply_chat_template(plain, tools=TOOLS, add_generation_prompt=True).input_ids
    parts = [{"type": "text", "text": "Be"}, {"type": "text", "text": "brief"}]
    sent_call = {"id": "call_1", "function": function | {"arguments": '{"city":"Oslo"}'}}
    messages = [
        {"role": "developer", "content": parts},
        plain[1] | {"content": None, "refusal": None, "tool_calls": [sent_call]},
        plain[2],
    ]
    body = GREEDY | {"logprobs": True, "top_logprobs": 2, "messages": messages}
    completion = chat(oai, stream, extra_body={"tools": TOOLS}, **body)

    [expected] = client.generate(ids, max_new_tokens=8, top_logprobs=2).outputs
    [choice] = completion.choices
    assert completion.usage.prompt_tokens == len(ids)
    assert (choice.message.role, choice.message.content) == ("assistant", expected.text)
    entries = choice.logprobs.content
    assert [(e.logprob, [other.logprob for other in e.top_logprobs]) for e in entries] == [
        (e.logprob, [other.logprob for other in e.top]) for e in expected.logprobs
    ]
    assert bytes(b for e in entries for b in e.bytes).decode(errors="replace") == expected.text

    sent = {"role": "assistant", "reasoning": "hm"}
    sent["tool_calls"] = [{"name": "weather", "arguments": '{"city":"Oslo"}'}]
    over_grpc = [plain[0], sent, plain[2]]
    [same] = client.generate(over_grpc, tools=[WEATHER], max_new_tokens=8, top_logprobs=2).outputs
    assert same == expected


@either_way
@pytest.mark.parametrize("pieces", [QWEN_CALL, LLAMA_CALL], ids=["qwen", "llama3"])
def test_tool_calls_come_back_parsed(oai, tokenizer, pieces, stream):
    completion = chat(oai, stream, n=2, extra_body={"tools": TOOLS}, **say(tokenizer, *pieces, END))
    assert len(completion.choices) == 2
    for choice in completion.choices:
        [tool_call] = choice.message.tool_calls
        assert (choice.finish_reason, choice.message.content or None) == ("tool_calls", None)
        assert (tool_call.type, tool_call.function.name) == ("function", "weather")
        assert json.loads(tool_call.function.arguments) == {"city": "Paris"}
        assert tool_call.id


@either_way
@pytest.mark.parametrize(("parallel", "cities"), [(True, ["Paris", "Rome"]), (False, ["Paris"])])
def test_a_second_call_needs_parallel_tool_calls(oai, tokenizer, parallel, cities, stream):
    script = say(tokenizer, *QWEN_CALL, WHOLE_CALL, END)
    completion = chat(
        oai, stream, parallel_tool_calls=parallel, extra_body={"tools": TOOLS}, **script
    )
    calls = completion.choices[0].message.tool_calls
    assert [json.loads(call.function.arguments)["city"] for call in calls] == cities
    assert len({call.id for call in calls}) == len(cities)


@pytest.mark.parametrize("body", [{"tools": []}, {"tools": TOOLS, "tool_choice": "none"}])
def test_without_usable_tools_the_chat_is_a_plain_one(oai, tokenizer, body):
    script = say(tokenizer, *QWEN_CALL, END)
    completion, plain = chat(oai, False, **script, **body), chat(oai, False, **script)
    assert completion.choices[0].message.content == "".join(QWEN_CALL)
    assert completion.choices == plain.choices
    assert completion.usage.prompt_tokens == plain.usage.prompt_tokens


@either_way
@pytest.mark.parametrize("opened_by_template", [False, True])
def test_reasoning_is_kept_apart(oai, tokenizer, opened_by_template, stream):
    script = say(tokenizer, "" if opened_by_template else "<think>", "AB</think>\nCD", END)
    extra = {"chat_template_kwargs": {"think": opened_by_template}}
    [choice] = chat(oai, stream, extra_body=extra, **script).choices
    assert (choice.message.reasoning_content, choice.message.content) == ("AB", "CD")
    assert choice.finish_reason == "stop"


def test_max_completion_tokens_limits_a_chat(oai):
    completion = chat(oai, False, max_completion_tokens=3, extra_body={"ignore_eos": True})
    assert completion.usage.completion_tokens == 3
    assert completion.choices[0].finish_reason == "length"
