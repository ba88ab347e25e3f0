"""Calls that a user's type checker must accept. Only mypy reads this file."""

import metrix

metrix.Accuracy(1, "accuracy", ["out"], ["label"], from_logits=True)
metrix.TopKAccuracy(5, "top5")
metrix.CrossEntropy(1e-8, "loss")
metrix.Perplexity(0, 1, "perplexity")
metrix.F1("f1", None, None, "macro", num_classes=3, classes=[1, 2])
metrix.MAE("mae", num_outputs=2, ignore_label=-1)
metrix.R2(pooled=True)
metrix.AUROC(exact=True)
metrix.NDCG(k=10, empty="skip")
metrix.PrecisionAtK(k=5)
metrix.WER(normalize=str.lower)
metrix.BLEU()
metrix.ROUGE(variants=[1, "L"])
metrix.PSNR(data_range=1)
metrix.FrechetDistance(num_features=8)
metrix.DetectionAP(box_format="xyxy")
