"""Recognises an error that means the device has run out of memory."""

import torch


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, torch.OutOfMemoryError | MemoryError):
        return True
    # Check the message too, since the CPU allocator, MPS and cuDNN raise a plain RuntimeError.
    return any(text in str(error) for text in ("out of memory", "can't allocate memory"))
