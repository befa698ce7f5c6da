"""Seeds the global generators from keys such as the step, so their state need not be saved."""

import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from xxhash import xxh3_64_intdigest, xxh3_128_intdigest

# These tags are the first key of the data package's seeds. They are negative, so they cannot
# collide with the trainer's keys, which start with the run's non-negative seed.
ORDER, SAMPLE, BATCH, STREAM = -1, -2, -3, -4

CPU = torch.device("cpu")

_64_BITS = 2**64 - 1


def derive(*keys: int) -> int:
    """Hash the keys into a 64-bit integer that is the same on every machine."""
    return xxh3_64_intdigest(b"%d," * len(keys) % keys)


def seed_generators(device: torch.device, *keys: int) -> None:
    """Reseed torch's CPU generator, the device's, NumPy's and `random` from the keys."""
    bits = xxh3_128_intdigest(b"%d," * len(keys) % keys)
    # Seed torch, NumPy and `random` with different bits. All three use a Mersenne Twister, so equal
    # seeds could make them draw the same numbers.
    torch.default_generator.manual_seed(bits & _64_BITS)
    np.random.seed(bits >> 96)
    random.seed(bits)
    kind = device.type
    if kind == "cuda":
        index = torch.cuda.current_device() if device.index is None else device.index
        torch.cuda.init()
        torch.cuda.default_generators[index].manual_seed(bits >> 64)
    elif kind not in ("cpu", "meta"):
        torch.get_device_module(device).manual_seed(bits >> 64)


@contextmanager
def fork_rng(device: torch.device) -> Iterator[None]:
    """Restore the generators of torch, the device, NumPy and `random` on the way out."""
    devices = [] if device.type in ("cpu", "meta") else [device]
    states = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng(devices, device_type=device.type if devices else "cpu"):
            yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])


def next_draws() -> tuple[float, ...]:
    """Draw one number from each CPU generator, to compare states more cheaply than `get_state`."""
    return (
        torch.rand((), dtype=torch.float64, device="cpu").item(),
        np.random.rand(),
        random.random(),
    )
