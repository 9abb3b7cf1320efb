"""Each kind of tokenizer against the library, or the description, that defines it."""

import io
import json
import random

import pytest
import sentencepiece
import transformers

from ftcoord.checkpoints.hub import open_repository
from ftcoord.checkpoints.tokenizers import load_tokenizer
from ftcoord.errors import InvalidArgument
from tests.checkpoints.support import edit_json, refusal
from tests.support.checkpoints import open_model

TEXTS = [
    "Hello world",
    "the rain , it's  here\n\n\tand   there ",
    "naïve 你好 🙂👩‍👩‍👧 �",
    "",
]
CHAT = [
    {"role": "user", "content": "Hello"},
    {"role": "assistant", "content": "the rain"},
    {"role": "user", "content": "and there"},
]


def load(name):
    return load_tokenizer(open_repository(str(name), "main", print), trust_remote_code=False)


def train(path, **options):
    """A small SentencePiece model with byte fallback."""
    rng, model = random.Random(0), io.BytesIO()
    words = ["Hello", "world", "the", "rain", "it's", "here", "and", "there", "Round", "问", "答"]
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=(" ".join(rng.choices(words, k=8)) for _ in range(200)),
        model_writer=model,
        vocab_size=400,
        hard_vocab_limit=False,
        byte_fallback=True,
        minloglevel=2,
        num_threads=1,
        **options,
    )
    path.write_bytes(model.getvalue())
    return sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())


def train_like_llama(folder):
    verbatim = {"normalization_rule_name": "identity", "remove_extra_whitespaces": False}
    return train(folder / "tokenizer.model", model_type="bpe", **verbatim)


def assert_like_transformers(name):
    ours, theirs = load(name), transformers.AutoTokenizer.from_pretrained(name)
    for text in [*TEXTS, f"a{theirs.eos_token} b"]:
        for special in (True, False):
            ids = ours.encode(text, special)
            assert ids == theirs.encode(text, add_special_tokens=special)
            assert ours.decode(ids, special) == theirs.decode(ids, skip_special_tokens=special)
    assert ours.can_chat == bool(theirs.chat_template)
    if ours.can_chat:
        expected = theirs.apply_chat_template(CHAT, add_generation_prompt=True)
        assert ours.encode_chat(CHAT) == expected["input_ids"]
    return theirs


@pytest.mark.parametrize(
    "name",
    ["openai-community/gpt2", "EleutherAI/pythia-70m", "HuggingFaceTB/SmolLM2-135M-Instruct"],
)
def test_published_tokenizers_match_transformers(name):
    assert open_model(name).end_ids == {assert_like_transformers(name).eos_token_id}


@pytest.mark.parametrize("add_bos", [True, False])
def test_vocab_and_merges_alone_match_transformers(llama, add_bos):
    """OPT is published like this."""
    whole = json.loads((llama / "tokenizer.json").read_text())
    (llama / "tokenizer.json").unlink()
    added = {token["content"]: token["id"] for token in whole["added_tokens"]}
    (llama / "vocab.json").write_text(json.dumps(whole["model"]["vocab"] | added))
    (llama / "merges.txt").write_text("\n".join(map(" ".join, whole["model"]["merges"])))
    settings = {"tokenizer_class": "GPT2Tokenizer", "add_bos_token": add_bos}
    edit_json(llama / "tokenizer_config.json", **settings)
    assert_like_transformers(llama)
    assert load(llama).encode("a") == [added["<|start|>"]] * add_bos + [97]


@pytest.mark.parametrize("add_bos", [True, False])
def test_a_sentencepiece_file_matches_sentencepiece_and_so_does_its_json(tmp_path, add_bos):
    pieces = train_like_llama(tmp_path)
    settings = {"tokenizer_class": "LlamaTokenizer", "add_bos_token": add_bos}
    edit_json(tmp_path / "tokenizer_config.json", **settings)
    transformers.AutoTokenizer.from_pretrained(tmp_path).save_pretrained(tmp_path / "json")
    for tokenizer in (load(tmp_path), load(tmp_path / "json")):
        assert tokenizer.end_ids == {pieces.eos_id()}
        for text in TEXTS:
            assert tokenizer.encode(text) == pieces.encode(text, add_bos=add_bos)
            assert tokenizer.decode(pieces.encode(text)) == text

    # Older tools changed the setting and left the file alone.
    edit_json(tmp_path / "json" / "tokenizer_config.json", add_bos_token=not add_bos)
    assert_like_transformers(tmp_path / "json")


def test_a_stream_goes_on_from_any_point_in_whole_characters(tiny_llama, tmp_path):
    train_like_llama(tmp_path)
    edit_json(tmp_path / "tokenizer_config.json", tokenizer_class="LlamaTokenizer")
    text = " ".join(TEXTS[:3]).removesuffix(" �")
    for tokenizer in (load(tiny_llama), load(tmp_path)):
        ids = tokenizer.encode(text)
        for cut in range(len(ids)):
            stream = tokenizer.detokenizer(ids[:cut])
            before = tokenizer.decode(ids[:cut]).removesuffix("�")
            assert before + "".join(map(stream.step, ids[cut:])) == text


@pytest.mark.parametrize("offset", [0, 20_000])
def test_the_first_chatglm(tmp_path, offset):
    marks = ["<n>", "[MASK]", "[gMASK]", "<sop>", "<eop>", "<|tab|>"]
    blanks = [f"<|blank_{n}|>" for n in range(2, 81)]
    pieces = train(tmp_path / "ice_text.model", pad_id=3, user_defined_symbols=marks + blanks)
    settings = {} if offset else {"num_image_tokens": 0}
    edit_json(tmp_path / "tokenizer_config.json", tokenizer_class="ChatGLMTokenizer", **settings)
    tokenizer = load(tmp_path)

    def plain(text):
        return [offset + piece for piece in pieces.encode(text)]

    mask, gmask, sop, eop = (offset + pieces.piece_to_id(mark) for mark in marks[1:5])
    spaced = f"the\nrain\tand   there{' ' * 83}here"
    spelled = "the<n>rain<|tab|>and<|blank_3|>there<|blank_80|><|blank_3|>here"
    assert tokenizer.encode(spaced) == [*plain(spelled), gmask, sop]
    assert tokenizer.decode([*tokenizer.encode(spaced), eop, offset + 9999]) == spaced
    assert tokenizer.encode("the  [MASK]\n rain", False) == [*plain("the"), mask, *plain("rain")]
    assert tokenizer.end_ids == {eop}

    rounds = "[Round 0]\n问\uff1aHello\n答\uff1athe rain\n[Round 1]\n问\uff1aand there\n答\uff1a"
    assert tokenizer.encode_chat(CHAT) == tokenizer.encode(rounds)
    assert tokenizer.encode_chat(CHAT[:1]) == tokenizer.encode("Hello")
    with pytest.raises(InvalidArgument, match="no system role"):
        tokenizer.encode_chat([{"role": "system", "content": "Hello"}, *CHAT])


def test_chatglm2_and_3(tmp_path):
    pieces, config = train_like_llama(tmp_path), tmp_path / "tokenizer_config.json"
    _, gmask, _, sop, _, system, user, assistant, observation = range(len(pieces), len(pieces) + 9)
    edit_json(config, tokenizer_class="ChatGLMTokenizer")
    third = load(tmp_path)
    for text in [*TEXTS, "<|user|>"]:
        assert third.encode(text) == [gmask, sop, *pieces.encode(text)]
        assert third.decode(third.encode(text)) == text
    assert third.end_ids == {2, user, observation}

    def message(role, content):
        return [role, *pieces.encode("\n"), *pieces.encode(content)]

    talk = [*message(user, "Hello"), *message(assistant, "the rain"), *message(user, "and there")]
    assert third.encode_chat(CHAT) == [gmask, sop, *talk, assistant]
    tools = [{"type": "function", "function": {"name": "天气"}}]
    listed = message(system, 'Hello\n[\n    {\n        "name": "天气"\n    }\n]')
    chat = [{"role": "system", "content": "Hello"}, *CHAT]
    assert third.encode_chat(chat, tools) == [gmask, sop, *listed, *talk, assistant]

    edit_json(config, name_or_path="THUDM/chatglm2-6b")
    second = load(tmp_path)
    rounds = "[Round 1]\n\n问\uff1aHello\n\n答\uff1a"
    assert second.encode_chat(CHAT[:1]) == [gmask, sop, *pieces.encode(rounds)]
    assert second.end_ids == {2}


def test_a_damaged_or_absent_tokenizer_is_explained(llama, tmp_path):
    assert "holds no tokenizer" in refusal(llama, tokenizer=str(tmp_path))
    (llama / "tokenizer.json").write_text('{"version": ')
    assert f"cannot load the tokenizer of {llama}" in refusal(llama)
