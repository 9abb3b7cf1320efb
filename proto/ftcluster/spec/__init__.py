"""The description of a model, which the one generic decoder runs.

    ModelSpec   an embedding, a list of layers, and a head
    LayerSpec   a mixer, an MLP, their norms, and the rule by which they join the residual stream
    Weight      a canonical name, a shape, a format, and how it splits over a stage's ranks

Each kind of part has one module here, in which it declares its weights, its cache and its
arithmetic, and one in `ftworker.model` with its `forward`. Shards, placement and `ftcoord plan`
ask the spec, and know no names of their own.
"""

from ftcluster.spec.attention import Attention
from ftcluster.spec.blocks import BLOCK_TOKENS, blocks_for
from ftcluster.spec.delta_net import GatedDeltaNet
from ftcluster.spec.ends import Embedding, Head
from ftcluster.spec.experts import DenseAndExperts, Experts, Router
from ftcluster.spec.latent_attention import LatentAttention
from ftcluster.spec.layer import LayerSpec
from ftcluster.spec.layer_inputs import InputBranch, LayerInputs
from ftcluster.spec.mlp import Activation, DenseMlp
from ftcluster.spec.model import ModelSpec, Quantization
from ftcluster.spec.positions import Growth, PrefixMarks, Rotary
from ftcluster.spec.weights import Norm, Split, Weight

__all__ = [
    "BLOCK_TOKENS",
    "Activation",
    "Attention",
    "DenseAndExperts",
    "DenseMlp",
    "Embedding",
    "Experts",
    "GatedDeltaNet",
    "Growth",
    "Head",
    "InputBranch",
    "LatentAttention",
    "LayerInputs",
    "LayerSpec",
    "ModelSpec",
    "Norm",
    "PrefixMarks",
    "Quantization",
    "Rotary",
    "Router",
    "Split",
    "Weight",
    "blocks_for",
]
