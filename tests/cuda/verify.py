"""Runs op cases through an emulated library, in a process that can be started under ASan.

python -m tests.cuda.verify LIBRARY [OP]
"""

import sys

import pytest
import torch

from ftops.cases import CASES
from ftops.cuda import CudaOps
from tests.cuda.card import Card


def main(library, op=None):
    torch.set_num_threads(1)
    card = Card(library).install(pytest.MonkeyPatch())
    # A large card splits nearly every context, and a card with no room for that splits none.
    for multiprocessors, only in ((132, op), (0, op or "attend")):
        card.properties.multi_processor_count = multiprocessors
        ops = CudaOps(0)
        for case in CASES:
            if only in (None, case.op):
                print(case.name, flush=True)
                case.verify(ops)


if __name__ == "__main__":
    main(*sys.argv[1:])
