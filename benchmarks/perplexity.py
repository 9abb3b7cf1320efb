"""A model's perplexity on a text, and the size of its weights.

    python benchmarks/perplexity.py /usr/share/common-licenses/GPL-3 --set quantization=int4

The text is cut into windows of 512 tokens, and the second half of each is scored. That is how
`llama-perplexity -c 512` counts, so the two compare for a model that adds no start token.
"""

import argparse
import math
import statistics
from pathlib import Path

from servers import Ours, add_cluster_options

WINDOW = 512


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("text", type=Path)
    add_cluster_options(parser)
    options = parser.parse_args()
    with Ours(options) as ours:
        ids, logprobs = ours.client.tokenize(options.text.read_text(encoding="utf-8")), []
        for end in range(WINDOW, len(ids) + 1, WINDOW):
            window = ids[end - WINDOW : end]
            scored = ours.client.generate(window, max_new_tokens=0, prompt_logprobs=True)
            logprobs += [token.logprob for token in scored.prompt_logprobs[1 - WINDOW // 2 :]]
        weight_bytes = sum(worker.weight_bytes for worker in ours.client.status().workers)
    print(
        f"perplexity {math.exp(-statistics.fmean(logprobs)):.4f} on {len(logprobs)} tokens, "
        f"with {weight_bytes / 1e6:.0f} MB of weights"
    )


if __name__ == "__main__":
    main()
