"""Compiles the Triton decode kernels for several GPU architectures. It needs no GPU."""

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from ops.decode_kernel import ATTEND_LAUNCH_OPTIONS, attend_kernel, get_kernel_constants, merge_and_store_kernel

MAX_SHARED_MEMORY_BYTES = 99 * 1024  # of a block on consumer GPUs, which have the least
ARGUMENT_TYPES = {
    "*bf16": ["q_pointer", "k_pointer", "v_pointer", "output_pointer"],
    "*i64": ["cache_addresses", "block_tables", "positions_pointer"],
    "*i32": ["work_items", "split_counts"],
    "*fp32": ["partial_outputs", "partial_lse"],
    "i32": ["q_stride", "k_stride", "v_stride", "table_stride", "sliding_window"],
}
HEAD_SHAPE_BY_CAPABILITY = {80: (4, 1, 256), 90: (32, 8, 64), 100: (28, 4, 128)}  # Gemma 3, Llama 3.2, Qwen2.5


def compile_kernel(kernel, constants, capability, options):
    types = {name: type_name for type_name, names in ARGUMENT_TYPES.items() for name in names}
    signature = {name: "constexpr" if name in constants else types[name] for name in kernel.arg_names}
    # At a launch, Triton makes the same assumption of every pointer and integer that is a multiple of 16.
    alignment = {(i,): [["tt.divisibility", 16]] for i, name in enumerate(signature) if name not in constants}
    source = ASTSource(kernel, signature, constants, alignment)
    compiled = triton.compile(source, target=GPUTarget("cuda", capability, 32), options=options)
    assert compiled.metadata.shared <= MAX_SHARED_MEMORY_BYTES, compiled.metadata.shared
    print(f"compiled {kernel.__name__} for sm_{capability}")
    return compiled


if __name__ == "__main__":
    for capability, head_shape in HEAD_SHAPE_BY_CAPABILITY.items():
        attend_constants, merge_constants = get_kernel_constants(256, *head_shape, torch.bfloat16)
        attend = compile_kernel(attend_kernel, attend_constants, capability, ATTEND_LAUNCH_OPTIONS)
        assert "cp.async.cg" in attend.asm["ptx"], "the KV cache is not read with pipelined 16-byte loads"
        compile_kernel(merge_and_store_kernel, merge_constants, capability, {"num_warps": 1})
