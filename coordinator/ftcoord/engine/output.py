"""When an output ends, and how much of its text may be shown so far."""

from collections.abc import Sequence

from ftcluster.steps import SampledToken
from ftcoord.engine.request import Finish, Request, Update


class Output:
    """Follows the tokens that come after the prompt and `earlier`, which held no stop."""

    def __init__(self, request: Request, earlier: Sequence[int] = ()) -> None:
        self._request = request
        self.tokens = list(earlier)
        self._held = ""  # text that may turn out to begin a stop string
        self._detokenizer = None
        if request.detokenizer:
            self._detokenizer = request.detokenizer(earlier or request.prompt)

    def add(self, sample: SampledToken, limit: int, update: Update) -> None:
        """Write one more token, its text, and the finish that it may bring, into `update`."""
        request, tokens = self._request, self.tokens
        tokens.append(sample.token)
        update.sampled.append(sample)
        may_stop = len(tokens) > request.min_new_tokens
        if may_stop and sample.token in request.end_ids:
            update.finish = Finish.END_ID
        elif may_stop and any(
            ids[-1] == sample.token and tuple(tokens[-len(ids) :]) == ids
            for ids in request.stop_ids
        ):
            update.finish = Finish.STOP
        elif len(tokens) >= limit:
            update.finish = Finish.LENGTH

        if self._detokenizer:
            new = "" if update.finish is Finish.END_ID else self._detokenizer.step(sample.token)
            self._show(new + self._detokenizer.flush() if update.finish else new, may_stop, update)

    def _show(self, new: str, may_stop: bool, update: Update) -> None:
        text, stops = self._held + new, self._request.stop
        # A stop string that was complete before `new` was held off, and stays so.
        found = [
            (at + len(stop), at, stop)
            for stop in (stops if may_stop else ())
            if (at := text.find(stop, max(0, len(self._held) - len(stop) + 1))) >= 0
        ]
        if found:
            _, shown, update.matched_stop = min(found)
            update.finish = Finish.STOP
        elif update.finish:
            shown = len(text)
        else:
            shown = min((_unfinished(stop, text) for stop in stops), default=len(text))
        update.text += text[:shown]
        self._held = text[shown:]


def _unfinished(stop: str, text: str) -> int:
    """Where the longest end of `text` begins that more text could turn into `stop`."""
    at = text.find(stop[0], max(0, len(text) - len(stop) + 1))
    while at >= 0 and not stop.startswith(text[at:]):
        at = text.find(stop[0], at + 1)
    return len(text) if at < 0 else at
