"""Tokenizers as publishers and older tools lay them out, each against AutoTokenizer."""

import base64
import itertools
import json
import random
import shutil

import pytest
import tiktoken
import transformers
from tokenizers import Regex, Tokenizer, normalizers, pre_tokenizers, processors
from transformers.models.auto import tokenization_auto

from ftcoord.checkpoints.tokenizers import auto, classes
from tests.checkpoints.support import edit_json
from tests.checkpoints.test_tokenizers import CHAT, TEXTS, load, train_like_llama
from tests.support.checkpoints import CHAT_TEMPLATE

WORDS = r"[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
MARKS = ["<s>", "</s>", "<unk>", "<|endoftext|>", "<|end|>", "<|turn|>", "<x>", "<bos>", "<pad>"]
PIECES = [*MARKS, "hi", "the", "rain", "it's", "2024", " ", " ", "  ", "\n\n", "e\u0301", "你", "."]
TEMPLATE = "{{ bos_token }}{{ pad_token }}{{ image_token }}" + CHAT_TEMPLATE + "{{ eos_token }}"


@pytest.fixture(scope="module")
def files(tiny_llama, tmp_path_factory):
    """Two tokenizer.json: byte-level as Llama 3's, and from SentencePiece as Llama 2's."""
    byte_level = Tokenizer.from_file(str(tiny_llama / "tokenizer.json"))
    byte_level.model.ignore_merges = True
    byte_level.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(WORDS), "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    byte_level.post_processor = processors.TemplateProcessing(
        "<|start|> $A", special_tokens=[("<|start|>", 509)]
    )

    train_like_llama(folder := tmp_path_factory.mktemp("pieces"))
    pieces = transformers.LlamaTokenizer.from_pretrained(folder, add_bos_token=True)
    pieces = pieces.backend_tokenizer
    pieces.normalizer = normalizers.Sequence(
        [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    )
    pieces.pre_tokenizer = None
    return {"bytes": byte_level.to_str(), "pieces": pieces.to_str()}


@pytest.fixture
def lay_out(files, tmp_path):
    numbers = itertools.count()

    def write(file, model_type, declared, *, listed=False, **settings):
        """`listed` repeats the added tokens in the config, as transformers 4.34 to 4.57 did."""
        (folder := tmp_path / str(next(numbers))).mkdir()
        (folder / "tokenizer.json").write_text(files[file])
        if listed:
            added = json.loads(files[file])["added_tokens"]
            settings["added_tokens_decoder"] = {token.pop("id"): token for token in added}
        if declared:
            settings["tokenizer_class"] = declared
        edit_json(folder / "tokenizer_config.json", chat_template=TEMPLATE, **settings)
        edit_json(folder / "config.json", **({"model_type": model_type} if model_type else {}))
        return folder

    return write


@pytest.fixture
def fast_only(monkeypatch):
    monkeypatch.setattr(auto, "load", lambda *_, **__: pytest.fail("it was left to transformers"))


def assert_same(folder, count=40):
    ours = load(folder)
    theirs = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    rng = random.Random(0)
    for text in [*TEXTS, *("".join(rng.choices(PIECES, k=8)) for _ in range(count))]:
        for special in (True, False):
            ids = ours.encode(text, special)
            assert ids == theirs.encode(text, add_special_tokens=special), text
            assert ours.decode(ids, special) == theirs.decode(ids, skip_special_tokens=special)
    assert ours.end_ids == {theirs.eos_token_id} - {None}
    assert ours.size == len(theirs)
    if theirs.chat_template:
        chat = [CHAT[0], CHAT[1] | {"reasoning_content": "hi"}, CHAT[2]]
        for tools in (None, [{"name": "rain"}]):
            expected = theirs.apply_chat_template(chat, tools, add_generation_prompt=True)
            assert ours.encode_chat(chat, tools) == expected["input_ids"]
    return ours


def token(content, **flags):
    return {"content": content, "lstrip": False, "rstrip": False, "normalized": False} | flags


ENDS = {"bos_token": "<|start|>", "eos_token": "<|end|>"}
TYPED_ENDS = {role: token(text, __type="AddedToken") for role, text in ENDS.items()}
USUAL = {
    "DeepSeek-V3": ("bytes", "deepseek_v3", "LlamaTokenizerFast", TYPED_ENDS | {"legacy": True}),
    "DeepSeek-R1-Distill-Qwen": ("bytes", "qwen2", "LlamaTokenizerFast", TYPED_ENDS),
    "Gemma 3": ("pieces", "gemma3", "GemmaTokenizer", {"extra_special_tokens": {"a_token": "<s>"}}),
    "Gemma 4": ("pieces", "gemma4", "GemmaTokenizer", {"image_token": "</s>"}),
    "GLM-4.5": ("bytes", "glm4_moe", "PreTrainedTokenizer", ENDS | {"remove_space": False}),
    "gpt-oss": ("bytes", "gpt_oss", "PreTrainedTokenizerFast", ENDS),
    "gpt2": ("bytes", "gpt2", None, {}),
    "granite": ("bytes", "granitemoe", "GPT2Tokenizer", ENDS | {"add_bos_token": False}),
    "Llama 2": ("pieces", "llama", "LlamaTokenizer", {"legacy": False}),
    "Llama 2, legacy": ("pieces", "llama", "LlamaTokenizer", {"legacy": True}),
    "Llama 2, no space": ("pieces", "llama", "LlamaTokenizer", {"add_prefix_space": False}),
    "Llama 3": ("bytes", "llama", "PreTrainedTokenizerFast", ENDS),
    "Mistral": ("pieces", "mistral", "LlamaTokenizer", {"legacy": False, "eos_token": "</s>"}),
    "Mistral 3": ("bytes", "mistral3", "LlamaTokenizerFast", ENDS),
    "OPT, with a space": ("bytes", "opt", "GPT2Tokenizer", {"add_prefix_space": True}),
    "Phi-3": ("pieces", "phi3", "LlamaTokenizer", {"legacy": False}),
    "pythia": ("bytes", "gpt_neox", "GPTNeoXTokenizer", {"add_bos_token": True}),
    "Qwen3.5": ("bytes", "qwen3_5", "Qwen2Tokenizer", ENDS | {"unk_token": None}),
    "Qwen3": ("bytes", "qwen3", "Qwen2Tokenizer", ENDS | {"unk_token": None, "bos_token": None}),
    "SmolLM2": ("bytes", "llama", "GPT2Tokenizer", {"additional_special_tokens": ["<|turn|>"]}),
}


@pytest.mark.parametrize("listed", [False, True])
@pytest.mark.parametrize("name", USUAL)
def test_a_usual_layout_starts_fast_and_so_does_its_saved_copy(lay_out, fast_only, name, listed):
    *kind, settings = USUAL[name]
    assert_same(folder := lay_out(*kind, listed=listed, **settings))
    transformers.AutoTokenizer.from_pretrained(folder).save_pretrained(folder)
    assert_same(folder, count=5)


@pytest.mark.parametrize(
    "name",
    [
        "openai-community/gpt2",
        "EleutherAI/pythia-70m",
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        "ibm-granite/granite-3.1-1b-a400m-instruct",
    ],
)
@pytest.mark.slow
def test_a_published_tokenizer_starts_fast(fast_only, name):
    assert_same(name, count=300)


def test_each_model_type_has_the_class_that_transformers_registers():
    for model_type, ours in classes.REGISTERED.items():
        theirs = tokenization_auto.TOKENIZER_MAPPING_NAMES.get(model_type)
        assert ours == (classes.GENERIC if theirs == "MistralCommonBackend" else theirs), model_type


OVERRULING = ("qwen2", "qwen3_5", "qwen3_5_moe")


@pytest.mark.slow
@pytest.mark.parametrize("model_type", [*filter(None, classes.REGISTERED), "olmo2", "phi", "acme"])
def test_any_class_may_be_declared_for_any_model_type(lay_out, model_type):
    for declared in [None, "BloomTokenizerFast", "AcmeTokenizer", *classes.CLASSES]:
        kind = declared or classes.REGISTERED.get(model_type)
        is_pieces = kind in ("LlamaTokenizer", "GemmaTokenizer") and model_type not in OVERRULING
        if not declared and model_type in ("acme", "chatglm"):
            continue  # transformers knows neither
        assert_same(lay_out("pieces" if is_pieces else "bytes", model_type, declared), count=5)


def test_llama_2_puts_no_space_after_a_special_token(lay_out, files):
    file = Tokenizer.from_str(files["pieces"])
    ids = load(lay_out("pieces", "llama", "LlamaTokenizer", legacy=False)).encode("<s>the", False)
    assert "".join(map(file.id_to_token, ids)) == "<s>the"


@pytest.mark.parametrize("declared", ["TokenizersBackend", "GPT2Tokenizer"])
def test_a_token_that_only_added_tokens_json_has_is_one_token(lay_out, declared):
    folder = lay_out("bytes", "llama", declared)
    edit_json(folder / "added_tokens.json", **{"<x>": 512})
    assert assert_same(folder).encode("<x>", False) == [512]


STRIPPING = {
    509: token("<|start|>", special=True),
    510: token("<|turn|>", special=True, lstrip=True),
    511: token("<|end|>", special=True, rstrip=True),
    512: token("<x>"),
}
UNUSUAL = {
    "a new named token": {"tokenizer_config.json": {"image_token": "<x>", "pad_token": "<pad>"}},
    "a new listed token": {"tokenizer_config.json": {"additional_special_tokens": ["<x>"]}},
    "a role for an ordinary piece": {"tokenizer_config.json": {"eos_token": "th"}},
    "special tokens as text": {"tokenizer_config.json": {"split_special_tokens": True}},
    "flags that differ from the file's": {
        "tokenizer_config.json": {"added_tokens_decoder": STRIPPING, "eos_token": "<|end|>"}
    },
    "a role for a token that is not special": {
        "tokenizer_config.json": {"added_tokens_decoder": STRIPPING, "eos_token": "<x>"}
    },
    "roles in the older file": {
        "tokenizer_config.json": {"eos_token": "<|end|>"},
        "special_tokens_map.json": {"eos_token": "<|turn|>"},
    },
    "a new token in the older file": {
        "special_tokens_map.json": {"pad_token": token("<x>", lstrip=True)}
    },
    "older files beside the newer list": {
        "tokenizer_config.json": {"added_tokens_decoder": STRIPPING},
        "special_tokens_map.json": {"eos_token": "<pad>"},
        "added_tokens.json": {"<pad>": 513},
    },
    "a class in config.json": {"config.json": {"tokenizer_class": "GPTNeoXTokenizer"}},
    "code that is not run": {
        "tokenizer_config.json": {"auto_map": {"AutoTokenizer": ["code.AcmeTokenizer", None]}}
    },
    "padding from training": {
        "tokenizer.json": {
            "padding": {"strategy": "BatchLongest", "direction": "Left", "pad_token": "<pad>"}
            | {"pad_id": 0, "pad_type_id": 0, "pad_to_multiple_of": None}
        }
    },
}


@pytest.mark.parametrize("declared", ["TokenizersBackend", "GPT2Tokenizer", "Qwen2Tokenizer"])
@pytest.mark.parametrize("name", UNUSUAL)
def test_an_unusual_layout(lay_out, name, declared):
    folder = lay_out("bytes", "llama", declared)
    for file, changes in UNUSUAL[name].items():
        edit_json(folder / file, **changes)
    assert_same(folder, count=20)


@pytest.mark.parametrize("file", ["bytes", "pieces"])
def test_config_json_may_name_the_class_alone(lay_out, file):
    folder = lay_out(file, "llama", None)
    declared = "GPTNeoXTokenizer" if file == "bytes" else "CodeLlamaTokenizer"
    edit_json(folder / "config.json", tokenizer_class=declared)
    assert_same(folder)


@pytest.mark.parametrize("settings", [{}, {"additional_special_tokens": ["<x>"]}])
def test_a_tokenizer_json_serves_without_the_code_beside_it(lay_out, settings):
    code = {"AutoTokenizer": [None, "code.AcmeTokenizerFast"]}
    folder = lay_out("bytes", "acme", "AcmeTokenizer", auto_map=code, **settings)
    (folder / "code.py").write_text("raise SystemExit('it ran')")
    plain = lay_out("bytes", "acme", "TokenizersBackend", **settings)
    assert load(folder).encode("2024<x>") == assert_same(plain).encode("2024<x>")


def test_the_places_of_a_chat_template(lay_out):
    folder = lay_out("bytes", "gemma3", "TokenizersBackend")
    config = folder / "tokenizer_config.json"
    edit_json(config, "chat_template")
    edit_json(folder / "chat_template.json", chat_template="hi")
    assert load(folder).encode_chat(CHAT) == load(folder).encode("hi", False)

    named = [{"name": name, "template": name} for name in ("default", "tool_use")]
    edit_json(config, chat_template=named)
    assert_same(folder, count=0)
    (folder / "chat_template.jinja").write_text("{{ messages[1].thinking }}")
    assert_same(folder, count=0)
    (folder / "additional_chat_templates").mkdir()
    (folder / "additional_chat_templates" / "tool_use.jinja").write_text("{{ tools | tojson }}")
    assert_same(folder, count=0)


RANKS = [bytes([n]) for n in range(256)] + [b"th", b"the", b" the", b"in", b"ain", b"20", b"  "]


@pytest.mark.parametrize("lists_special_tokens", [True, False])
def test_tekken_json_alone(tmp_path, caplog, lists_special_tokens):
    """The format is tiktoken's ranks, moved up behind a fixed number of special tokens."""
    sizes = {"default_vocab_size": 30 + len(RANKS) - 1, "default_num_special_tokens": 30}
    tekken = {
        "config": {"pattern": WORDS, "version": "v3", **sizes},
        "vocab": [
            {"rank": rank, "token_bytes": base64.b64encode(piece).decode(), "token_str": None}
            for rank, piece in enumerate(RANKS)
        ],
    }
    if lists_special_tokens:
        marks = enumerate(["<unk>", "<s>", "</s>", "[INST]", "[/INST]", "<pad>"])
        tekken["special_tokens"] = [{"rank": n, "token_str": text} for n, text in marks]
    (tmp_path / "tekken.json").write_text(json.dumps(tekken), encoding="utf-8-sig")
    used = {piece: rank for rank, piece in enumerate(RANKS[:-1])}
    theirs = tiktoken.Encoding("tekken", pat_str=WORDS, mergeable_ranks=used, special_tokens={})

    ours = load(tmp_path)
    for text in TEXTS:
        assert ours.encode(text) == [1, *(30 + rank for rank in theirs.encode(text))]
        assert ours.decode(ours.encode(text)) == text
    assert ours.end_ids == {2}
    assert ours.can_chat or "add a chat_template.jinja" in caplog.text
    (tmp_path / "chat_template.jinja").write_text("{{ bos_token }}[INST]the[/INST]")
    assert load(tmp_path).encode_chat(CHAT) == [1, 3, 30 + used[b"the"], 4]


def write_ranks(path):
    lines = (b"%s %d\n" % (base64.b64encode(piece), rank) for rank, piece in enumerate(RANKS))
    path.write_bytes(b"".join(lines))


@pytest.mark.parametrize("name", ["tokenizer.model", "tiktoken.model"])
def test_a_vocabulary_in_tiktokens_format(tmp_path, name):
    write_ranks(tmp_path / name)
    edit_json(tmp_path / "tokenizer_config.json", tokenizer_class="TokenizersBackend")
    assert assert_same(tmp_path).encode(" the") == [RANKS.index(b" the")]


def test_files_that_make_no_tokenizer_are_named(llama, caplog):
    shutil.move(llama / "tokenizer.json", llama / "tokenizer.model.v3")
    assert load(llama) is None
    assert "has tokenizer.model.v3, tokenizer_config.json, but no vocabulary" in caplog.text
