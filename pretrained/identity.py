"""The stored form of an Architecture. It is hashed into `model_digest`, which every checkpoint holds.

The keys are part of the checkpoint format and do not follow the field names. Changing this text for an existing
model would make its stored adapters unreadable.
"""

from model import Architecture

# Stored key -> Architecture field, in stored order.
REQUIRED_FIELDS = {
    "vocab_size": "vocab_size",
    "dim": "hidden_size",
    "mlp_dim": "intermediate_size",
    "n_layers": "num_layers",
    "n_heads": "num_heads",
    "n_kv_heads": "num_kv_heads",
    "head_dim": "head_dim",
    "norm_eps": "norm_eps",
    "rope": "rope",
    "tied": "tie_word_embeddings",
    "gelu": "gelu",
    "qkv_bias": "qkv_bias",
    "out_bias": "out_bias",
    "mlp_bias": "mlp_bias",
    "qk_norm": "qk_norm",
    "fused": "fused",
    "norm_offset": "norm_offset",
    "embed_scale": "embed_scale",
    "window": "sliding_window",
    "scalar_head": "scalar_head",
}
# Written only where the value differs from the field's default, so a new field leaves existing digests unchanged.
OPTIONAL_FIELDS = {
    "full_layers": "full_attention_layers",
    "window_rope": "sliding_window_rope",
    "unrotated_layers": "no_rope_layers",
    "norm_before": "norm_before",
    "norm_after": "norm_after",
    "qk_norm_over_heads": "qk_norm_over_heads",
    "query_scale": "query_scale",
    "output_gate": "output_gate",
    "deltanet_layers": "deltanet_layers",
    "deltanet": "deltanet",
}


def serialize_architecture(arch: Architecture) -> str:
    required = [f"{key}={getattr(arch, field)!r}" for key, field in REQUIRED_FIELDS.items()]
    text = f"Architecture({', '.join(required)})"
    for key, field in OPTIONAL_FIELDS.items():
        value = getattr(arch, field)
        if value != getattr(Architecture, field):
            stored_value = tuple(value) if isinstance(value, tuple) else value  # without a NamedTuple's names
            text += f"{key}={stored_value}"
    return text
