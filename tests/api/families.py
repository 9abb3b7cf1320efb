"""What each family's models write, and a small chat template and tokenizer in each one's manner."""

from typing import NamedTuple

import tokenizers
from tokenizers import decoders, pre_tokenizers

from ftcoord.checkpoints.tokenizers.chat import ChatTemplate
from ftcoord.checkpoints.tokenizers.libraries import FastTokenizer

CALLS, BEGIN, SEP, END, CALLS_END = (
    f"<\uff5ctool\u2581{words}\uff5c>".replace(" ", "\u2581")
    for words in ("calls begin", "call begin", "sep", "call end", "calls end")
)
CITY = "TEXT"  # stands for the string argument in the samples
ARGUMENTS = '{"city": "TEXT", "days": [1, true]}'
OBJECT = f'{{"name": "weather", "arguments": {ARGUMENTS}}}'


class Family(NamedTuple):
    call: str  # of weather(city=TEXT, days=[1, true])
    special: str = ""  # the marks that are special tokens
    escapes: bool = True  # it writes strings as JSON does
    announced: bool = True  # a mark comes before the call
    thought: tuple[str, str] = ("<think>\n", "\n</think>\n\n")
    answer: str = ""  # before the answer's text
    hints: str = ""  # what else its template holds


FAMILIES = {
    "hermes": Family(f"<tool_call>\n{OBJECT}\n</tool_call>"),
    "qwen3-coder": Family(
        "<tool_call>\n<function=weather>\n<parameter=city>\nTEXT\n</parameter>\n"
        "<parameter=days>\n[1, true]\n</parameter>\n</function>\n</tool_call>",
        escapes=False,
    ),
    "glm-4.5": Family(
        "<tool_call>weather\n<arg_key>city</arg_key>\n<arg_value>TEXT</arg_value>\n"
        "<arg_key>days</arg_key>\n<arg_value>[1, true]</arg_value>\n</tool_call>",
        escapes=False,
        thought=("\n<think>", "</think>\n"),
        hints="<|assistant|>\n<think>",
    ),
    "glm-4.7": Family(
        "<tool_call>weather<arg_key>city</arg_key><arg_value>TEXT</arg_value>"
        "<arg_key>days</arg_key><arg_value>[1, true]</arg_value></tool_call>",
        "<tool_call> </tool_call> <arg_key> </arg_key> <arg_value> </arg_value> <think> </think>",
        escapes=False,
    ),
    "gemma-4": Family(
        '<|tool_call>call:weather{city:<|"|>TEXT<|"|>,days:[1,true]}<tool_call|>',
        '<|tool_call> <tool_call|> <|"|> <|channel> <channel|> <|tool_response>',
        escapes=False,
        thought=("<|channel>thought\n", "\n<channel|>"),
    ),
    "gpt-oss": Family(
        f"<|channel|>commentary to=functions.weather <|constrain|>json<|message|>{ARGUMENTS}",
        "<|channel|> <|constrain|> <|message|> <|end|> <|start|> <|call|>",
        thought=("<|channel|>analysis<|message|>", "<|end|><|start|>assistant"),
        answer="<|channel|>final<|message|>",
    ),
    "mistral-small": Family(
        f"[TOOL_CALLS]weather[CALL_ID]a1B2c3D4e[ARGS]{ARGUMENTS}", "[TOOL_CALLS] [CALL_ID] [ARGS]"
    ),
    "ministral": Family(
        f"[TOOL_CALLS]weather[ARGS]{ARGUMENTS}",
        "[TOOL_CALLS] [ARGS] [THINK] [/THINK]",
        thought=("[THINK]", "[/THINK]"),
    ),
    "mistral-nemo": Family(f"[TOOL_CALLS][{OBJECT}]", "[TOOL_CALLS]"),
    "deepseek-r1": Family(
        f"{CALLS}{BEGIN}function{SEP}weather\n```json\n{ARGUMENTS}\n```{END}{CALLS_END}"
    ),
    "deepseek-v3.1": Family(
        f"{CALLS}{BEGIN}weather{SEP}{ARGUMENTS}{END}{CALLS_END}",
        f"{CALLS} {BEGIN} {SEP} {END} {CALLS_END}",
    ),
    "granite-3": Family(f"<|tool_call|>[{OBJECT}]", "<|tool_call|>"),
    "llama-3": Family(
        OBJECT.replace("arguments", "parameters"),
        "<|python_tag|> <|eom_id|>",
        announced=False,
        hints="<|start_header_id|>ipython",
    ),
    "glm-4": Family(
        f"weather\n{ARGUMENTS}",
        "<|assistant|> <|observation|>",
        announced=False,
        hints="<|observation|> metadata",
    ),
    "chatglm3": Family(
        'weather\n```python\ntool_call(city="TEXT", days=[1, true])\n```', announced=False
    ),
}

PLAIN = "{% for m in messages %}<{{ m.role }}>{{ m.content }}{% endfor %}<assistant>"


def byte_tokenizer(template, special=""):
    """One token for each byte, then the end id, then the special marks."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    model = tokenizers.models.BPE({letter: n for n, letter in enumerate(alphabet)}, [])
    backend = tokenizers.Tokenizer(model)
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(["</s>", *special.split()])
    return FastTokenizer(backend, [256], ChatTemplate({"default": template}, {}), {})


def tokenizer_of(family):
    """Its template shows the family's marks in a comment."""
    marks = "".join(family.thought) + family.call + family.hints
    return byte_tokenizer("{# " + marks + " #}" + PLAIN, family.special)
