"""The test that a worker puts its kernels to before it joins."""

from ftcluster.errors import UserError
from ftops.cases import CASES
from ftops.ops import Ops


def check(ops: Ops) -> None:
    for case in CASES:
        if not case.small:
            continue
        try:
            case.verify(ops)
        except AssertionError as error:
            raise UserError(
                f"the {ops.name} kernel for {case.op} gives wrong results on {ops.device} "
                f"({case.name}: {error}). Install ftcluster again on this machine, and if that "
                "does not help, report this message as a bug"
            ) from error
