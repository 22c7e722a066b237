"""CUDA graphs of a function that updates its input tensors in place, one graph for each set of input shapes."""

from collections.abc import Callable, Hashable
from typing import Any

import torch


class CudaGraphCache:
    """The graphs share one memory pool, so the function must leave no result in memory that it allocates."""

    def __init__(self) -> None:
        self.entries: dict[Hashable, tuple[Any, Callable[[], None]]] = {}  # key -> (static inputs, replay)
        self.pool: Any = None

    def run[Inputs: tuple[torch.Tensor, ...]](
        self, function: Callable[[Inputs], None], inputs: Inputs, repeat_count: int, constants: Hashable
    ) -> Inputs:
        """Call function(inputs) `repeat_count` times, and return the tensors that hold the result.

        `constants` identifies every value, other than the inputs, that the function bakes into its graph.
        """
        key = (constants, *(tensor.shape for tensor in inputs))
        if key in self.entries:
            static_inputs, replay = self.entries[key]
            for static_tensor, tensor in zip(static_inputs, inputs, strict=True):
                static_tensor.copy_(tensor)
        else:
            static_inputs = inputs
            function(inputs)  # the first repetition is also the warm-up. Capturing executes nothing.
            repeat_count -= 1
            replay = self.capture(lambda: function(inputs))
            self.entries[key] = (static_inputs, replay)
        for _ in range(repeat_count):
            replay()
        return static_inputs

    def clear(self) -> None:
        self.entries.clear()
        self.pool = None

    def capture(self, function: Callable[[], None]) -> Callable[[], None]:
        """torch.cuda.graph first empties the allocator's cache, whose blocks a graph's pool could not use."""
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, pool=self.pool, capture_error_mode="thread_local"):
            function()
        self.pool = graph.pool()
        return graph.replay
