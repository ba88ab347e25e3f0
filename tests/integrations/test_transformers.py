import math

import numpy as np
import pytest
import torch
import transformers
from transformers import EvalPrediction, Trainer, TrainingArguments

import metrix
from metrix.integrations.transformers import ComputeMetrics

pytestmark = pytest.mark.usefixtures("quick_compiles")


MODES = [{}, {"batch_eval_metrics": True}, {"eval_do_concat_batches": False}]
SIZES = {"vocab_size": 11, "hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
SIZES |= {"bos_token_id": 0, "eos_token_id": 0, "initializer_range": 1.0}


@pytest.fixture
def trainer(tmp_path):
    def make(model, compute, size=1, **mode):
        arguments = TrainingArguments(
            tmp_path, per_device_eval_batch_size=size, use_cpu=True, **mode
        )
        return Trainer(model, arguments, compute_metrics=compute)

    return make


@pytest.fixture
def tokens():
    torch.manual_seed(0)
    ids = torch.randint(11, (10, 6))
    labels = ids.masked_fill(torch.arange(6) >= torch.randint(2, 7, (10, 1)), -100)
    return ids, labels, [{"input_ids": x, "labels": y} for x, y in zip(ids, labels, strict=True)]


class Echo(torch.nn.Module):
    """Predicts its input, and fails on a NaN."""

    def forward(self, x, labels):
        if x.isnan().any():
            raise ArithmeticError
        return {"loss": x.sum(), "preds": x}


def mixtral():
    options = {"intermediate_size": 4, "num_key_value_heads": 1, "num_local_experts": 2}
    config = transformers.MixtralConfig(**SIZES, **options, output_router_logits=True)
    return transformers.MixtralForCausalLM(config).eval()


def gpt2(kind=transformers.GPT2LMHeadModel):
    return kind(transformers.GPT2Config(**SIZES, num_labels=11)).eval()


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("make", [gpt2, mixtral])
def test_a_causal_model_has_the_perplexity_of_its_logits(trainer, tokens, make, mode):
    (ids, labels, rows), model = tokens, make()
    compute = ComputeMetrics(metrix.Perplexity(from_logits=True), shift=True)
    evaluate = trainer(model, compute, 4, **mode).evaluate
    for part in (slice(None), slice(5)):
        logits = model(ids[part]).logits[:, :-1].mT
        expected = math.exp(torch.nn.functional.cross_entropy(logits, labels[part, 1:]).item())
        assert evaluate(rows[part])["eval_perplexity"] == pytest.approx(expected, rel=1e-5)


def test_an_encoder_decoder_takes_no_shift(trainer, tokens):
    ids, labels, rows = tokens
    sizes = {"vocab_size": 11, "d_model": 8, "d_ff": 4, "num_layers": 1, "num_heads": 1}
    config = transformers.T5Config(**sizes, decoder_start_token_id=0)
    model = transformers.T5ForConditionalGeneration(config).eval()
    metric, expected = metrix.Perplexity(from_logits=True), model(ids, labels=labels).loss.exp()
    found = trainer(model, ComputeMetrics(metric), 10).evaluate(rows)
    assert found["eval_perplexity"] == pytest.approx(expected.item(), rel=1e-4)
    with pytest.raises(ValueError, match="leave out shift="):
        trainer(model, ComputeMetrics(metric, shift=True), 10).evaluate(rows)


def test_shift_must_be_given_where_it_may_be_needed(trainer, tokens):
    (ids, labels, rows), tagger = tokens, gpt2(transformers.GPT2ForTokenClassification)
    for model, metric in [(gpt2(), "accuracy"), (tagger, metrix.Perplexity(from_logits=True))]:
        with pytest.raises(ValueError, match="shift=True for the former, or shift=False"):
            trainer(model, ComputeMetrics(metric), 10).evaluate(rows)
    hits = (tagger(ids).logits.argmax(-1) == labels)[labels != -100]
    found = trainer(tagger, ComputeMetrics("accuracy"), 10).evaluate(rows)
    assert found["eval_accuracy"] == pytest.approx(hits.float().mean().item())


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(("dtype", "width"), [(torch.float32, ()), (torch.bool, (2,))])
def test_the_padding_that_joins_batches_is_not_scored(trainer, mode, dtype, width):
    shapes = [(length, *width) for length in (2, 6)]
    rows = [{"x": torch.ones(shape), "labels": torch.zeros(shape, dtype=dtype)} for shape in shapes]
    assert trainer(Echo(), ComputeMetrics("mae"), **mode).evaluate(rows)["eval_mae"] == 1


def test_a_regression_target_of_minus_100_counts():
    prediction = EvalPrediction((np.zeros((2, 1)), "other outputs"), np.array([-100.0, 0.0]))
    assert ComputeMetrics("mae")(prediction) == {"mae": 50.0}
    prediction = EvalPrediction(np.zeros((1, 4)), np.array([[0.0, -100.0, 0.0, 0.0]]))
    assert ComputeMetrics("mae")(prediction) == {"mae": 25.0}


@pytest.mark.parametrize("labels", [[2.0, -100.0], [-100.0, 2.0]])
def test_minus_100_at_a_sequences_end_may_be_either(labels):
    prediction = EvalPrediction(np.array([[0.0, 0.0, -100.0]]), np.array([[*labels, -100.0]]))
    with pytest.raises(ValueError, match="padded_labels=True"):
        ComputeMetrics("mae")(prediction)
    assert ComputeMetrics("mae", padded_labels=False)(prediction) == {"mae": 51}
    assert ComputeMetrics("mae", padded_labels=True)(prediction) == {"mae": 2}
    assert ComputeMetrics(metrix.MAE(ignore_label=-100))(prediction) == {"mae": 2}


@pytest.mark.parametrize("keeps_loader", [False, True])
def test_a_model_that_fails_leaves_no_rows_to_the_next_evaluation(trainer, keeps_loader):
    rows = [{"x": torch.tensor(x), "labels": torch.tensor(0.0)} for x in (10.0, math.nan)]
    running = trainer(Echo(), ComputeMetrics("mae"), batch_eval_metrics=True)
    if keeps_loader:  # As with persistent workers.
        loader = running.get_eval_dataloader(rows)
        running.get_eval_dataloader = lambda _: loader
    with pytest.raises(ArithmeticError):
        running.evaluate(rows)
    rows[:] = [{"x": torch.tensor(x), "labels": torch.tensor(0.0)} for x in (2.0, 0.0)]
    assert running.evaluate(rows)["eval_mae"] == 1


def test_what_cannot_work_is_refused():
    with pytest.raises(ValueError, match="Trainer reports its own loss"):
        ComputeMetrics(["accuracy", "loss"])
    with pytest.raises(ValueError, match="preprocess_logits_for_metrics"):
        ComputeMetrics("mae")(EvalPrediction((np.ones(1), np.ones(3)), np.ones(2)))


def test_a_failed_evaluation_leaves_no_rows_to_the_next():
    compute, ids = ComputeMetrics("accuracy"), np.arange(3)
    assert compute(EvalPrediction(np.eye(3), ids[::-1]), compute_result=False) == {}
    with pytest.raises(ValueError, match="label_names"):
        compute(EvalPrediction(np.eye(3), (ids, ids)), compute_result=False)
    assert compute(EvalPrediction(np.eye(3), ids)) == {"accuracy": 1.0}
    with pytest.raises(ValueError, match="shift=True needs"):
        ComputeMetrics("accuracy", shift=True)(EvalPrediction(np.eye(3), ids))
