"""torch.compile for the transformer blocks and the head: dynamic in the token count, and safe to recompile mid-step."""

import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

BACKEND = "inductor"
INDUCTOR_OPTIONS: dict[str, Any] = {
    "emulate_precision_casts": True,  # otherwise the policy's graph and the reference's round at different points
    "triton.mix_order_reduction": False,  # it recompiles at several token counts
    "online_softmax": False,  # it warns about a large vocabulary
}
# Dynamo's default is 8 graphs per function, after which it runs eagerly. A policy, its reference and its inference
# copy together need more.
RECOMPILE_LIMIT = 10_000


@cache
def configure_dynamo() -> None:
    torch.compiler.config.recompile_limit = RECOMPILE_LIMIT
    torch.compiler.config.accumulated_recompile_limit = RECOMPILE_LIMIT
    torch.compiler.config.fail_on_recompile_limit_hit = True
    torch._dynamo.config.specialize_float = True  # a float input would need a C++ kernel of its own
    torch.fx.experimental._config.use_duck_shape = False  # sizes that are equal in the first batch may differ later
    # Use the oldest matching graph, so that activation checkpointing recomputes with the graph that forward used.
    torch._C._dynamo.eval_frame._set_lru_cache(False)


@cache
def maybe_compile(function: Callable[..., Any], enabled: bool) -> Callable[..., Any]:
    """A graph break is an error, except at an EagerCall, so nothing falls back to eager execution unnoticed."""
    if not enabled:
        return function
    configure_dynamo()
    options = INDUCTOR_OPTIONS if BACKEND == "inductor" else None
    compiled_function = torch.compile(function, backend=BACKEND, dynamic=True, options=options)
    return torch._dynamo.error_on_graph_break(True)(compiled_function)


@cache
def define_eager_call() -> Callable[[Callable[..., Tensor]], Callable[..., Tensor]]:
    """The class EagerCall, defined on first use because its decorators import Dynamo, which takes seconds."""

    @torch.compiler.disable
    def call_eagerly(function: Callable[..., Tensor], *args: Tensor) -> Tensor:
        return function(*args)

    class EagerCall:
        """Wraps a callable that compiled code calls without tracing it or guarding on it."""

        def __init__(self, function: Callable[..., Tensor]) -> None:
            self.function = function

        def __call__(self, *args: Tensor) -> Tensor:
            with torch._dynamo.error_on_graph_break(False):
                return call_eagerly(self.function, *args)

    return EagerCall


@contextmanager
def hide_gradients(module: nn.Module) -> Iterator[None]:
    """Between micro-batches FSDP keeps fp32 gradients on bf16 parameters, and Dynamo refuses to trace such a tensor."""
    hidden_gradients = []
    for parameter in module.parameters():
        if parameter.grad is not None and parameter.grad.dtype != parameter.dtype:
            hidden_gradients.append((parameter, parameter.grad))
            parameter.grad = None
    try:
        yield
    finally:
        for parameter, gradient in hidden_gradients:
            parameter.grad = gradient


def compile_block(block: nn.Module) -> None:
    """Compile `block.forward(x, rope, attention_fn)`, except for the call to attention_fn.

    Only attention depends on the batch's layout, so the graphs around it serve every batch and every layer.
    """
    compiled_forward = maybe_compile(type(block).forward, True)
    eager_call = define_eager_call()
    get_block: Callable[[], Any] = weakref.ref(block)  # a reference cycle would delay freeing the weights

    def forward(x: Tensor, rope: Any, attention_fn: Callable[..., Tensor]) -> Tensor:
        with hide_gradients(get_block()):
            return compiled_forward(get_block(), x, rope, eager_call(attention_fn))

    block.forward = forward
