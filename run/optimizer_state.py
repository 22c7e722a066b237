"""Flatten the state of any torch optimizers into named tensors and named JSON values, as checkpoints store it."""

import json
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from errors import UserError
from model import Transformer


class Slot(NamedTuple):
    """The location of one value in an optimizer's state: `container[key]`."""

    container: Any
    key: Any

    @property
    def value(self) -> Any:
        return self.container[self.key]


def iter_slots(prefix: str, container: Any) -> Iterator[tuple[str, Slot]]:
    """Yield (name, slot) for each leaf of nested dicts, lists and tuples of tensors."""
    keys = container if isinstance(container, dict) else range(len(container))
    for key in keys:
        value = container[key]
        is_tensor_tuple = isinstance(value, tuple) and all(map(torch.is_tensor, value))
        if isinstance(value, dict | list) or is_tensor_tuple:
            yield from iter_slots(f"{prefix}.{key}", value)
        else:
            yield f"{prefix}.{key}", Slot(container, key)


class OptimizerState:
    """Names are `optimizer.<parameter>.<key>`, and `group.<index>.<key>` for state in a parameter group."""

    def __init__(self, model: Transformer, optimizers: list[Optimizer]) -> None:
        self.model = model
        self.optimizers = optimizers
        self.configured_values = {name: slot.value for name, slot in self.get_group_slots().items()}

    def get_group_slots(self) -> dict[str, Slot]:
        groups = [group for optimizer in self.optimizers for group in optimizer.param_groups]
        slots = {}
        for index, group in enumerate(groups):
            for key in group:
                if key not in ("params", "lr"):
                    slots[f"group.{index}.{key}"] = Slot(group, key)
        return slots

    def get_slots(self) -> dict[str, Slot]:
        slots = self.get_group_slots()
        for name, parameter in self.model.get_trainable_parameters().items():
            for optimizer in self.optimizers:
                slots.update(iter_slots(f"optimizer.{name}", optimizer.state.get(parameter, {})))
        return slots

    def get_tensors(self) -> dict[str, Tensor]:
        """Return the live tensors, so that loading into them restores the state."""
        return {name: slot.value for name, slot in self.get_slots().items() if isinstance(slot.value, Tensor)}

    def get_values(self) -> dict[str, Any]:
        """Return the state other than tensors. A group's configured values are omitted, so a resume may change them."""
        values = {}
        try:
            for name, slot in self.get_slots().items():
                if not isinstance(slot.value, Tensor) and slot.value != self.configured_values.get(name):
                    values[name] = slot.value
            return json.loads(json.dumps(values))
        except (TypeError, ValueError) as error:
            raise UserError(f"optimizer: its state must be tensors and plain values, to be saved ({error}).") from None

    def set_values(self, values: dict[str, Any]) -> None:
        for name, slot in self.get_slots().items():
            if name in values:
                slot.container[slot.key] = values[name]

    def allocate(self, stored_names: set[str]) -> set[str]:
        """Create the state that a checkpoint with `stored_names` fills. Return the names that only one side has."""
        from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict

        stored_names = {name for name in stored_names if name.startswith("optimizer.")}
        if stored_names:  # optimizers create their state in their first step, so this takes one with lr=0
            get_optimizer_state_dict(self.model, self.optimizers)
        for name, parameter in self.model.get_trainable_parameters().items():
            prefix = f"optimizer.{name}."
            if not any(stored_name.startswith(prefix) for stored_name in stored_names):  # it never had a gradient
                for optimizer in self.optimizers:
                    optimizer.state.pop(parameter, None)

        tensor_names = {name for name in self.get_tensors() if name.startswith("optimizer.")}
        value_names = self.get_slots().keys() - tensor_names
        return (stored_names - value_names) ^ tensor_names
