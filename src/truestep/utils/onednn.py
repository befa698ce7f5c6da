"""Speeds up large fp32 matmuls on AMD CPUs by running them in oneDNN.

torch normally runs them in MKL, which does not use AVX-512 on AMD CPUs. oneDNN, which also ships
with torch, does. The backend is chosen from the CPU and the shapes, never by benchmarking, so that
a resumed run gets the same rounding.
"""

import functools
import os
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from truestep.utils.torch_compat import onednn_linear, scoped_aten_library

# Below these sizes, calling oneDNN from Python costs more than it saves.
_MIN_MULTIPLICATIONS = 2**21
_MIN_SIDE = 8
_MIN_WEIGHTS = 2**19
_BLOCK_ELEMENTS, _MIN_BLOCK_ROWS = 2**20, 256

_OPERATORS = ("mm", "mm.out", "addmm", "addmm.out", "addmm_")
# These environment variables cap oneDNN's kernel cache, and are read when oneDNN is first used.
# They are lowered because the default is 1,024 shapes, at 0.6 MB of code each.
_CACHE_SIZES = {"LRU_CACHE_CAPACITY", "ONEDNN_PRIMITIVE_CACHE_CAPACITY"}
_rerouting = threading.Lock()


@functools.cache
def _processor_gains() -> bool:
    features = torch.cpu.get_capabilities()
    from_amd = "AMD" in features["cpu_name"]
    return from_amd and features.get("avx512_f", False) and torch.backends.mkldnn.is_available()


@contextmanager
def onednn_matmul(model: nn.Module, device: torch.device) -> Iterator[None]:
    """Inside the block, run large CPU matmuls in oneDNN, if this CPU and model would benefit."""
    wanted = device.type == "cpu" and torch.backends.mkldnn.enabled and _processor_gains()
    with ExitStack() as stack:
        if wanted and _is_mostly_matrices(model) and _rerouting.acquire(blocking=False):
            stack.callback(_rerouting.release)
            for name in _CACHE_SIZES - os.environ.keys():
                os.environ[name] = "128"
                stack.callback(os.environ.pop, name, None)
            stack.enter_context(_rerouted())
        yield


def _is_mostly_matrices(model: nn.Module) -> bool:
    in_matrices = sum(p.numel() for p in model.parameters() if p.ndim == 2)
    return in_matrices >= max(_MIN_WEIGHTS, sum(p.numel() for p in model.parameters()) / 2)


@contextmanager
def _rerouted() -> Iterator[None]:
    with scoped_aten_library() as library:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
            for name in _OPERATORS:
                library.impl(name, _kernel(name), "CPU", with_keyset=True)
        yield


@functools.cache
def _kernel(name: str) -> Any:
    own: Callable[..., Tensor] = torch.library.get_kernel(f"aten::{name}", "CPU").call_boxed

    def kernel(keys: Any, *tensors: Tensor, **options: Any) -> Tensor:
        left, right = tensors[-2:]
        base = tensors[0] if len(tensors) == 3 else None
        # Leave beta=0 to torch, which then ignores NaNs in `base`. `base * beta` would keep them.
        plain = base is None or (base.dtype is torch.float32 and options.get("beta") != 0)
        if not (plain and _is_large(left, right)):
            return own(keys, *tensors, **options)
        if name == "addmm_":
            options["out"] = base
        return _in_blocks(base, left, right, **options)

    return torch.compiler.disable(kernel)


def _in_blocks(
    base: Tensor | None, left: Tensor, right: Tensor, out: Tensor | None = None, **factors: float
) -> Tensor:
    """Multiply in blocks of rows, to keep oneDNN's temporaries small and avoid page faults."""
    (rows, inner), columns = left.shape, right.shape[1]
    block = max(_MIN_BLOCK_ROWS, _BLOCK_ELEMENTS // max(inner, columns))
    if out is None and (rows <= block or left.is_contiguous()):
        return _product(base, left, right, None, **factors)
    out = left.new_empty(rows, columns) if out is None else out.resize_(rows, columns)
    for start in range(0, rows, block):
        part = slice(start, start + block)
        below = base if base is None or base.ndim < 2 else base.expand_as(out)[part]
        _product(below, left[part], right, out[part], **factors)
    return out


def _product(
    base: Tensor | None,
    left: Tensor,
    right: Tensor,
    out: Tensor | None,
    beta: float = 1,
    alpha: float = 1,
) -> Tensor:
    weight = right.t()
    if not (weight.is_contiguous() or right.is_contiguous()):
        weight = weight.contiguous()
    if base is None or (beta == alpha == 1 and base.shape == weight.shape[:1]):
        # Make the bias contiguous, since oneDNN ignores its strides.
        bias = None if base is None else base.contiguous()
        product = onednn_linear(left, weight, bias)
        return product if out is None else out.copy_(product)
    product = onednn_linear(left, weight, None)
    scaled = base if beta == 1 else base * beta
    return torch.add(scaled, product, alpha=alpha, out=product if out is None else out)


def _is_large(left: Tensor, right: Tensor) -> bool:
    if left.dtype is not torch.float32 or right.dtype is not torch.float32:
        return False
    if left.ndim != 2 or right.ndim != 2:
        return False
    (rows, inner), (same, columns) = left.shape, right.shape
    large = rows * inner * columns >= _MIN_MULTIPLICATIONS
    return large and inner == same and min(rows, inner, columns) >= _MIN_SIDE
