"""Runs op cases on each kernel of an emulated library, in a process that can be started under ASan.

python -m tests.cuda.verify LIBRARY [OP]
"""

import sys

import pytest
import torch

from ftops.cases import CASES
from ftops.check import faults
from ftops.cuda import CudaOps
from tests.cuda.card import Card


def main(library, op=None):
    torch.set_num_threads(1)
    Card(library).install(pytest.MonkeyPatch())
    ops = CudaOps(0)
    for case in CASES:
        if op in (None, case.op):
            print(case.name, flush=True)
            for fault in faults(ops, [case]):
                sys.exit(f"{fault.variant or 'plain'}: {fault.message}")


if __name__ == "__main__":
    main(*sys.argv[1:])
