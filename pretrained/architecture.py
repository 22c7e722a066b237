"""Convert a Hugging Face config.json to model.py's `Architecture`. A model family is one row of `FAMILIES`."""

from typing import Any, NamedTuple

from errors import UserError
from model import Architecture
from ops.delta_rule import DeltaNetShape
from pretrained.rope_config import read_rope, write_rope


class Family(NamedTuple):
    prefix: str  # of the family's class names in transformers
    # transformers' defaults for config.json. A field that only some families have is read only if it is listed here.
    defaults: dict[str, Any] = {}
    traits: dict[str, Any] = {}  # fields of Architecture that config.json does not state


ATTENTION_BIAS = {"attention_bias": False}
GEMMA_DEFAULTS: dict[str, Any] = {
    "attention_bias": False,
    "head_dim": 256,
    "hidden_act": "gelu_pytorch_tanh",
    "tie_word_embeddings": True,
    "embedding_power": 0.5,  # not a field in transformers: embeddings are scaled by hidden_size ** embedding_power
}
GEMMA3_DEFAULTS = GEMMA_DEFAULTS | {
    "vocab_size": 262208,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "hidden_activation": "gelu_pytorch_tanh",
    "max_position_embeddings": 131072,
    "query_pre_attn_scalar": 256,
    "sliding_window": 4096,
    "sliding_window_pattern": 6,
    "rope_theta": 1e6,
    "rope_local_base_freq": 1e4,
}
SMOLLM3_DEFAULTS = {
    "attention_bias": False,
    "mlp_bias": False,
    "num_key_value_heads": 4,
    "rope_theta": 2e6,
    "tie_word_embeddings": True,
    "no_rope_layer_interval": 4,
}
OLMO3_DEFAULTS = {
    "attention_bias": False,
    "rms_norm_eps": 1e-5,
    "sliding_window": 4096,
    "sliding_window_pattern": 4,
    "rope_theta": 5e5,
}
QWEN3_5_DEFAULTS = {
    "attention_bias": False,
    "vocab_size": 248320,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "partial_rotary_factor": 0.25,  # for text, its multimodal RoPE is partial RoPE
    "full_attention_interval": 4,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_conv_kernel_dim": 4,
}
OLMO = {"qk_norm": True, "qk_norm_over_heads": True, "norm_before": False, "norm_after": True}
FAMILIES = {
    "llama": Family("Llama", ATTENTION_BIAS | {"mlp_bias": False}),
    "mistral": Family("Mistral", {"sliding_window": 4096, "num_key_value_heads": 8}),
    "qwen2": Family("Qwen2", {}, {"qkv_bias": True}),
    "qwen3": Family("Qwen3", ATTENTION_BIAS | {"head_dim": 128}, {"qk_norm": True}),
    "qwen3_5_text": Family("Qwen3_5", QWEN3_5_DEFAULTS, {"qk_norm": True, "norm_offset": 1.0, "output_gate": True}),
    "phi3": Family("Phi3", {"rms_norm_eps": 1e-5, "sliding_window": None, "partial_rotary_factor": 1}, {"fused": True}),
    "gemma": Family("Gemma", GEMMA_DEFAULTS, {"norm_offset": 1.0}),
    "gemma3_text": Family("Gemma3", GEMMA3_DEFAULTS, {"norm_offset": 1.0, "qk_norm": True, "norm_after": True}),
    "smollm3": Family("SmolLM3", SMOLLM3_DEFAULTS),
    "olmo2": Family("Olmo2", ATTENTION_BIAS | {"rms_norm_eps": 1e-5}, OLMO),
    "olmo3": Family("Olmo3", OLMO3_DEFAULTS, OLMO),
}
# A multimodal model_type -> the family of its language model.
MULTIMODAL_TEXT_FAMILIES = {"gemma3": "gemma3_text", "qwen3_5": "qwen3_5_text"}

# Fields that would change the computation -> the values at which they do not. A family's defaults may enable one.
UNSUPPORTED_FIELDS: dict[str, tuple[Any, ...]] = {
    "quantization_config": (),
    "attn_logit_softcapping": (),
    "final_logit_softcapping": (),
    "partial_rotary_factor": (1,),
    "rope_interleaved": (False,),
    "use_bidirectional_attention": (False,),
    "use_sliding_window": (False,),
    "is_causal": (True,),
    "per_layer_config": ({},),
    "attn_output_gate": (True,),
    "output_gate_type": ("swish", "silu"),
}


def get_text_config(config: dict[str, Any]) -> dict[str, Any]:
    """The config of the language model inside a multimodal model. Any other config is returned unchanged."""
    model_type = MULTIMODAL_TEXT_FAMILIES.get(config.get("model_type", ""))
    if model_type is None:
        return config
    if "text_config" not in config:
        raise UserError(f"config.json: model_type {config['model_type']} needs a text_config.")
    text_config = dict(config["text_config"])
    if "tie_word_embeddings" in config:
        text_config.setdefault("tie_word_embeddings", config["tie_word_embeddings"])
    for name in ("eos_token_id", "quantization_config"):
        if name in config:
            text_config[name] = config[name]
    return text_config | {"model_type": model_type, "architectures": [FAMILIES[model_type].prefix + "ForCausalLM"]}


def get_family(config: dict[str, Any]) -> Family:
    model_type = config.get("model_type")
    if model_type not in FAMILIES:
        supported = ", ".join(FAMILIES)
        raise UserError(f"config.json: model_type {model_type} is not implemented. Supported types: {supported}.")
    return FAMILIES[model_type]


def get_class_name(config: dict[str, Any]) -> str:
    """The model's class in transformers."""
    if config.get("architectures"):
        return config["architectures"][0]
    return get_family(config).prefix + "ForCausalLM"


def read_architecture(config: dict[str, Any]) -> Architecture:
    """Dropout fields are ignored on purpose: the policy must equal its reference until it is trained."""
    family = get_family(config)
    config = family.defaults | config
    check_supported(config, family)
    try:
        fields = read_common_fields(config, family) | read_per_layer_fields(config, family) | family.traits
    except KeyError as error:
        raise UserError(f"config.json has no {error.args[0]}.") from None
    return Architecture(**fields)


def check_supported(config: dict[str, Any], family: Family) -> None:
    values = config | read_rope(config)
    for name, neutral_values in UNSUPPORTED_FIELDS.items():
        if name not in family.defaults and values.get(name) not in (None, *neutral_values):
            raise UserError(f"config.json sets {name}, which is not implemented.")

    class_name = get_class_name(config)
    task = class_name.removeprefix(family.prefix).removeprefix("Text")
    if task not in ("ForCausalLM", "ForSequenceClassification"):
        raise UserError(f"config.json: architecture {class_name} is not implemented.")


def read_activation(config: dict[str, Any], family: Family) -> str:
    activation = config.get("hidden_act", "silu")
    if activation == "gelu" and "hidden_act" in family.defaults:  # Gemma's released configs mean the tanh form
        activation = family.defaults["hidden_act"]
    alias = config.get("hidden_activation") or activation
    if activation not in ("silu", "gelu_pytorch_tanh") or alias != activation:
        raise UserError(f"config.json: activation {alias} is not implemented.")
    return activation


def read_common_fields(config: dict[str, Any], family: Family) -> dict[str, Any]:
    """The fields of Architecture that are the same in every layer."""
    family_values = {name: config[name] for name in family.defaults}
    head_dim = config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]
    return {
        "vocab_size": config["vocab_size"],
        "hidden_size": config["hidden_size"],
        "intermediate_size": config["intermediate_size"],
        "num_layers": config["num_hidden_layers"],
        "num_heads": config["num_attention_heads"],
        "num_kv_heads": config.get("num_key_value_heads") or config["num_attention_heads"],
        "head_dim": head_dim,
        "norm_eps": config.get("rms_norm_eps", 1e-6),
        "rope": read_rope(config),
        "tie_word_embeddings": config.get("tie_word_embeddings", False),
        "gelu": read_activation(config, family) != "silu",
        "qkv_bias": family_values.get("attention_bias", False),
        "out_bias": family_values.get("attention_bias", False),
        "mlp_bias": family_values.get("mlp_bias", False),
        "embed_scale": config["hidden_size"] ** family_values.get("embedding_power", 0.0),
        "sliding_window": family_values.get("sliding_window"),
        "scalar_head": get_class_name(config).endswith("Classification"),
        "query_scale": (head_dim / family_values.get("query_pre_attn_scalar", head_dim)) ** 0.5,
        "init_std": config.get("initializer_range", 0.02),
    }


def read_per_layer_fields(config: dict[str, Any], family: Family) -> dict[str, Any]:
    """The fields of Architecture that say how layers differ."""
    fields: dict[str, Any] = {}
    if "sliding_window_pattern" in family.defaults:
        layer_types = read_layer_types(config, "sliding_attention", config["sliding_window_pattern"])
        fields["full_attention_layers"] = tuple(i for i, name in enumerate(layer_types) if name == "full_attention")
        fields["sliding_window_rope"] = read_rope(config, "sliding_attention")
    elif "full_attention_interval" in family.defaults:
        fields |= read_deltanet_fields(config, family)
    elif set(config.get("layer_types") or ()) - {"full_attention"}:
        raise UserError("config.json sets layer_types, but per-layer windows are not implemented for this family.")

    if "no_rope_layer_interval" in family.defaults:
        layer_indices = range(config["num_hidden_layers"])
        uses_rope = config.get("no_rope_layers")  # despite the name, 1 marks a layer that has RoPE
        if not uses_rope:
            uses_rope = [(i + 1) % config["no_rope_layer_interval"] != 0 for i in layer_indices]
        fields["no_rope_layers"] = tuple(i for i in layer_indices if not uses_rope[i])
    return fields


def read_deltanet_fields(config: dict[str, Any], family: Family) -> dict[str, Any]:
    layer_types = read_layer_types(config, "linear_attention", config["full_attention_interval"])
    if set(layer_types) - {"linear_attention"} != {"full_attention"}:
        raise UserError("config.json: layer_types must have full_attention, and otherwise only linear_attention.")
    if read_activation(config, family) != "silu":
        raise UserError(f"config.json: activation {config['hidden_act']} is not implemented for linear_attention.")
    return {
        "deltanet_layers": tuple(i for i, name in enumerate(layer_types) if name == "linear_attention"),
        "deltanet": DeltaNetShape(
            key_heads=config["linear_num_key_heads"],
            value_heads=config["linear_num_value_heads"],
            key_dim=config["linear_key_head_dim"],
            value_dim=config["linear_value_head_dim"],
            kernel_size=config["linear_conv_kernel_dim"],
        ),
    }


def read_layer_types(config: dict[str, Any], other_type: str, period: int) -> list[str]:
    """Unless `config` lists them, the last layer of each period has full attention, and the rest `other_type`."""
    layer_count = config["num_hidden_layers"]
    if config.get("layer_types"):
        return config["layer_types"][:layer_count]
    layer_types = [other_type] * layer_count
    for i in range(period - 1, layer_count, period):
        layer_types[i] = "full_attention"
    return layer_types


def make_explicit_config(config: dict[str, Any]) -> dict[str, Any]:
    """`config` with its defaults written out, because vLLM's and llama.cpp's defaults differ from transformers'."""
    family = get_family(config)
    arch = read_architecture(config)
    explicit = family.defaults | config
    explicit.pop("embedding_power", None)
    explicit["architectures"] = [get_class_name(config)]
    explicit["num_key_value_heads"] = arch.num_kv_heads
    explicit["head_dim"] = arch.head_dim
    explicit["rms_norm_eps"] = arch.norm_eps
    explicit["tie_word_embeddings"] = arch.tie_word_embeddings
    explicit["hidden_act"] = read_activation(explicit, family)
    if "sliding_window_pattern" in family.defaults:
        explicit["layer_types"] = read_layer_types(explicit, "sliding_attention", explicit["sliding_window_pattern"])
        if config.get("layer_types") and "sliding_window_pattern" not in config:
            del explicit["sliding_window_pattern"]  # the default could contradict layer_types
    if arch.deltanet:
        explicit["layer_types"] = read_layer_types(explicit, "linear_attention", explicit["full_attention_interval"])
    if "mtp_num_hidden_layers" in explicit:  # the weights of multi-token prediction are not exported
        explicit["mtp_num_hidden_layers"] = 0
    return write_rope(explicit)


def add_custom_prefix(config: dict[str, Any], custom_keys: list[str]) -> dict[str, Any]:
    """The config of a model with parameters that a fork added. Other programs reject its model_type and class."""
    return config | {
        "model_type": "custom_" + config["model_type"],
        "architectures": ["Custom" + get_class_name(config)],
        "custom_parameters": custom_keys,
    }


def strip_custom_prefix(config: dict[str, Any]) -> dict[str, Any]:
    """Restore the names that `add_custom_prefix` changed. `custom_parameters` stays."""
    if "custom_parameters" not in config:
        return config
    return config | {
        "model_type": config["model_type"].removeprefix("custom_"),
        "architectures": [name.removeprefix("Custom") for name in config["architectures"]],
    }
