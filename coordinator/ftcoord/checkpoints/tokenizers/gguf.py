"""Rebuilds a model's original tokenizer from the keys of its GGUF file."""

from enum import IntEnum

import tokenizers
from sentencepiece import SentencePieceProcessor, sentencepiece_model_pb2
from tokenizers import AddedToken, decoders, normalizers, pre_tokenizers, processors

from ftcluster.errors import UserError
from ftcoord.checkpoints.settings import Settings
from ftcoord.checkpoints.tokenizers.base import Tokenizer, explained
from ftcoord.checkpoints.tokenizers.chat import ChatTemplate
from ftcoord.checkpoints.tokenizers.chatglm import ChatGlm3
from ftcoord.checkpoints.tokenizers.libraries import FastTokenizer
from ftcoord.checkpoints.tokenizers.splitting import SPLITTINGS


class Kind(IntEnum):
    """Of a token. SentencePiece has the same numbers."""

    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3
    USER_DEFINED = 4
    UNUSED = 5
    BYTE = 6


_SPECIAL = (Kind.UNKNOWN, Kind.CONTROL)
_ROLES = {"bos_token": "bos", "eos_token": "eos", "unk_token": "unknown", "pad_token": "padding"}
_SPACE = "\N{LOWER ONE EIGHTH BLOCK}"
_LONGEST_PIECE = 256  # that is merged from others

# The keys hold one id for each kind of end, and models have more. These end a turn in any of them.
_ENDS = {
    "</s>",
    "<end_of_turn>",
    "<eos>",
    "<turn|>",
    "<|call|>",
    "<|end_of_text|>",
    "<|end|>",
    "<|endoftext|>",
    "<|eom_id|>",
    "<|eot_id|>",
    "<|im_end|>",
    "<|observation|>",
    "<|return|>",
    "<|tool_response>",
}


def end_ids(keys: Settings) -> list[int]:
    vocabulary = _Vocabulary(keys)
    named = [i for end in ("eos", "eot", "eom") for i in vocabulary.keys.ids(f"{end}_token_id")]
    ends = {text: n for text, n in vocabulary.ids_of(Kind.CONTROL).items() if text in _ENDS}
    if "<|return|>" in ends:  # in gpt-oss's format, the other closes one message of several
        ends.pop("<|end|>", None)
    return [*named, *ends.values()]


def load(keys: Settings) -> Tokenizer | None:
    vocabulary = _Vocabulary(keys)
    model = vocabulary.keys.get("model", str, "none")
    if model in ("none", "no_vocab"):
        return None
    splitting = vocabulary.keys.get("pre", str, "default")
    with explained(keys.origin):
        if splitting == "chatglm-spm":
            return _chatglm3(vocabulary)
        if model == "llama":
            backend, adds_bos = _with_spaces_marked(vocabulary, _merges_by_score(vocabulary)), True
        elif model == "gemma4":
            backend, adds_bos = _with_spaces_marked(vocabulary, vocabulary.merges()), True
        elif model == "gpt2" and splitting in SPLITTINGS:
            backend, adds_bos = _byte_level(vocabulary, splitting), SPLITTINGS[splitting].adds_bos
        else:
            raise vocabulary.keys.refusal(
                "pre" if model == "gpt2" else "model",
                "that is not supported; set `tokenizer` to the model that the file was made from",
            )
        # Phi-3's marks swallow the spaces after them, which the file has no way to say.
        strips = model == "llama" and keys.get("general.architecture", str, "") == "phi3"
        _add_whole_tokens(backend, vocabulary, strips)
        backend.post_processor = _framing(vocabulary, adds_bos)
        named = {variable: vocabulary.named(role) for variable, role in _ROLES.items()}
        roles = {variable: token[0] for variable, token in named.items() if token}
        return FastTokenizer(backend, [], _template(keys, roles), roles, len(vocabulary.texts))


class _Vocabulary:
    def __init__(self, keys: Settings) -> None:
        self.keys = keys = keys.within("tokenizer.ggml")
        self.texts = keys.get("tokens", list[str], [])
        self.kinds = keys.get("token_type", list[int], [Kind.NORMAL.value] * len(self.texts))
        self.scores = keys.get("scores", list[float], [0.0] * len(self.texts))
        if not len(self.texts) == len(self.kinds) == len(self.scores):
            raise UserError(f"{keys.origin} has lists of tokens of unequal lengths; fetch it again")

    def ids_of(self, *kinds: Kind) -> dict[str, int]:
        numbered = enumerate(zip(self.texts, self.kinds, strict=True))
        return {text: number for number, (text, kind) in numbered if kind in kinds}

    def used(self) -> dict[str, int]:
        return self.ids_of(*(kind for kind in Kind if kind != Kind.UNUSED))

    def merges(self) -> list[tuple[str, str]]:
        return [merge.partition(" ")[::2] for merge in self.keys.get("merges", list[str])]

    def named(self, role: str) -> tuple[str, int] | None:
        number = self.keys.optional(f"{role}_token_id", int)
        is_known = number is not None and 0 <= number < len(self.texts)
        return (self.texts[number], number) if number is not None and is_known else None


def _byte_level(vocabulary: _Vocabulary, name: str) -> tokenizers.Tokenizer:
    splitting = SPLITTINGS[name]
    model = tokenizers.models.BPE(
        vocabulary.used(), vocabulary.merges(), ignore_merges=splitting.whole_words
    )
    backend = tokenizers.Tokenizer(model)
    if splitting.nfc:
        backend.normalizer = normalizers.NFC()
    splits = [
        pre_tokenizers.Split(tokenizers.Regex(each), "isolated") for each in splitting.patterns
    ]
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.pre_tokenizer = pre_tokenizers.Sequence([*splits, to_bytes])
    backend.decoder = decoders.ByteLevel()
    return backend


def _merges_by_score(vocabulary: _Vocabulary) -> list[tuple[str, str]]:
    """SentencePiece joins whichever two neighbours make the piece with the highest score."""
    pieces = vocabulary.ids_of(Kind.NORMAL)
    joins = [
        (-vocabulary.scores[number], -cut, -len(piece), number, piece[:cut], piece[cut:])
        for piece, number in pieces.items()
        for cut in range(1, min(len(piece), _LONGEST_PIECE))
        if piece[:cut] in pieces and piece[cut:] in pieces
    ]
    if len({vocabulary.scores[number] for number in pieces.values()}) == 1:
        joins.sort(key=lambda join: join[3])  # made from a tokenizer.json, whose ids are ranks
    else:
        joins.sort()
    return [join[-2:] for join in joins]


def _with_spaces_marked(
    vocabulary: _Vocabulary, merges: list[tuple[str, str]]
) -> tokenizers.Tokenizer:
    ids, unknown = vocabulary.used(), next(iter(vocabulary.ids_of(Kind.UNKNOWN)), None)
    model = tokenizers.models.BPE(ids, merges, unk_token=unknown, fuse_unk=True, byte_fallback=True)
    backend = tokenizers.Tokenizer(model)

    adds_space = vocabulary.keys.flag("add_space_prefix", True)
    backend.pre_tokenizer = pre_tokenizers.Metaspace(
        _SPACE, "first" if adds_space else "never", split=False
    )
    steps = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    backend.decoder = decoders.Sequence([*steps, decoders.Strip(" ", left=int(adds_space))])
    return backend


def _add_whole_tokens(backend: tokenizers.Tokenizer, vocabulary: _Vocabulary, strips: bool) -> None:
    """These are found in the text before it is cut into words."""
    tokens = []
    for text, number in vocabulary.ids_of(*_SPECIAL, Kind.USER_DEFINED).items():
        special = vocabulary.kinds[number] in _SPECIAL
        rstrip = strips and text not in ("<unk>", "<s>", "<|endoftext|>")
        tokens.append(AddedToken(text, special=special, normalized=False, rstrip=rstrip))
    backend.add_tokens(tokens)


def _framing(vocabulary: _Vocabulary, adds_bos: bool) -> processors.TemplateProcessing:
    """What `add_special_tokens` puts around a text."""
    bos, eos = vocabulary.named("bos"), vocabulary.named("eos")
    items, marks = ["$A"], []
    if bos and vocabulary.keys.flag("add_bos_token", adds_bos):
        items.insert(0, "bos")
        marks.append(("bos", bos[1]))
    if eos and vocabulary.keys.flag("add_eos_token", False):
        items.append("eos")
        marks.append(("eos", eos[1]))
    return processors.TemplateProcessing(single=items, special_tokens=marks)


def _template(keys: Settings, roles: dict[str, str]) -> ChatTemplate | None:
    if "tokenizer.chat_template" not in keys:
        return None
    variants = {"default": keys.get("tokenizer.chat_template", str)}
    if for_tools := keys.optional("tokenizer.chat_template.tool_use", str):
        variants["tool_use"] = for_tools
    return ChatTemplate(variants, roles)


def _chatglm3(vocabulary: _Vocabulary) -> Tokenizer:
    """Its marks are words like "sop", which must never be found in a text."""
    model = sentencepiece_model_pb2.ModelProto()  # type: ignore[attr-defined]
    model.trainer_spec.model_type = model.trainer_spec.BPE
    model.trainer_spec.byte_fallback = Kind.BYTE in vocabulary.kinds
    model.normalizer_spec.remove_extra_whitespaces = False
    texts = ["<unk>", "<s>", "</s>", *vocabulary.texts[3 : vocabulary.texts.index("[MASK]")]]
    for text, score, kind in zip(texts, vocabulary.scores, vocabulary.kinds, strict=False):
        model.pieces.add(piece=text, score=score, type=kind)
    return ChatGlm3(SentencePieceProcessor(model_proto=model.SerializeToString()))
