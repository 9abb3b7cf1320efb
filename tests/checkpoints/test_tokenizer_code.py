"""A tokenizer that is the checkpoint's own code, loaded by processes that share a cache."""

import sys

import pytest

from tests.checkpoints.mock_hub import NAME, USELESS_LOCKS, ftcoord_after, succeeded
from tests.checkpoints.support import edit_json, refusal
from tests.checkpoints.test_tokenizer_layouts import RANKS, write_ranks
from tests.support.checkpoints import open_model
from tests.support.cluster import wait_for

TOKENIZER = """
from transformers import PreTrainedTokenizer


class ShiftTokenizer(PreTrainedTokenizer):
    vocab_size = 300

    def get_vocab(self):
        return {self._convert_id_to_token(n): n for n in range(self.vocab_size)}

    def _tokenize(self, text):
        return list(text)

    def _convert_token_to_id(self, token):
        return ord(token) - 1

    def _convert_id_to_token(self, index):
        return chr(index + 1)

    def convert_tokens_to_string(self, tokens):
        return "".join(tokens)
"""
# Like GLM-4's, it spells its tokens as bytes.
OVER_TIKTOKEN = """
import tiktoken
from tiktoken.load import load_tiktoken_bpe
from transformers import PreTrainedTokenizer


class ShiftTokenizer(PreTrainedTokenizer):
    vocab_files_names = {"vocab_file": "tokenizer.model"}

    def __init__(self, vocab_file, **settings):
        self.ranks = load_tiktoken_bpe(vocab_file)
        self.encoding = tiktoken.Encoding(
            "test", pat_str=" ?[^ ]+| ", mergeable_ranks=self.ranks, special_tokens={}
        )
        super().__init__(**settings)

    @property
    def vocab_size(self):
        return len(self.ranks)

    def get_vocab(self):
        return dict(self.ranks)

    def _tokenize(self, text):
        return self.encoding.decode_tokens_bytes(self.encoding.encode(text))

    def _convert_token_to_id(self, token):
        return self.ranks[token]

    def _convert_id_to_token(self, index):
        return self.encoding.decode_single_token_bytes(index)

    def convert_tokens_to_string(self, tokens):
        return b"".join(tokens).decode(errors="replace")
"""
OURS = """
from ftcluster.logs import setup_logging
from ftcoord.checkpoints import open_checkpoint
from ftcoord.config import Config

setup_logging("ftcoord")
tokenizer = open_checkpoint(Config(model={name!r}, trust_remote_code=True), print).tokenizer
assert tokenizer.encode("IBM") == list(b"HAL") and tokenizer.decode(b"HAL") == "IBM"
"""
PLAIN = """
from transformers import AutoTokenizer

AutoTokenizer.from_pretrained({name!r}, trust_remote_code=True)
"""
# A slow disk: the copy of the code stays just opened, and so empty, until the file `go` appears.
SLOW_COPY = """
import pathlib, shutil, time

def copyfile(source, target, copy=shutil.copyfile, **options):
    if str(target).endswith("tokenization_shift.py"):
        pathlib.Path(target).touch()
        print("copying", flush=True)
        while not pathlib.Path({go!r}).exists():
            time.sleep(0.02)
    return copy(source, target, **options)

shutil.copyfile = copyfile
"""


@pytest.fixture
def model(llama):
    (llama / "tokenizer.json").unlink()
    (llama / "tokenizer_config.json").unlink()
    (llama / "tokenization_shift.py").write_text(TOKENIZER)
    classes = {"AutoTokenizer": ["tokenization_shift.ShiftTokenizer", None]}
    edit_json(llama / "tokenizer_config.json", tokenizer_class="ShiftTokenizer", auto_map=classes)
    return llama


def start(hub, *scripts):
    script = "\n".join(scripts).format(name=NAME, go=str(hub.folder / "go"))
    return hub.start([sys.executable, "-c", script])


def start_copying(hub, script):
    process = start(hub, SLOW_COPY, script)
    wait_for(lambda: "copying" in process.log or process.poll() is not None)
    assert process.poll() is None, process.log
    return process


def test_code_needs_consent(model):
    (model / "tokenization_shift.py").write_text("raise SystemExit('it ran')")
    assert "read that code, then set `trust_remote_code: true`" in refusal(model)


def test_code_may_use_tiktoken(model):
    (model / "tokenization_shift.py").write_text(OVER_TIKTOKEN)
    write_ranks(model / "tokenizer.model")
    tokenizer = open_model(model, trust_remote_code=True).tokenizer
    ids = tokenizer.encode("你 the")
    assert ids == [*"你".encode(), RANKS.index(b" the")]
    assert tokenizer.decode(ids) == "你 the"


@pytest.mark.parametrize("line", ["import acme_pieces", "__import__('acme_pieces.fast')"])
def test_a_package_that_the_code_lacks_is_named(model, line):
    (model / "tokenization_shift.py").write_text(line + TOKENIZER)
    assert refusal(model, trust_remote_code=True).endswith("Run `pip install acme_pieces`")


@pytest.mark.slow
def test_a_missing_package_is_one_line(hub, model):
    (model / "tokenization_shift.py").write_text("import acme_pieces" + TOKENIZER)
    hub.publish(model)
    assert "pip install acme_pieces" in hub.refused("trust_remote_code=true")


@pytest.mark.slow
def test_plain_transformers_loses_the_race(hub, model):
    hub.publish(model)
    start_copying(hub, PLAIN)
    second = start(hub, PLAIN)
    assert second.wait() == 1
    assert "has no attribute 'ShiftTokenizer'" in second.log


@pytest.mark.slow
def test_the_same_race_harms_no_coordinator_with_or_without_a_working_lock(hub, model):
    hub.publish(model)
    first = start_copying(hub, OURS)
    waiting = start(hub, OURS)
    wait_for(lambda: f"waiting for process {first.pid} on " in waiting.log, lambda: waiting.log)
    succeeded(start(hub, USELESS_LOCKS, OURS))
    (hub.folder / "go").touch()
    succeeded(first)
    succeeded(waiting)


@pytest.mark.slow
def test_eight_starts_from_different_folders_load_the_tokenizer_and_no_other_code(hub, model):
    classes = {"AutoConfig": "modeling.Config", "AutoModelForCausalLM": "modeling.Model"}
    edit_json(model / "config.json", auto_map=classes)
    (model / "modeling.py").write_text("raise SystemExit('the modelling code ran')")
    hub.publish(model)
    processes = []
    for number in range(8):
        (folder := hub.folder / f"start-{number}").mkdir()
        program = ftcoord_after(f"import os; os.chdir({str(folder)!r})")
        processes.append(hub.start_fetch("trust_remote_code=true", program=program))
    for process in processes:
        succeeded(process)
    assert sorted(hub.downloads) == sorted(set(hub.downloads))
