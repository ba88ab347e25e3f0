"""Hugging Face folders and ONNX exports of a tiny random model, judged on text."""

import json
import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
import transformers
from onnx import TensorProto, helper

import metrix
from metrix._cli import main
from metrix._models.hugging_face import HuggingFaceModel
from tests.models.onnx_graphs import Builder
from tests.scoring.test_text_batches import TEXT, pre_tokenizers, trained

pytestmark = pytest.mark.usefixtures("quick_compiles")

SIZE = 300


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    torch.manual_seed(0)
    sizes = {"n_embd": 16, "n_layer": 1, "n_head": 2, "n_positions": 64, "initializer_range": 0.4}
    model = transformers.GPT2LMHeadModel(
        transformers.GPT2Config(vocab_size=SIZE, bos_token_id=0, eos_token_id=0, **sizes)
    )
    for name, dtype, vocabulary in [
        ("float", "float32", 90),
        ("other", "float32", 40),
        ("half", "bfloat16", 90),
    ]:
        model.to(getattr(torch, dtype)).save_pretrained(folder / name)
        own = trained(pre_tokenizers.ByteLevel(), vocabulary)
        transformers.PreTrainedTokenizerFast(tokenizer_object=own).save_pretrained(folder / name)
    (folder / "text.txt").write_text(TEXT)
    return folder


@pytest.fixture
def run(folder, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(shutil.copytree(folder, tmp_path / "here"))

    def run(command, status=0):
        found = main(command.split())
        out, run.err = capsys.readouterr()
        assert found == status, run.err
        return json.loads(out) if "--json" in command else out or run.err

    return run


def test_folders_are_judged_one_at_a_time_by_the_size_of_their_files(run, monkeypatch):
    models, init, call = [], HuggingFaceModel.__init__, HuggingFaceModel.__call__

    def checked(self, inputs):
        assert [x for x in models if "_module" in vars(x) and x.title != self.title] == []
        return call(self, inputs)

    monkeypatch.setattr(HuggingFaceModel, "__init__", lambda *x: models.append(x[0]) or init(*x))
    monkeypatch.setattr(HuggingFaceModel, "__call__", checked)
    shutil.copytree("float", "same")
    flags = "--data text.txt --length 32 --json --markdown a.md --html a.html --size same=1.5kB"
    found = run(f"compare float half same {flags}")["candidates"]
    half, same = found["half"], found["same"]
    assert half["weight_bytes"]["candidate"] == Path("half/model.safetensors").stat().st_size
    assert "Loading widened it" in " ".join(half["notes"])
    assert same["weight_bytes"]["candidate"] == 1500
    assert abs(same["kl_divergence"]) < 1e-6 < half["kl_divergence"]
    assert "windows of 32 tokens" in Path("a.md").read_text()

    model, losses = transformers.AutoModelForCausalLM.from_pretrained("float"), []
    ids = transformers.AutoTokenizer.from_pretrained("float")(TEXT).input_ids[1:]
    for start in range(0, len(ids), 31):
        window = torch.tensor([[0, *ids[start : start + 31]]])
        losses += [model(window, labels=window).loss.item()] * (window.numel() - 1)
    assert half["metrics"]["perplexity"]["baseline"] == pytest.approx(np.exp(np.mean(losses)), 1e-5)


def test_a_record_stands_in_for_the_baseline_and_the_text(run):
    wanted = run("compare float half --data text.txt --length 32 --json")
    assert "Wrote" in run("record float --data text.txt --length 32")
    shutil.rmtree("float")
    Path("text.txt").unlink()
    found = run("compare float.metrix half --json")
    for name in ("metrics", "kl_divergence", "worst", "worst_tokens", "weight_bytes"):
        assert found[name] == wanted[name]
    assert "disagree" in run("compare float.metrix other", status=2)
    assert "without --data" in run("compare float.metrix half --length 8", status=2)


def test_mistakes_get_one_line(run):
    Path("short.txt").write_text("")
    Path("a.gguf").write_bytes(b"GGUF")
    shutil.copytree("float", "cut")
    Path("cut/model.safetensors").write_bytes(Path("float/model.safetensors").read_bytes()[:-9])
    shutil.copytree("float", "deeper")
    config = json.loads(Path("float/config.json").read_text())
    Path("deeper/config.json").write_text(json.dumps(config | {"n_layer": 2}))
    shutil.copytree("float", "code")
    own = {"model_type": "mine", "auto_map": {"AutoConfig": "mine.Config"}}
    Path("code/config.json").write_text(json.dumps(config | own))
    Path("code/mine.py").write_text("open('ran', 'w')")
    for command, message in {
        "compare float other --data text.txt": "tokenizers of float and other disagree",
        "score float --data short.txt": "no text has two tokens",
        "score float --data text.txt": "--length 64",
        "score float --data text.txt --batch-size 4": "can't be used with text",
        "score a.gguf --data text.txt": "gguf",
        "score . --data text.txt": "is no Hugging Face model",
        "score cut --data text.txt --length 8": "cut can't be loaded",
        "score deeper --data text.txt --length 8": "would be random",
        "score code --data text.txt": "without running its own code",
    }.items():
        lines = run(command, status=2).splitlines()
        assert lines[-1].startswith("metrix: error:"), command
        assert message in lines[-1]
    assert not Path("ran").exists()


def test_an_export_for_generating_gets_positions_and_an_empty_past(tmp_path, rng):
    tokens, places = rng.standard_normal((2, 20, 20), "f4")
    net = Builder(**{"past_key_values.0.key": ["N", 2, "past", 4]})
    names = "input_ids", "attention_mask", "position_ids"
    net.inputs += [helper.make_tensor_value_info(x, TensorProto.INT64, ["N", "T"]) for x in names]
    parts = [
        net.add("Gather", "a", tokens, "input_ids"),
        net.add("Gather", "b", places, "position_ids"),
    ]
    past = net.add("Cast", "c", net.add("Size", "s", "past_key_values.0.key"), to=TensorProto.FLOAT)
    onnx.save(net.model(net.add("Sum", "logits", *parts, past)), tmp_path / "lm.onnx")

    def plain(inputs):
        return tokens[inputs["input_ids"]] + places[: inputs["input_ids"].shape[1]]

    batches = metrix.text_batches(["abcdef", "gh"], lambda text: [ord(x) - 97 for x in text])
    assert metrix.compare(plain, tmp_path / "lm.onnx", batches).snr_db > 100
