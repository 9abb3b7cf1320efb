"""The description of a model that the one generic decoder runs.

A model is a `ModelSpec` and a set of tensors with canonical names. Matrices are [out, in].
Any of them may have a `.bias` beside its `.weight`. A part in brackets is optional, and the
decoder skips what a model lacks, so most differences between families need no setting.

    embedding  [positions]  [project_in]  [embedding_norm]
    layers.N.  [attention_norm]  query  key  value  [query_norm]  [key_norm]  output
               [attention_post_norm]  [mlp_norm]  [gate]  up  down  [mlp_post_norm]
    [final_norm]  [project_out]  [head]

Without a `head`, the embedding serves as one. `project_in` applies before positions are added.
"""

from typing import Literal

from pydantic import BaseModel, ConfigDict

Dtype = Literal["float32", "bfloat16", "float16"]
Quantization = Literal["none", "int8"]
Activation = Literal["gelu", "gelu_tanh", "relu", "silu"]

DTYPE_BYTES: dict[Dtype, int] = {"float32": 4, "bfloat16": 2, "float16": 2}

# Token positions in one block of the KV cache.
BLOCK_TOKENS = 16


def blocks_for(tokens: int) -> int:
    return -(-tokens // BLOCK_TOKENS)


class Frozen(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")


class Rotary(Frozen):
    """Rotary positions, with any scaling already folded into the frequencies.

    Pair p turns channels c and c + stride of each head, where
    c = 2 * stride * (p // stride) + p % stride. So a stride of 1 pairs neighbours, and a stride
    of len(frequencies) pairs the two halves. Channels past the last pair are left alone.
    """

    frequencies: tuple[float, ...]
    stride: int
    scale: float = 1.0  # multiplies cos and sin


class PrefixMarks(Frozen):
    """The special ids of a model whose prompt attends in both directions (ChatGLM-6B).

    Tokens before the first `begin` id form the bidirectional span. The first of `masks` that the
    prompt holds is the anchor. Token i has the rotary positions (i, 0) inside the span and
    (anchor, i - span + 1) after it, one for each half of the rotary pairs.
    """

    begin: int
    masks: tuple[int, ...]


class ModelSpec(Frozen):
    vocab_size: int
    hidden_size: int
    layers: int
    heads: int
    kv_heads: int
    head_size: int
    mlp_size: int
    max_positions: int

    dtype: Dtype  # of the matrices and the KV cache; the residual stream is always float32
    quantization: Quantization = "none"

    norm: Literal["layer", "rms"]
    norm_eps: float
    activation: Activation
    # serial:     x += attention(norm(x)); x += mlp(norm(x))
    # parallel:   x += attention(norm(x)) + mlp(norm(x)), with one norm if there is no mlp_norm
    # normalised: n = norm(x); x = residual_scale * n + attention(n), and the same for the MLP.
    #             A post-norm model is this with each norm moved to the start of the next part.
    residual: Literal["serial", "parallel", "normalised"] = "serial"
    residual_scale: float = 1.0

    attention_scales: tuple[float, ...]  # for each layer
    windows: tuple[int, ...]  # for each layer: how many keys a query sees, or 0 for all
    rotary: Rotary | None = None
    alibi_slopes: tuple[float, ...] | None = None  # for each head
    prefix_marks: PrefixMarks | None = None

    def kv_block_bytes(self, ranks: int = 1) -> int:
        """The size of one KV block of one layer, on one of a stage's ranks."""
        values = 2 * BLOCK_TOKENS * (self.kv_heads // ranks) * self.head_size
        return values * DTYPE_BYTES[self.dtype]
