"""Optimizers over `DTensor` parameters. Their state stays sharded like the parameters."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, optim
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.experimental import implicit_replication
from torch.optim import Optimizer

from truestep.distributed.shards import LocalShards, local
from truestep.errors import UsageError
from truestep.optim.optimizers import OptimizerStepper, parameters_of

_ELEMENTWISE = (
    *(optim.Adadelta, optim.Adagrad, optim.Adam, optim.Adamax, optim.ASGD),
    *(optim.NAdam, optim.RAdam, optim.RMSprop, optim.Rprop, optim.SGD),
)
_BY_MATRIX = ("Adafactor", "Muon")  # torch's, and other libraries' of the same name


def rebind(optimizer: Optimizer, successors: Mapping[int, Tensor]) -> None:
    """Move an optimizer that was built before sharding to the new parameters, by the old ids."""
    current = set(successors.values())
    for group in optimizer.param_groups:
        for place, old in enumerate(group["params"]):
            if old not in current and id(old) in successors:
                new = group["params"][place] = successors[id(old)]
                if state := optimizer.state.pop(old, None):
                    optimizer.state[new] = {key: _cut_like(x, new) for key, x in state.items()}


class DTensorStepper(OptimizerStepper):
    """Steps an optimizer on plain tensors where its arithmetic is known.

    An elementwise one gets this rank's shards, which keeps its fused kernel and avoids `DTensor`'s
    cost for each operation. One that works on whole matrices gets them one at a time. Any other
    gets the `DTensor`s themselves, which act as the whole tensors would.
    """

    def __init__(self, optimizer: Optimizer, clip_value: float | None) -> None:
        kind = type(optimizer)
        if isinstance(optimizer, optim.LBFGS | optim.SparseAdam):
            raise UsageError(
                f"{kind.__name__} cannot work on sharded weights. Use another optimizer, "
                "or parallel.engine='ddp' without tensor parallelism."
            )
        super().__init__(optimizer, clip_value)
        self._elementwise, self._by_matrix = is_elementwise(optimizer), works_by_matrix(optimizer)

    def step(self, divisor: Tensor, skip: Tensor, reevaluate: Callable[[], Tensor]) -> None:
        self.optimizer._opt_called = True  # type: ignore[attr-defined]
        learning = [p for p in parameters_of(self.optimizer) if p.grad is not None]
        if self._elementwise:
            with self._standing_in(learning, local, _as_shard_of):
                super().step(divisor, skip, reevaluate)
        elif not self._by_matrix:
            with implicit_replication():  # for state that is not shaped like its parameter
                super().step(divisor, skip, reevaluate)
        elif not skip:
            for parameter in learning:
                with self._standing_in([parameter], _whole, _cut_like) as (whole,):
                    super().step(divisor, torch.zeros((), device="cpu"), reevaluate)
                if isinstance(parameter, DTensor):
                    LocalShards.of(parameter).fill_from(whole)

    @contextmanager
    def _standing_in(
        self,
        parameters: list[Tensor],
        unwrap: Callable[[Any], Any],
        wrap: Callable[[Any, Tensor], Any],
    ) -> Iterator[list[Tensor]]:
        """The optimizer holds only these parameters, unwrapped, and likewise their state."""
        optimizer = self.optimizer
        groups, state = optimizer.param_groups, optimizer.state
        plain = {parameter: _stand_in(parameter, unwrap) for parameter in parameters}
        held = [[plain[p] for p in group["params"] if p in plain] for group in groups]
        optimizer.param_groups = [
            {**group, "params": params}
            for group, params in zip(groups, held, strict=True)
            if params
        ]
        optimizer.state = defaultdict(dict)
        for parameter, stand_in in plain.items():
            own = state.get(parameter, {})
            optimizer.state[stand_in] = {key: unwrap(value) for key, value in own.items()}
        try:
            yield list(plain.values())
            for parameter, stand_in in plain.items():
                for key, value in optimizer.state[stand_in].items():
                    if key not in state[parameter] or local(state[parameter][key]) is not value:
                        state[parameter][key] = wrap(value, parameter)
        finally:
            optimizer.param_groups, optimizer.state = groups, state


def is_elementwise(optimizer: Optimizer) -> bool:
    return next(kind for kind in type(optimizer).__mro__ if _defines_step(kind)) in _ELEMENTWISE


def works_by_matrix(optimizer: Optimizer) -> bool:
    return any(kind.__name__ in _BY_MATRIX for kind in type(optimizer).__mro__)


def _defines_step(kind: type) -> bool:
    """torch copies a wrapped `step` into each subclass that merely inherits one."""
    step = vars(kind).get("step")
    return step is not None and step.__qualname__ == f"{kind.__qualname__}.step"


def _stand_in(parameter: Tensor, unwrap: Callable[[Any], Any]) -> Tensor:
    if not isinstance(parameter, DTensor):
        return parameter
    stand_in: Tensor = unwrap(parameter).detach()
    stand_in.grad = unwrap(parameter.grad).contiguous()
    return stand_in


def _whole(value: Any) -> Any:
    return value.full_tensor().detach() if isinstance(value, DTensor) else value


def _as_shard_of(value: Any, parameter: Tensor) -> Any:
    if not (isinstance(parameter, DTensor) and isinstance(value, Tensor) and value.ndim):
        return value
    layout: dict[str, Any] = {"shape": parameter.shape, "stride": parameter.stride()}
    return DTensor.from_local(value, parameter.device_mesh, parameter.placements, **layout)


def _cut_like(value: Any, parameter: Tensor) -> Any:
    """State that has its parameter's shape is sharded in the same way."""
    alike = isinstance(value, Tensor) and value.ndim and value.shape == parameter.shape
    if not (alike and isinstance(parameter, DTensor)):
        return value
    shard = torch.empty_like(parameter, dtype=value.dtype, requires_grad=False)
    LocalShards.of(shard).fill_from(value)
    return shard
