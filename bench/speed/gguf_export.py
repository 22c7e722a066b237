"""Write a Llama model as GGUF with no tokenizer, for llama.cpp's side of the decoding benchmark."""

from pathlib import Path

import gguf
import torch
from torch import Tensor

from model import to_hf_key
from pretrained.weights import PretrainedWeights


def write_gguf(path: Path, model: str, dtype: torch.dtype) -> None:
    """Matrices are stored in `dtype`. Norms are fp32, as llama.cpp requires."""
    weights = PretrainedWeights(model)
    arch = weights.arch
    if weights.config["model_type"] != "llama" or arch.rope["rope_type"] != "default":
        raise SystemExit(f"{model}: the GGUF export supports only Llama models without RoPE scaling.")
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_context_length(weights.config["max_position_embeddings"])
    writer.add_embedding_length(arch.hidden_size)
    writer.add_feed_forward_length(arch.intermediate_size)
    writer.add_block_count(arch.num_layers)
    writer.add_head_count(arch.num_heads)
    writer.add_head_count_kv(arch.num_kv_heads)
    writer.add_layer_norm_rms_eps(arch.norm_eps)
    writer.add_rope_freq_base(arch.rope["rope_theta"])
    writer.add_vocab_size(arch.vocab_size)
    writer.add_tokenizer_model("none")

    name_map = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, arch.num_layers)
    for name, shape in weights.validate_parameter_shapes().items():
        weight = weights.read(to_hf_key(name), shape).float()
        if name.endswith(("q_proj.weight", "k_proj.weight")):
            weight = interleave_rotary_pairs(weight, arch.head_dim)
        storage_type = gguf.GGMLQuantizationType.F32
        if dtype == torch.bfloat16 and weight.ndim == 2:
            storage_type = gguf.GGMLQuantizationType.BF16
        gguf_name = name_map.get_name(to_hf_key(name), try_suffixes=[".weight"])
        assert gguf_name, name
        writer.add_tensor(gguf_name, gguf.quantize(weight.numpy(), storage_type), raw_dtype=storage_type)

    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def interleave_rotary_pairs(weight: Tensor, head_dim: int) -> Tensor:
    """transformers rotates a head's rows i and i + head_dim / 2 together, and llama.cpp its rows 2i and 2i + 1."""
    halves = weight.unflatten(0, (-1, 2, head_dim // 2))
    return halves.transpose(1, 2).flatten(0, 2)
