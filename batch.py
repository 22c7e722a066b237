"""The one batch type, and what a model computes on it: log-probs, entropies or scores."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from model import Architecture, HeadFn, MixerFn, Transformer
from ops.attention import make_tree_attention
from ops.delta_rule import make_tree_delta_rule
from ops.layers import to_device
from ops.logprobs import ChunkedLogprobs
from packing import PrefixTree, Row, build_tree, get_sequences


class TreeInputs(NamedTuple):
    """The first arguments of Transformer.forward."""

    tokens: Tensor
    positions: Tensor
    use_long_rope: Tensor
    attention_fns: dict[int, MixerFn]


def build_tree_inputs(model: Transformer, tree: PrefixTree, query_indices: np.ndarray) -> TreeInputs:
    """For the tree's tokens at `query_indices`: all of them in training, and in a prefill those that are not cached.

    The caller adds the functions of any Gated DeltaNet layers, since it knows their initial states.
    """
    windows = model.arch.window_by_layer
    attention_by_window = {}
    for window in set(windows.values()):
        attention_by_window[window] = make_tree_attention(
            tree, query_indices, window, model.arch.head_dim, model.device, model.dtype
        )
    return TreeInputs(
        tokens=to_device(tree.tokens[query_indices], model.device),
        positions=to_device(tree.positions[query_indices], model.device),
        use_long_rope=to_device(tree.use_long_rope[query_indices], model.device),
        attention_fns={layer: attention_by_window[window] for layer, window in windows.items()},
    )


class Batch:
    """A micro-batch of A sequences, in row order, with N targets: the tokens that the loss mask selects.

    Any model with the same tokenizer can run it.
    """

    def __init__(
        self,
        rows: Sequence[Row],
        device: torch.device,
        mean_length: float = 1.0,
        max_tokens_across_ranks: int = 0,
        is_sampled: bool = False,
    ) -> None:
        self.rows = rows
        self.device = device
        self.mean_length = mean_length  # of a row's first completion, in targets, over the whole step
        self.max_tokens_across_ranks = max_tokens_across_ranks  # in the micro-batches that run concurrently
        self.is_sampled = is_sampled  # whether the targets were decoded token by token
        self.answers = get_sequences(rows)
        self.target_positions = [np.flatnonzero(sequence.is_target) for sequence in self.answers]

        target_counts = [len(positions) for positions in self.target_positions]
        self.lengths = self.concat_to_device([target_counts])  # [A] targets in each sequence
        self.labels = self.concat_to_device([ids[loss_mask] for ids, loss_mask in self.answers])  # [N] token ids
        self.sequence_ids = self.concat_to_device([np.arange(len(self.answers)).repeat(target_counts)])  # [N]
        self.input_cache: dict[Any, tuple[TreeInputs, Tensor]] = {}  # a policy and its reference share an entry

    def concat_to_device(self, arrays: Sequence[Any], dtype: Any = np.int64) -> Tensor:
        empty = np.arange(0)  # `arrays` is empty in a micro-batch with no rows
        return to_device(np.concatenate([empty, *arrays]).astype(dtype), self.device)

    def per_answer(self, name: str) -> Tensor:
        """[A]: the rows' `values[name]`, one number per sequence."""
        return self.concat_to_device([row.values[name] for row in self.rows], np.float32)

    def per_token(self, name: str) -> Tensor:
        """[N]: the rows' `values[name]`, one number per target. A sequence's single number is repeated."""
        entries = [entry for row in self.rows for entry in row.values[name]]
        arrays = []
        for entry, positions in zip(entries, self.target_positions, strict=True):
            arrays.append(np.broadcast_to(entry, len(positions)))
        return self.concat_to_device(arrays, np.float32)

    def sum_by_answer(self, per_token: Tensor) -> Tensor:
        """[N] -> [A]: the sum over each sequence's targets. It uses fp64, so that the order of a GPU's adds is moot."""
        sums = per_token.new_zeros(len(self.answers), dtype=torch.float64)
        return sums.index_add(0, self.sequence_ids, per_token.double()).float()

    def run(self, model: Transformer, read_out: HeadFn) -> Any:
        """Run the model, and return read_out(hidden, the head's weight).

        `hidden` is [N, hidden_size], at the tokens that predict a target. For a reward model it is [A, hidden_size].
        """
        arch = model.arch
        key = (
            *arch.window_by_layer.items(),
            arch.deltanet_layers,
            arch.deltanet,
            arch.long_rope_threshold,
            arch.head_dim,
            arch.scalar_head,
            arch.pad_id,
            model.dtype,
        )
        if key not in self.input_cache:
            tree, source_indices = self.build_tree_and_sources(arch)
            inputs = build_tree_inputs(model, tree, np.arange(len(tree.tokens)))
            if arch.deltanet:
                delta_rule_fn = make_tree_delta_rule(tree.get_parents(), arch.deltanet, model.dtype, model.device)
                inputs.attention_fns.update(dict.fromkeys(arch.deltanet_layers, delta_rule_fn))
            self.input_cache[key] = (inputs, self.concat_to_device(source_indices))
        inputs, sources = self.input_cache[key]

        def head_fn(hidden: Tensor, weight: Tensor) -> Any:
            return read_out(hidden.index_select(0, sources), weight)

        return model(*inputs, head_fn, self.max_tokens_across_ranks or len(inputs.tokens))

    def build_tree_and_sources(self, arch: Architecture) -> tuple[PrefixTree, list[np.ndarray]]:
        """The prefix tree, and the index in it of each source: a token whose hidden state is read.

        The last token of a prompt is a source once for each of its completions.
        """
        prefixes = []
        use_long_rope = []
        source_positions = []
        for (ids, _), target_positions in zip(self.answers, self.target_positions, strict=True):
            if arch.scalar_head:
                sources = np.flatnonzero(ids != arch.pad_id)[-1:]
            else:
                sources = target_positions - 1
            # LongRoPE picks its frequencies by the sequence's length. While sampling, that length was still growing.
            seen_lengths = np.full(len(sources), len(ids))
            if self.is_sampled and not arch.scalar_head:
                seen_lengths = sources + 1
            is_long = seen_lengths > arch.long_rope_threshold
            for flag in np.unique(is_long):
                selected = sources[is_long == flag]
                prefixes.append(ids[: selected[-1] + 1])
                use_long_rope.append(bool(flag))
                source_positions.append(selected)
        tree = build_tree(prefixes, use_long_rope)
        return tree, [path[positions] for path, positions in zip(tree.paths, source_positions, strict=True)]


def token_logps(model: Transformer, batch: Batch, temperature: float = 1.0, entropy: bool = False) -> Any:
    """[N] in fp32: each target's log-prob. With `entropy`, a tuple of those and the entropy at each target."""

    def head_fn(hidden: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
        if temperature != 1:
            hidden = hidden / temperature
        return ChunkedLogprobs.apply(hidden, weight, batch.labels, entropy, model.is_compiled)

    logps, entropies = batch.run(model, head_fn)
    if entropy:
        return logps, entropies
    return logps


def answer_logps(model: Transformer, batch: Batch) -> Tensor:
    """[A] in fp32: each sequence's log-prob, summed over its targets."""
    return batch.sum_by_answer(token_logps(model, batch))


def answer_scores(model: Transformer, batch: Batch) -> Tensor:
    """[A] in fp32: a reward model's score at each sequence's last token that is not padding."""

    def head_fn(hidden: Tensor, weight: Tensor) -> Tensor:
        return hidden.float() @ weight[0].to(hidden.dtype).float()

    return batch.run(model, head_fn)
