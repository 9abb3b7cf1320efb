"""The coordinator's compiler: its processes, its limits and its memory."""

import asyncio
import json
from types import SimpleNamespace

import psutil
import pytest

from ftcoord.api import grammars
from ftcoord.api.constraints import Constraint
from ftcoord.api.grammars import GrammarCompiler
from ftcoord.api.statuses import InvalidField
from ftcoord.errors import ResourceExhausted
from tests.constraints.support import nested, record
from tests.support.checkpoints import END_ID, TURN_ID, open_model
from tests.support.cluster import wait_for

SLOW = {"properties": {f"p{n}": {"type": "string"} for n in range(15_000)}}


def new_compiler(model):
    """For a service that has no workers to tell of a grammar."""
    return GrammarCompiler(SimpleNamespace(checkpoint=open_model(model), cluster=None))


@pytest.fixture(scope="module")
def compiler(tiny_llama):
    return new_compiler(tiny_llama)


def regex(text, field="regex"):
    return Constraint("regex", text, field)


def checkers():
    children = psutil.Process().children()
    alive = [child for child in children if child.status() != psutil.STATUS_ZOMBIE]
    return [child for child in alive if "ftcoord.api.grammar_check" in child.cmdline()]


def test_a_slow_schema_is_refused_while_others_are_served_and_then_from_memory(
    tiny_llama, monkeypatch
):
    compiler, others = new_compiler(tiny_llama), set(checkers())

    async def race():
        await compiler.compile(regex("first"))
        [process] = set(checkers()) - others
        process.suspend()  # so that the others cannot have waited for it
        try:
            slow = asyncio.create_task(compiler.compile(Constraint("json_schema", SLOW, "slow")))
            await asyncio.to_thread(wait_for, lambda: compiler._compiling)
            assert "a0" in await compiler.compile(regex("a0"))
        finally:
            process.resume()
        await slow

    async def again():
        assert "a0" in await compiler.compile(regex("a0"))
        with pytest.raises(ResourceExhausted):
            await compiler.compile(regex("new"))
        await compiler.compile(Constraint("json_schema", SLOW, "slow"))

    with pytest.raises(InvalidField, match="slow takes more than 1 s to compile"):
        asyncio.run(race())
    monkeypatch.setattr(grammars, "MAX_WAITING", 0)
    with pytest.raises(InvalidField, match="slow takes more than 1 s to compile"):
        asyncio.run(again())


def test_a_grammar_that_overflows_the_stack_or_a_killed_process_harms_no_other(compiler):
    chain = "".join(f"T{n}: T{n + 1}\n" for n in range(25_000))
    with pytest.raises(InvalidField, match="nested too deeply"):
        asyncio.run(compiler.compile(Constraint("grammar", f'start: T0\n{chain}T25000: "a"', "g")))
    assert asyncio.run(compiler.compile(regex("b")))

    own = checkers()
    for process in own:
        process.kill()
    assert own
    assert asyncio.run(compiler.compile(regex("c")))


def test_the_deepest_schema_and_a_long_chain_of_references_compile(compiler):
    chain = {f"d{n}": record(a={"$ref": f"#/$defs/d{n + 1}"}) for n in range(60)} | {"d60": {}}
    for schema in nested(50), {"$ref": "#/$defs/d0", "$defs": chain}:
        assert asyncio.run(compiler.compile(Constraint("json_schema", schema, "schema")))


def test_a_huge_or_deep_value_is_refused_unread(compiler):
    with pytest.raises(InvalidField, match="regex has more than 2097152 characters"):
        asyncio.run(compiler.compile(regex("a" * (3 << 20))))
    deep = {}
    for _ in range(5000):
        deep = {"items": deep}
    with pytest.raises(InvalidField, match="deep is nested too deeply"):
        asyncio.run(compiler.compile(Constraint("json_schema", deep, "deep")))


def test_each_fault_of_a_lark_grammar_goes_to_its_own_field(compiler):
    def compile_lark(lark, second):
        named = {"one": regex("a", "tools[0]"), "two": regex(second, "tools[1]")}
        return asyncio.run(compiler.compile_lark(lark, named, "tools"))

    assert len(json.loads(compile_lark("start: @one | @two", "b"))["grammars"]) == 3
    for lark, second, field in [
        ("start: @one | @two", "(", "tools[1]"),
        ("start: @", "b", "tools"),
    ]:
        with pytest.raises(InvalidField) as refusal:
            compile_lark(lark, second)
        assert refusal.value.field == field


def test_a_literal_names_its_special_tokens(compiler):
    assert compiler.literal('<|turn|>"<x>\n<|end|>') == rf'<[{TURN_ID}]> "\"<x>\n" <[{END_ID}]>'
    assert compiler.is_special("<|turn|>")
    assert not compiler.is_special("<x>")
