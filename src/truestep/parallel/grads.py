"""Arithmetic on an engine's gradients, however they are sharded. All ranks call these together."""

from typing import Any

from torch import Tensor

from truestep.losses.contract import Number
from truestep.parallel.engine import Params


def grad_norm(engine: Any, params: Params) -> Tensor:
    """The global 2-norm of the gradients, in which each element counts once."""
    return engine.inner.gradient_norm()  # type: ignore[no-any-return]


def divide_grads(engine: Any, params: Params, divisor: Number) -> None:
    engine.inner.divide_gradients(divisor)


def has_grads(engine: Any, params: Params) -> bool:
    """Whether any rank has a gradient for any of the parameters."""
    return any(engine.dims.world.all_gather_object(engine.inner.has_gradients()))


def dense_grads(engine: Any, params: Params) -> list[Tensor]:
    """This rank's part of each gradient, with zeros where there is none."""
    return engine.inner.dense_gradients()  # type: ignore[no-any-return]
