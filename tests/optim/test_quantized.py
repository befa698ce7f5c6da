"""Quantized weights and optimizer state, from bitsandbytes and torchao."""

import sys
from pathlib import Path

import pytest
import torch
from safetensors import safe_open
from torch import nn

import truestep as ts
from tests.optim.support import assert_resumes, fit, mlp, plain_loop, samples, sgd
from tests.support import assert_close, assert_identical, stop_at

pytestmark = pytest.mark.filterwarnings("ignore")

WIDTH = 64


@pytest.fixture(autouse=True)
def _without_compiling():
    with torch.compiler.set_stance("force_eager"):
        yield


@pytest.fixture(autouse=True)
def _without_downloads(monkeypatch):
    """Where `kernels` is installed, importing bitsandbytes asks the Hugging Face hub for one."""
    monkeypatch.setitem(sys.modules, "kernels", None)


class LoRA(nn.Module):
    def __init__(self, base):
        super().__init__()
        self.base = base.requires_grad_(False)
        self.adapter = nn.Sequential(nn.Linear(WIDTH, 2), nn.Linear(2, WIDTH))

    def forward(self, x):
        return self.base(x) + self.adapter(x)


def bnb_8bit():
    bnb = pytest.importorskip("bitsandbytes")
    return bnb.nn.Linear8bitLt(WIDTH, WIDTH, has_fp16_weights=False).to("cpu")


def bnb_4bit():
    return pytest.importorskip("bitsandbytes").nn.LinearNF4(WIDTH, WIDTH).to("cpu")


def torchao_int8():
    quantization = pytest.importorskip("torchao.quantization")
    layer = nn.Sequential(nn.Linear(WIDTH, WIDTH))
    quantization.quantize_(layer, quantization.Int8WeightOnlyConfig())
    return layer


def with_lora(base, seed=0):
    def build():
        torch.manual_seed(seed)
        return nn.Sequential(LoRA(base()), nn.Linear(WIDTH, 2))

    return build


@pytest.mark.parametrize("base", [bnb_8bit, bnb_4bit, torchao_int8])
def test_lora_on_a_quantized_layer_resumes_and_saves_that_layer_once(base):
    options = {"valid_data": samples(WIDTH), "checkpoint": {"every": 2, "keep_last": 4}}
    weights = assert_resumes(stops=[3], model=with_lora(base), features=WIDTH, **options)

    (frozen,) = Path("resumed").rglob("frozen-*.safetensors")
    with safe_open(frozen, "pt") as file:
        assert set(file.keys()) == {name for name in weights if ".base." in name}


@pytest.mark.parametrize("base", [bnb_8bit, torchao_int8])
def test_another_trainer_loads_the_quantized_weights(base):
    expected = fit("first", with_lora(base), features=WIDTH).model
    model = with_lora(base, seed=1)()
    model(torch.ones(1, WIDTH))
    frozen = lambda m: torch.optim.SGD(m[1].parameters(), lr=0.0)  # noqa: E731
    fit("second", lambda: model, frozen, features=WIDTH, init_from="first", max_steps=1)
    inputs = samples(WIDTH)[:][0]
    assert torch.equal(model(inputs), expected(inputs))


def test_bitsandbytes_own_loader_takes_the_saved_weights():
    expected = fit("run", with_lora(bnb_8bit), features=WIDTH).model
    model = with_lora(bnb_8bit, seed=1)()
    model.load_state_dict(ts.load_weights("run"))
    inputs = samples(WIDTH)[:][0]
    assert torch.equal(model(inputs), expected(inputs))


def test_saved_state_that_the_models_loader_ignores_is_an_error():
    fit("run", with_lora(bnb_4bit), features=WIDTH, stop=3)
    with pytest.raises(ts.UsageError, match=r"quant_state.*load_state_dict ignores it"):
        fit("run", with_lora(bnb_4bit, seed=1), features=WIDTH)


def wide():
    return mlp(width=512)  # both libraries quantize only tensors of 4096 elements or more


def low_bit(module, name):
    kind = getattr(pytest.importorskip(module), name)
    return lambda model: kind(model.parameters(), lr=1e-3)


@pytest.mark.parametrize(
    ("module", "name"),
    [
        ("torchao.optim", "AdamW8bit"),
        ("torchao.optim", "AdamW4bit"),
        ("torchao.optim", "AdamWFp8"),
        ("bitsandbytes.optim", "AdamW8bit"),
        ("bitsandbytes.optim", "Lion8bit"),
    ],
)
def test_a_low_bit_optimizer_matches_a_plain_loop_and_resumes(module, name):
    options = {"model": wide, "optimizer": low_bit(module, name)}
    weights = assert_resumes(stops=[3], scheduler=ts.schedules.cosine(), **options)
    assert_close(weights, plain_loop(scheduler=ts.schedules.cosine(), **options), 1e-4)


def fit_sharded(run_dir, stop):
    with torch.compiler.set_stance("force_eager"):
        optimizer = low_bit("torchao.optim", "AdamW8bit")
        fit(run_dir, lambda: mlp(width=1024), optimizer, stop=stop, parallel={"engine": "fsdp"})


@pytest.mark.slow
def test_quantized_shards_resume_under_the_same_sharding_alone(ranks):
    optimizer = low_bit("torchao.optim", "AdamW8bit")
    for run_dir, stop in [("unbroken", None), ("resumed", 3), ("resumed", None), ("moved", 3)]:
        ranks(2, fit_sharded, run_dir, stop)
    assert_identical(ts.load_weights("resumed"), ts.load_weights("unbroken"))
    with pytest.raises(ts.UsageError, match="only under the sharding that saved it"):
        fit("moved", lambda: mlp(width=1024), optimizer)


def test_peft_on_an_8bit_language_model_keeps_its_base_and_resumes():
    peft, transformers = pytest.importorskip("peft"), pytest.importorskip("transformers")
    sizes = {"hidden_size": WIDTH, "intermediate_size": WIDTH, "num_attention_heads": 2}
    rows = torch.arange(48).view(8, 6) % 32

    def train(run_dir, *callbacks):
        torch.manual_seed(0)
        config = transformers.LlamaConfig(vocab_size=32, num_hidden_layers=1, **sizes)
        model = transformers.LlamaForCausalLM(config)
        model.model.layers[0].self_attn.q_proj = layer = bnb_8bit()
        model.is_loaded_in_8bit = True
        scales = layer.state_dict()["SCB"].clone()
        ts.Trainer(
            peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=["q_proj"])),
            [{"input_ids": row, "labels": row} for row in rows],
            optimizer=sgd,
            callbacks=list(callbacks),
            config=ts.Config(run_dir=run_dir, batch_size=4, max_steps=4),
        ).fit()
        assert torch.equal(layer.state_dict()["SCB"], scales)

    train("unbroken")
    train("resumed", stop_at(2))
    train("resumed")
    assert_identical(ts.load_weights("resumed"), ts.load_weights("unbroken"))
