"""Writes quantized copies of SmolLM2, and a text to judge them on: `python smollm2.py FOLDER`.

It needs llama.cpp's `llama-quantize` on the PATH, and gguf, torchao and metrix's `hf` extra.
docs/language-models.md has the command that compares the copies.
"""

import json
import subprocess
import sys
from pathlib import Path
from pydoc_data.topics import topics

import gguf
import transformers
from gguf import Keys

REPOSITORY = "HuggingFaceTB/SmolLM2-135M-Instruct"
NAME = f"hf://{REPOSITORY}"


def pages():
    """The start of each page of Python's manual that is long enough, without its line breaks."""
    texts = dict.fromkeys(" ".join(text.split()) for text in topics.values())
    return [text[:1000] for text in texts if len(text) > 2000]


def write_gguf(folder, formats):
    """Writes f32.gguf, and a file that llama.cpp makes of it for each format."""
    model = transformers.AutoModelForCausalLM.from_pretrained(REPOSITORY, dtype="float32")
    config, tokenizer = model.config, transformers.AutoTokenizer.from_pretrained(REPOSITORY)
    file = gguf.GGUFWriter(folder / "f32.gguf", "llama")
    settings = {
        Keys.LLM.BLOCK_COUNT: config.num_hidden_layers,
        Keys.LLM.CONTEXT_LENGTH: config.max_position_embeddings,
        Keys.LLM.EMBEDDING_LENGTH: config.hidden_size,
        Keys.LLM.FEED_FORWARD_LENGTH: config.intermediate_size,
        Keys.Attention.HEAD_COUNT: config.num_attention_heads,
        Keys.Attention.HEAD_COUNT_KV: config.num_key_value_heads,
        Keys.Attention.LAYERNORM_RMS_EPS: config.rms_norm_eps,
        Keys.Rope.FREQ_BASE: float(config.rope_parameters["rope_theta"]),
    }
    for key, value in settings.items():
        add = file.add_float32 if isinstance(value, float) else file.add_uint32
        add(key.format(arch="llama"), value)

    tokens, kinds = tokenizer.convert_ids_to_tokens(list(range(len(tokenizer)))), gguf.TokenType
    added, merges = tokenizer.added_tokens_decoder, json.loads(tokenizer.backend_tokenizer.to_str())
    file.add_tokenizer_model("gpt2")
    file.add_tokenizer_pre("smollm")
    file.add_token_list(tokens)
    file.add_token_types(
        [kinds.CONTROL if x in added else kinds.NORMAL for x in range(len(tokens))]
    )
    file.add_token_merges(list(map(" ".join, merges["model"]["merges"])))
    file.add_bos_token_id(tokenizer.bos_token_id)
    file.add_eos_token_id(tokenizer.eos_token_id)
    file.add_add_bos_token(False)

    names = gguf.TensorNameMap(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, weight in model.named_parameters():
        if name.endswith(("q_proj.weight", "k_proj.weight")):
            # In a head, transformers rotates feature i with i + half, and llama.cpp 2i with 2i + 1.
            halves = weight.unflatten(0, (-1, 2, config.head_dim // 2))
            weight = halves.transpose(1, 2).flatten(0, 2)
        file.add_tensor(names.get_name(name, [".weight"]), weight.detach().numpy())
    for step in (file.write_header_to_file, file.write_kv_data_to_file, file.write_tensors_to_file):
        step()
    file.close()
    for name in formats:
        command = ["llama-quantize", "f32.gguf", f"{name}.gguf", name]
        subprocess.run(command, cwd=folder, check=True, capture_output=True)


def write_torchao(folder):
    from torchao.quantization import Int8WeightOnlyConfig

    settings = transformers.TorchAoConfig(Int8WeightOnlyConfig(version=2))
    model = transformers.AutoModelForCausalLM.from_pretrained(
        REPOSITORY, quantization_config=settings
    )
    model.save_pretrained(folder / "torchao_int8")


if __name__ == "__main__":
    (output := Path(sys.argv[1])).mkdir(exist_ok=True)
    (output / "manual.jsonl").write_text("".join(json.dumps({"text": x}) + "\n" for x in pages()))
    write_gguf(output, ["Q8_0", "Q4_K_M", "Q4_0"])
    write_torchao(output)
