"""A model whose KV contents are hashes of the tokens so far, so that any wrong read shows."""

from array import array
from collections import defaultdict
from functools import lru_cache, reduce
from itertools import accumulate, repeat

import numpy as np

from ftcluster.drafts import DraftCache
from ftcluster.spec import (
    BLOCK_TOKENS,
    Attention,
    DenseMlp,
    GatedDeltaNet,
    Head,
    LayerSpec,
    ModelSpec,
    Norm,
    Rotary,
)
from ftcluster.steps import Candidate, SampledToken
from ftcoord.engine.placement import Placer
from ftworker.speculation import DraftModel, Speculator

VOCABULARY, LAYERS, POISON = 12, 8, 11


def make_spec(layers=LAYERS, *, hidden_size=1, heads=1, layer_values=1000, table_values=VOCABULARY):
    """`layer_values` is for every layer, or a list with that of each."""
    mixer = Attention(heads=heads, kv_heads=heads, head_size=1, scale=1)
    values = layer_values if isinstance(layer_values, list) else [layer_values] * layers
    mlps = [DenseMlp(size=(count - 4 * heads) // 2, activation="silu") for count in values]
    return ModelSpec(
        vocab_size=table_values,
        hidden_size=hidden_size,
        max_positions=4096,
        layers=[
            LayerSpec(mixer=mixer, mlp=mlp, attention_norm=None, mlp_norm=None) for mlp in mlps
        ],
        head=Head(norm=None, tied=True),
        dtype="float32",
    )


def _with_first_mixer(mixer):
    spec = make_spec()
    return spec.replace(layers=(spec.layers[0].replace(mixer=mixer), *spec.layers[1:]))


RECURRENT = GatedDeltaNet(
    key_heads=1,
    value_heads=1,
    key_size=8,
    value_size=8,
    convolution=1,
    norm=Norm(kind="rms", eps=1),
)
_LONG = Rotary(frequencies=(1,), stride=1, long_frequencies=(2,), long_after=41)
MODELS = {
    "plain": make_spec(),
    "recurrent": _with_first_mixer(RECURRENT),
    "long": _with_first_mixer(make_spec().layers[0].mixer.replace(rotary=_LONG)),
}


def make_placer(spec, *, ranks=1, **settings):
    settings = {"max_context": None, "kv_cache_tokens": None, "max_running": 256} | settings
    return Placer(spec, ranks=ranks, **settings)


def fold(state, token):
    return hash((state, token)) & 0xFFFFFF  # exact in float32


def state_of(tokens):
    return reduce(fold, tokens, 0)


@lru_cache(4096)
def _state_of(raw):
    """Of an int32 array. A stream asks for ever longer prefixes, so most cost one fold."""
    if len(raw) % 64 == 0:
        return state_of(array("i", raw))
    return fold(_state_of(raw[:-4]), array("i", raw[-4:])[0])


def logprob(state, token):
    """Multiples of 2^-12, so that sums are exact."""
    return -(hash((state, token, 0)) % 40_000) / 4096


def next_token(state, last, seed):
    """Mostly a function of the last token, so that drafts often hold and sometimes miss."""
    return (3 * last + 1) % POISON if state % 5 else hash((state, seed)) % POISON


@lru_cache(4096)
def ranked(state):
    return sorted(
        (Candidate(t, logprob(state, t)) for t in range(POISON)), key=lambda c: -c.logprob
    )


class Crash(Exception):
    pass


class SymbolicCompute:
    def __init__(self, spec):
        # For each position of a block: the state before it, and the state after it. Each is marked
        # with the kind of row that wrote it.
        self.before = defaultdict(lambda: [None] * BLOCK_TOKENS)
        self.after = defaultdict(lambda: [None] * BLOCK_TOKENS)
        self.states = {}  # by a row's slot, as a recurrent layer would keep them
        self._recurrent, self._long_after = spec.is_recurrent, spec.long_after

    def copy_blocks(self, copies):
        for source, target in copies:
            self.before[target], self.after[target] = self.before[source][:], self.after[source][:]

    def copy_states(self, copies):
        for source, target in copies:
            self.states[target] = self.states[source]

    def forward(self, rows, activations):
        states = []
        for row in rows:  # as in a kernel, all rows write before any reads
            if POISON in row.tokens:
                raise Crash
            assert row.long or not 0 < self._long_after < row.end, "a long row with short keys"
            state = self._read(row, row.start - 1) if row.start else 0
            if self._recurrent and row.start:
                assert self.states[row.slot] == state, "stale state"
            for position, token in enumerate(row.tokens, row.start):
                block, offset = row.blocks[position // BLOCK_TOKENS], position % BLOCK_TOKENS
                self.before[block][offset] = state, row.long
                state = fold(state, token)
                self.after[block][offset] = state, row.long
                states.append(state)
            self.states[row.slot] = state
        for row in rows:
            before, after = [], [(0, row.long)]
            for block in row.blocks:
                before += self.before[block]
                after += self.after[block]
            assert before[: row.end] == after[: row.end], "stale block"
        assert activations is None or activations[:, 0].tolist() == states, "wrong activations"
        return np.array(states, np.float32)[:, None]

    def sample(self, rows, activations, histories):
        self.forward(rows, activations)
        sampled = []
        for row in rows:
            for position in range(row.end - row.samples + 1, row.end + 1):
                history, state = histories[row.sequence], self._read(row, position - 1)
                assert _state_of(history.tokens[:position].tobytes()) == state, "wrong history"
                start, token = history.start, history.given(position)
                if token is None:
                    seed = (start.sampling.seed, start.output_index)
                    token = next_token(state, history.tokens[position - 1], seed)
                best = ranked(state)[: start.branches] if start.branches else ()
                branches = tuple((candidate, candidate.logprob) for candidate in best)
                sampled.append(SampledToken(token, logprob(state, token), (), branches))
        return sampled

    def _read(self, row, position):
        content = self.after[row.blocks[position // BLOCK_TOKENS]][position % BLOCK_TOKENS]
        assert content, "read of a slot that was never written"
        assert content[1] == row.long, "a key from the other table"
        return content[0]


class SymbolicDraft:
    """Guesses by the last token alone, and checks that its cache holds the history's ends."""

    def __init__(self):
        self._cache = {}

    def predict(self, rows, histories):
        guesses = []
        for row, history in zip(rows, histories, strict=True):
            slots = [(row.blocks[at // BLOCK_TOKENS], at % BLOCK_TOKENS) for at in range(row.end)]
            self._cache.update(zip(slots[row.start :], row.tokens, strict=True))
            if row.samples:
                seen, tokens = [self._cache[slot] for slot in slots], history.tokens.tolist()
                assert seen == tokens[:4] + tokens[4:][len(tokens) - len(seen) :], "stale draft"
                guesses.append(SampledToken(next_token(1, seen[-1], 0), -seen[-1] / 10))
        return guesses


def make_speculator(rng):
    """Its clock is random, so that it proposes runs of every length."""
    draft = DraftModel(SymbolicDraft(), DraftCache(2, 48), VOCABULARY, share_prefixes=True)
    clock = accumulate(rng.choice([1, 1, 30]) * rng.random() for _ in repeat(None))
    return Speculator(clock.__next__, rng.choice([None, draft]))


def expected_sample(request, index):
    """An output's (token, logprob) pairs, computed with no engine, stage or cache."""
    state, token, output = state_of(request.prompt), request.prompt[-1], []
    while len(output) < request.max_new_tokens:
        token = next_token(state, token, (request.sampling.seed, index))
        output.append((token, logprob(state, token)))
        state = fold(state, token)
        if token in request.end_ids:
            break
    return output


def expected_beams(request):
    width, beams, ended = request.beam_width, [(0.0, [])], []
    for length in range(1, request.max_new_tokens + 1):
        offers = [
            (score + candidate.logprob, [*output, tuple(candidate)])
            for score, output in beams
            for candidate in ranked(state_of([*request.prompt, *(t for t, _ in output)]))
        ]
        offers.sort(key=lambda offer: -offer[0])

        def ends(output):
            return output[-1][0] in request.end_ids or len(output) == request.max_new_tokens

        ended += [(score / length, output) for score, output in offers[:width] if ends(output)]
        ended = sorted(ended, key=lambda beam: -beam[0])[:width]
        beams = [offer for offer in offers if not ends(offer[1])][:width]
        if not beams or (len(ended) == width and beams[0][0] / length <= ended[-1][0]):
            break
    return [output for _, output in ended]
