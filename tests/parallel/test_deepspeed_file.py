"""How DeepSpeed's configuration and the `Config` are reconciled. None of this starts DeepSpeed."""

import sys
from pathlib import Path

import pytest
import torch

import truestep as ts
from tests import support
from truestep.deepspeed import sections
from truestep.deepspeed.config import adopt_file

MICRO, PASSES = "train_micro_batch_size_per_gpu", "gradient_accumulation_steps"


def adopted(file, parallel=(), **settings):
    return adopt_file(ts.Config(parallel={"deepspeed": file, **dict(parallel)}, **settings), 4)


@pytest.mark.parametrize(
    ("file", "given", "expected"),
    [
        ({}, {}, {"batch_size": 32, "micro_batch_size": None, "clip_norm": None}),
        ({"train_batch_size": "auto", MICRO: "auto"}, {"batch_size": 7}, {"batch_size": 7}),
        ({"train_batch_size": 256, MICRO: 8}, {}, {"batch_size": 256, "micro_batch_size": 8}),
        ({"train_batch_size": 64, PASSES: 2}, {}, {"batch_size": 64, "micro_batch_size": 8}),
        ({MICRO: 3, PASSES: 2}, {}, {"batch_size": 24, "micro_batch_size": 3}),
        ({MICRO: 3, PASSES: 2, "pipeline": {"stages": 2}}, {}, {"batch_size": 12}),
        ({MICRO: 3}, {}, {"batch_size": 12}),
        ({MICRO: 3}, {"batch_size": 100}, {"batch_size": 100, "micro_batch_size": 3}),
        ({"gradient_clipping": 0.3}, {}, {"clip_norm": 0.3}),
        ({"gradient_clipping": "auto"}, {"clip_norm": 2}, {"clip_norm": 2}),
        ({"gradient_clipping": 0}, {"clip_value": 2}, {"clip_norm": None, "clip_value": 2}),
        ({"bf16": {"enabled": True}, "fp16": {"enabled": False}}, {}, {"precision": "bf16"}),
        ({"bf16": {"enabled": "auto"}}, {"precision": "bf16"}, {"precision": "bf16"}),
        ({"bf16": {"enabled": False}}, {"precision": "auto"}, {"precision": "fp32"}),
        ({"torch_autocast": {"enabled": True, "dtype": "bfloat16"}}, {}, {"precision": "bf16"}),
    ],
)
def test_what_the_config_leaves_open_comes_from_the_file(file, given, expected):
    config = adopted(file, **given)
    assert {name: getattr(config, name) for name in expected} == expected


def test_the_loss_scale_is_adopted_only_under_fp16():
    section = {
        "enabled": "auto",
        "loss_scale": 0,
        "initial_scale_power": 10,
        "loss_scale_window": 7,
    }
    scale = adopted({"fp16": section}, precision="fp16").loss_scale
    assert (scale.initial, scale.growth_window) == (1024, 7)
    assert adopted({"fp16": section}).loss_scale == ts.Config().loss_scale


@pytest.mark.parametrize(
    ("file", "given", "message"),
    [
        ({"train_batch_size": 256}, {"batch_size": 32}, "train_batch_size to 256.*is 32"),
        ({MICRO: 8}, {"micro_batch_size": 4}, "per_gpu to 8.*micro_batch_size is 4"),
        ({MICRO: 3, PASSES: 2}, {"batch_size": 32}, "steps to 2.*is 32.*make 24"),
        ({"gradient_clipping": 1.0}, {"clip_norm": 0.5}, "clipping to 1.0.*clip_norm is 0.5"),
        ({"gradient_clipping": 0}, {"clip_norm": 0.5}, "clipping to 0,.*clip_norm is 0.5"),
        ({"gradient_clipping": 1.0}, {"clip_value": 2}, "clip_value is 2"),
        ({"bf16": {"enabled": True}}, {"precision": "fp32"}, "to True.*precision is 'fp32'"),
        ({"bf16": {"enabled": False}}, {"precision": "bf16"}, "to False.*precision is 'bf16'"),
        ({"pipeline": {"stages": 4}}, {"parallel": {"pipeline": 2}}, "to 4.*pipeline is 2"),
        ({"pipeline": {"partition": "profile"}}, {}, "Choose from: parameters, uniform"),
        ({"pipeline": {}, "zero_optimization": {"stage": 2}}, {}, "pipeline with ZeRO stage 2"),
        ({"pipeline": {}}, {"parallel": {"pipeline_schedule": "gpipe"}}, "no GPipe"),
        ({"zero_optimization": {"stage": 4}}, {}, "stage is 4"),
        ({"zero_optimization": {"offload_param": {"device": "nvme"}}}, {}, "NVMe"),
        ({"tensor_parallel": {"autotp_size": 2}}, {}, "autotp_size is not supported"),
        ({"train_batch_size": "many"}, {}, "should be a number"),
        ({MICRO: 0}, {}, "whole number above 0"),
    ],
)
def test_a_contradiction_or_an_impossible_file_is_refused(file, given, message):
    with pytest.raises(ts.UsageError, match=message):
        adopted(file, **given)


def test_a_file_is_read_as_deepspeed_reads_it():
    pytest.importorskip("hjson")
    Path("file.json").write_text('{\n"train_batch_size": 1e2, // a comment\n}')
    assert adopted(Path("file.json")).batch_size == 100
    Path("cut.json").write_text('{"train_batch_size": ')
    for name in ("cut.json", "absent.json"):
        with pytest.raises(ts.UsageError, match=f"Cannot read parallel.deepspeed='{name}'"):
            adopted(name)


@pytest.mark.parametrize(
    ("kind", "settings", "built", "decay"),
    [
        ("Adam", {"torch_adam": True}, torch.optim.Adam, 0),
        ("Adam", {"weight_decay": 0.1}, torch.optim.AdamW, 0.1),
        ("Adam", {"weight_decay": 0.1, "adam_w_mode": False}, torch.optim.Adam, 0.1),
        ("adamw", {}, torch.optim.AdamW, 0),
        ("SGD", {"momentum": 0.9}, torch.optim.SGD, 0),
    ],
)
def test_the_optimizer_section_means_what_it_does_to_deepspeed(kind, settings, built, decay):
    file = {"optimizer": {"type": kind, "params": {"lr": 0.5, **settings}}}
    optimizer = sections.optimizer_from(file)(support.tagger())
    assert (type(optimizer), optimizer.defaults["weight_decay"]) == (built, decay)
    sections.check_optimizers(file, [optimizer])


@pytest.mark.parametrize(
    ("section", "message"),
    [
        ({"type": "SGD"}, "type to 'SGD'.*optimizer is AdamW"),
        ({"type": "AdamW", "params": {"lr": 0.5}}, "lr to 0.5.*optimizer's is 0.01"),
        ({"type": "Lamb"}, "'Lamb', which is not one of torch.optim's"),
    ],
)
def test_an_optimizer_that_contradicts_the_section_is_refused(section, message):
    with pytest.raises(ts.UsageError, match=message):
        sections.check_optimizers({"optimizer": section}, [support.adamw(support.tagger())])


def test_a_scheduler_takes_the_place_only_of_a_section_without_values():
    section = {"type": "WarmupLR", "params": {}}
    assert sections.scheduler_from({"scheduler": section}, support.decay) is support.decay
    section["params"] = {"warmup_num_steps": 5}
    with pytest.raises(ts.UsageError, match=r"WarmupLR.*scheduler of its own"):
        sections.scheduler_from({"scheduler": section}, support.decay)


def test_a_missing_package_is_one_line_with_the_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "deepspeed", None)
    with pytest.raises(ts.UsageError) as refusal:
        support.make_trainer(parallel={"engine": "deepspeed"})
    assert (
        str(refusal.value) == "deepspeed is not installed. Run: pip install 'truestep[deepspeed]'"
    )
