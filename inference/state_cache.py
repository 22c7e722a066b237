"""The recurrent states of a model's Gated DeltaNet layers, and the functions that those layers call while sampling."""

from functools import partial

import numpy as np
import torch
from torch import Tensor

from inference.sequence import Sequence
from inference.state_manager import ZERO_STATE_SLOT
from model import Transformer
from ops.delta_plan import plan_chunks
from ops.delta_rule import DeltaRuleFn, RecurrentState, allocate_states, apply_delta_rule, decode_delta_rule
from ops.layers import to_device
from packing import PrefixTree


def get_state_bytes(model: Transformer) -> int:
    """Of one sequence. A step also holds a working copy of one layer's state."""
    if model.arch.deltanet is None:
        return 0
    layer_state = allocate_states(model.arch.deltanet, 1, model.dtype, torch.device("meta"))
    return (len(model.arch.deltanet_layers) + 1) * sum(tensor.nbytes for tensor in layer_state)


class StateCache:
    """For each Gated DeltaNet layer, a state in each of 1 + slot_count slots."""

    def __init__(self, model: Transformer, slot_count: int) -> None:
        assert model.arch.deltanet
        self.shape = model.arch.deltanet
        self.device = model.device
        self.states_by_layer = {}
        for layer in model.arch.deltanet_layers:
            self.states_by_layer[layer] = allocate_states(self.shape, 1 + slot_count, model.dtype, model.device)

    def make_prefill_fns(
        self, sequences: list[Sequence], tree: PrefixTree, query_indices: np.ndarray
    ) -> dict[int, DeltaRuleFn]:
        """By layer. Each resumes from the sequences' initial states, and stores their final states and snapshots."""
        parents, read_slots = find_query_parents(sequences, tree, query_indices)
        token_by_slot = find_state_writes(sequences, tree)
        final_tokens = np.searchsorted(query_indices, list(token_by_slot.values()))
        plan = plan_chunks(parents, final_tokens, self.shape.kernel_size, self.device)
        reads = to_device(read_slots, self.device)
        writes = to_device(np.array(list(token_by_slot)), self.device)

        def prefill(
            states: RecurrentState, qkv: Tensor, conv_weight: Tensor, log_decay: Tensor, beta: Tensor
        ) -> Tensor:
            """Reading comes first, because a snapshot's slot may since have been allocated to one of the sequences."""
            for tensor in states:
                tensor[ZERO_STATE_SLOT].zero_()
            initial_states = RecurrentState(*(tensor.index_select(0, reads) for tensor in states))
            output, final_states = apply_delta_rule(qkv, conv_weight, log_decay, beta, self.shape, plan, initial_states)
            for tensor, final_tensor in zip(states, final_states, strict=True):
                tensor.index_copy_(0, writes, final_tensor)
            return output

        return {layer: partial(prefill, states) for layer, states in self.states_by_layer.items()}

    def make_decode_fns(self, slots: Tensor) -> dict[int, DeltaRuleFn]:
        """By layer, for a batch whose rows have their states at `slots` [B]."""
        decode = partial(decode_delta_rule, shape=self.shape, slots=slots)
        return {layer: partial(decode, states=states) for layer, states in self.states_by_layer.items()}


def find_query_parents(
    sequences: list[Sequence], tree: PrefixTree, query_indices: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The queries' parents in the form that plan_chunks takes, and the slot of each initial state.

    A query whose parent is not computed is where some sequence's prefill starts. So no snapshot is read that this very
    prefill has yet to write.
    """
    tree_parents = tree.get_parents()[query_indices]
    is_root = ~np.isin(tree_parents, query_indices)
    slot_by_first_token = {}
    for sequence, path in zip(sequences, tree.paths, strict=True):
        slot_by_first_token[path[sequence.prefill_start]] = sequence.initial_state_slot
    root_slots = [slot_by_first_token[token] for token in query_indices[is_root]]
    read_slots, state_indices = np.unique(root_slots, return_inverse=True)
    parents = np.searchsorted(query_indices, tree_parents)
    parents[is_root] = -1 - state_indices
    return parents, read_slots


def find_state_writes(sequences: list[Sequence], tree: PrefixTree) -> dict[int, int]:
    """Slot -> the tree index of the token whose state it gets. A slot that was allocated twice has the later use."""
    token_by_slot = {}
    for sequence, path in zip(sequences, tree.paths, strict=True):
        token_by_slot[sequence.state_slot] = path[-1]
        for length, slot in sequence.snapshot_slots.items():
            token_by_slot[slot] = path[length - 1]
    return token_by_slot
