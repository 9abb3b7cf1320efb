"""When an output ends, and how much of its text may be shown so far."""

from copy import copy
from typing import Self

from ftcluster.steps import SampledToken
from ftcoord.engine.events import Reasoning, Text
from ftcoord.engine.request import Finish, Request, Update


class Output:
    """Follows the tokens that come after the prompt."""

    def __init__(self, request: Request) -> None:
        self._request = request
        self._length = 0
        self._latest: tuple[int, ...] = ()  # as many tokens as the longest of stop_ids has
        self._reach = max(map(len, request.stop_ids), default=1)
        self._held = ""  # text that may turn out to begin a stop string
        self._detokenizer = request.detokenizer(request.prompt) if request.detokenizer else None
        self._parser = request.parser() if request.parser else None

    def fork(self) -> Self:
        """A twin that can go on with other tokens."""
        twin = copy(self)
        twin._detokenizer, twin._parser = copy(self._detokenizer), copy(self._parser)
        return twin

    def add(self, sample: SampledToken, limit: int, update: Update) -> None:
        """Write one more token, what it says, and the finish that it may bring, into `update`."""
        request = self._request
        self._length += 1
        if request.stop_ids:
            self._latest = (*self._latest, sample.token)[-self._reach :]
        update.sampled.append(sample)
        may_stop = self._length > request.min_new_tokens
        if may_stop and sample.token in request.end_ids:
            update.finish = Finish.END_ID
        elif may_stop and request.stop_ids and self._ends_in_stop_ids():
            update.finish = Finish.STOP
        elif self._length >= limit:
            update.finish = Finish.LENGTH

        if self._detokenizer:
            new = "" if update.finish is Finish.END_ID else self._detokenizer.step(sample.token)
            self._say(new + self._detokenizer.flush() if update.finish else new, may_stop, update)

    def _ends_in_stop_ids(self) -> bool:
        latest, stops = self._latest, self._request.stop_ids
        return any(ids[-1] == latest[-1] and latest[-len(ids) :] == ids for ids in stops)

    def _say(self, new: str, may_stop: bool, update: Update) -> None:
        last, parser = update.finish is not None, self._parser
        if parser is None:
            self._show(new, may_stop, update)
        else:
            thinking = parser.thinking
            for event in parser.feed(new, last):
                thinking |= isinstance(event, Reasoning)
                if isinstance(event, Text):
                    self._show(event.text, may_stop, update)
                else:
                    self._release(len(self._held), update)
                    update.events.append(event)
                if update.matched_stop is not None:
                    break
            if thinking or parser.thinking:
                update.reasoning_tokens += 1
        if last:
            self._release(len(self._held), update)

    def _show(self, new: str, may_stop: bool, update: Update) -> None:
        text, stops = self._held + new, self._request.stop
        if not stops:
            if text:
                update.events.append(Text(text))
            return
        # A stop string that was complete before `new` was held off, and stays so.
        found = [
            (at + len(stop), at, stop)
            for stop in (stops if may_stop else ())
            if (at := text.find(stop, max(0, len(self._held) - len(stop) + 1))) >= 0
        ]
        if found:
            _, shown, update.matched_stop = min(found)
            update.finish = Finish.STOP
            self._held = text[:shown]
        else:
            shown = min(_unfinished(stop, text) for stop in stops)
            self._held = text
        self._release(shown, update)

    def _release(self, characters: int, update: Update) -> None:
        if characters:
            update.events.append(Text(self._held[:characters]))
            self._held = self._held[characters:]


def _unfinished(stop: str, text: str) -> int:
    """Where the longest end of `text` begins that more text could turn into `stop`."""
    at = text.find(stop[0], max(0, len(text) - len(stop) + 1))
    while at >= 0 and not stop.startswith(text[at:]):
        at = text.find(stop[0], at + 1)
    return len(text) if at < 0 else at
