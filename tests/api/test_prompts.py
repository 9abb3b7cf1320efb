"""Every message reaches the prompt, through templates with the habits of the published ones."""

import json

import pytest
import transformers

from ftcoord.api.chat import Chat, Message, ToolCall
from ftcoord.api.chat.prompt import prompt_of
from ftcoord.errors import InvalidArgument
from tests.api.families import PLAIN, byte_tokenizer
from tests.support.checkpoints import tiny_checkpoint

TOOLS = [{"name": "weather", "strict": True}, {"name": "time", "description": "Now"}]
CALLS = [ToolCall("call_1", "weather", '{"city": "Oslo"}'), ToolCall("call_2", "time", "")]
TURNS = [
    [Message("developer", "Be brief"), Message("user", "Rain?")],
    [
        Message("assistant", "", "I ask", CALLS),
        Message("tool", "wet", tool_call_id="call_1"),
        Message("tool", "noon", tool_call_id="call_2"),
    ],
    [Message("assistant", "Yes"), Message("system", "Be kind"), Message("user", "Thanks")],
]


def template(body, calls="", before="", tools="{{ tools | tojson }}"):
    """`body` may refuse or skip a message `m`, and `calls` writes its call `c`."""
    return (
        f"{before}{{% if tools %}}{tools}{{% endif %}}{{% for m in messages %}}{body}"
        "<{{ m.role }}>{{ m.metadata }}{{ m.content }}"
        f"{{% for c in m.tool_calls %}}{calls}{{% endfor %}}{{% endfor %}}<assistant>"
    )


def refuse(condition):
    return f"{{% if {condition} %}}{{{{ raise_exception('not so') }}}}{{% endif %}}"


def skip(condition):
    return f"{{% if {condition} %}}{{% continue %}}{{% endif %}}"


def render(source, messages, tools=TOOLS, variables=None, **settings):
    tokenizer = byte_tokenizer(source)
    chat = Chat(messages, tools, variables or {}, 0, **settings)
    return tokenizer.decode(prompt_of(chat, tokenizer, lambda *_: None).ids)


NATIVE = "<call>{{ c.function.name }}{{ c.function.arguments | tojson }}"
NATIVE_ROUND = '<call>weather{"city": "Oslo"}<call>time{}<tool>wet<tool>noon'
ONE_BY_ONE = '<call>weather{"city": "Oslo"}<tool>wet<assistant><call>time{}<tool>noon'
PLAIN_ROUND = (
    '<assistant><tool_call>\n{"name": "weather", "arguments": {"city": "Oslo"}}\n</tool_call>\n'
    '<tool_call>\n{"name": "time", "arguments": {}}\n</tool_call>'
    "<user><tool_response>\nwet\n</tool_response>\n<tool_response>\nnoon\n</tool_response>"
)
LATE_SYSTEM = "m.role == 'system' and not loop.first"
HABITS = {
    "takes everything": (template("", NATIVE), [NATIVE_ROUND, "<system>Be kind<user>Thanks"]),
    "knows no tools": (PLAIN, ['Be brief\n\nYou can call these tools:\n{"name"', PLAIN_ROUND]),
    "alternates, with no system": (
        template(refuse("m.role != ['user', 'assistant'][loop.index0 % 2]"), tools=""),
        ["<user>Be brief\n\nYou can", PLAIN_ROUND, "<user>Be kind\n\nThanks"],
    ),
    "refuses a late system": (template(refuse(LATE_SYSTEM), NATIVE), [NATIVE_ROUND, "<user>Be k"]),
    "drops a late system": (template(skip(LATE_SYSTEM), NATIVE), [NATIVE_ROUND, "<user>Be kind"]),
    "refuses two calls": (template(refuse("m.tool_calls | length > 1"), NATIVE), [ONE_BY_ONE]),
    "keeps one call": (template("", skip("not loop.first") + NATIVE), [ONE_BY_ONE]),
    "drops calls": (
        template("", before="{# <|tool_call|> #}"),
        ['<|tool_call|>[{"name": "weather", "arguments": {"city": "Oslo"}}, {', "]<tool>wet"],
    ),
    "drops results": (template(skip("m.role == 'tool'"), NATIVE), ["{}<user><tool_response>"]),
    "wants observations": (
        template(skip("m.role == 'tool'"), before="{# <|observation|> #}"),
        ['<assistant>weather{"city": "Oslo"}<assistant>time{}<observation>wet<observation>noon'],
    ),
    "wants a description": (
        template("", NATIVE, tools="{{ tools[0].function.name + tools[0].function.description }}"),
        [NATIVE_ROUND],
    ),
    "names a result": (template("{{ m.name }}", NATIVE), ["weather<tool>wettime<tool>noon"]),
}


@pytest.mark.parametrize(("source", "expected"), HABITS.values(), ids=HABITS)
def test_an_agent_s_turns_all_render_and_each_extends_the_last(source, expected):
    messages, prompt = [], ""
    for turn, choice in zip(TURNS, ["required", "auto", "auto"], strict=True):
        messages += turn
        earlier, prompt = prompt, render(source, messages, tool_choice=choice)
        assert prompt.startswith(earlier)
    assert [part for part in expected if part not in prompt] == []
    assert all(message.content in prompt for message in messages)
    assert "strict" not in prompt


def test_ids_are_shortened_for_a_template_that_demands_nine_characters():
    bad = "{0} is defined and ({0} | length != 9 or not {0}.isalnum())"
    source = template(
        refuse(bad.format("m.tool_call_id")) + "({{ m.tool_call_id }})",
        refuse(bad.format("c.id")) + "({{ c.id }})" + NATIVE,
    )
    prompt = render(source, TURNS[0] + TURNS[1]).replace("()", "")
    first, second, *answered = [part[:9] for part in prompt.split("(")[1:]]
    assert first != second
    assert answered == [first, second]


def test_calls_without_ids_are_split_in_their_order():
    calls = [ToolCall("", call.name, call.arguments) for call in CALLS]
    turn = [Message("assistant", "", "", calls), Message("tool", "wet"), Message("tool", "noon")]
    assert ONE_BY_ONE in render(HABITS["refuses two calls"][0], TURNS[0] + turn)


def test_a_system_message_is_kept_where_the_template_shows_it_only_before_a_last_question():
    source = template(skip("m.role == 'system' and messages[-1].role != 'user'"), NATIVE)
    assert "<user>Be brief\n\nRain?" in render(source, TURNS[0] + TURNS[1])


@pytest.mark.parametrize("arguments", ['{"a": ', "[1]", "null", "hi", '{"a": "\\ud800"}'])
def test_broken_arguments_of_a_past_call_are_shown_as_they_were(arguments):
    call = Message("assistant", "", "", [ToolCall("1", "time", arguments)])
    assert json.dumps({"invalid_json": arguments}) in render(template("", NATIVE), [call])


def test_a_message_that_cannot_be_rendered_is_refused():
    messages = [Message("user", "Hi"), Message("critic", "Hi")]
    with pytest.raises(InvalidArgument, match=r"^messages\[1\] would be lost.*'critic'"):
        render(template(skip("m.role == 'critic'")), messages)
    with pytest.raises(InvalidArgument, match=r"not so$"):
        render(template(refuse("m.role == 'critic'")), messages)


@pytest.mark.parametrize(
    ("settings", "shown"),
    [
        ({}, "//"),
        ({"reasoning_effort": "high"}, "high/True/True"),
        ({"reasoning_effort": "none"}, "none/False/False"),
        ({"thinking": False}, "/False/False"),
        ({"reasoning_effort": "low", "variables": {"enable_thinking": False}}, "low/False/"),
    ],
)
def test_the_effort_reaches_the_template(settings, shown):
    source = "{{ reasoning_effort }}/{{ enable_thinking }}/{{ thinking }}" + PLAIN
    assert render(source, TURNS[0], [], **settings).startswith(f"{shown}<system>")


@pytest.mark.parametrize("content", ["m.content", "m.content | trim"])
def test_a_final_message_is_continued_as_transformers_does(tmp_path, content):
    theirs = transformers.AutoTokenizer.from_pretrained(tiny_checkpoint("llama", tmp_path))
    source = "{% for m in messages %}<{{ m.role }}>{{ " + content + " }}<end>{% endfor %}"
    messages = [Message("user", "Once"), Message("assistant", "Once upon ")]
    plain = [{"role": message.role, "content": message.content} for message in messages]
    expected = theirs.apply_chat_template(
        plain, chat_template=source, continue_final_message=True, tokenize=False
    )
    assert render(source, messages, [], continue_final_message=True) == expected
    with pytest.raises(InvalidArgument, match=r"^continue_final_message needs"):
        render(source, messages[:1], [], continue_final_message=True)
