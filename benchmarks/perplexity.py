"""What int8 costs in perplexity, and saves in memory.

python benchmarks/perplexity.py /usr/share/common-licenses/GPL-3 [--model NAME]
"""

import argparse
import math
import statistics
from pathlib import Path

from servers import Ours, add_cluster_options

WINDOW = 1000  # tokens that are scored together


def measure(options: argparse.Namespace, text: str, quantization: str) -> tuple[float, int]:
    with Ours(options, "dtype=bfloat16", f"quantization={quantization}") as ours:
        ids, logprobs = ours.client.tokenize(text), []
        for at in range(0, len(ids) - 1, WINDOW):
            window = ids[at : at + WINDOW + 1]
            scored = ours.client.generate(window, max_new_tokens=0, prompt_logprobs=True)
            logprobs += [token.logprob for token in scored.prompt_logprobs[1 - len(window) :]]
        weight_bytes = sum(worker.weight_bytes for worker in ours.client.status().workers)
    perplexity = math.exp(-statistics.fmean(logprobs))
    print(
        f"quantization: {quantization}: perplexity {perplexity:.4f} on {len(logprobs)} tokens, "
        f"with {weight_bytes / 1e6:.0f} MB of weights"
    )
    return perplexity, weight_bytes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("text", type=Path)
    add_cluster_options(parser)
    options = parser.parse_args()
    text = " ".join(options.text.read_text(encoding="utf-8").split())
    plain, int8 = (measure(options, text, quantization) for quantization in ("none", "int8"))
    print(f"int8: perplexity {int8[0] / plain[0] - 1:+.2%}, weights {int8[1] / plain[1]:.0%}")


if __name__ == "__main__":
    main()
