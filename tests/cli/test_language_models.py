"""Hugging Face folders and ONNX exports of a tiny random model, judged on text."""

import json
import shutil
import signal
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
import transformers
from onnx import TensorProto, helper

import metrix
from metrix._cli import main
from metrix._models import as_tokenizer
from metrix._models.gguf import parts_of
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
        "compare float half --data text.txt --max-examples 1 --max-drop 1": "too short for a",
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


def test_a_start_token_in_one_runtime_only_is_no_disagreement(run):
    shutil.copytree("float", "bare")
    settings = json.loads(Path("float/tokenizer.json").read_text())
    Path("bare/tokenizer.json").write_text(json.dumps(settings | {"post_processor": None}))
    assert as_tokenizer("bare").start != as_tokenizer("float").start
    assert run("compare float bare --data text.txt --length 32 --json")["agreement"] == 1


def test_a_metric_that_no_record_serves_runs_on_the_baseline_itself(run):
    metrics = "--metrics brier:from_logits=true"
    found = run(f"compare float half --data text.txt --length 32 --json {metrics}")
    assert (len(found["metrics"]), found["estimates"]) == (1, [])


def test_only_the_weights_that_are_loaded_count_and_no_setting_is_overwritten(run):
    model = transformers.AutoModelForCausalLM.from_pretrained("float")
    model.save_pretrained("parts", max_shard_size="10kB")
    size = sum(each.stat().st_size for each in Path("parts").glob("*.safetensors"))
    shutil.copy("float/model.safetensors", "parts/consolidated.safetensors")
    assert HuggingFaceModel(Path("parts"), "parts").weight_bytes() == size
    assert parts_of("a-00001-of-00002.gguf") == ["a-00001-of-00002.gguf", "a-00002-of-00002.gguf"]
    assert "is an input" in run("compare float half --data text.txt --html half/config.json", 2)


def test_a_record_is_named_after_the_whole_name_on_the_hub(run, monkeypatch):
    monkeypatch.setattr("metrix._models.hugging_face.downloaded", lambda _: Path("float"))
    run("record hf://owner/Model-3.2-1B --data text.txt --length 32")
    assert "only as compare's first" in run("score Model-3.2-1B.metrix --data text.txt", 2)
    assert Path("Model-3.2-1B.metrix").is_file()


def test_a_terminated_command_removes_its_temporary_record(run, monkeypatch):
    Path("scratch").mkdir()
    monkeypatch.setattr("tempfile.tempdir", "scratch")
    monkeypatch.setattr(HuggingFaceModel, "close", lambda _: signal.raise_signal(signal.SIGTERM))
    run("compare float half --data text.txt --length 32", status=130)
    assert list(Path("scratch").glob("metrix-*")) == []


def test_files_that_metrix_quantized_are_judged_against_a_record(run, rng):
    net = Builder(x=["N", 4])
    weight = rng.standard_normal((4, 3), "f4")
    onnx.save(net.model(net.add("MatMul", "logits", "x", weight)), "net.onnx")
    np.savez("val.npz", x=rng.standard_normal((8, 4), "f4"), y=rng.integers(3, size=8))
    run("quantize net.onnx --data val.npz --method minmax --output a.onnx")
    shutil.copy("a.onnx", "b.onnx")
    several = run("compare net.onnx a.onnx b.onnx --data val.npz --json")["candidates"]
    run("record net.onnx --data val.npz")
    assert (
        run("compare net.metrix a.onnx --data val.npz --json")["snr_db"]
        == several["b.onnx"]["snr_db"]
    )
    assert "give the same --data" in run("compare net.metrix a.onnx", status=2)
