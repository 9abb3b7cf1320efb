"""How each byte-level vocabulary cuts text into words before it merges. GGUF only names the way."""

from typing import NamedTuple


class Splitting(NamedTuple):
    patterns: tuple[str, ...]  # applied one after the other
    whole_words: bool = False  # a word that is in the vocabulary is taken without merging
    nfc: bool = False
    adds_bos: bool = False  # if the file does not say


_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_DIGIT, _THREE_DIGITS = r"\p{N}", r"\p{N}{1,3}"

_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_BLOOM = r" ?[^(\s|.,!?\x{2026}\x{3002}\x{ff0c}\x{3001}\x{964}\x{6d4}\x{60c})]+"
_DEEPSEEK_CODER = (
    r"[\r\n]",
    r"\s?\p{L}+",
    r"\s?\p{P}+",
    r"[\x{800}-\x{9fa5}\x{ac00}-\x{d7ff}]+",
    _DIGIT,
)
_DEEPSEEK_V3 = (
    _THREE_DIGITS,
    r"[\x{4e00}-\x{9fa5}\x{3040}-\x{30ff}]+",
    r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|"
    + _SPACES,
)


def _gpt4(number: str, letters: str = r"\p{L}") -> tuple[str]:
    marks = rf" ?[^\s{letters}\p{{N}}]+[\r\n]*"
    return (f"{_CONTRACTION}|{_LEAD}[{letters}]+|{number}|{marks}|{_SPACES}",)


def _by_case(number: str, ending: str = "") -> tuple[str]:
    words = f"{_LEAD}{_UPPER}*{_LOWER}+{ending}|{_LEAD}{_UPPER}+{_LOWER}*{ending}"
    return (rf"{words}|{number}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}",)


_BY_NAMES = {
    "bloom gpt3-finnish poro-chat": Splitting((_BLOOM,)),
    "chatglm-bpe dbrx smaug-bpe": Splitting(_gpt4(_THREE_DIGITS)),
    "codeshell command-r minerva-7b refact smollm starcoder": Splitting((_DIGIT, _GPT2)),
    "deepseek-coder": Splitting(_DEEPSEEK_CODER),
    "deepseek-r1-qwen qwen2": Splitting(_gpt4(_DIGIT), nfc=True),
    "deepseek-v3": Splitting(_DEEPSEEK_V3),
    "falcon3 llama-bpe llama-v3 llama3": Splitting(
        _gpt4(_THREE_DIGITS), whole_words=True, adds_bos=True
    ),
    "glm4": Splitting(_gpt4(_THREE_DIGITS), whole_words=True),
    "gpt-2 phi-2": Splitting((_GPT2,)),
    "gpt-4o": Splitting(_by_case(_THREE_DIGITS, ending=f"{_CONTRACTION}?")),
    "mpt olmo": Splitting((_GPT2,), nfc=True),
    "pixtral tekken": Splitting(_by_case(_DIGIT), whole_words=True, adds_bos=True),
    "qwen35": Splitting(_gpt4(_DIGIT, letters=r"\p{L}\p{M}"), nfc=True),
    "stablelm2": Splitting(_gpt4(_DIGIT)),
}
SPLITTINGS = {name: way for names, way in _BY_NAMES.items() for name in names.split()}
