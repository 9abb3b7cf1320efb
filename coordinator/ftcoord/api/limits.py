"""Every limit on a client's request. Each is far above real use; docs/limits.md lists them.

The ranges of the sampling settings are in `ftcluster.sampling`.
"""

from ftcluster.network import MAX_REQUEST_BYTES

MAX_BODY_BYTES = MAX_REQUEST_BYTES
# Parsing JSON holds the interpreter, and so every stream, for a time that grows with its values.
# Commas count those, and the other marks count the lists, objects and keys, which cost the most.
MAX_JSON_MARKS = {",": 1 << 21, "[{:": 1 << 18}

MAX_PROMPTS = 1024  # in one call
MAX_CHOICES = 4096  # prompts times n
MAX_REQUEST_ID_CHARACTERS = 256
MAX_MESSAGES = 16_384
MAX_TOOLS = 1024

MAX_STOP_STRINGS = 256
MAX_STOP_CHARACTERS = 1024
MAX_END_IDS = 1024
MAX_WORDS = 4096  # in bad_words, and in stop_ids
MAX_WORD_IDS = 256
MAX_LOGIT_BIAS = 16_384
MAX_LIST_ENTRIES = 1 << 18  # the strings and ids of all these, times the sequences of a call

MAX_OUTPUTS = 256  # n
MAX_BEAM_WIDTH = 64
MAX_BEAM_ENDINGS = 128  # end ids, stop strings and stop_ids together, in a beam search
MAX_TOP_LOGPROBS = 128
MAX_PROMPT_CANDIDATES = 1 << 20  # prompt tokens times top_logprobs, when the prompt is scored
MAX_ECHOED = 1 << 20  # prompt tokens times logprobs, in all but the first choice of each prompt
# An answer waits in memory for its reader, at about 110 bytes for each token or log-probability.
MAX_ANSWER_ENTRIES = 1 << 23  # outputs times tokens times (1 + top_logprobs), in one call
MIN_IMPLIED_TOKENS = 4096  # an unset max_new_tokens may be cut to fit that, but no further
MAX_LENGTH_PENALTY = 10.0


def max_text_characters(max_context: int) -> int:
    """Longer text could hardly fit the context, so it is refused without being tokenized."""
    return max(1 << 20, 32 * max_context)
