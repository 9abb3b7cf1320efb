"""Draft tokens: guesses at what follows, which the next step checks at little extra cost.

They come from prompt lookup or from a draft model. The coordinator says how many a row may
propose, by the load. `Speculator` proposes those that are worth their time, by the odds and the
timings that it has seen. Nothing here can change an output: see `History.accept`.
"""

from ftworker.speculation.draft_model import DraftModel
from ftworker.speculation.speculator import Speculator

__all__ = ["DraftModel", "Speculator"]
