"""The test that a worker puts its kernels to before it joins."""

import logging
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from ftcluster.errors import UserError
from ftops.cases import CASES, Case
from ftops.ops import Ops
from ftops.tuning import Variant

log = logging.getLogger(__name__)

_SMALL = [case for case in CASES if case.small]


class Fault(NamedTuple):
    case: Case
    variant: Variant | None  # None stands for the plain kernels
    message: str

    def __str__(self) -> str:
        return f"{self.case.name}, {self.variant or 'plain'}: {self.message}"


def faults(ops: Ops, cases: Iterable[Case]) -> Iterator[Fault]:
    """Run each case on the plain kernels, and then on each other variant that could serve it."""
    for case in cases:
        try:
            with ops.tuner.forcing(None) as offered:
                case.verify(ops)
        except AssertionError as error:
            yield Fault(case, None, str(error))
            continue
        for variant in dict.fromkeys(offered):
            try:
                with ops.tuner.forcing(variant):
                    case.verify(ops)
            except (AssertionError, RuntimeError) as error:  # the second: it cannot be launched
                yield Fault(case, variant, str(error).partition("\n")[0])


def check(ops: Ops) -> None:
    """Raise unless every kernel in use is right."""
    for fault in faults(ops, _SMALL):
        raise _refusal(ops, fault)


def set_aside_wrong_kernels(ops: Ops) -> None:
    """Like `check`, but a wrong kernel is only taken out of use if a plain one can do its work."""
    for fault in faults(ops, _SMALL):
        if fault.variant is None:
            raise _refusal(ops, fault)
        if (kernel := fault.variant.kernel) not in ops.tuner.wrong:
            ops.tuner.wrong[kernel] = f"{fault.case.name}: {fault.message}"
            log.error(
                "the %s kernel is WRONG on %s (%s). This worker serves with a plain one in its "
                "place, which is right but may be much slower. Report this message as a bug",
                kernel,
                ops.device,
                ops.tuner.wrong[kernel],
            )


def _refusal(ops: Ops, fault: Fault) -> UserError:
    return UserError(
        f"the {ops.name} kernel for {fault.case.op} gives wrong results on {ops.device} "
        f"({fault.case.name}: {fault.message}). Install ftcluster again on this machine, and if "
        "that does not help, report this message as a bug"
    )
