"""Large fp32 matrix products on AMD processors, through oneDNN.

torch gives these products to MKL, which leaves AVX-512 unused on such a processor. oneDNN, which
torch also ships, uses it. The choice depends on the processor and the shapes, never on a timing,
so a resumed run rounds alike.
"""

import functools
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

# Under these sizes, the call from Python costs more than it saves.
_LEAST_MULTIPLICATIONS = 2**21
_LEAST_SIDE = 8
_LEAST_WEIGHT = 2**16

_OPERATORS = ("mm", "mm.out", "addmm", "addmm.out", "addmm_")
_rerouting = threading.Lock()


@functools.cache
def _processor_gains() -> bool:
    features = torch.cpu.get_capabilities()
    from_amd = "AMD" in features["cpu_name"]
    return from_amd and features.get("avx512_f", False) and torch.backends.mkldnn.is_available()


@contextmanager
def fast_products(model: nn.Module, device: torch.device) -> Iterator[None]:
    """Reroute the products meanwhile, if this model on this device gains by it."""
    wanted = device.type == "cpu" and torch.backends.mkldnn.enabled and _processor_gains()
    wanted = wanted and any(p.ndim == 2 and p.numel() >= _LEAST_WEIGHT for p in model.parameters())
    with ExitStack() as stack:
        if wanted and _rerouting.acquire(blocking=False):
            stack.callback(_rerouting.release)
            stack.enter_context(_rerouted())
        yield


@contextmanager
def _rerouted() -> Iterator[None]:
    with torch.library._scoped_library("aten", "IMPL") as library:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
            for name in _OPERATORS:
                library.impl(name, _kernel(name), "CPU", with_keyset=True)
        yield


@functools.cache
def _kernel(name: str) -> Any:
    own: Callable[..., Tensor] = torch.library.get_kernel(f"aten::{name}", "CPU").call_boxed
    linear, in_place = torch.ops.mkldnn._linear_pointwise.default._op, name == "addmm_"

    def multiply(left: Tensor, right: Tensor, bias: Tensor | None = None) -> Tensor:
        weight = right.t()
        if not (weight.is_contiguous() or right.is_contiguous()):
            weight = weight.contiguous()
        return linear(left, weight, bias, "none", [], "")  # type: ignore[no-any-return]

    def kernel(keys: Any, *tensors: Tensor, **options: Any) -> Tensor:
        *base, left, right = tensors
        beta, alpha = options.get("beta", 1), options.get("alpha", 1)
        # A beta of 0 promises to ignore a NaN in the base.
        if not _is_large(left, right) or (base and (base[0].dtype != left.dtype or beta == 0)):
            return own(keys, *tensors, **options)
        out = base[0] if in_place else options.get("out")
        if not base:
            product = multiply(left, right)
        elif beta == alpha == 1 and base[0].shape == right.shape[1:]:
            product = multiply(left, right, base[0].contiguous())  # oneDNN ignores its strides
        else:
            product, scaled = multiply(left, right), base[0] if beta == 1 else base[0] * beta
            return torch.add(scaled, product, alpha=alpha, out=product if out is None else out)
        return product if out is None else out.resize_(product.shape).copy_(product)

    return torch.compiler.disable(kernel)


def _is_large(left: Tensor, right: Tensor) -> bool:
    if left.dtype is not torch.float32 or right.dtype is not torch.float32:
        return False
    if left.ndim != 2 or right.ndim != 2:
        return False
    (rows, inner), (same, columns) = left.shape, right.shape
    large = rows * inner * columns >= _LEAST_MULTIPLICATIONS
    return large and inner == same and min(rows, inner, columns) >= _LEAST_SIDE
