"""Compiles constraints where that disturbs no other request, and remembers the results."""

import asyncio
import pickle
import re
import signal
import subprocess
import sys
import threading
from collections import OrderedDict
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cached_property
from hashlib import blake2b
from typing import NamedTuple

from ftcoord.api import grammar_check
from ftcoord.api.constraints import Constraint, Refusal, quoted
from ftcoord.api.grammar_check import MAX_COMPILE_BYTES, MAX_COMPILE_S, Job
from ftcoord.api.statuses import InvalidField
from ftcoord.checkpoints.tokenizers.vocabulary import special_tokens
from ftcoord.errors import ResourceExhausted, Unavailable
from ftcoord.service import Service

MAX_CONSTRAINT_CHARACTERS = 1 << 21  # of all of a request's constraints, as JSON
MAX_WAITING = 128  # different grammars
_PROCESSES = 4
_REMEMBERED = 256


class _Task(NamedTuple):
    key: bytes
    job: str  # encoded
    field: str


class GrammarCompiler:
    def __init__(self, service: Service) -> None:
        self._service = service
        self._threads = ThreadPoolExecutor(_PROCESSES, "grammars")
        self._checkers = threading.local()  # each thread starts a process when it first needs one
        self._compiling: dict[bytes, asyncio.Task[str | Refusal]] = {}
        self._compiled: OrderedDict[bytes, str | Refusal] = OrderedDict()

    async def compile(self, constraint: Constraint) -> str:
        """The grammar for Request.grammar. Fails with InvalidField."""
        return await self.compile_lark("start: @answer", {"answer": constraint}, constraint.field)

    async def compile_lark(self, lark: str, named: Mapping[str, Constraint], field: str) -> str:
        """The same for a Lark grammar whose rules say `@name`. Its own faults go to `field`."""
        if not self._service.checkpoint.vocabulary:
            raise InvalidField(field, "needs a tokenizer, and the model has none: set `tokenizer`")
        task = await asyncio.to_thread(_task, Job(lark, dict(named), field))
        answer = await self._answer(task)
        if isinstance(answer, Refusal):
            raise InvalidField(*answer.args)
        if cluster := self._service.cluster:
            await cluster.precompile(answer)  # or the step that first needs it would have to wait
        return answer

    def is_special(self, mark: str) -> bool:
        """Whether a mark is one token that no text or regex of a grammar matches."""
        return mark in self._special

    def literal(self, text: str) -> str:
        """A Lark expression for a text that may hold special tokens."""
        marks = sorted((mark for mark in self._special if mark in text), key=len, reverse=True)
        parts = re.split(f"({'|'.join(map(re.escape, marks))})", text) if marks else [text]
        spelled = [
            f"<[{self._special[part]}]>" if part in marks else quoted(part)
            for part in parts
            if part
        ]
        return " ".join(spelled) or '""'

    @cached_property
    def _special(self) -> dict[str, int]:
        checkpoint = self._service.checkpoint
        if checkpoint.tokenizer is None:
            return {}
        return special_tokens(checkpoint.tokenizer, checkpoint.spec.vocab_size, checkpoint.end_ids)

    async def _answer(self, task: _Task) -> str | Refusal:
        """Requests that bring the same grammar share one compilation, and later its result."""
        if task.key in self._compiled:
            self._compiled.move_to_end(task.key)
            return self._compiled[task.key]
        if task.key not in self._compiling:
            if len(self._compiling) >= MAX_WAITING:
                raise ResourceExhausted(f"{MAX_WAITING} grammars wait to be compiled: try again")
            self._compiling[task.key] = asyncio.create_task(self._compile(task))
        return await asyncio.shield(self._compiling[task.key])

    async def _compile(self, task: _Task) -> str | Refusal:
        loop, vocabulary = asyncio.get_running_loop(), self._service.checkpoint.vocabulary
        try:
            answer = await loop.run_in_executor(self._threads, self._check, task, vocabulary)
        finally:
            del self._compiling[task.key]
        self._compiled[task.key] = answer
        if len(self._compiled) > _REMEMBERED:
            self._compiled.popitem(last=False)
        return answer

    def _check(self, task: _Task, vocabulary: bytes) -> str | Refusal:
        checker: _Checker | None = getattr(self._checkers, "own", None)
        if checker and checker.is_usable:
            with suppress(Unavailable):  # it was killed from outside, perhaps long ago
                return checker.check(task)
        checker = self._checkers.own = _Checker(vocabulary)
        return checker.check(task)


class _Checker:
    """One grammar_check process. It ends when its input closes, and so with the coordinator."""

    def __init__(self, vocabulary: bytes) -> None:
        self._greeting = pickle.dumps(vocabulary)
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", grammar_check.__name__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,  # a panic may quote the grammar
            process_group=0,  # Ctrl-C is for the coordinator
        )

    @property
    def is_usable(self) -> bool:
        return self._process.returncode is None

    def check(self, task: _Task) -> str | Refusal:
        process = self._process
        assert process.stdin and process.stdout
        message, self._greeting = self._greeting + pickle.dumps(task.job), b""
        with suppress(BrokenPipeError, EOFError, pickle.UnpicklingError):
            process.stdin.write(message)
            process.stdin.flush()
            answer: str | Refusal = pickle.load(process.stdout)
            return answer
        process.communicate()
        if process.returncode == -signal.SIGPROF:
            problem = f"takes more than {MAX_COMPILE_S} s to compile: simplify it"
        elif process.returncode in (-signal.SIGABRT, -signal.SIGSEGV):
            problem = (
                f"is nested too deeply, or takes over {MAX_COMPILE_BYTES >> 30} GiB to compile"
            )
        else:
            raise Unavailable(f"the compiler of grammars ended with status {process.returncode}")
        return Refusal(task.field, problem)


def _task(job: Job) -> _Task:
    try:
        text = job.encode()
    except RecursionError:
        raise InvalidField(job.field, "is nested too deeply") from None
    if len(text) > MAX_CONSTRAINT_CHARACTERS:
        raise InvalidField(job.field, f"has more than {MAX_CONSTRAINT_CHARACTERS} characters")
    return _Task(blake2b(text.encode(errors="surrogatepass")).digest(), text, job.field)
