"""What a second replica does for throughput, and for the prefix cache of conversations.

    python benchmarks/replicas.py [--rounds 5]

One worker on one core takes turns with two replicas on a core each, while the other is paused.
"""

import argparse
import random
import statistics
import time
from concurrent.futures import ThreadPoolExecutor

from servers import Ours, add_cluster_options

from ftclient import Client, load
from ftcluster.linux import usable_cores

_CONVERSATIONS, _TURNS, _SYSTEM_TOKENS = 8, 8, 64


def hit_rate(client: Client) -> float:
    """The conversations share a system prompt, and each pauses between its turns."""
    vocab_size = client.model().vocab_size
    system = load.random_prompt(_SYSTEM_TOKENS, vocab_size)

    def converse(seed: int) -> list[tuple[int, int]]:
        rng, history, usages = random.Random(seed), list(system), []
        for _ in range(_TURNS):
            time.sleep(rng.uniform(0, 2))
            history += load.random_prompt(rng.randint(10, 50), vocab_size)
            answer = client.generate(history, max_new_tokens=rng.randint(8, 32), ignore_eos=True)
            history += answer.outputs[0].token_ids
            usages.append((answer.usage.cached_tokens, answer.usage.prompt_tokens))
        return usages

    with ThreadPoolExecutor(_CONVERSATIONS) as pool:
        turns = [turn for each in pool.map(converse, range(_CONVERSATIONS)) for turn in each]
    return sum(cached for cached, _ in turns) / sum(prompt for _, prompt in turns)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add_cluster_options(parser)
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    first, second = usable_cores()[:2]

    def cluster(replicas: int, cores: str) -> Ours:
        confined = argparse.Namespace(**vars(options) | {"cores": cores})
        return Ours(
            confined, f"replicas={replicas}", f"local_workers={replicas}", "speculation=false"
        )

    with cluster(1, f"{first}") as one, cluster(2, f"{first},{second}") as two:
        while not all(replica.ready for replica in two.client.status().replicas):
            time.sleep(0.1)
        vocab_size, speeds, rates = one.client.model().vocab_size, {one: [], two: []}, {}
        two.pause()
        for number in range(options.rounds):
            for side in (two, one) if number % 2 else (one, two):
                with side.resumed():
                    figures = load.run(load.WORKLOADS["batch"], side.send, vocab_size)
                speeds[side].append(figures.tokens_per_s)
        for side in (one, two):
            with side.resumed():
                rates[side] = hit_rate(side.client)

    slow, quick = statistics.median(speeds[one]), statistics.median(speeds[two])
    rounds = ", ".join(f"{b / a:.2f}" for a, b in zip(speeds[one], speeds[two], strict=True))
    print(f"batch: {slow:.1f} tokens/s, and {quick:.1f} on two: {quick / slow:.2f}x ({rounds})")
    print(
        f"prompt tokens from the cache: {rates[one]:.1%}, and {rates[two]:.1%} on two: "
        f"{rates[two] / rates[one]:.2f}x"
    )


if __name__ == "__main__":
    main()
