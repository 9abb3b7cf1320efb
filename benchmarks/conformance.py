"""Whether a small model at temperature 1 meets varied schemas, as `jsonschema` judges.

    python benchmarks/conformance.py [--schemas 200]

The exit status is 1 if any output that ended by itself is invalid.
"""

import argparse
import json
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from jsonschema import Draft202012Validator, ValidationError
from random_schemas import random_schema
from servers import Ours, add_cluster_options

import ftclient
from ftcluster.errors import exit_on_user_error
from ftcluster.v1.inference_pb2 import FINISH_REASON_END_ID

_CLIENTS, _NEW_TOKENS = 16, 400


def verdict(client: ftclient.Client, seed: int) -> str:
    schema = random_schema(seed)
    question = f"Make up a short JSON value for this schema: {json.dumps(schema)[:300]}"
    (output,) = client.generate(
        [{"role": "user", "content": question}],
        json_schema=schema,
        max_new_tokens=_NEW_TOKENS,
        temperature=1,
        top_k=0,
        top_p=1,
        seed=seed,
    ).outputs
    if output.finish_reason != FINISH_REASON_END_ID:
        return f"cut off at {_NEW_TOKENS} tokens"
    validator = Draft202012Validator(schema, format_checker=Draft202012Validator.FORMAT_CHECKER)
    try:
        validator.validate(json.loads(output.text))
    except (ValueError, ValidationError) as error:
        print(f"schema {seed}: {output.text!r}: {error}", flush=True)
        return "invalid"
    return "valid"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add_cluster_options(parser)
    parser.set_defaults(model="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--schemas", type=int, default=200)
    options = parser.parse_args()
    with Ours(options) as ours, ThreadPoolExecutor(_CLIENTS) as pool:
        counts = Counter({"valid": 0, "invalid": 0})
        counts.update(pool.map(partial(verdict, ours.client), range(options.schemas)))
    print(", ".join(f"{count} {name}" for name, count in counts.items()))
    sys.exit(1 if counts["invalid"] else 0)


if __name__ == "__main__":
    with exit_on_user_error(Path(sys.argv[0]).name):
        main()
