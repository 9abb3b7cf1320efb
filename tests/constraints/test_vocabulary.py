"""Under each kind of tokenizer, a grammar sees the text that the tokenizer's library would give."""

import random
import shutil
import time

import pytest

from ftcluster.matching import Vocabulary
from ftcoord.checkpoints.tokenizers import gguf
from ftcoord.checkpoints.tokenizers.vocabulary import vocabulary_of
from ftworker.grammars import Grammars, Matcher
from tests.checkpoints.support import edit_json
from tests.checkpoints.test_gguf_tokenizers import add_pieces, keys_of
from tests.checkpoints.test_tokenizer_code import OVER_TIKTOKEN
from tests.checkpoints.test_tokenizer_layouts import write_ranks
from tests.checkpoints.test_tokenizers import load, train, train_like_llama
from tests.constraints.support import allowed, compiled
from tests.support.checkpoints import END_ID, VOCAB_SIZE, open_model
from tests.support.gguf_files import add_tokenizer

TEXT = "the rain,  naïve\n\t你好 🙂 here"


def byte_level(folder, tiny):
    return load(tiny)


def sentencepiece(folder, tiny):
    train_like_llama(folder)
    edit_json(folder / "tokenizer_config.json", tokenizer_class="LlamaTokenizer")
    return load(folder)


def gguf_byte_level(folder, tiny):
    return gguf.load(keys_of(folder, lambda writer: add_tokenizer(writer, tiny, "gpt-2")))


def gguf_sentencepiece(folder, tiny):
    train_like_llama(folder)
    return gguf.load(keys_of(folder, lambda w: add_pieces(w, folder / "tokenizer.model")))


def tiktoken(folder, tiny):
    write_ranks(folder / "tiktoken.model")
    edit_json(folder / "tokenizer_config.json", tokenizer_class="TokenizersBackend")
    return load(folder)


def tiktoken_in_code(folder, tiny):
    shutil.copytree(tiny, folder, ignore=shutil.ignore_patterns("tokenizer*"), dirs_exist_ok=True)
    (folder / "tokenization_shift.py").write_text(OVER_TIKTOKEN)
    write_ranks(folder / "tokenizer.model")
    classes = {"AutoTokenizer": ["tokenization_shift.ShiftTokenizer", None]}
    edit_json(folder / "tokenizer_config.json", tokenizer_class="ShiftTokenizer", auto_map=classes)
    return open_model(folder, trust_remote_code=True).tokenizer


def chatglm_6b(folder, tiny):
    marks = ["<n>", "[MASK]", "[gMASK]", "<sop>", "<eop>", "<|tab|>", "<|blank_2|>"]
    train(folder / "ice_text.model", pad_id=3, user_defined_symbols=marks)
    edit_json(folder / "tokenizer_config.json", tokenizer_class="ChatGLMTokenizer")
    return load(folder)


def chatglm3(folder, tiny):
    train_like_llama(folder)
    edit_json(folder / "tokenizer_config.json", tokenizer_class="ChatGLMTokenizer")
    return load(folder)


@pytest.mark.parametrize(
    "kind",
    [
        *(byte_level, sentencepiece, gguf_byte_level, gguf_sentencepiece),
        *(tiktoken, tiktoken_in_code, chatglm_6b, chatglm3),
    ],
)
def test_every_way_through_a_grammar_spells_its_text(kind, tmp_path, tiny_llama):
    tokenizer, rng = kind(tmp_path, tiny_llama), random.Random(0)
    end_ids = tokenizer.end_ids or frozenset([tokenizer.size + 1])
    vocabulary = Vocabulary.decode(vocabulary_of(tokenizer, tokenizer.size + 13, end_ids).encode())
    grammars, grammar = (
        Grammars(vocabulary, time.thread_time),
        compiled([TEXT], "choices", vocabulary),
    )
    lead, ways = tokenizer.encode("the", False), set()
    for _ in range(5):
        matcher, output = Matcher(grammars, grammar, ()), []
        while (token := rng.choice(allowed(matcher.mask(output, (), True)))) not in end_ids:
            output.append(token)
        assert tokenizer._text(lead + output) == "the" + TEXT  # by the library, all at once
        ways.add(tuple(output))
    assert len(ways) > 1


def test_free_text_allows_no_special_token_and_no_id_that_the_tokenizer_lacks(tiny_llama):
    vocabulary = Vocabulary.decode(open_model(tiny_llama).vocabulary)
    grammar = compiled("(?s:.*)", "regex", vocabulary)
    mask = Matcher(Grammars(vocabulary, time.thread_time), grammar, ()).mask([], (), True)
    assert len(vocabulary.tokens) == VOCAB_SIZE
    assert [token for token in allowed(mask) if token >= 508] == [508, END_ID]


def test_a_tokenizer_may_know_more_ids_than_its_model(tiny_llama):
    vocabulary = vocabulary_of(load(tiny_llama), 510, frozenset())
    assert (len(vocabulary.tokens), vocabulary.special) == (510, {509})
