"""The layouts that the one suite runs on. Their settings suit `support.tagger`."""

from dataclasses import dataclass, field
from importlib.util import find_spec

import pytest


@dataclass(frozen=True)
class Layout:
    name: str
    size: int
    parallel: dict = field(default_factory=dict)
    needs: str = "torch"
    """The package without which it is skipped."""

    @property
    def installed(self):
        return find_spec(self.needs) is not None

    def run(self, ranks, fn, *args, **kwargs):
        """Each rank's `fn(parallel, *args, **kwargs)`."""
        if not self.installed:
            pytest.skip(f"needs {self.needs}")
        return ranks(self.size, fn, self.parallel, *args, **kwargs)


FSDP = {"engine": "fsdp", "wrap": "Block"}
TENSOR = {
    "tensor": 2,
    "tensor_plan": {
        "0": "embedding_rowwise",
        "*.up": "colwise",
        "*.down": "rowwise",
        "3": "colwise_gather_output",
    },
}

LAYOUTS = [
    Layout("single", 1),
    Layout("ddp", 2),
    Layout("fsdp", 3, FSDP),
    Layout("hybrid", 4, FSDP | {"replicate": 2, "activation_checkpointing": True}),
    Layout("tensor", 2, TENSOR),
    Layout("tensor-ddp", 4, TENSOR),
    Layout("tensor-fsdp", 4, TENSOR | FSDP),
]

BY_NAME = {layout.name: layout for layout in LAYOUTS}
every_layout = pytest.mark.parametrize("layout", LAYOUTS, ids=list(BY_NAME))
