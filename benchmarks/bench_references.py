"""Holds metrix against each field's reference on the outputs of real models, which it downloads.

There are no labelled data sets here, so the labels are model-labelled or follow from the text. That
says nothing of the models, but gives the metrics real scores, boxes and sentences to agree on.
"""

import pydoc_data.topics
import re

import jiwer
import numpy as np
import pytrec_eval
import sacrebleu
import safetensors.torch
import skimage.data
import skimage.metrics
import torch
import transformers
from huggingface_hub import hf_hub_download
from rouge_score import rouge_scorer
from scipy import ndimage

import metrix
from benchmarks.harness import print_table
from tests.metrics.coco import as_coco, twelve_figures

PHOTOS = "astronaut", "chelsea", "coffee", "rocket"


def manual_sentences():
    """Plain sentences of Python's manual, by the topic that they are from."""
    texts = {name: " ".join(text.split()) for name, text in pydoc_data.topics.topics.items()}
    found = {name: re.findall(r"(?<=\. )[A-Z][a-z ,]{50,110}\.", x) for name, x in texts.items()}
    return {name: sentences[:4] for name, sentences in found.items() if len(sentences) >= 4}


def rankings():
    """A cross-encoder looks for the other sentences of a sentence's topic."""
    name, topics = "cross-encoder/ms-marco-MiniLM-L6-v2", list(manual_sentences().values())[:16]
    tokenize = transformers.AutoTokenizer.from_pretrained(name)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(name)
    items = [sentence for topic in topics for sentence in topic[1:]]
    pairs = (
        tokenize([t[0]] * len(items), items, padding=True, return_tensors="pt") for t in topics
    )
    scores = np.stack([model(**each).logits[:, 0] for each in pairs])
    relevance = np.kron(np.eye(len(topics), dtype=int), [3, 2, 1])

    ours = {"ndcg_cut_10": "ndcg_10", "recip_rank": "mrr", "recall_10": "recall_at_10"}
    ours |= {"map": "mean_average_precision", "P_5": "precision_at_5", "success_1": "hit_rate_1"}
    qrels, run = (
        {str(q): {str(999 - i): x for i, x in enumerate(row)} for q, row in enumerate(table)}
        for table in (relevance.tolist(), scores.tolist())
    )
    each = pytrec_eval.RelevanceEvaluator(qrels, set(ours)).evaluate(run).values()
    for theirs, metric in ours.items():
        wanted = np.mean([query[theirs] for query in each])
        yield metric, metrix.evaluate(metric, relevance, scores), wanted


def translations():
    """T5's German is scored against Flan-T5's."""
    english = [sentence for topic in manual_sentences().values() for sentence in topic][:32]

    def german(name):
        tokenize = transformers.AutoTokenizer.from_pretrained(name)
        prompts = [f"translate English to German: {sentence}" for sentence in english]
        model = transformers.AutoModelForSeq2SeqLM.from_pretrained(name)
        ids = model.generate(**tokenize(prompts, padding=True, return_tensors="pt"), max_length=48)
        return tokenize.batch_decode(ids, skip_special_tokens=True)

    pair = references, hypotheses = german("google/flan-t5-small"), german("google-t5/t5-small")
    yield "wer", metrix.evaluate("wer", *pair), jiwer.wer(*pair)
    yield "cer", metrix.evaluate("cer", *pair), jiwer.cer(*pair)
    for name, theirs in {"bleu": sacrebleu.BLEU(), "chrf": sacrebleu.CHRF()}.items():
        wanted = theirs.corpus_score(hypotheses, [references]).score / 100
        yield name, metrix.evaluate(name, *pair), wanted
    # rouge-score cuts words at umlauts, so both are given text without any.
    pair = [[x.encode("ascii", "ignore").decode() for x in side] for side in pair]
    each = list(map(rouge_scorer.RougeScorer(["rouge2", "rougeL"]).score, *pair))
    for name in ("2", "L"):
        wanted = np.mean([row[f"rouge{name}"].fmeasure for row in each])
        yield f"rouge/{name}", metrix.evaluate("rouge", *pair, variants=name), wanted


def detr():
    """DETR on transformers' own ResNet, so that it needs neither timm nor torchvision."""
    name, parts = "facebook/detr-resnet-50", {"conv": "convolution", "bn": "normalization"}
    config = transformers.AutoConfig.from_pretrained(name)
    config.backbone_config = transformers.ResNetConfig(out_indices=[1, 2, 3, 4])

    def renamed(key):
        key = key.replace("downsample.0", "shortcut.convolution")
        key = key.replace("downsample.1", "shortcut.normalization")
        key = re.sub(r"model\.(conv|bn)1", lambda m: f"model.embedder.embedder.{parts[m[1]]}", key)
        key = re.sub(r"(conv|bn)(\d)", lambda m: f"layer.{int(m[2]) - 1}.{parts[m[1]]}", key)
        return re.sub(r"layer(\d)\.", lambda m: f"encoder.stages.{int(m[1]) - 1}.layers.", key)

    weights = safetensors.torch.load_file(hf_hub_download(name, "model.safetensors"))
    weights = {renamed(key): value for key, value in weights.items()}
    model, info = transformers.DetrForObjectDetection.from_pretrained(
        None, config=config, state_dict=weights, output_loading_info=True
    )
    assert not info["missing_keys"], info
    return model


def pictures():
    """DETR's boxes on blurred photos are scored against its confident ones on the sharp photos."""
    sharp = np.stack([getattr(skimage.data, name)()[:288, -448:] for name in PHOTOS])
    blurred = ndimage.gaussian_filter(sharp, (0, 2, 2, 0))
    window = {"gaussian_weights": True, "use_sample_covariance": False, "channel_axis": -1}
    each = zip(sharp, blurred, strict=True)
    wanted = np.mean([skimage.metrics.structural_similarity(*x, **window) for x in each])
    yield "ssim", metrix.evaluate("ssim", sharp, blurred, data_range=255), wanted

    model = detr()

    def detect(photos):
        pixels = (photos / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
        outputs = model(torch.from_numpy(pixels).float().permute(0, 3, 1, 2))
        scores, labels = outputs.logits.softmax(-1)[..., :-1].max(-1)
        boxes = outputs.pred_boxes * torch.tensor([448, 288, 448, 288])
        boxes[..., :2] -= boxes[..., 2:] / 2
        each = zip(boxes.numpy(), scores.numpy(), labels.numpy(), strict=True)
        return [dict(zip(("boxes", "scores", "labels"), x, strict=True)) for x in each]

    found = detect(blurred)
    truth = [{key: x[d["scores"] > 0.2] for key, x in d.items()} for d in detect(sharp)]
    truth = [d | {"area": d["boxes"][:, 2:].prod(1), "iscrowd": 0 * d["labels"]} for d in truth]
    figures = metrix.evaluate("coco", truth, found, box_format="xywh")
    yield from zip(figures, figures.values(), twelve_figures(*as_coco(truth, found)), strict=True)


def main():
    with torch.inference_mode():
        rows = [*rankings(), *translations(), *pictures()]
    header = ["metric", "metrix", "reference", "difference"]
    cells = [[name, f"{a:.6f}", f"{b:.6f}", f"{abs(a - b):.0e}"] for name, a, b in rows]
    print_table("On real outputs", header, cells)
    np.testing.assert_allclose(*np.array([row[1:] for row in rows]).T, rtol=1e-6)


if __name__ == "__main__":
    main()
