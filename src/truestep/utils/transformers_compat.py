"""Every private name of transformers and datasets that truestep uses. It uses none of peft's.

`tests/test_compat.py` checks each one. None of those libraries is imported here.
"""

from typing import Any

INIT_WEIGHTS = "_init_weights"
"""The method with which a model initialises each of its modules."""
CONFIG_ORIGIN_KEYS = ("_commit_hash", "_name_or_path")
"""The keys of a model's configuration that only say where it was loaded from."""


def no_split_modules(model: Any) -> list[str]:
    """The class names of the blocks that a model declares."""
    return list(getattr(model, "_no_split_modules", None) or ())


def tensor_parallel_plan(model: Any) -> dict[str, str]:
    """A model's own plan, from patterns of module names to styles."""
    return vars(model).get("_tp_plan") or {}


def attention_implementation(config: Any) -> str:
    return config.get_text_config()._attn_implementation or "eager"


def set_attention_implementation(config: Any, name: str) -> None:
    """Unlike the model's `set_attn_implementation`, this never declines the change."""
    config._attn_implementation = name


def dataset_indices(dataset: Any) -> Any:
    """The Arrow table rows that a dataset uses after `shuffle` or `filter`, or else None."""
    return None if dataset._indices is None else dataset._indices.column(0).to_numpy()
