"""Recognises running out of memory, and keeps the host's allocator from slowing steps down."""

import torch


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, torch.OutOfMemoryError | MemoryError):
        return True
    # Check the message too, since the CPU allocator, MPS and cuDNN raise a plain RuntimeError.
    return any(text in str(error) for text in ("out of memory", "can't allocate memory"))


def keep_freed_memory() -> None:
    """Stop glibc from returning each step's gradients to the system and faulting them in again.

    glibc keeps twice as much free memory as the largest block, up to 32 MiB, that it has freed.
    This block is never written, so it uses no memory. `MALLOC_MMAP_THRESHOLD_` still overrides it.
    """
    torch.empty(31 * 2**20, dtype=torch.uint8, device="cpu")
