"""Running a request's work so that it holds up no other request."""

import asyncio
from collections.abc import Callable, Coroutine, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar, TypeVarTuple

Result = TypeVar("Result")
Arguments = TypeVarTuple("Arguments")

_TINY = 256
_HUGE = 1 << 16
_ordinary = ThreadPoolExecutor(2, "api")
_bulk = ThreadPoolExecutor(1, "api-bulk")


async def off_loop(
    size: int, function: Callable[[*Arguments], Result], *arguments: *Arguments
) -> Result:
    """Call a function whose time grows with `size`, a count of characters, bytes or ids.

    Tiny work takes less time than a hop to a thread. Huge work waits in a lane of its own, where
    it delays only other huge work.
    """
    if size <= _TINY:
        return function(*arguments)
    lane = _bulk if size > _HUGE else _ordinary
    return await asyncio.get_running_loop().run_in_executor(lane, function, *arguments)


async def in_turn(
    size: int, function: Callable[[*Arguments], Result], *arguments: *Arguments
) -> Result:
    """Like `off_loop`, for work that one call may ask for thousands of times in a row."""
    await asyncio.sleep(0)
    return await off_loop(size, function, *arguments)


async def run_all(coroutines: Iterable[Coroutine[Any, Any, Result]]) -> list[Result]:
    """Run coroutines side by side. The first error cancels the others, and is raised as it is."""
    try:
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(coroutine) for coroutine in coroutines]
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from None
    return [task.result() for task in tasks]
