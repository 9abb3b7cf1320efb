"""What the engine needs to know of a plan, and the size of its steps."""

from dataclasses import dataclass

from ftcluster.drafts import FREE_ROWS
from ftcluster.spec import BLOCK_TOKENS

# With no stream to hold up, a step takes so many times the tokens, up to where more gain nothing.
_LONE_FACTOR, _ENOUGH_TOKENS = 4, 512
# However dear attention gets, fewer tokens than this would only read the same keys more often.
_FEWEST_TOKENS = 8

# For each reach that the model's layers have: what one position within it adds to a token's cost.
Attention = tuple[tuple[int, float], ...]


@dataclass(frozen=True)
class Pipeline:
    """Costs are counted in tokens at the start of a context. A full step costs `step_tokens`."""

    epoch: int
    stages: int
    max_context: int
    step_tokens: int
    overhead_tokens: float
    attention: Attention = ()
    slots: int = 0  # for recurrent states, or 0 if the model has none
    long_after: int = 0  # a sequence that outgrows this is computed again, as a long one

    def cost(self, start: int, tokens: int) -> float:
        middle = start + tokens // 2
        return tokens * (1 + sum(each * min(middle, reach) for reach, each in self.attention))

    def tokens_within(self, start: int, budget: float) -> int:
        """About how many tokens from position `start` on have that cost."""
        most = max(1, int(budget))
        return max(int(budget * most / self.cost(start, most)), min(most, _FEWEST_TOKENS))


def lone_budget(step_tokens: int) -> int:
    return max(step_tokens, min(_LONE_FACTOR * step_tokens, _ENOUGH_TOKENS))


def largest_step(step_tokens: int, max_running: int, longest_span: int) -> int:
    """The most tokens that a step can hold, since decodes and spans may overrun the budget."""
    return max(lone_budget(step_tokens), max_running + BLOCK_TOKENS) + FREE_ROWS + longest_span
