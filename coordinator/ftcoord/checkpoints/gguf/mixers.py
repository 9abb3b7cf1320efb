"""A GGUF layer's mixer."""

from functools import cache

import numpy as np

from ftcluster.errors import UserError
from ftcluster.spec import Attention, GatedDeltaNet, Growth, LatentAttention, Rotary
from ftcoord.checkpoints.families import qwen3_5
from ftcoord.checkpoints.families.common import alibi_slopes, attention, head_size_of
from ftcoord.checkpoints.families.deepseek import LATENT_NORM
from ftcoord.checkpoints.families.gemma import cache_owners
from ftcoord.checkpoints.families.rotary import read_rotary, yarn_gain
from ftcoord.checkpoints.gguf.description import Description
from ftcoord.checkpoints.settings import Settings

MOST_POSITIONS = 1 << 30
# Each divides the rotary frequencies. The first is Llama 3's scaling, and the others longrope's.
ROTARY_TENSORS = ("rope_freqs", "rope_factors_short", "rope_factors_long")

_PATTERN = "attention.sliding_window_pattern"


class Mixers:
    def __init__(self, file: Description) -> None:
        self._file, self._keys = file, file.keys
        self._heads = file.keys.size("attention.head_count")
        self._rotary = cache(self._read_rotary)
        self.positions = file.keys.size("context_length")  # which a rotary table may extend
        self._slides = [self._has_window(layer) for layer in range(file.layers)]
        shared = file.keys.get("attention.shared_kv_layers", int, 0)
        self._owners = cache_owners(file.keys, self._slides, shared)

    def of(self, layer: int) -> Attention | LatentAttention | GatedDeltaNet:
        if self._file.has(f"blk.{layer}.ssm_out"):
            return self._delta_net()
        if self._file.has(f"blk.{layer}.attn_kv_a_mqa"):
            return self._latent(f"blk.{layer}")
        return self._attention(layer)

    def _has_window(self, layer: int) -> bool:
        if self._keys.get("attention.sliding_window", int, 0) not in range(MOST_POSITIONS):
            raise self._keys.refusal("attention.sliding_window", "it is out of range")
        if not self._keys.values.get("attention.sliding_window"):
            return False
        if isinstance(self._keys.values.get(_PATTERN), list):
            return self._file.of_layer(_PATTERN, layer).get(_PATTERN, bool)
        return _PATTERN not in self._keys or (layer + 1) % self._keys.size(_PATTERN) > 0

    def _attention(self, layer: int) -> Attention:
        file, keys, row, heads = self._file, self._keys, self._file.row, self._heads
        scope, slides = f"blk.{layer}", self._slides[layer]
        head_size = self._size("attention.key_length", slides) or head_size_of(
            keys, file.hidden, heads
        )
        file.check_shape(
            f"{scope}.attn_output", (file.hidden, heads * head_size), "attention.head_count"
        )
        # Gemma 3's largest model alone scales by the width, and its file does not say so.
        scaled_by = file.hidden / heads if (row.gemma, file.layers) == (3, 62) else head_size
        growth = None
        if rate := keys.between("attention.temperature_scale", 0, 1000):
            growth = Growth(rate=rate, period=self._original_length())
        rotates = row.positions in ("neighbours", "halves")
        kv_heads = file.of_layer("attention.head_count_kv", layer)
        return attention(
            keys,
            heads,
            head_size,
            kv_heads=kv_heads.size("attention.head_count_kv", default=heads),
            scale=keys.number("attention.scale", scaled_by**-0.5),
            window=keys.size("attention.sliding_window") if slides else 0,
            rotary=self._rotary(head_size, slides and bool(row.gemma)) if rotates else None,
            growth=growth,
            alibi_slopes=alibi_slopes(heads) if row.positions == "alibi" else None,
            sinks=file.has(f"{scope}.attn_sinks"),
            head_norm=file.norm_if(f"{scope}.attn_q_norm"),
            value_norm=file.norm if row.gemma == 4 else None,
            gated=row.gated_attention,
            cache_of=self._owners[layer],
            qkv_bias=file.has(f"{scope}.attn_q", "bias") or file.has(f"{scope}.attn_qkv", "bias"),
            output_bias=file.has(f"{scope}.attn_output", "bias"),
        )

    def _latent(self, scope: str) -> LatentAttention:
        file, keys = self._file, self._keys
        latent, turned = keys.size("attention.kv_lora_rank"), keys.size("rope.dimension_count")
        file.check_shape(
            f"{scope}.attn_kv_a_mqa", (latent + turned, file.hidden), "attention.kv_lora_rank"
        )
        query = keys.size("attention.key_length_mla", "attention.key_length")
        if query <= turned or latent % 2:
            raise keys.refusal(
                "attention.kv_lora_rank", "it must be even, and a key longer than its rotary part"
            )
        weight = 10 * (keys.between("rope.scaling.yarn_log_multiplier", 0, 1000) or 0)
        gain = yarn_gain(keys.number("rope.scaling.factor", 1.0), weight)
        return LatentAttention(
            heads=self._heads,
            latent_size=latent,
            plain_size=query - turned,
            rotary_size=turned,
            value_size=keys.size("attention.value_length_mla", "attention.value_length"),
            query_rank=file.shape(f"{scope}.attn_q_a")[0] if file.has(f"{scope}.attn_q_a") else 0,
            scale=gain**2 / query**0.5,
            rotary=self._rotary(turned, False, (weight, weight)),
            norm=LATENT_NORM,
            bias=file.has(f"{scope}.attn_output", "bias"),
            split_up=file.has(f"{scope}.attn_k_b"),
        )

    def _delta_net(self) -> GatedDeltaNet:
        keys = self._keys
        key_heads, heads = keys.size("ssm.group_count"), keys.size("ssm.time_step_rank")
        mixer = GatedDeltaNet(
            key_heads=key_heads,
            value_heads=heads,
            key_size=keys.size("ssm.state_size"),
            value_size=head_size_of(keys, keys.size("ssm.inner_size"), heads),
            convolution=keys.size("ssm.conv_kernel"),
            norm=self._file.norm,
            tiled=heads != key_heads,
            log_rates=False,
        )
        return qwen3_5.checked(keys, mixer)

    def _size(self, key: str, slides: bool) -> int | None:
        """Of a key that layers with a window may have their own value for."""
        spellings = [
            each for each in ([f"{key}_swa", key] if slides else [key]) if each in self._keys
        ]
        return self._keys.size(*spellings) if spellings else None

    def _original_length(self) -> int:
        if (length := self._keys.size("rope.scaling.original_context_length")) > MOST_POSITIONS:
            raise self._keys.refusal("rope.scaling.original_context_length", "it is out of range")
        return length

    def _read_rotary(
        self, head_size: int, is_local: bool, yarn_weights: tuple[float, float] | None = None
    ) -> Rotary:
        """Gemma's local layers have a base of their own, and no scaling."""
        keys = self._keys
        channels = self._size("rope.dimension_count", is_local) or head_size
        if channels % 2 or channels > head_size:
            raise keys.refusal("rope.dimension_count", "it must be even, and no larger than a head")
        config = _rope_config(keys, yarn_weights)
        if is_local:
            base = keys.number("rope.freq_base_swa")
            config = config.updated({"rope_type": "default", "rope_theta": base})
        adjacent = self._file.row.positions == "neighbours"
        rotary, positions = read_rotary(config, channels, adjacent=adjacent)
        if is_local:
            return rotary
        self.positions = positions
        scale = rotary.scale * keys.number("rope.scaling.attn_factor", 1.0)
        frequencies = self._divided(rotary.frequencies, "rope_freqs")
        if self._file.has("rope_factors_long"):
            long = self._divided(frequencies, "rope_factors_long")
            rotary = rotary.replace(long_frequencies=long, long_after=self._original_length())
        short = self._divided(frequencies, "rope_factors_short")
        return rotary.replace(frequencies=short, scale=scale)

    def _divided(self, frequencies: tuple[float, ...], module: str) -> tuple[float, ...]:
        file, name, result = self._file, f"{module}.weight", np.array(frequencies)
        if file.has(module):
            if file.tensors[name][:2] != ("F32", result.shape):
                raise UserError(f"{self._keys.origin}: {name} must hold {len(result)} F32 values")
            with np.errstate(all="ignore"):  # the result is checked
                result = result / file.read(name)
        if not np.isfinite(result).all():
            raise UserError(
                f"{self._keys.origin} has rotary settings that give no finite frequencies"
            )
        return tuple(result.tolist())


def _rope_config(keys: Settings, yarn_weights: tuple[float, float] | None) -> Settings:
    """The rotary keys, as config.json spells them. The weights are mscale and mscale_all_dim."""
    kinds = {"none": "default", "linear": "linear", "yarn": "yarn", "longrope": "default"}
    factor = keys.optional("rope.scaling.factor", float) or keys.optional(
        "rope.scale_linear", float
    )
    kind = keys.choice("rope.scaling.type", kinds, "linear")
    over, under = yarn_weights or (1, keys.between("rope.scaling.yarn_log_multiplier", 0, 1000))
    values = {
        "max_position_embeddings": keys.size("context_length"),
        "rope_theta": keys.number("rope.freq_base", 10_000),
        "rope_type": kind if factor else "default",
        "factor": factor,
        "original_max_position_embeddings": keys.values.get("rope.scaling.original_context_length"),
        "beta_fast": keys.values.get("rope.scaling.yarn_beta_fast"),
        "beta_slow": keys.values.get("rope.scaling.yarn_beta_slow"),
        "truncate": keys.values.get("rope.scaling.yarn_truncate"),
        "mscale": over,
        "mscale_all_dim": under,
    }
    return Settings(values, keys.origin)
