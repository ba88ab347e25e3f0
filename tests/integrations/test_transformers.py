import math

import numpy as np
import pytest
import torch
from transformers import EvalPrediction, GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

import metrix
from metrix.integrations.transformers import ComputeMetrics

pytestmark = pytest.mark.usefixtures("quick_compiles")


@pytest.mark.parametrize("streams", [True, False])
def test_a_causal_model_has_the_perplexity_of_its_own_loss(tmp_path, streams):
    torch.manual_seed(0)
    sizes = {"n_embd": 8, "n_layer": 1, "n_head": 1, "bos_token_id": 0, "eos_token_id": 0}
    model = GPT2LMHeadModel(GPT2Config(vocab_size=11, initializer_range=1.0, **sizes)).eval()
    ids = torch.randint(11, (10, 6))
    labels = ids.masked_fill(torch.arange(6) >= torch.randint(2, 7, (10, 1)), -100)
    rows = [{"input_ids": x, "labels": y} for x, y in zip(ids, labels, strict=True)]
    arguments = TrainingArguments(
        tmp_path, per_device_eval_batch_size=4, batch_eval_metrics=streams, use_cpu=True
    )
    compute = ComputeMetrics(metrix.Perplexity(from_logits=True), shift=True)
    trainer = Trainer(model, arguments, compute_metrics=compute)
    for part in (slice(None), slice(5)):
        expected = math.exp(model(ids[part], labels=labels[part]).loss.item())
        assert trainer.evaluate(rows[part])["eval_perplexity"] == pytest.approx(expected, rel=1e-5)


def test_a_regression_target_of_minus_100_counts():
    prediction = EvalPrediction((np.zeros((2, 1)), "other outputs"), np.array([-100.0, 0.0]))
    assert ComputeMetrics("mae")(prediction) == {"mae": 50.0}


def test_a_failed_evaluation_leaves_no_rows_to_the_next():
    compute, ids = ComputeMetrics("accuracy"), np.arange(3)
    assert compute(EvalPrediction(np.eye(3), ids[::-1]), compute_result=False) == {}
    with pytest.raises(ValueError, match="label_names"):
        compute(EvalPrediction(np.eye(3), (ids, ids)), compute_result=False)
    assert compute(EvalPrediction(np.eye(3), ids)) == {"accuracy": 1.0}
    with pytest.raises(ValueError, match="shift=True needs"):
        ComputeMetrics("accuracy", shift=True)(EvalPrediction(np.eye(3), ids))
