"""distilgpt2's perplexity over padded text, beside the loss that transformers itself reports.

    python examples/gpt2_perplexity.py book.txt

Each paragraph of the UTF-8 file is a sequence. It needs torch and transformers, and downloads the
model (350 MB) from the Hugging Face Hub.
"""

import argparse
import math
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import metrix

MODEL, BATCH_SIZE, MAX_TOKENS = "distilbert/distilgpt2", 8, 128


@torch.no_grad()
def perplexities(paragraphs):
    """metrix's perplexity, transformers', and the number of tokens predicted."""
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    tokenizer.pad_token = tokenizer.eos_token
    model = AutoModelForCausalLM.from_pretrained(MODEL).eval()

    metric = metrix.Perplexity(ignore_label=-100, from_logits=True)
    total_loss = total_tokens = 0
    for start in range(0, len(paragraphs), BATCH_SIZE):
        texts = [tokenizer.bos_token + text for text in paragraphs[start : start + BATCH_SIZE]]
        batch = tokenizer(
            texts, padding=True, truncation=True, max_length=MAX_TOKENS, return_tensors="pt"
        )
        labels = batch.input_ids.masked_fill(batch.attention_mask == 0, -100)
        output = model(**batch, labels=labels)

        metric.update(labels[:, 1:], output.logits[:, :-1])  # Each position predicts the next.

        # transformers gives each batch's mean, which must be weighted by its tokens to be pooled.
        tokens = int(batch.attention_mask[:, 1:].sum())
        total_loss, total_tokens = total_loss + output.loss.item() * tokens, total_tokens + tokens
    return metric.get()[1], math.exp(total_loss / total_tokens), total_tokens


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("text", type=Path, help="a text file, with blank lines between paragraphs")
    path = parser.parse_args().text
    parts = path.read_text(encoding="utf-8-sig").split("\n\n")
    paragraphs = [" ".join(part.split()) for part in parts if part.strip()]
    if not paragraphs:
        parser.error(f"{path} holds no text")
    ours, theirs, tokens = perplexities(paragraphs)
    print(f"{tokens:,} tokens: metrix {ours:.5f}, transformers {theirs:.5f}")
    if not math.isclose(ours, theirs, rel_tol=1e-4):  # transformers' own float32 error is 1e-5.
        raise SystemExit("the two perplexities differ")


if __name__ == "__main__":
    main()
