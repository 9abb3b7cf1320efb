"""Opens damaged GGUF files. Each must open or be refused, quickly and in little memory.

python -m tests.checkpoints.fuzz_gguf SECONDS
"""

import itertools
import logging
import random
import re
import resource
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import gguf

from ftcluster.errors import UserError
from ftcoord.cluster.cluster import placer_for
from ftcoord.config import Config
from tests.checkpoints.support import VARIANTS
from tests.support.checkpoints import open_model, tiny_checkpoint
from tests.support.gguf_files import write_gguf

_EDGES = [0, 1, 2, 3, 7, 8, 9, 12, 31, 255, 256]
_EDGES += [2**16, 2**31 - 1, 2**31, 2**32 - 1, 2**63, 2**64 - 1]
_FLOATS = [0x7FC00000, 0x7F800000, 0xBF800000, 0x3F800000, 0x00000001]
_YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512}
_ONE_LAYER = {"num_hidden_layers": 1}
FAMILIES = {
    "llama": _ONE_LAYER | {"rope_parameters": _YARN},
    "bloom": _ONE_LAYER,
    "gpt2": _ONE_LAYER,
    "phi3": _ONE_LAYER,
    "deepseek_v3": {"num_hidden_layers": 2},
    "gemma4_text": VARIANTS["gemma4_text-experts"] | {"num_kv_shared_layers": 1},
    "gpt_oss": _ONE_LAYER,
    "granitemoe": _ONE_LAYER,
    "ministral3": _ONE_LAYER,
    "qwen3_5_moe_text": {},
}


class Victim:
    """A small file, and the places in its header at which a number begins."""

    def __init__(self, folder, family):
        source = tiny_checkpoint(family, folder / family, **FAMILIES[family])
        self.path = write_gguf(source, folder / f"{family}.gguf", ["Q4_0", "Q8_0", "F16"])
        self.content, reader = self.path.read_bytes(), gguf.GGUFReader(self.path)
        self.header_bytes = reader.data_offset
        fields = [*reader.fields.values(), *(tensor.field for tensor in reader.tensors)]
        self._numbers = [
            field.offset + at
            for field in fields
            for at in itertools.accumulate((part.nbytes for part in field.parts[:8]), initial=0)
        ]

    def damaged(self, rng):
        content = bytearray(self.content)
        for _ in range(rng.choice([1, 1, 1, 2, 5])):
            at = (
                rng.choice(self._numbers)
                if rng.random() < 0.8
                else rng.randrange(self.header_bytes)
            )
            match rng.randrange(8):
                case 0:
                    content[at] ^= 1 << rng.randrange(8)
                case 1:
                    content[at : at + rng.randrange(9)] = rng.randbytes(rng.randrange(9))
                case 2:
                    content[at : at + 8] = rng.choice(_EDGES).to_bytes(8, "little")
                case 3:
                    content[at] = (content[at] + rng.choice([-1, 1])) % 256
                case _:
                    content[at : at + 4] = (rng.choice(_EDGES + _FLOATS) % 2**32).to_bytes(
                        4, "little"
                    )
        return content

    def outcome(self, content):
        """The refusal, or None if it opens. Any other exception is a fault."""
        self.path.write_bytes(content)
        try:
            placer_for(Config(model=str(self.path)), open_model(self.path).spec)
        except UserError as error:
            assert len(str(error)) < 1000
            return str(error)
        return None


def main(seconds):
    logging.disable(logging.WARNING)
    outcomes, slowest, deadline = Counter(), 0, time.monotonic() + seconds
    with tempfile.TemporaryDirectory() as folder:
        victims = [Victim(Path(folder), family) for family in FAMILIES]
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        for seed in itertools.takewhile(lambda _: time.monotonic() < deadline, itertools.count()):
            victim, began = victims[seed % len(victims)], time.monotonic()
            try:
                refusal = victim.outcome(victim.damaged(random.Random(seed)))
            except BaseException as error:
                error.add_note(f"with the seed {seed}")
                raise
            slowest = max(slowest, time.monotonic() - began)
            outcomes[re.sub(r"/\S+|'.*'|\d+", "_", refusal or "opens")[:70]] += 1
    grown = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - peak
    for outcome, count in outcomes.most_common(20):
        print(f"{count:8} {outcome}")
    print(
        f"{outcomes.total()} files; the slowest took {slowest:.2f} s; memory grew {grown >> 10} MiB"
    )


if __name__ == "__main__":
    main(float(sys.argv[1]))
