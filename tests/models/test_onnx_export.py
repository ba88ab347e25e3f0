"""The recipe that exports a Hugging Face model."""

import runpy
from pathlib import Path

import pytest
from numpy.testing import assert_allclose
from PIL import Image

from metrix import quant
from metrix._cli.data.preprocessor import Preprocessor, config_beside
from metrix._models import as_model
from tests.models.onnx_graphs import decibels

torch, transformers = map(pytest.importorskip, ("torch", "transformers"))

SCRIPT = Path(__file__).parents[2] / "examples" / "export_to_onnx.py"
SIZES = {"vocab_size": 50, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1}


@pytest.mark.filterwarnings("ignore")  # PyTorch warns of each branch that it traces.
@pytest.mark.parametrize("kind", ["llama", "bert"])
def test_an_export_takes_other_shapes_and_can_be_quantized(tmp_path, kind):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(
        kind, num_attention_heads=2, tie_word_embeddings=True, **SIZES
    )
    batch = {"input_ids": torch.randint(50, (3, 11))}
    if kind == "llama":
        model = transformers.AutoModelForCausalLM.from_config(config)
    else:
        model = transformers.AutoModelForSequenceClassification.from_config(config)
        batch["attention_mask"] = (torch.arange(11) < torch.tensor([[11], [9], [4]])).long()
    example = {name: x[:2, :5] for name, x in batch.items()}
    runpy.run_path(SCRIPT)["export"](model, example, path := tmp_path / "model.onnx")

    expected = model.eval()(**batch).logits.detach().numpy()
    assert_allclose(as_model(path)(batch), expected, atol=1e-5)
    int8 = quant.quantize_model(path, weights="int8", activations=None)
    assert not int8.float_layers
    assert decibels(expected, int8(batch)) > 30


@pytest.mark.filterwarnings("ignore")
def test_the_export_of_a_picture_model_has_its_preprocessing_beside_it(tmp_path):
    sizes = SIZES | {"num_attention_heads": 2, "image_size": 16, "patch_size": 8}
    model = transformers.ViTForImageClassification(transformers.ViTConfig(**sizes)).eval()
    model.save_pretrained(tmp_path)
    transformers.ViTImageProcessorPil(size=16, image_mean=0.2).save_pretrained(tmp_path)
    runpy.run_path(SCRIPT)["main"](tmp_path, path := tmp_path / "export" / "model.onnx")

    Image.new("RGB", (30, 20), "white").save(tmp_path / "white.png")
    pixels = Preprocessor(config_beside(path), "nchw")(tmp_path / "white.png")
    expected = model(torch.full((1, 3, 16, 16), (1 - 0.2) / 0.5)).logits.detach().numpy()
    assert_allclose(as_model(path)(pixels[None]), expected, atol=1e-5)
