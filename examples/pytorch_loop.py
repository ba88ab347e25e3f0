"""PyTorch, with early stopping. Tensors go into the metrics as they are, gradients and all.

    python examples/pytorch_loop.py

It needs torch and scikit-learn, whose copy of the UCI handwritten digits it trains on.
"""

import logging

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import metrix
from metrix.callbacks import EarlyStopping, Speedometer, fit

BATCH_SIZE, TRAINING_ROWS = 32, 1200


def main():
    torch.manual_seed(0)
    pictures, labels = map(torch.tensor, load_digits(return_X_y=True))
    training, held_out = (
        DataLoader(TensorDataset(pictures[rows].float() / 16, labels[rows]), BATCH_SIZE)
        for rows in (slice(TRAINING_ROWS), slice(TRAINING_ROWS, None))
    )
    model = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10))
    optimizer = torch.optim.Adam(model.parameters(), 0.01)

    def step(batch):
        x, y = batch
        loss = nn.functional.cross_entropy(logits := model(x), y)
        if torch.is_grad_enabled():
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        return {"labels": y, "preds": logits, "worst_loss": loss}

    metrics = metrix.Collection(
        accuracy=metrix.Accuracy(),
        perplexity=metrix.Perplexity(from_logits=True),
        worst_loss=metrix.Max(),
    )
    callbacks = [Speedometer(BATCH_SIZE, frequent=15), EarlyStopping("perplexity", patience=2)]
    validation = {"eval_step": torch.no_grad(step), "eval_batches": held_out}
    return model, fit(step, training, metrics, epochs=10, callbacks=callbacks, **validation)


if __name__ == "__main__":
    logging.basicConfig(format="%(message)s")
    logging.getLogger("metrix").setLevel(logging.INFO)
    main()
