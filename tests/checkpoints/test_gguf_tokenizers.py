"""A tokenizer that is rebuilt from GGUF's keys gives the ids and the text of its original."""

import json
import random

import gguf
import pytest
import transformers
from gguf import TokenType
from sentencepiece import sentencepiece_model_pb2

from ftcoord.checkpoints.gguf.header import read_header
from ftcoord.checkpoints.settings import Settings
from ftcoord.checkpoints.tokenizers import chatglm
from ftcoord.checkpoints.tokenizers.gguf import end_ids, load
from ftcoord.checkpoints.tokenizers.splitting import SPLITTINGS
from tests.checkpoints.test_tokenizers import CHAT, TEXTS, train_like_llama
from tests.support.gguf_files import add_tokenizer, finish

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_PIECES = [
    *("the", "Hello", "World", "rain", "HTTPServer", "don't", "I'LL", "1", "2024", "3.14159"),
    *(" ", " ", "  ", "    ", "\t", "\n", "\n\n", "\r\n", ".", "...", "?!", "()", "=>", "/"),
    *("é", "e\u0301", "Ω", "²", "你好", "問", "こんにちは", "नमस्ते", "🙂", "\u00a0", "\u3000"),
]


def texts(*marks):
    rng = random.Random(0)
    return TEXTS + ["".join(rng.choices([*_PIECES, *marks], k=12)) for _ in range(300)]


def keys_of(tmp_path, add, architecture="llama"):
    add(writer := gguf.GGUFWriter(tmp_path / "vocabulary.gguf", architecture))
    with (path := finish(writer)).open("rb") as stream:
        return Settings(read_header(stream, path.stat().st_size, "test").keys, "test")


def assert_same(ours, theirs):
    for text in texts(*map(str, theirs.added_tokens_decoder.values())):
        for special in (True, False):
            ids = ours.encode(text, special)
            assert ids == theirs.encode(text, add_special_tokens=special), text
            assert ours.decode(ids, special) == theirs.decode(ids, skip_special_tokens=special)
    if theirs.chat_template:
        expected = theirs.apply_chat_template(CHAT, add_generation_prompt=True)
        assert ours.encode_chat(CHAT) == expected["input_ids"]


@pytest.mark.parametrize(
    ("name", "splitting"),
    [("openai-community/gpt2", "gpt-2"), ("EleutherAI/pythia-70m", "olmo"), (SMOL, "smollm")],
)
def test_a_published_tokenizer(tmp_path, name, splitting):
    """The original is tokenizer.json as it stands, which a model's own class may simplify."""
    keys = keys_of(tmp_path, lambda writer: add_tokenizer(writer, name, splitting))
    assert_same(load(keys), transformers.PreTrainedTokenizerFast.from_pretrained(name))


@pytest.mark.parametrize(
    ("kind", "splitting"), [("Qwen2Tokenizer", "qwen2"), ("Qwen3_5Tokenizer", "qwen35")]
)
def test_a_way_of_splitting_that_transformers_has_a_class_for(tmp_path, kind, splitting):
    gpt2 = transformers.AutoTokenizer.from_pretrained("openai-community/gpt2")
    model = json.loads(gpt2.backend_tokenizer.to_str())["model"]
    theirs = getattr(transformers, kind)(model["vocab"], list(map(tuple, model["merges"])))
    theirs.save_pretrained(tmp_path)
    assert_same(load(keys_of(tmp_path, lambda w: add_tokenizer(w, tmp_path, splitting))), theirs)


@pytest.mark.parametrize("splitting", SPLITTINGS)
def test_no_way_of_splitting_loses_text(tmp_path, tiny_llama, splitting):
    tokenizer = load(keys_of(tmp_path, lambda w: add_tokenizer(w, tiny_llama, splitting)))
    for text in texts()[:20]:
        text = text.replace("\u0301", "")  # which some compose
        assert tokenizer.decode(tokenizer.encode(text)) == text


def add_pieces(writer, path, appended=(), splitting="default", model="llama"):
    pieces = sentencepiece_model_pb2.ModelProto.FromString(path.read_bytes()).pieces
    writer.add_tokenizer_model(model)
    writer.add_tokenizer_pre(splitting)
    writer.add_token_list([*(piece.piece for piece in pieces), *appended])
    writer.add_token_scores([piece.score for piece in pieces] + [0.0] * len(appended))
    writer.add_token_types([piece.type for piece in pieces] + [TokenType.CONTROL] * len(appended))
    writer.add_bos_token_id(1)
    writer.add_eos_token_id(2)
    return len(pieces)


@pytest.mark.parametrize("adds_space", [True, False])
def test_sentencepiece(tmp_path, adds_space):
    def add(writer):
        add_pieces(writer, tmp_path / "tokenizer.model")
        writer.add_add_space_prefix(adds_space)

    original = train_like_llama(tmp_path)
    ours = load(keys_of(tmp_path, add))
    options = {"add_bos_token": True, "add_prefix_space": adds_space}
    assert_same(ours, transformers.LlamaTokenizer.from_pretrained(tmp_path, **options))
    if adds_space:
        for text in [text for text in texts() if not text.startswith(" ")]:
            assert ours.encode(text, False) == original.encode(text)


def test_gemma4s_pieces_come_with_their_merges(tmp_path):
    def add(writer):
        add_pieces(writer, tmp_path / "tokenizer.model", model="gemma4")
        writer.add_token_merges([" ".join(pair) for pair in model["merges"]])
        writer.add_add_space_prefix(False)

    train_like_llama(tmp_path)
    pieces = transformers.LlamaTokenizer.from_pretrained(tmp_path)
    model = json.loads(pieces.backend_tokenizer.to_str())["model"]
    marks = {"bos_token": "<s>", "eos_token": "</s>", "pad_token": None, "mask_token": None}
    merges = list(map(tuple, model["merges"]))
    theirs = transformers.GemmaTokenizer(model["vocab"], merges, add_bos_token=True, **marks)
    assert_same(load(keys_of(tmp_path, add)), theirs)


def test_gpt_oss_goes_on_after_the_end_of_one_message(tmp_path):
    size = len(train_like_llama(tmp_path))
    marks = ["<|end|>", "<|return|>", "<|call|>"]
    keys = keys_of(tmp_path, lambda w: add_pieces(w, tmp_path / "tokenizer.model", marks))
    assert set(end_ids(keys)) == {2, size + 1, size + 2}


def test_phi3s_marks_swallow_the_spaces_after_them_and_end_a_turn(tmp_path):
    size = len(train_like_llama(tmp_path))
    keys = keys_of(
        tmp_path,
        lambda w: add_pieces(w, tmp_path / "tokenizer.model", ["<|user|>", "<|end|>"]),
        "phi3",
    )
    assert load(keys).encode("<|user|>\n<|end|>\n") == [1, size, size + 1]
    assert set(end_ids(keys)) == {2, size + 1}


def test_chatglm3(tmp_path):
    original = chatglm.ChatGlm3(train_like_llama(tmp_path))
    marks = "[MASK] [gMASK] [sMASK] sop eop <|system|> <|user|> <|assistant|> <|observation|>"
    path = tmp_path / "tokenizer.model"
    ours = load(keys_of(tmp_path, lambda w: add_pieces(w, path, marks.split(), "chatglm-spm")))
    for text in texts("philosophy"):
        assert ours.encode(text) == original.encode(text)
    assert (ours.encode_chat(CHAT), ours.end_ids) == (original.encode_chat(CHAT), original.end_ids)
