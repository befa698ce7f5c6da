"""Promise 3: evaluation and prediction count every sample once, on any layout."""

import gc
import weakref
from dataclasses import dataclass

import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset

import truestep as ts
from tests import support
from tests.support import assert_identical, make_trainer, tagged, tagger


def whole(model, data):
    with torch.no_grad():
        loss = support.loss(model.eval(), data.tensors)
    sums = {"loss": loss.total, **loss.metrics}
    return {name: (total / loss.count).item() for name, total in sums.items()}


@pytest.mark.parametrize("world", [1, 2, 3, 4])
@pytest.mark.parametrize("micro_batch_size", [None, 1])
def test_101_samples_give_one_processs_numbers_and_order(ranks, world, micro_batch_size):
    def run():
        trainer = make_trainer(
            tagger(dropout=0.5), batch_size=10, micro_batch_size=micro_batch_size
        )
        return trainer.evaluate(tagged(101)), trainer.predict(tagged(101))

    results = ranks(world, run)
    for metrics, logits in results:
        assert metrics == results[0][0] == pytest.approx(whole(tagger(), tagged(101)), rel=1e-6)
        torch.testing.assert_close(logits, tagger()(tagged(101).tensors[0]))


@dataclass
class Output:
    index: torch.Tensor
    name: list


def test_predict_joins_any_nesting_in_the_datas_order(ranks):
    def describe(_, batch):
        (index,) = batch
        names = [f"n{each}" for each in index.tolist()]
        ragged = [torch.arange(each) for each in index]
        return {"pair": (index, index.numpy()), "record": Output(index, names), "ragged": ragged}

    data = TensorDataset(torch.arange(11))
    for joined in ranks(3, lambda: make_trainer(micro_batch_size=2).predict(data, describe)):
        assert joined["pair"][0].tolist() == joined["pair"][1].tolist() == [*range(11)]
        assert joined["record"].name == [f"n{index}" for index in range(11)]
        assert [len(each) for each in joined["ragged"]] == [*range(11)]


def test_predict_refuses_outputs_that_are_not_one_a_sample():
    with pytest.raises(ts.UsageError, match="got 40 entries for 8 samples"):
        make_trainer().predict(tagged(9), lambda model, batch: model(batch[0]).flatten(0, 1))
    with pytest.raises(ts.UsageError, match="one Tensor for a whole batch"):
        make_trainer().predict(tagged(9), lambda model, batch: model(batch[0]).sum())


def test_outputs_are_let_go_as_evaluation_and_prediction_move_on():
    outputs, most = [], 0

    def loss(model, batch):
        nonlocal most
        most = max(most, sum(each() is not None for each in outputs))
        logits = model(batch[0])
        outputs.append(weakref.ref(logits))
        result = support.criterion(logits, batch[1])
        result.outputs = (logits,)
        return result

    gc.collect()
    trainer = make_trainer(loss=loss, batch_size=2)
    trainer.evaluate(tagged(60))
    for _ in trainer.predict_batches(tagged(60), lambda *given: loss(*given).outputs):
        assert torch.is_grad_enabled()
    assert len(outputs) == 60
    assert most <= 1


def test_a_metric_that_only_some_batches_return_is_averaged_over_those(ranks):
    def loss(model, batch):
        rare = batch[0][batch[0] >= 19].float()
        metrics = {"rare": (rare.sum(), len(rare))} if len(rare) else {}
        return ts.Loss(model[0].weight.sum() * len(batch[0]), len(batch[0]), metrics)

    def run():
        data = TensorDataset(torch.arange(21))
        return make_trainer(None, data, loss=loss, valid_data=data, max_epochs=1).fit().metrics

    for metrics in ranks(3, run):
        assert metrics["train/rare"] == metrics["valid/rare"] == 19.5


@pytest.mark.parametrize("world", [1, 3])
def test_metrics_that_are_not_sums_are_exact(ranks, world):
    torchmetrics = pytest.importorskip("torchmetrics")
    torch.manual_seed(0)
    model, data = nn.Linear(4, 3), TensorDataset(torch.randn(101, 4), torch.randint(3, (101,)))
    metrics = {
        "auroc": torchmetrics.AUROC("multiclass", num_classes=3),
        "f1": torchmetrics.F1Score("multiclass", num_classes=3, average=None),
    }

    def run():
        trainer = make_trainer(model, loss=ts.Supervised(nn.CrossEntropyLoss()), batch_size=10)
        trainer.evaluate(ts.Validation(data, metrics=metrics))
        return trainer.evaluate(ts.Validation(data, metrics=metrics))

    results = ranks(world, run)
    auroc, f1 = (each(model(data.tensors[0]), data.tensors[1]) for each in metrics.values())
    for result in results:
        assert result["auroc"] == pytest.approx(auroc.item())
        assert [result[f"f1_{index}"] for index in range(3)] == pytest.approx(f1.tolist())


def test_evaluating_other_weights_from_a_callback_leaves_the_run_alone(ranks):
    class Compare(ts.Callback):
        def on_backward_end(self, trainer):
            other = trainer.evaluate(tagged(11), weights=tagger(seed=7).state_dict())
            assert other == pytest.approx(whole(tagger(seed=7), tagged(11)))

    for name, callbacks in [("peeking", [Compare()]), ("plain", [])]:
        options = {"run_dir": name, "callbacks": callbacks, "max_steps": 3}
        ranks(2, lambda options=options: make_trainer(tagger(dropout=0.2), **options).fit())
    support.assert_close(ts.load_weights("peeking"), ts.load_weights("plain"))


def test_a_submodule_left_in_eval_mode_stays_so():
    model = tagger(dropout=0.5)
    model[1].eval()
    make_trainer(model, valid_data=tagged(5), max_epochs=2).fit()
    assert [module.training for module in (model, model[1].dropout, model[2].dropout)] == [1, 0, 1]


def test_a_model_that_arrives_in_eval_mode_is_trained_in_training_mode():
    make_trainer(tagger(dropout=0.5).eval(), run_dir="loaded", max_steps=2).fit()
    make_trainer(tagger(dropout=0.5), run_dir="built", max_steps=2).fit()
    assert_identical(ts.load_weights("loaded"), ts.load_weights("built"))


def test_the_score_is_that_of_the_saved_weights_when_buffers_would_differ_by_rank(ranks):
    model = tagger()
    model.insert(1, nn.BatchNorm1d(support.LENGTH))
    result = ranks(2, lambda: make_trainer(model, valid_data=tagged(31), max_steps=4).fit())[1]
    model.load_state_dict(ts.load_weights("run"))
    assert result.metrics["valid/loss"] == pytest.approx(whole(model, tagged(31))["loss"])
