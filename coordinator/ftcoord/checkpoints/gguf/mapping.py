"""From a GGUF file's keys and tensors to a ModelSpec."""

from ftcluster.spec import (
    DenseMlp,
    Embedding,
    Experts,
    Head,
    InputBranch,
    LayerSpec,
    ModelSpec,
    Router,
)
from ftcoord.checkpoints.architecture import Architecture
from ftcoord.checkpoints.families import gemma, granite
from ftcoord.checkpoints.families.experts import mixture
from ftcoord.checkpoints.gguf.description import Description
from ftcoord.checkpoints.gguf.mixers import MOST_POSITIONS, ROTARY_TENSORS, Mixers
from ftcoord.checkpoints.gguf.tensor_names import parts_of

_INPUT_SIZE = "embedding_length_per_layer_input"


def architecture_of(file: Description) -> Architecture:
    """The spec's dtype is the row's."""
    keys, row, mixers = file.keys, file.row, Mixers(file)
    layers = [_layer(file, index, mixers) for index in range(file.layers)]
    gemma.check_shared_caches(keys, layers)
    if not 1 < mixers.positions <= MOST_POSITIONS:
        raise keys.refusal("context_length", f"the context must be 2 to {MOST_POSITIONS}")
    embedding = Embedding(
        positions=mixers.positions if row.positions == "learned" else 0,
        norm=file.norm_if("token_embd_norm"),
    )
    if row.gemma:
        embedding = gemma.embedding_of(file.hidden, file.norm, file.layers, _input_size(file))
    spec = ModelSpec(
        vocab_size=file.shape("token_embd")[0],
        hidden_size=file.hidden,
        max_positions=mixers.positions,
        embedding=embedding,
        layers=tuple(layers),
        head=Head(
            norm=file.norm,
            bias=file.has("output", "bias"),
            soft_cap=keys.between("final_logit_softcapping", 0, 1e6) or 0,
        ),
        dtype=row.dtype,
    )
    multipliers = ("embedding_scale", "residual_scale", "logit_scale")
    if any(key in keys for key in multipliers):
        spec = granite.with_multipliers(spec, *(keys.number(key, 1.0) for key in multipliers))

    unneeded = [f"{module}.weight" for module in ROTARY_TENSORS]
    unneeded += [f"blk.{index}." for index in range(file.layers, file.blocks)]
    for index, layer in enumerate(layers):
        if layer.mixer.cache_of is not None:
            unneeded += [f"blk.{index}.attn_k", f"blk.{index}.attn_v"]
    return Architecture(spec, parts_of(file, spec), unneeded=tuple(unneeded))


def _layer(file: Description, index: int, mixers: Mixers) -> LayerSpec:
    scope, norm = f"blk.{index}", file.norm
    mixer = mixers.of(index)
    experts = _experts(file, scope) if file.has(f"{scope}.ffn_gate_inp") else None
    has_both_norms = file.has(f"{scope}.ffn_norm")  # or else the one after attention is the MLP's
    layer = LayerSpec(
        mixer=mixer,
        mlp=experts or _dense(file, f"{scope}.ffn_down"),
        attention_norm=norm,
        mlp_norm=norm,
        attention_post_norm=file.norm_if(f"{scope}.post_attention_norm")
        if has_both_norms
        else None,
        mlp_post_norm=file.norm_if(f"{scope}.post_ffw_norm"),
        residual="parallel" if file.keys.flag("use_parallel_residual", False) else "serial",
        output_scale=file.has(f"{scope}.layer_output_scale"),
    )
    if experts and file.row.gemma:
        dense = _dense(file, f"{scope}.ffn_down")
        layer = gemma.beside(layer.replace(mlp_post_norm=norm), dense, experts, norm, file.hidden)
    if size := _input_size(file):
        branch = InputBranch(size=size, activation=file.row.activation, norm=norm)
        layer = layer.replace(input_branch=branch)
    return layer


def _input_size(file: Description) -> int:
    return (
        file.keys.size(_INPUT_SIZE) if file.row.gemma and file.keys.values.get(_INPUT_SIZE) else 0
    )


def _dense(file: Description, down: str) -> DenseMlp:
    row, size = file.row, file.shape(down)[-1]
    return DenseMlp(
        size=size, activation=row.activation, gated=row.gated, bias=file.has(down, "bias")
    )


def _experts(file: Description, scope: str) -> Experts:
    keys, selection_bias = file.keys, file.has(f"{scope}.exp_probs_b", "bias")
    # Only sigmoids are ever given such a bias, and a converter may leave the key out.
    function = keys.get("expert_gating_func", int, 2 if selection_bias else 1)
    router = Router(
        active=keys.size("expert_used_count"),
        scores="sigmoid" if function == 2 else "softmax",
        renormalise=keys.flag("expert_weights_norm", True),
        groups=keys.size("expert_group_count", default=1),
        kept_groups=keys.size("expert_group_used_count", default=1),
        scale=keys.number("expert_weights_scale", 1.0),
        bias=file.has(f"{scope}.ffn_gate_inp", "bias"),
        selection_bias=selection_bias,
    )
    if function != 2 and (function != 1 or router.kept_groups < router.groups):
        raise keys.refusal(
            "expert_gating_func", "only a sigmoid, or a softmax with no groups, is supported"
        )
    shared = f"{scope}.ffn_down_shexp"
    return mixture(
        keys,
        layers=file.layers,
        count=keys.size("expert_count"),
        size=file.shape(f"{scope}.ffn_down_exps")[-1],
        activation=file.row.activation,
        router=router,
        bias=file.has(f"{scope}.ffn_down_exps", "bias"),
        shared=_dense(file, shared) if file.has(shared) else None,
        shared_gate=file.has(shared) and file.has(f"{scope}.ffn_gate_inp_shexp"),
    )
