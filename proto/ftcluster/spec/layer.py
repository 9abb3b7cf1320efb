"""One layer: a mixer, which lets a token see the others, and an MLP, which does not."""

from collections.abc import Iterator
from typing import Literal

from ftcluster.records import Frozen
from ftcluster.spec.attention import Attention
from ftcluster.spec.mlp import DenseMlp
from ftcluster.spec.weights import Norm, Weight, norm_weights


class LayerSpec(Frozen):
    mixer: Attention
    mlp: DenseMlp
    # Before the mixer and the MLP, and on their outputs.
    attention_norm: Norm | None
    mlp_norm: Norm | None
    attention_post_norm: Norm | None = None
    mlp_post_norm: Norm | None = None
    # serial:     x += mixer(norm(x)); x += mlp(norm(x))
    # parallel:   x += mixer(norm(x)) + mlp(norm(x)), with one norm if there is no mlp_norm
    # normalised: n = norm(x); x = residual_scale * n + mixer(n), and the same for the MLP.
    #             A post-norm model is this with each norm moved to the start of the next part.
    residual: Literal["serial", "parallel", "normalised"] = "serial"
    residual_scale: float = 1.0

    def weights(self, hidden: int) -> Iterator[Weight]:
        yield from norm_weights("attention_norm", self.attention_norm, hidden)
        yield from self.mixer.weights(hidden)
        yield from norm_weights("attention_post_norm", self.attention_post_norm, hidden)
        yield from norm_weights("mlp_norm", self.mlp_norm, hidden)
        yield from self.mlp.weights(hidden)
        yield from norm_weights("mlp_post_norm", self.mlp_post_norm, hidden)

    def with_mixer(self, **changes: object) -> "LayerSpec":
        return self.replace(mixer=self.mixer.replace(**changes))
