"""`ftctl chat`: the turns so far, its commands, and the loop for a pipe."""

import io
import sys
from bisect import bisect_left
from typing import cast

from ftclient.answer import Answer
from ftclient.requests import Settings
from ftclient.sync import Client
from ftcluster.v1.inference_pb2 import FINISH_REASON_LENGTH, Message

HELP = """\
/clear      Start a new conversation
/retry      Answer the last message again
/help       Show this
/exit       Leave, as Ctrl-D does
Enter       Send. A paste is one message, however many lines it has
Alt-Enter   Begin a new line
Ctrl-C      Stop the answer, or clear the line
Up, Ctrl-R  Bring back an earlier message, or search for one"""
COMMANDS = ("/clear", "/retry", "/help", "/exit")

Turn = tuple[Message, Message]  # a user's, and the answer


def notice(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


class Conversation:
    def __init__(self, client: Client, opening: list[Message], settings: Settings) -> None:
        self._client = client
        self._opening = opening
        self._settings = settings
        self._turns: list[Turn] = []
        self._last: tuple[list[Turn], str] | None = None  # the latest message, after its turns

    def take(self, entry: str) -> None:
        """Obey a command, or answer a message. Raises EOFError to leave."""
        match entry.strip():
            case "":
                pass
            case "/clear":
                self._turns, self._last = [], None
            case "/retry" if self._last:
                self._ask(*self._last)
            case "/retry":
                notice("[there is no message to answer again]")
            case "/help":
                notice(HELP)
            case "/exit":
                raise EOFError
            case _:
                self._ask(self._turns, entry)

    def _ask(self, turns: list[Turn], text: str) -> None:
        self._last = turns, text
        question = Message(role="user", content=text)
        dropped, room = self._fit(turns, question)
        if dropped:
            oldest = "turn is" if dropped == 1 else f"{dropped} turns are"
            notice(f"[the context is full, so the oldest {oldest} dropped]")
        kept, settings = turns[dropped:], self._settings.copy()
        limit = settings.get("max_new_tokens")
        if limit and 0 < room < limit:
            settings["max_new_tokens"] = room

        answer = Answer()
        try:
            answer.stream(self._client, self._messages(kept, question), settings)
        finally:
            # Half an answer is on the screen, so the next message may well refer to it.
            if answer.text or answer.finish:
                self._turns = [*kept, (question, Message(role="assistant", content=answer.text))]
        if answer.finish == FINISH_REASON_LENGTH and sys.stdin.isatty():
            notice(f"[{answer.why_cut_off(limit)}]")

    def _fit(self, turns: list[Turn], question: Message) -> tuple[int, int]:
        """How many of the oldest turns to drop, and the tokens then left for the answer."""
        context = self._client.model().max_context
        needed = min(self._settings.get("max_new_tokens") or context, context // 4)

        def room(dropped: int) -> int:
            return context - len(self._client.tokenize(self._messages(turns[dropped:], question)))

        if (left := room(0)) >= needed:
            return 0, left
        if (left := room(len(turns))) <= 0:
            return 0, left  # the message alone is too long, as the server will say
        # Each drop costs a new prefill, so free half the context, but not of the latest turn.
        fewest = bisect_left(range(len(turns)), needed, key=room)
        ample = bisect_left(range(len(turns) - 1), context // 2, key=room)
        dropped = max(fewest, ample)
        return dropped, room(dropped)

    def _messages(self, turns: list[Turn], question: Message) -> list[Message]:
        return [*self._opening, *(message for turn in turns for message in turn), question]


def converse_in_pipe(conversation: Conversation) -> None:
    """Each line is a turn, and the first error ends the program."""
    cast(io.TextIOWrapper, sys.stdin).reconfigure(errors="replace")
    try:
        for line in sys.stdin:
            conversation.take(line.removeprefix("\N{BYTE ORDER MARK}").strip())
    except EOFError:
        return
