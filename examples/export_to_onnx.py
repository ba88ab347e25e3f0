"""Exports a Hugging Face model as an ONNX file in float32, for any batch size and length.

    python examples/export_to_onnx.py HuggingFaceTB/SmolLM2-135M-Instruct smollm2/model.onnx
    python examples/export_to_onnx.py google/vit-base-patch16-224 vit/model.onnx

The model's settings are written beside the file, where metrix reads how to prepare its pictures
or its text. It needs the extras `hf` and `onnx`, and for pictures, `images`.
"""

import sys
from pathlib import Path

import numpy as np
import torch
import transformers


class FirstOutput(torch.nn.Module):
    """Takes the inputs in order, and gives the logits or the hidden states without a cache."""

    def __init__(self, model, names):
        super().__init__()
        self.model, self.names = model, names

    def forward(self, *inputs):
        named = dict(zip(self.names, inputs, strict=True))
        if "input_ids" in named:  # Without a mask, some models take a path that can't be exported.
            named.setdefault("attention_mask", torch.ones_like(named["input_ids"]))
        return self.model(**named)[0]


def export(model, example, path, output="logits"):
    """`example` is a batch by input name. The length of tokens may vary, but not of pictures."""
    model.config.use_cache = False
    tokens = {0: "batch", 1: "length"}
    axes = {name: {0: "batch"} if x.is_floating_point() else tokens for name, x in example.items()}
    torch.onnx.export(
        FirstOutput(model.float(), list(example)).eval(),
        tuple(example.values()),
        str(path),
        input_names=list(example),
        output_names=[output],
        dynamic_axes=axes,
        dynamo=False,  # This exporter names each layer after its module, which `ignore` can match.
    )


def main(name, path):
    folder, config = Path(path).parent, transformers.AutoConfig.from_pretrained(name)
    model = getattr(transformers, config.architectures[0]).from_pretrained(name)
    config.save_pretrained(folder)
    if model.main_input_name == "pixel_values":
        processor = transformers.AutoImageProcessor.from_pretrained(name, backend="pil")
        processor.save_pretrained(folder)
        example = dict(processor([np.zeros((256, 256, 3), np.uint8)] * 2, return_tensors="pt"))
    else:
        transformers.AutoTokenizer.from_pretrained(name).save_pretrained(folder)
        example = {"input_ids": torch.ones((2, 8), dtype=torch.int64)}
    export(model, example, path)


if __name__ == "__main__":
    main(*sys.argv[1:])
