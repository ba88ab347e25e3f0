"""Quantizes a sentence encoder's ONNX file, and ranks the copies beside two made by other tools.

    python examples/minilm_onnx.py sentences.txt results/

It also finds the smallest copy whose cosine drops by at most 0.01.
Each line of the UTF-8 file is a sentence; of a line with tabs, the longest field is. No labels are
needed. It needs metrix's onnx extra, huggingface_hub and tokenizers, and downloads
Xenova/all-MiniLM-L6-v2 (115 MB), an export of sentence-transformers/all-MiniLM-L6-v2.
"""

import argparse
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

REPOSITORY, MAX_TOKENS = "Xenova/all-MiniLM-L6-v2", 128
RECIPES = {
    "metrix_int8.onnx": "--method dynamic --embeddings int8",
    "metrix_int8_weights.onnx": "",
    "metrix_int4_weights.onnx": "--weights uint4 --activations none --block-size 32",
}


def tokenize(path):
    """The model's three inputs, padded to the longest sentence."""
    lines = path.read_text(encoding="utf-8-sig").splitlines()
    sentences = [max(line.split("\t"), key=len) for line in lines if line.strip()]
    tokenizer = Tokenizer.from_file(hf_hub_download(REPOSITORY, "tokenizer.json"))
    tokenizer.enable_padding()
    tokenizer.enable_truncation(MAX_TOKENS)
    encodings = tokenizer.encode_batch(sentences)
    return {
        "input_ids": np.int64([each.ids for each in encodings]),
        "attention_mask": np.int64([each.attention_mask for each in encodings]),
        "token_type_ids": np.int64([each.type_ids for each in encodings]),
    }


def metrix(command, folder, **options):
    print(f"$ metrix {command}", flush=True)
    arguments = [sys.executable, "-m", "metrix", *command.split()]
    return subprocess.run(arguments, cwd=folder, **options).returncode


def main():
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # onnxruntime reads it on import.
    from onnxruntime.quantization import quantize_dynamic

    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("text", type=Path, help="a text file with a sentence on each line")
    parser.add_argument("folder", type=Path, help="where to write the models and the report")
    options = parser.parse_args()
    folder = options.folder

    folder.mkdir(parents=True, exist_ok=True)
    np.savez(folder / "tokens.npz", **tokenize(options.text))
    for name in ("model.onnx", "model_quantized.onnx"):
        shutil.copyfile(hf_hub_download(REPOSITORY, f"onnx/{name}"), folder / name)
    quantize_dynamic(folder / "model.onnx", folder / "quantize_dynamic.onnx")
    for name, flags in RECIPES.items():
        command = f"quantize model.onnx {flags} --output {name}"
        metrix(command, folder, check=True, stdout=subprocess.DEVNULL)

    budget = "--data tokens.npz --task embedding --max-drop 0.01"
    metrix(f"quantize model.onnx {budget} --output tuned.onnx", folder)

    candidates = " ".join([*RECIPES, "model_quantized.onnx", "quantize_dynamic.onnx"])
    sys.exit(metrix(f"compare model.onnx {candidates} {budget} --html report.html", folder))


if __name__ == "__main__":
    main()
