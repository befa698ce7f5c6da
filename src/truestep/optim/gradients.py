"""Arithmetic on all of a rank's gradients at once, without a read from the device."""

import torch
from torch import Tensor

_SMALL = 4096
# One fp32 dot product loses accuracy over many millions of terms.
_LONGEST_DOT = 2**20


def elements(gradient: Tensor) -> Tensor:
    """A gradient's values, as a dense real tensor that shares their memory."""
    if gradient.is_sparse:
        gradient = gradient.values()
    return torch.view_as_real(gradient) if gradient.is_complex() else gradient


def norm(tensors: list[Tensor]) -> Tensor:
    """The 2-norm of all their elements together."""
    if not tensors[0].is_cpu:
        return torch.linalg.vector_norm(torch.stack(torch._foreach_norm(tensors)))  # type: ignore[no-any-return]
    # On a CPU, BLAS's dot product is several times as fast as torch's norm.
    squares, small = [], []
    for tensor in tensors:
        flat, size = tensor if tensor.ndim == 1 else tensor.ravel(), tensor.numel()
        if size <= _SMALL:
            small.append(flat)
        elif size <= _LONGEST_DOT:
            squares.append(flat.dot(flat))
        else:
            squares += [part.dot(part) for part in flat.split(_LONGEST_DOT)]
    if small:
        flat = torch.cat(small)
        squares.append(flat.dot(flat))
    return torch.stack(squares).sum().sqrt_()
