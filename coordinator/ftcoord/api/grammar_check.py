"""A process that compiles grammars for the coordinator, and dies of those that go too far.

A thread could not be stopped at a deadline, and would take the coordinator along when it ran out of
memory or stack. This reads pickles from its input: the vocabulary, and then one Job at a time.
"""

import json
import os
import pickle
import resource
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import NamedTuple, Self

from ftcluster.matching import STACK_BYTES, Vocabulary, trouble
from ftcoord.api.constraints import Constraint, Refusal, grammar_of

MAX_COMPILE_S = 1  # of CPU time, so that a busy host refuses no more than an idle one
MAX_COMPILE_BYTES = 2 << 30
MAX_GRAMMAR_BYTES = 1 << 19  # without descriptions. It travels with each of a request's sequences


class Job(NamedTuple):
    lark: str
    named: dict[str, Constraint]
    field: str  # blamed for whatever is no one constraint's fault

    def encode(self) -> str:
        named = {name: vars(constraint) for name, constraint in self.named.items()}
        return json.dumps([self.lark, named, self.field], ensure_ascii=False, default=list)

    @classmethod
    def decode(cls, text: str) -> Self:
        lark, named, field = json.loads(text)
        return cls(lark, {name: Constraint(**each) for name, each in named.items()}, field)


def compile_job(job: Job, vocabulary: Vocabulary) -> str:
    grammar = grammar_of(job.lark, job.named)
    size = len(grammar.encode(errors="replace"))
    if size > MAX_GRAMMAR_BYTES:
        problem = f"makes a grammar of {size} bytes, and the limit is {MAX_GRAMMAR_BYTES}"
        raise Refusal(job.field, problem)
    if fault := _fault(grammar, vocabulary):
        for name, constraint in job.named.items():
            if own := _fault(grammar_of(f"start: @{name}", {name: constraint}), vocabulary):
                raise Refusal(constraint.field, f"cannot be compiled: {own}")
        raise Refusal(job.field, f"cannot be compiled: {fault}")
    return grammar


def _fault(grammar: str, vocabulary: Vocabulary) -> str:
    try:
        grammar.encode()
    except UnicodeEncodeError:
        return "it holds a lone surrogate"
    matcher = vocabulary.matcher(grammar)
    matcher.compute_bitmask()  # fails if no text can begin
    return trouble(matcher)


def main() -> None:
    jobs, answers = sys.stdin.buffer, sys.stdout.buffer
    vocabulary = Vocabulary.decode(pickle.load(jobs))
    _ = vocabulary.tokenizer  # before the clock runs
    os.nice(5)  # local workers share these cores
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_DATA, (MAX_COMPILE_BYTES, MAX_COMPILE_BYTES))
    while True:
        text = pickle.load(jobs)
        signal.setitimer(signal.ITIMER_PROF, MAX_COMPILE_S)  # its signal ends the process
        try:
            answer: str | Refusal = compile_job(Job.decode(text), vocabulary)
        except Refusal as refusal:
            answer = refusal
        pickle.dump(answer, answers)
        answers.flush()


if __name__ == "__main__":
    threading.stack_size(STACK_BYTES // 2)  # so that what passes here cannot overflow on a worker
    with suppress(EOFError):  # the coordinator has gone
        ThreadPoolExecutor(1).submit(main).result()
