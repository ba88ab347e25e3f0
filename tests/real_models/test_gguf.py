"""GGUF files against transformers and `llama-perplexity`. `make test-models` runs these."""

import re
import subprocess

import numpy as np
import pytest

import metrix
from examples import smollm2
from metrix._cli import main
from metrix._models import as_tokenizer

LENGTH, CHUNKS = 128, 8


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("smollm2")
    smollm2.write_gguf(folder, ["Q4_0"])
    (folder / "text.txt").write_text(" ".join(smollm2.pages()))
    return folder


def test_the_float_file_is_the_hugging_face_model(files):
    batches = metrix.text_batches(files / "text.txt", files / "f32.gguf", LENGTH)
    report = metrix.compare(smollm2.NAME, files / "f32.gguf", batches, max_examples=2)
    assert report.kl_divergence < 1e-4
    assert report.weight_bytes.candidate == (files / "f32.gguf").stat().st_size


def test_perplexity_and_divergence_are_those_of_llama_cpp(files):
    def printed(model, *flags):
        # Without -ub, a build with BLAS multiplies in float, where llama-cpp-python uses int8.
        common = f"--offline -c {LENGTH} -ub 16 --chunks {CHUNKS} --kl-divergence-base base.kld"
        command = ["llama-perplexity", "-m", model, *common.split(), *flags]
        run = subprocess.run(command, cwd=files, capture_output=True, text=True, check=True)
        return run.stdout + run.stderr

    text = printed("f32.gguf", "-f", "text.txt") + printed("Q4_0.gguf", "--kl-divergence")
    # The second run prints the baseline's perplexity too, but from its rounded file.
    names = "Final estimate: PPL", r"Mean PPL\(Q\)", r"Mean +KLD"
    wanted = [float(re.search(rf"{name} *[:=] *([\d.]+)", text)[1]) for name in names]

    ids = as_tokenizer(files / "f32.gguf").encode((files / "text.txt").read_text())
    ids = np.reshape(ids[: LENGTH * CHUNKS], (CHUNKS, 1, LENGTH))
    # That tool scores only the second half of each chunk.
    batches = [(x, np.where(np.arange(LENGTH) > LENGTH // 2, x, -100)) for x in ids]
    metrix.record(files / "f32.gguf", batches, files / "base.metrix", task="next_token")
    for baseline in "f32.gguf", "base.metrix":
        report = metrix.compare(files / baseline, files / "Q4_0.gguf", batches, task="next_token")
        perplexity = report.metrics["perplexity"]
        found = [perplexity.baseline, perplexity.candidate, report.kl_divergence]
        print(baseline, found, wanted)
        assert found[0] == pytest.approx(wanted[0], 1e-3)
        # Two builds of llama.cpp run the quantized file, each with its own kernels.
        assert found[1:] == pytest.approx(wanted[1:], 0.02)


@pytest.mark.parametrize("share", [0, 0.001, 0.5])
def test_a_file_that_was_cut_short_gets_one_line(files, share, capfd):
    content = (files / "Q4_0.gguf").read_bytes()
    (files / "cut.gguf").write_bytes(content[: int(len(content) * share)])
    assert main(["score", str(files / "cut.gguf"), "--data", str(files / "text.txt")]) == 2
    (line,) = capfd.readouterr().err.splitlines()
    assert "damaged, cut short" in line
