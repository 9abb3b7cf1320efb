"""One layer: a mixer, which lets a token see the others, and an MLP, which does not."""

from collections.abc import Iterator
from typing import Literal

from pydantic import Field

from ftcluster.records import Frozen
from ftcluster.spec.attention import Attention
from ftcluster.spec.delta_net import GatedDeltaNet
from ftcluster.spec.experts import DenseAndExperts, Experts
from ftcluster.spec.latent_attention import LatentAttention
from ftcluster.spec.layer_inputs import InputBranch
from ftcluster.spec.mlp import DenseMlp
from ftcluster.spec.weights import Norm, Weight, norm_weights


class LayerSpec(Frozen):
    mixer: Attention | LatentAttention | GatedDeltaNet = Field(discriminator="kind")
    mlp: DenseMlp | Experts | DenseAndExperts = Field(discriminator="kind")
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
    input_branch: InputBranch | None = None  # after the MLP
    output_scale: bool = False  # a stored number multiplies the whole result

    def weights(self, hidden: int) -> Iterator[Weight]:
        yield from norm_weights("attention_norm", self.attention_norm, hidden)
        yield from self.mixer.weights(hidden)
        yield from norm_weights("attention_post_norm", self.attention_post_norm, hidden)
        yield from norm_weights("mlp_norm", self.mlp_norm, hidden)
        yield from self.mlp.weights(hidden)
        yield from norm_weights("mlp_post_norm", self.mlp_post_norm, hidden)
        if self.input_branch:
            yield from self.input_branch.weights(hidden)
        if self.output_scale:
            yield Weight("output_scale.weight", (1,))

    def with_mixer(self, **changes: object) -> "LayerSpec":
        return self.replace(mixer=self.mixer.replace(**changes))
