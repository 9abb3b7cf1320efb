"""The `chat_template` key, and the chat formats that are built in."""

import asyncio
import json

import pytest

from ftcoord.api.chat import Chat, Message, ToolCall
from ftcoord.api.chat.formats import CALL_FORMATS
from ftcoord.api.chat.prompt import prompt_of
from ftcoord.api.chat.reply import Reply
from ftcoord.engine.request import Request
from tests.checkpoints.support import edit_json, refusal
from tests.checkpoints.test_text_files import WAYS_TO_SAVE
from tests.checkpoints.test_tokenizers import CHAT, load, train_like_llama
from tests.support.checkpoints import open_model

TEMPLATE = "{{ eos_token }}{% for m in messages %}\né {{ m.content }}\n{% endfor %}\n"
RENDERED = "<|end|>é Hello\né the rain\né and there\n"


def prompt(tokenizer, messages, tools=()):
    chat = Chat(messages, tools, {}, 0)
    return chat, prompt_of(chat, tokenizer, lambda *_: None)


@pytest.mark.parametrize("has_its_own", [True, False])
def test_the_operator_s_template_is_used_however_it_was_saved(llama, tmp_path, has_its_own):
    if not has_its_own:
        (llama / "chat_template.jinja").unlink()
    files = {"own.jinja": TEMPLATE, "own.json": json.dumps({"chat_template": TEMPLATE}, indent=1)}
    for name, text in files.items():
        for mark, encoding, newline in WAYS_TO_SAVE:
            (tmp_path / name).write_text(mark + text, encoding, newline=newline)
            tokenizer = open_model(llama, chat_template=tmp_path / name).tokenizer
            assert tokenizer.render_chat(CHAT) == RENDERED


@pytest.mark.parametrize(
    ("name", "data", "cause"),
    [
        ("missing", None, "cannot be read (No such file"),
        ("empty", b"", "leaves the messages out"),
        ("ollama", b"\n{{ if .System }}{{ .System }}{{ end }}", "is not a Jinja template (line 2"),
        ("raises", b"{{ raise_exception('no') }}", "fails on a simple question"),
        ("other.json", b'{"model_max_length": 1}', "under the key chat_template"),
        ("broken.json", b"{", "under the key chat_template"),
        ("ansi", TEMPLATE.encode("cp1252"), "save it as UTF-8"),
    ],
)
def test_a_template_that_cannot_work_stops_the_start(llama, tmp_path, name, data, cause):
    if data is not None:
        (tmp_path / name).write_bytes(data)
    error = refusal(llama, chat_template=tmp_path / name)
    assert str(tmp_path / name) in error
    assert cause in error


def test_a_sentencepiece_answer_loses_its_leading_space_in_a_chat_only(tmp_path):
    ids = train_like_llama(tmp_path).encode("the rain")
    template = {"chat_template": "{{ messages[0].content }}"}
    edit_json(tmp_path / "tokenizer_config.json", tokenizer_class="LlamaTokenizer", **template)
    tokenizer = load(tmp_path)
    chat, rendered = prompt(tokenizer, [Message("user", "Hello")])
    plain = Request("", rendered.ids, detokenizer=tokenizer.detokenizer)
    in_chat = asyncio.run(Reply(chat, rendered, None).attach(plain, tokenizer, None))
    texts = ["".join(map(each.detokenizer(each.prompt).step, ids)) for each in (plain, in_chat)]
    assert texts == [" the rain", "the rain"]


def test_chatglm_is_shown_past_calls_in_its_own_form_or_in_the_plain_one(tmp_path):
    train_like_llama(tmp_path)
    messages = [
        Message("user", "Hello"),
        Message("assistant", "", "", [ToolCall("1", "weather", '{"city": "Oslo", "hot": true}')]),
        Message("tool", "the rain", tool_call_id="1"),
    ]
    edit_json(tmp_path / "tokenizer_config.json", tokenizer_class="ChatGLMTokenizer")
    third = load(tmp_path)
    _, rendered = prompt(third, messages, [{"name": "weather"}])
    text = third.decode(rendered.ids, skip_special_tokens=False).replace(" ", "")
    call = "<|assistant|>weather\n```python\ntool_call(city='Oslo',hot=True)\n```"
    assert text.endswith(f"{call}<|observation|>\ntherain<|assistant|>")
    assert rendered.dialect.calls is CALL_FORMATS["chatglm3"]

    edit_json(tmp_path / "tokenizer_config.json", name_or_path="THUDM/chatglm2-6b")
    second = load(tmp_path)
    text = second.decode(prompt(second, messages, [{"name": "weather"}])[1].ids)
    assert all(part in text for part in ("You can call", '"city": "Oslo"', "<tool_response>"))
