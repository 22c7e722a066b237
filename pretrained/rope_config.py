"""Read and write the RoPE fields of a Hugging Face config.json.

transformers 4 has `rope_theta` and `rope_scaling`. transformers 5 has `rope_parameters`, possibly by layer type.
"""

import math
from typing import Any

from errors import UserError

DEFAULT_ROPE_THETA = 10000.0
ORIGINAL_LENGTH = "original_max_position_embeddings"
REQUIRED_FIELDS_BY_TYPE = {
    "default": (),
    "linear": ("factor",),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor", ORIGINAL_LENGTH),
    "longrope": ("short_factor", "long_factor", ORIGINAL_LENGTH),
    "yarn": ("factor", ORIGINAL_LENGTH),
}


def get_explicit_rope(config: dict[str, Any], layer_type: str = "full_attention") -> dict[str, Any]:
    """A new dict of the RoPE parameters that `config` gives for this layer type, in either format."""
    rope_parameters = config.get("rope_parameters") or {}
    if layer_type == "full_attention":
        layer_parameters = rope_parameters.get(layer_type, rope_parameters) or {}
        return layer_parameters | (config.get("rope_scaling") or {})
    rope_theta = config.get("rope_local_base_freq", config["rope_theta"])
    return {"rope_theta": rope_theta} | (rope_parameters.get(layer_type) or {})


def get_rope_type(rope: dict[str, Any]) -> str:
    rope_type = rope.get("rope_type", rope.get("type", "default"))
    if rope_type == "su":  # Phi-3's first name for it
        return "longrope"
    return rope_type


def read_rope(config: dict[str, Any], layer_type: str = "full_attention") -> dict[str, Any]:
    """The complete parameters for `Architecture.rope`. Their order is hashed into `model_digest`."""
    rope = {"rope_theta": config.get("rope_theta", DEFAULT_ROPE_THETA)} | get_explicit_rope(config, layer_type)
    rope_type = get_rope_type(rope)
    if rope_type not in REQUIRED_FIELDS_BY_TYPE:
        supported = ", ".join(REQUIRED_FIELDS_BY_TYPE)
        raise UserError(f"config.json: RoPE type {rope_type} is not implemented. Supported types: {supported}.")
    rope.pop("type", None)
    rope["rope_type"] = rope_type

    if config.get("partial_rotary_factor") not in (None, 1):
        rope.setdefault("partial_rotary_factor", config["partial_rotary_factor"])
    if rope_type in ("longrope", "yarn") and ORIGINAL_LENGTH in config:
        rope[ORIGINAL_LENGTH] = config[ORIGINAL_LENGTH]
    if rope_type == "yarn":
        rope.setdefault(ORIGINAL_LENGTH, config.get("max_position_embeddings"))
    for name in REQUIRED_FIELDS_BY_TYPE[rope_type]:
        if rope.get(name) is None:
            raise UserError(f"config.json: RoPE type {rope_type} needs {name}.")

    if rope.get("attention_factor") is None:
        if rope_type == "longrope":
            rope["attention_factor"] = compute_longrope_attention_factor(rope, config)
        elif rope_type == "yarn":
            rope["attention_factor"] = compute_yarn_attention_factor(rope)
    return rope


def compute_longrope_attention_factor(rope: dict[str, Any], config: dict[str, Any]) -> float:
    original_length = rope[ORIGINAL_LENGTH]
    factor = rope.get("factor") or config["max_position_embeddings"] / original_length
    return math.sqrt(1 + math.log(max(factor, 1)) / math.log(original_length))


def compute_yarn_attention_factor(rope: dict[str, Any]) -> float:
    increment = 0.1 * math.log(max(rope["factor"], 1))
    if rope.get("mscale") and rope.get("mscale_all_dim"):
        return (1 + rope["mscale"] * increment) / (1 + rope["mscale_all_dim"] * increment)
    return 1 + increment


def write_rope(config: dict[str, Any]) -> dict[str, Any]:
    """A copy of `config` with RoPE in the format of transformers 4, which version 5 reads too."""
    rope = get_explicit_rope(config)
    config = dict(config)
    config.pop("rope_scaling", None)
    sliding_window_rope = (config.get("rope_parameters") or {}).get("sliding_attention")
    if sliding_window_rope:  # the old format cannot express every such config, so rope_parameters stays too
        config["rope_local_base_freq"] = sliding_window_rope["rope_theta"]
    elif "mrope_section" not in rope:  # nor has it a field for that
        config.pop("rope_parameters", None)
    for name in ("rope_theta", "partial_rotary_factor"):
        if name in rope:
            config[name] = rope.pop(name)
    config.setdefault("rope_theta", DEFAULT_ROPE_THETA)

    rope_type = get_rope_type(rope)
    if rope_type == "longrope":  # Phi-3's remote code needs the original length at the top level, and the key `type`
        if ORIGINAL_LENGTH in rope:
            config.setdefault(ORIGINAL_LENGTH, rope.pop(ORIGINAL_LENGTH))
        rope.pop("rope_type", None)
        rope["type"] = "longrope"
    if rope_type != "default":
        config["rope_scaling"] = rope
    return config
