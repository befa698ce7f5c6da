"""torch's Muon, made fast on CPUs."""

from typing import Any

import torch
from torch import Tensor

from truestep.utils.torch_compat import muon_lr


class Muon(torch.optim.Muon):
    """On a CPU, orthogonalises updates in fp32. torch's Muon uses bf16, slow on most CPUs."""

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        if closure is not None or not self.param_groups[0]["params"][0].is_cpu:
            return super().step(closure)  # type: ignore[no-untyped-call]
        for group in self.param_groups:
            weights: list[Tensor] = []
            gradients: list[Tensor] = []
            momenta: list[Tensor] = []
            self._init_group(group, weights, gradients, momenta)
            lr, beta = float(group["lr"]), group["momentum"]
            for weight, gradient, momentum in zip(weights, gradients, momenta, strict=True):
                momentum.lerp_(gradient, 1 - beta)
                update = gradient.lerp(momentum, beta) if group["nesterov"] else momentum
                size = muon_lr(lr, group["adjust_lr_fn"], weight.shape)
                weight.mul_(1 - lr * group["weight_decay"])
                weight.sub_(_orthogonalise(update, group), alpha=size)
        return None


def _orthogonalise(matrix: Tensor, group: dict[str, Any]) -> Tensor:
    """Orthogonalise `matrix` by Newton-Schulz, iterating on its smaller Gram matrix for speed."""
    if hasattr(matrix, "full_tensor"):
        from torch.distributed.tensor import distribute_tensor

        sharded: Any = matrix
        whole = _orthogonalise(sharded.full_tensor(), group)
        return distribute_tensor(whole, sharded.device_mesh, sharded.placements, src_data_rank=None)
    if matrix.shape[0] > matrix.shape[1]:
        return _orthogonalise(matrix.T, group).T
    a, b, c = group["ns_coefficients"]

    def polynomial(gram: Tensor) -> Tensor:
        terms = torch.addmm(gram, gram, gram, beta=b, alpha=c)
        terms.diagonal().add_(a)
        return terms

    matrix = matrix.float() / matrix.norm().clamp(min=group["eps"])
    # Rounding errors grow with each step on the Gram matrix, so recompute it every five steps.
    for done in range(0, group["ns_steps"], 5):
        gram = matrix @ matrix.T
        product = factor = polynomial(gram)
        for _ in range(min(5, group["ns_steps"] - done) - 1):
            gram = factor @ gram @ factor
            factor = polynomial(gram)
            product = factor @ product
        matrix = product @ matrix
    return matrix
