"""The gaps in a stream while a long prompt is computed beside it.

python benchmarks/long_prompt.py [--tokens 8000]
"""

import argparse
import itertools
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

from servers import Ours, add_cluster_options

from ftclient.load import random_prompt

_PARTS = 4


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add_cluster_options(parser)
    parser.add_argument("--tokens", type=int, default=8000)
    parser.set_defaults(model="HuggingFaceTB/SmolLM2-135M-Instruct")
    options = parser.parse_args()
    with Ours(options, "speculation=false") as ours, ThreadPoolExecutor(1) as pool:
        client, times = ours.client, []
        prompt = random_prompt(options.tokens, client.model().vocab_size)
        with closing(client.stream(prompt[:8], ignore_eos=True)) as stream:
            next(stream)
            long = pool.submit(client.generate, prompt, max_new_tokens=1)
            while not long.done():
                next(stream)
                times.append(time.perf_counter())
        long.result()
    gaps = [later - earlier for earlier, later in itertools.pairwise(times)]
    parts = [gaps[n * len(gaps) // _PARTS : (n + 1) * len(gaps) // _PARTS] for n in range(_PARTS)]
    medians = ", ".join(f"{statistics.median(part):.2f}" for part in parts)
    print(f"the prompt took {sum(gaps):.1f} s; the median gap in each quarter: {medians} s")
    print(f"the longest gap: {max(gaps):.2f} s")


if __name__ == "__main__":
    main()
