"""The LayerNorm families: GPT-2, BLOOM, OPT, GPT-J and GPT-NeoX."""

from ftcoord.checkpoints.architecture import PROJECTIONS, QKV, Architecture, each_layer, post_norm
from ftcoord.checkpoints.families.common import ACTIVATIONS, alibi_slopes, head_size_of, make_spec
from ftcoord.checkpoints.families.rotary import frequencies, rotary, rotary_fields
from ftcoord.checkpoints.settings import Settings


def gpt2(config: Settings) -> Architecture:
    config.require("add_cross_attention", False)
    hidden, heads = config.size("n_embd", "hidden_size"), config.size("n_head")
    layers = config.size("n_layer")
    scale = (hidden / heads) ** -0.5 if config.flag("scale_attn_weights", True) else 1.0
    by_depth = config.flag("scale_attn_by_inverse_layer_idx", False)
    spec = make_spec(
        config,
        layers=layers,
        heads=heads,
        hidden_size=hidden,
        mlp_size=config.size("n_inner", default=4 * hidden),
        max_positions=config.size("n_positions"),
        norm="layer",
        norm_eps=config.number("layer_norm_epsilon", 1e-5),
        activation=config.choice("activation_function", ACTIVATIONS, "gelu_new"),
        attention_scales=tuple(scale / (n + 1 if by_depth else 1) for n in range(layers)),
    )
    ends = {"embedding": "wte", "positions": "wpe", "final_norm": "ln_f", "head": "lm_head"}
    layer = {
        "attention_norm": "ln_1",
        "query key value": "attn.c_attn",
        "output": "attn.c_proj",
        "mlp_norm": "ln_2",
        "up": "mlp.c_fc",
        "down": "mlp.c_proj",
    }
    return Architecture(
        spec,
        ends | each_layer(spec, "h", layer),
        prefix="transformer.",
        biased=PROJECTIONS,
        tied=config.flag("tie_word_embeddings", True),
        transposed=True,
    )


def megatron_layer(attention: str) -> dict[str, str]:
    """The names that many models took from Megatron-LM, given that of the attention module."""
    return {
        "attention_norm": "input_layernorm",
        "query key value": f"{attention}.query_key_value",
        "output": f"{attention}.dense",
        "mlp_norm": "post_attention_layernorm",
        "up": "mlp.dense_h_to_4h",
        "down": "mlp.dense_4h_to_h",
    }


def bloom(config: Settings) -> Architecture:
    if config.size("pretraining_tp", default=1) > 1:
        config.require("slow_but_exact", False)  # transformers then leaves out two biases
    hidden = config.size("n_embed", "hidden_size")
    heads = config.size("num_attention_heads", "n_head")
    after_norm = config.flag("apply_residual_connection_post_layernorm", False)
    spec = make_spec(
        config,
        layers=config.size("num_hidden_layers", "n_layer"),
        heads=heads,
        hidden_size=hidden,
        mlp_size=4 * hidden,
        max_positions=config.size("seq_length", default=2048),
        norm="layer",
        norm_eps=config.number("layer_norm_epsilon", 1e-5),
        activation="gelu_tanh",
        residual="normalised" if after_norm else "serial",
        alibi_slopes=alibi_slopes(heads),
    )
    ends = {
        "embedding": "word_embeddings",
        "embedding_norm": "word_embeddings_layernorm",
        "final_norm": "ln_f",
        "head": "lm_head",
    }
    return Architecture(
        spec,
        ends | each_layer(spec, "h", megatron_layer("self_attention")),
        prefix="transformer.",
        biased=PROJECTIONS,
        tied=config.flag("tie_word_embeddings", True),
        qkv_groups=heads,
    )


def opt(config: Settings) -> Architecture:
    config.require("layer_norm_elementwise_affine", True)
    hidden, norm_first = config.size("hidden_size"), config.flag("do_layer_norm_before", True)
    embedding_size = config.size("word_embed_proj_dim", default=hidden)
    spec = make_spec(
        config,
        layers=config.size("num_hidden_layers"),
        heads=config.size("num_attention_heads"),
        hidden_size=hidden,
        mlp_size=config.size("ffn_dim"),
        max_positions=config.size("max_position_embeddings"),
        norm="layer",
        norm_eps=1e-5,
        activation=config.choice("activation_function", ACTIVATIONS, "relu"),
        residual="serial" if norm_first else "normalised",
    )
    layer = {
        "attention_norm": "self_attn_layer_norm",
        "query": "self_attn.q_proj",
        "key": "self_attn.k_proj",
        "value": "self_attn.v_proj",
        "output": "self_attn.out_proj",
        "mlp_norm": "final_layer_norm",
        "up": "fc1",
        "down": "fc2",
    }
    parts = {
        "embedding": "decoder.embed_tokens",
        "positions": "decoder.embed_positions",
        "head": "lm_head",
        **each_layer(spec, "decoder.layers", layer),
    }
    if embedding_size != hidden:
        parts |= {"project_in": "decoder.project_in", "project_out": "decoder.project_out"}
    if not norm_first:
        parts = post_norm(spec, parts)
    elif not config.flag("_remove_final_layer_norm", False):
        parts["final_norm"] = "decoder.final_layer_norm"
    return Architecture(
        spec,
        parts,
        prefix="model.",
        biased=PROJECTIONS if config.flag("enable_bias", True) else (),
        tied=config.flag("tie_word_embeddings", True),
        embedding_size=embedding_size,
        skipped_positions=2,
    )


def gptj(config: Settings) -> Architecture:
    hidden, heads = config.size("n_embd", "hidden_size"), config.size("n_head")
    if (turned := config.size("rotary_dim", default=64)) % 2 or turned > hidden // heads:
        raise config.refusal("rotary_dim", "it must be even, and no larger than a head")
    spec = make_spec(
        config,
        layers=config.size("n_layer"),
        heads=heads,
        hidden_size=hidden,
        mlp_size=config.size("n_inner", default=4 * hidden),
        max_positions=config.size("n_positions"),
        norm="layer",
        norm_eps=config.number("layer_norm_epsilon", 1e-5),
        activation=config.choice("activation_function", ACTIVATIONS, "gelu_new"),
        residual="parallel",
        rotary=rotary(frequencies(10_000, turned), adjacent=True),
    )
    ends = {"embedding": "wte", "final_norm": "ln_f", "head": "lm_head"}
    layer = {
        "attention_norm": "ln_1",
        "query": "attn.q_proj",
        "key": "attn.k_proj",
        "value": "attn.v_proj",
        "output": "attn.out_proj",
        "up": "mlp.fc_in",
        "down": "mlp.fc_out",
    }
    return Architecture(
        spec,
        ends | each_layer(spec, "h", layer),
        prefix="transformer.",
        biased=("up", "down", "head"),
        tied=config.flag("tie_word_embeddings", False),
    )


def gpt_neox(config: Settings) -> Architecture:
    hidden, heads = config.size("hidden_size"), config.size("num_attention_heads")
    spec = make_spec(
        config,
        layers=config.size("num_hidden_layers"),
        heads=heads,
        hidden_size=hidden,
        mlp_size=config.size("intermediate_size"),
        norm="layer",
        norm_eps=config.number("layer_norm_eps", 1e-5),
        activation=config.choice("hidden_act", ACTIVATIONS, "gelu"),
        residual="parallel" if config.flag("use_parallel_residual", True) else "serial",
        **rotary_fields(
            config,
            head_size_of(config, hidden, heads),
            share=config.number("rotary_pct", 0.25),
            base=config.number("rotary_emb_base", 10_000),
        ),
    )
    ends = {"embedding": "embed_in", "final_norm": "final_layer_norm", "head": "embed_out"}
    attention_biases = (*QKV, "output") if config.flag("attention_bias", True) else ()
    return Architecture(
        spec,
        ends | each_layer(spec, "layers", megatron_layer("attention")),
        prefix="gpt_neox.",
        biased=(*attention_biases, "up", "down"),
        tied=config.flag("tie_word_embeddings", False),
        qkv_groups=heads,
    )
