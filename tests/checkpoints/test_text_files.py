"""A checkpoint's text files give the same result however an editor on Windows saved them."""

import json
import shutil

import pytest

from tests.checkpoints.support import DATA, edit_json, refusal
from tests.checkpoints.test_formats import save, take_tensors
from tests.checkpoints.test_tokenizer_code import TOKENIZER
from tests.checkpoints.test_tokenizers import CHAT, TEXTS
from tests.support.checkpoints import CHAT_TEMPLATE, open_model

WAYS_TO_SAVE = [
    ("", "utf-8", "\r\n"),
    ("", "utf-8", "\r"),
    ("\ufeff", "utf-8", "\r\n"),
    ("\ufeff", "utf-16-le", "\r\n"),
]


def usual(folder):
    save(take_tensors(folder), folder, "safetensors", shards=2)
    edit_json(folder / "generation_config.json", repetition_penalty=1.5)
    edit_json(folder / "special_tokens_map.json", eos_token="<|turn|>")
    template = "{% if messages %}\né\n{{ 'a\nb' }}\n{% endif %}\n" + CHAT_TEMPLATE + "\n"
    (folder / "chat_template.jinja").write_text(template, encoding="utf-8")


def added_tokens(folder):
    edit_json(folder / "added_tokens.json", rain=512)


def vocab_and_merges(folder):
    model = json.loads((folder / "tokenizer.json").read_bytes())["model"]
    (folder / "tokenizer.json").unlink()
    edit_json(folder / "vocab.json", **model["vocab"])
    lines = ["#version: 0.2", *map(" ".join, model["merges"]), ""]
    (folder / "merges.txt").write_text("\n".join(lines), encoding="utf-8")
    edit_json(folder / "tokenizer_config.json", tokenizer_class="GPT2Tokenizer")


def code(folder):
    (folder / "tokenizer.json").unlink()
    (folder / "shift.py").write_text(TOKENIZER)
    named = {"auto_map": {"AutoTokenizer": ["shift.ShiftTokenizer", None]}}
    (folder / "tokenizer_config.json").write_text(json.dumps(named))


def fastertransformer(folder):
    shutil.copytree(DATA / "gpt2-tiny-ft" / "2-gpu", folder, dirs_exist_ok=True)


def result(folder):
    checkpoint = open_model(folder, trust_remote_code=True)
    tokenizer = checkpoint.tokenizer
    ids = [*map(tokenizer.encode, TEXTS), tokenizer.encode_chat(CHAT)]
    return checkpoint.spec, checkpoint.manifest.id, checkpoint.end_ids, checkpoint.defaults, ids


@pytest.mark.parametrize("layout", [usual, added_tokens, vocab_and_merges, code, fastertransformer])
def test_byte_order_marks_and_line_ends_change_nothing(llama, layout):
    layout(llama)
    expected = result(llama)
    suffixes = (".ini", ".jinja", ".json", ".py", ".txt")
    texts = {path: path.read_text("utf-8") for path in llama.iterdir() if path.suffix in suffixes}
    for mark, encoding, newline in WAYS_TO_SAVE:
        for path, text in texts.items():
            path.write_text(mark + text, encoding, newline=newline)
        assert result(llama) == expected, (mark, encoding, newline)


def test_stray_blanks_among_the_merges_change_nothing(llama):
    vocab_and_merges(llama)
    expected, path = result(llama), llama / "merges.txt"
    path.write_bytes(path.read_bytes().replace(b"\n", b" \n") + b"\n  \n")
    assert result(llama) == expected


@pytest.mark.parametrize("name", ["chat_template.jinja", "tokenizer.json", "config.json"])
def test_a_file_in_a_code_page_is_named_and_not_guessed_at(llama, name):
    (llama / name).write_text('{"note": "é"}', encoding="cp1252")
    error = refusal(llama)
    assert f"{llama / name} is not valid text" in error
    assert "save it as UTF-8" in error


def test_a_text_file_that_no_code_reads_may_hold_anything(llama):
    code(llama)
    expected = result(llama)
    (llama / "LICENSE.txt").write_text("© Acme", encoding="cp1252")
    assert result(llama) == expected
