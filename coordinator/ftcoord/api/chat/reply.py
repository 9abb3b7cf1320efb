"""Sets a chat's request up for its reply: the grammar that holds it, and the parser of its text."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import count

from ftcoord.api.chat.calls import CallReader
from ftcoord.api.chat.conversation import Chat
from ftcoord.api.chat.formats import HERMES, LLAMA, CallFormat, parts_of
from ftcoord.api.chat.grammar import ReplyGrammar
from ftcoord.api.chat.parser import ReplyParser, ReplyRules
from ftcoord.api.chat.prompt import Prompt
from ftcoord.api.chat.schemas import Tool
from ftcoord.api.constraints import ANY_OBJECT, Constraint
from ftcoord.api.grammars import GrammarCompiler
from ftcoord.api.statuses import InvalidField
from ftcoord.api.tasks import off_loop
from ftcoord.checkpoints import Tokenizer
from ftcoord.engine.request import Detokenizer, Request

_SINGLE_RETRIES = 4


class Reply:
    def __init__(self, chat: Chat, prompt: Prompt, constraint: Constraint | None) -> None:
        if chat.continue_final_message and (constraint or chat.must_call):
            problem = "cannot be used with a constraint, or when a tool must be called"
            raise InvalidField("continue_final_message", problem)
        self._chat, self._prompt, self._constraint = chat, prompt, constraint
        self._tools: dict[str, Tool] = {}
        self._strict: set[str] = set()  # fields
        for index, function in enumerate(chat.offered):
            name, field = function["name"], f"tools[{index}].parameters"
            if chat.tool_name in ("", name):
                schema = function.get("parameters") or {"properties": {}}
                self._tools[name] = Tool(name, schema, field)
                if function.get("strict"):
                    self._strict.add(field)
        self._held = bool(chat.must_call or self._strict or constraint)
        # A model that was not trained on tools goes on making calls while a grammar lets it.
        just_one = chat.tool_name or (self._held and not prompt.dialect.knows_tools)
        self._parallel_calls = chat.parallel_calls and not just_one

    def end_ids(self, tokenizer: Tokenizer) -> set[int]:
        """Not every checkpoint counts the token that hands over to a tool among its ends."""
        return tokenizer.special_ids([self._prompt.dialect.calls.end]) if self._tools else set()

    async def attach(
        self, request: Request, tokenizer: Tokenizer, compiler: GrammarCompiler
    ) -> Request:
        grammar = await self._compile(compiler) if self._held else ""
        prompt, constraint = self._prompt, None if self._chat.must_call else self._constraint
        formats = self._formats()
        rules = ReplyRules(
            phase=prompt.phase,
            thought=prompt.dialect.thought,
            calls=CallReader(formats, self._tools, self._held, self._chat.only_offered),
            may_think=prompt.may_think or not constraint,
            parallel_calls=self._parallel_calls,
            verbatim=constraint is not None,
        )
        shown = frozenset(tokenizer.special_ids(self._marks(formats)))
        # An answer opens a text, where SentencePiece's space is dropped, unless a grammar saw it.
        goes_on = self._chat.continue_final_message or constraint is not None

        def detokenizer(preceding: Sequence[int]) -> Detokenizer:
            return tokenizer.detokenizer(preceding if goes_on else (), shown)

        parser = partial(ReplyParser, rules)
        return replace(request, grammar=grammar, detokenizer=detokenizer, parser=parser)

    def _formats(self) -> list[CallFormat]:
        """Left to themselves, models of every family also write the two commonest formats."""
        if not self._tools:
            return []
        own = self._prompt.dialect.calls
        return [own] if self._held else list(dict.fromkeys([own, HERMES, LLAMA]))

    def _marks(self, formats: Sequence[CallFormat]) -> list[str]:
        thought = self._prompt.dialect.thought
        layouts = [thought.opening, thought.closing, *thought.framing]
        for format in formats:
            layouts += [format.layout, *format.variants, *format.section]
            if format.pairs:
                layouts += [format.pairs.layout, format.pairs.quote]
        return [part for layout in layouts for part in parts_of(layout)]

    async def _compile(self, compiler: GrammarCompiler) -> str:
        """A tool that is not strict is held to its schema if that compiles, else to any object."""
        tools = self._tools
        for name, tool in tools.items():
            if tool.schema.get("type", "object") == "object":
                tools[name] = replace(tool, held=True)
            elif tool.field in self._strict:
                raise InvalidField(tool.field, "must describe an object")
            else:
                tools[name] = replace(tool, schema=ANY_OBJECT)
        retries = count()
        while True:
            grammar = await off_loop(self._chat.size, self._grammar, compiler)
            field = "tools" if tools or not self._constraint else self._constraint.field
            try:
                return await compiler.compile_lark(grammar.lark, grammar.named, field)
            except InvalidField as error:
                lenient = [t for t in tools.values() if t.held and t.field not in self._strict]
                blamed = [tool for tool in lenient if tool.field == error.field]
                if not (blamed or (lenient and error.field == "tools")):
                    raise
                only_blamed = blamed and next(retries) < _SINGLE_RETRIES
                for tool in blamed if only_blamed else lenient:
                    tools[tool.name] = Tool(tool.name, ANY_OBJECT, tool.field)

    def _grammar(self, compiler: GrammarCompiler) -> ReplyGrammar:
        try:
            return ReplyGrammar(
                compiler,
                self._prompt,
                list(self._tools.values()),
                self._constraint,
                must_call=self._chat.must_call,
                parallel_calls=self._parallel_calls,
            )
        except RecursionError:
            raise InvalidField("tools", "is nested too deeply") from None
