"""Fill an allocated model with its starting weights. Each rank reads only the rows of its own shards."""

from functools import partial

import torch

from model import Transformer, get_declared_values, to_hf_key
from ops.dtensor import get_local_shard, get_shard_slice
from ops.host import open_thread_pool
from ops.quantized import quantize
from ops.rounding import add_dither, cast_with_dither
from pretrained.weights import PretrainedWeights


def load_weights(model: Transformer, weights: PretrainedWeights, seed: int) -> None:
    # This seeds the global generator, so its result must be cached before any loader thread asks for it.
    declared_values = get_declared_values(weights.arch, weights.seed)
    for name, buffer in model.named_buffers():
        buffer.data = declared_values[to_hf_key(name)].to(model.device, buffer.dtype, copy=True)

    shapes = {}
    for name, parameter in model.named_parameters():
        if parameter.is_floating_point():
            shapes[name] = tuple(parameter.shape)
    shapes |= weights.validate_parameter_shapes()  # this adds the 4-bit weights, in their original shapes

    load = partial(load_parameter, model, weights, seed)
    if model.device.type == "cuda":  # the cores are idle, and reading takes most of the time
        with open_thread_pool() as pool:
            list(pool.map(load, shapes.keys(), shapes.values()))
    else:
        for name, shape in shapes.items():
            load(name, shape)


@torch.no_grad()
def load_parameter(
    model: Transformer, weights: PretrainedWeights, seed: int, name: str, shape: tuple[int, ...]
) -> None:
    parameter = model.get_parameter(name)
    local_shard = get_local_shard(parameter)
    rows = get_shard_slice(parameter)
    key = to_hf_key(name)
    value = weights.read(key, shape, rows)

    if parameter.is_floating_point():
        local_shard.copy_(cast_with_dither(value, parameter.dtype, seed, key, rows.start))
        if parameter.dtype != model.dtype:  # an fp32 master weight, whose updates rounding to bf16 must not hide
            add_dither(local_shard, seed, key, rows.start)
    else:
        value = cast_with_dither(value, model.dtype, seed, key, rows.start)
        codes, scales = quantize(value.to(model.device))
        local_shard.copy_(codes)
        get_local_shard(model.get_parameter(name.removesuffix("weight") + "scales")).copy_(scales)
