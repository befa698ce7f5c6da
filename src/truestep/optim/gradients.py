"""The norm of many gradients, computed without waiting for the device."""

import torch
from torch import Tensor

# Tensors with at most this many elements are concatenated, since that is faster than a call each.
_SMALL = 4096
# Longer tensors are split, since an fp32 dot product loses accuracy over many millions of terms.
_MAX_DOT_LENGTH = 2**20


def elements(gradient: Tensor) -> Tensor:
    """A gradient's values, as a dense real tensor that shares their memory."""
    if gradient.is_sparse:
        gradient = gradient.values()
    return torch.view_as_real(gradient) if gradient.is_complex() else gradient


def norm(tensors: list[Tensor]) -> Tensor:
    """The 2-norm over all elements of all the tensors."""
    if not tensors[0].is_cpu:
        return torch.linalg.vector_norm(torch.stack(torch._foreach_norm(tensors)))  # type: ignore[no-any-return]
    # On a CPU, BLAS's dot product is several times as fast as torch's norm.
    squares, small = [], []
    for tensor in tensors:
        flat = tensor if tensor.ndim == 1 else tensor.ravel()
        size = tensor.numel()
        if size <= _SMALL:
            small.append(flat)
        elif size <= _MAX_DOT_LENGTH:
            squares.append(flat.dot(flat))
        else:
            squares += [part.dot(part) for part in flat.split(_MAX_DOT_LENGTH)]
    if small:
        flat = torch.cat(small)
        squares.append(flat.dot(flat))
    return torch.stack(squares).sum().sqrt_()
