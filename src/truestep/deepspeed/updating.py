"""Steps the user's optimizer on this rank's fragments, parameter by parameter.

DeepSpeed would step it on one flat tensor, with one step count. A parameter that a step did not
use would then decay and move, and no other engine could take the state over.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from truestep.checkpoint.lazy_tensor import LazyTensor
from truestep.checkpoint.load import read_tensors
from truestep.deepspeed.partitions import Fragment
from truestep.optim.optimizers import OptimizerStepper, parameters_of, place_state

# torch.optim's state that is one number, even for a parameter that is one number.
_SCALARS = ("step", "mu_product", "eta", "mu")


class FragmentStepper(OptimizerStepper):
    """The optimizer keeps the model's parameters. Its state for each is that of the fragment."""

    def __init__(
        self, optimizer: Optimizer, clip_value: float | None, fragments: Mapping[Tensor, Fragment]
    ) -> None:
        self.optimizer, self._fragments = optimizer, fragments
        for parameter in list(optimizer.state):
            state = optimizer.state.pop(parameter)
            if fragment := fragments.get(parameter):
                optimizer.state[parameter] = {
                    key: self._cut(value, fragment)
                    if _is_per_element(key, value, fragment)
                    else value
                    for key, value in state.items()
                }
        with self._on_fragments():
            super().__init__(optimizer, clip_value)

    def step(self, divisor: Tensor, skip: Tensor, reevaluate: Callable[[], Tensor]) -> None:
        device = next((each.master.device for each in self._fragments.values()), divisor.device)
        with self._on_fragments():
            super().step(divisor.to(device), skip.to(device), reevaluate)

    def state(self) -> dict[Tensor, dict[str, Any]]:
        return {
            parameter: {
                key: self._fragments[parameter].pieces(value)
                if getattr(value, "ndim", 0)
                else value
                for key, value in state.items()
            }
            for parameter, state in self.optimizer.state.items()
            if state
        }

    def load(self, stored: Mapping[Tensor, Mapping[str, Any]]) -> None:
        """Read only this rank's elements."""
        state = self.optimizer.state
        for parameter in parameters_of(self.optimizer):
            fragment = self._fragments.get(parameter)
            if fragment and (saved := stored.get(parameter)):
                state[parameter] = {key: _read(key, x, fragment) for key, x in saved.items()}
            elif "sum" not in state[parameter]:  # Adagrad's must exist from the start
                del state[parameter]
        with self._on_fragments():
            place_state(self.optimizer)

    def _cut(self, value: Tensor, fragment: Fragment) -> Tensor:
        if value.is_meta:  # only Adagrad has state before its first step
            first = self.optimizer.defaults["initial_accumulator_value"]
            return torch.full_like(fragment.master, first)
        return value.flatten().narrow(0, fragment.start, len(fragment.master)).clone()

    @contextmanager
    def _on_fragments(self) -> Iterator[None]:
        optimizer, fragments = self.optimizer, self._fragments
        state, members = optimizer.state, [group["params"] for group in optimizer.param_groups]
        masters = {p: fragments[p].master for own in members for p in own if p in fragments}
        for group in optimizer.param_groups:
            group["params"] = [masters[p] for p in group["params"] if p in masters]
        optimizer.state = defaultdict(dict, {master: state[p] for p, master in masters.items()})
        try:
            yield
        finally:
            state.update({p: optimizer.state[master] for p, master in masters.items()})
            optimizer.state = state
            for group, own in zip(optimizer.param_groups, members, strict=True):
                group["params"] = own


def _is_per_element(key: str, value: Any, fragment: Fragment) -> bool:
    is_tensor = isinstance(value, Tensor | LazyTensor)
    return is_tensor and key not in _SCALARS and tuple(value.shape) == fragment.shape


def _read(key: str, value: Any, fragment: Fragment) -> Any:
    if not _is_per_element(key, value, fragment):
        return read_tensors(value)
    flat = torch.empty_like(fragment.master, dtype=value.dtype)
    value.read_into(fragment.pieces(flat))
    return flat
