"""Reads a DeepSpeed configuration, and reconciles it with the `Config`.

A value that only the DeepSpeed file sets is copied into the `Config`. A value that both set must be
equal. `"auto"` counts as not set.
"""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NoReturn, TypeVar

from truestep.config import Config
from truestep.errors import UsageError, require
from truestep.utils.settings import Settings

File = dict[str, Any]
S = TypeVar("S", bound=Settings)

_DEFAULT = {"zero_optimization": {"stage": 1}}
_SPLITS = {"best": "parameters", "parameters": "parameters", "uniform": "even"}
_PRECISIONS = {"bf16": "bf16", "bfloat16": "bf16", "fp16": "fp16", "float16": "fp16"}
_OWN_STEP = "it replaces the optimizer's step, which here is the same on every engine"
_OWN_LAYOUT = "ranks that share samples are set with parallel.tensor, on the native engines"
_REFUSED = {
    "zero_optimization.zenflow": _OWN_STEP,
    "zero_optimization.reflow": _OWN_STEP,
    "zero_optimization.offload_optimizer.super_offload": _OWN_STEP,
    "compile.deepcompile": "use compile=True in the Config",
    "hybrid_engine.enabled": "it replaces the model's layers",
    "data_efficiency.enabled": "the trainer decides the order of the samples",
    "tensor_parallel.autotp_size": _OWN_LAYOUT,
    "sequence_parallel_size": _OWN_LAYOUT,
}


def read_file(config: Config) -> File:
    """The configuration without its `"auto"` values."""
    source = config.parallel.deepspeed
    if isinstance(source, str):
        # Parse with hjson, as DeepSpeed does, which allows comments and trailing commas.
        hjson = require("hjson", "deepspeed")
        try:
            source = hjson.loads(Path(source).expanduser().read_text(encoding="utf-8-sig"))
        except (OSError, ValueError) as error:
            raise UsageError(f"Cannot read parallel.deepspeed={source!r}: {error}") from None
        if not isinstance(source, Mapping):
            raise UsageError(f"{config.parallel.deepspeed} does not hold a JSON object.")
    file = _without_auto(_DEFAULT if source is None else source)
    if not isinstance(zero := file.get("zero_optimization", {}), dict):
        zero = {"stage": int(bool(zero))}
    file["zero_optimization"] = {"stage": 0, **zero}
    return file


def lookup(file: File, path: str) -> Any:
    value: Any = file
    for key in path.split("."):
        value = value.get(key) if isinstance(value, dict) else None
    return value


def uses_pipeline(config: Config) -> bool:
    parallel = config.parallel
    has_section = parallel.engine == "deepspeed" and "pipeline" in read_file(config)
    return parallel.pipeline > 1 or has_section


def pipeline_split(config: Config) -> str | list[str]:
    """How to cut the model. Only DeepSpeed's file can ask for `type:<pattern>`."""
    method = str(lookup(read_file(config), "pipeline.partition"))
    return method if method.startswith("type:") else config.parallel.pipeline_split


def adopt_file(config: Config, world_size: int) -> Config:
    """Return the `Config` updated with the values that the DeepSpeed file sets."""
    file = read_file(config)
    _refuse_what_cannot_work(file)
    config = _adopt_pipeline(config, file)
    config = _adopt_batch_sizes(config, file, max(1, world_size // config.parallel.pipeline))
    config = _adopt_precision(config, file)
    if (limit := _number(file, "gradient_clipping")) is not None:
        if limit and config.clip_value is not None:
            raise_conflict("gradient_clipping", limit, f"clip_value is {config.clip_value}")
        config = _adopt(config, "clip_norm", limit or None, "gradient_clipping", limit)
    return config


def raise_conflict(key: str, value: Any, ours: str) -> NoReturn:
    raise UsageError(
        f"DeepSpeed's configuration sets {key} to {value!r}, but {ours}. "
        'Make them agree, or write "auto" there.'
    )


def _adopt(settings: S, name: str, value: Any, key: str, written: Any, section: str = "") -> S:
    ours = getattr(settings, name)
    if name in settings.model_fields_set and ours not in (None, "auto", value):
        raise_conflict(key, written, f"{section}{name} is {ours!r}")
    return settings.model_copy(update={name: value})


def _adopt_pipeline(config: Config, file: File) -> Config:
    parallel = config.parallel
    if stages := _count(file, "pipeline.stages"):
        parallel = _adopt(parallel, "pipeline", stages, "pipeline.stages", stages, "parallel.")
    if (method := lookup(file, "pipeline.partition")) is not None:
        name = str(method).lower()
        if name not in _SPLITS and not name.startswith("type:"):
            raise UsageError(
                f"DeepSpeed's pipeline.partition is {method!r}. "
                "Choose from: parameters, uniform, type:<pattern of class names>."
            )
        value = _SPLITS.get(name, method)
        split = _adopt(parallel, "pipeline_split", value, "pipeline.partition", method, "parallel.")
        if name in _SPLITS:  # for `type:`, see `pipeline_split`
            parallel = split
    config = config.model_copy(update={"parallel": parallel})
    if uses_pipeline(config):
        if (stage := file["zero_optimization"]["stage"]) not in (0, 1):
            raise UsageError(
                f"DeepSpeed cannot run a pipeline with ZeRO stage {stage}, which would partition "
                "the gradients after every micro-batch. Use stage 0 or 1."
            )
        if parallel.pipeline_schedule != "1f1b":
            raise UsageError("DeepSpeed's pipeline has no GPipe schedule. The native one has.")
    return config


def _adopt_batch_sizes(config: Config, file: File, replicas: int) -> Config:
    """Adopt the file's batch sizes, where batch = micro-batch × accumulation steps × replicas."""
    keys = "train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps"
    batch, micro, accumulation = (_count(file, key) for key in keys)
    if batch:
        config = _adopt(config, "batch_size", batch, keys[0], batch)
    if micro:
        config = _adopt(config, "micro_batch_size", micro, keys[1], micro)
    if accumulation:
        size = config.micro_batch_size
        if not isinstance(size, int):
            size = math.ceil(config.batch_size / (accumulation * replicas))
            return config.model_copy(update={"micro_batch_size": size})
        implied = size * accumulation * replicas
        if "batch_size" in config.model_fields_set and config.batch_size != implied:
            raise_conflict(
                keys[2],
                accumulation,
                f"the batch size is {config.batch_size}, and {accumulation} micro-batches of "
                f"{size} on {replicas} data-parallel rank(s) make {implied}",
            )
        config = config.model_copy(update={"batch_size": implied})
    elif micro and "batch_size" not in config.model_fields_set:
        config = config.model_copy(update={"batch_size": micro * replicas})
    return config


def _adopt_precision(config: Config, file: File) -> Config:
    switches = {f"{key}.enabled": precision for key, precision in _PRECISIONS.items()}
    dtype = str(lookup(file, "torch_autocast.dtype")).removeprefix("torch.")
    switches["torch_autocast.enabled"] = _PRECISIONS.get(dtype, "fp16")
    for key, precision in switches.items():
        if lookup(file, key):
            config = _adopt(config, "precision", precision, key, True)
    if not lookup(file, "torch_autocast.enabled"):
        if lookup(file, f"{config.precision}.enabled") is False:
            raise_conflict(
                f"{config.precision}.enabled", False, f"precision is {config.precision!r}"
            )
        if config.precision == "auto" and lookup(file, "bf16.enabled") is False:
            config = config.model_copy(update={"precision": "fp32"})
    return _adopt_loss_scale(config, file) if config.precision == "fp16" else config


def _adopt_loss_scale(config: Config, file: File) -> Config:
    scale, start = config.loss_scale, "fp16.initial_scale_power"
    if _number(file, "fp16.loss_scale"):  # a fixed scale serves as the initial one
        start = "fp16.loss_scale"
    names = {start: "initial", "fp16.min_loss_scale": "floor"}
    for key, name in {**names, "fp16.loss_scale_window": "growth_window"}.items():
        if written := _number(file, key):
            value = 2.0**written if key == "fp16.initial_scale_power" else written
            scale = _adopt(scale, name, value, key, written, "loss_scale.")
    return config.model_copy(update={"loss_scale": scale})


def _refuse_what_cannot_work(file: File) -> None:
    for key, reason in _REFUSED.items():
        value = lookup(file, key)
        if value not in (None, False) and not (key.endswith("_size") and value == 1):
            raise UsageError(f"DeepSpeed's {key} is not supported: {reason}.")
    for key in ("offload_optimizer", "offload_param"):
        if lookup(file, f"zero_optimization.{key}.device") == "nvme":
            raise UsageError(
                f"DeepSpeed's {key} to NVMe is not supported: state is stepped and saved from "
                'memory. Set its device to "cpu".'
            )
    if (stage := file["zero_optimization"]["stage"]) not in range(4):
        raise UsageError(f"DeepSpeed's zero_optimization.stage is {stage!r}, not 0, 1, 2 or 3.")


def _number(file: File, key: str) -> Any:
    value = lookup(file, key)
    if value is not None and (type(value) not in (int, float) or not 0 <= value < math.inf):
        raise UsageError(f'DeepSpeed\'s {key} should be a number or "auto", not {value!r}.')
    return value


def _count(file: File, key: str) -> int | None:
    value = _number(file, key)
    if value is not None and (value < 1 or value % 1):
        raise UsageError(f"DeepSpeed's {key} should be a whole number above 0, not {value!r}.")
    return None if value is None else int(value)


def _without_auto(section: Mapping[str, Any]) -> File:
    return {
        key: _without_auto(value) if isinstance(value, Mapping) else value
        for key, value in section.items()
        if value != "auto"
    }
