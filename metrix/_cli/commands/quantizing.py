"""The commands `calibrate` and `quantize`."""

import json
from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from metrix import quant
from metrix._cli.commands.checks import check_outputs, chosen_metrics, naming_files, open_batches
from metrix._cli.commands.judging import with_verdict
from metrix._cli.commands.models import Opened, open_model
from metrix._cli.data.layer_list import read_layer_list, split_layers
from metrix._cli.data.sources import refuse, refuse_data_flags
from metrix._cli.output import InputError, Outcome, as_json, note, prefixed
from metrix._cli.respelling import in_flags
from metrix._scoring import Report
from metrix._util import progress
from metrix._util.text import number, printable
from metrix.quant._backends import as_quantizable
from metrix.quant._kernels.formats import INT8
from metrix.quant._layers import Layer
from metrix.quant._matching import select
from metrix.quant._scheme import Scheme

_SCHEME_FLAGS = (
    "weights",
    "activations",
    "embeddings",
    "block_size",
    "symmetric",
    "smooth",
    "rounding",
)


def calibrate(args: Namespace) -> Outcome:
    opened, metrics = open_model(args.model, args.provider), chosen_metrics(args)
    output = args.output or _default_statistics(opened)
    batches = open_batches(args, [opened], outputs=[output])
    with naming_files(args):
        stats = quant.collect_statistics(opened.model, batches, metrics)
        scores = stats.metrics
        stats.save(output)
    lines = [f"FP32 {printable(name)}: {number(value)}" for name, value in scores.items()]
    lines.append(
        f"Wrote the statistics of {len(stats.layers)} layers on {stats.num_examples:,} examples "
        f"to {printable(output)}"
    )
    fields = {"metrics": scores, "num_examples": stats.num_examples, "layers": stats.layers}
    return Outcome("\n".join(lines), as_json("calibrate", fields, output=str(output)))


def quantize(args: Namespace) -> Outcome:
    opened = open_model(args.model, args.provider)
    options, in_float = _options(args, opened), as_quantizable(opened.model)
    suffix = ".onnx" if opened.is_onnx else ".json"
    label = (args.weights or "int8") if args.max_drop is None else "tuned"
    output = args.output or opened.beside(f"_{label}{suffix}")
    if output.suffix.lower() != suffix:
        kind = "an ONNX model" if opened.is_onnx else "a callable's plan"
        raise InputError(f"--output {output}: the name of {kind} must end in {suffix}")
    source, outputs = _statistics_file(args, opened), [output, args.html, args.markdown]
    check_outputs(outputs, [*opened.files, source, *args.ignore_file])
    stats = None if source is None else quant.Statistics.load(source)
    batches = None if args.data is None else open_batches(args, [opened], outputs=outputs)
    metrics, ignore = chosen_metrics(args), []
    if args.ignore or args.ignore_file:  # These are checked before the long calibration.
        inputs = batches.first_inputs() if batches else stats and stats._found.model.inputs
        ignore = _ignored(args, in_float.with_scheme(Scheme(embeddings=INT8)).layers(inputs))

    report = None
    with naming_files(args, source):
        if args.max_drop is None:
            if batches is not None:
                progress.step("calibrating")
                stats = quant.collect_statistics(in_float, batches, task=args.task)
            result = quant.quantize_model(in_float, stats, ignore=ignore, **options)
        else:
            options |= {"max_drop": args.max_drop, "metric": args.judge_by, "by": args.by or "size"}
            try:
                result, report = quant.tune(
                    in_float, stats, batches, metrics, ignore=ignore, task=args.task, **options
                )
            except quant.BudgetError as miss:
                note(f"wrote no model: {in_flags(miss)}")
                return _outcome(args, miss.model, miss.report, None)
    (result if opened.is_onnx else result.plan).save(output)

    return _outcome(args, result, report, output)


def _outcome(
    args: Namespace, model: quant.QuantizedModel, report: Report | None, output: Path | None
) -> Outcome:
    """Without an `output`, the model is the nearest miss of a budget."""
    fields: dict[str, object] = {"method": model.plan.method, "precisions": model.precisions}
    fields |= {"output": output and str(output)}
    last = f"Wrote {printable(output)}, with {model.plan._recipe.summary}"
    last = last if output else "This nearest miss was not written"
    if report is None:
        return Outcome(f"{model}\n\n{last}", as_json("quantize", fields, report=None))
    judged = with_verdict(report, args, str(report), report.verdict(args.max_drop, args.judge_by))
    both = as_json("quantize", fields, report=json.loads(judged.json))
    return judged._replace(text=f"{model}\n\n{judged.text}\n\n{last}", json=both)


def _default_statistics(opened: Opened) -> Path:
    return opened.beside("_statistics.json")


def _options(args: Namespace, opened: Opened) -> dict[str, Any]:
    """The arguments of `quantize_model` and `tune` that the flags give."""
    if args.activations == "none":
        refuse(args, ["method", "symmetric"], "with --activations none, which needs no ranges")
    given = {name: value for name in _SCHEME_FLAGS if (value := getattr(args, name)) is not None}
    if not opened.is_onnx and args.max_drop is not None:
        given.setdefault("rounding", "nearest")
    if not opened.is_onnx and args.rounding == "gptq":
        raise InputError(
            "--rounding gptq: a callable's plan can't hold weights that were rounded so; quantize "
            "it from Python, and keep it with save_weights"
        )
    options = {name: None if value == "none" else value for name, value in given.items()}
    Scheme.of(**options)  # A fault in these must not wait for the calibration.
    return options | {"method": args.method}


def _statistics_file(args: Namespace, opened: Opened) -> Path | None:
    """Where `quantize` reads statistics; None if it collects them from the data, or needs none."""
    default, tunes = _default_statistics(opened), args.max_drop is not None
    if tunes:
        if args.data is None:
            raise InputError("--max-drop tunes on examples; name them with --data")
    else:
        refuse(args, ["by"], "without --max-drop")
        refuse(
            args,
            ["html", "markdown", "metrics", "cluster_key"],
            "without --max-drop; compare reports on any two models",
        )
        if args.data is None:
            refuse_data_flags(args)
        else:
            refuse(args, ["statistics"], "with --data, unless --max-drop tunes on that data")
    if args.statistics is not None:
        return Path(args.statistics)
    has_no_ranges = args.method == "dynamic" or args.activations == "none"
    if opened.is_onnx and has_no_ranges and args.smooth in (None, "none"):
        return None
    if default.exists() and (tunes or args.data is None):
        note(f"using the statistics in {default}")
        return default
    # A callable's layers are found by running it, so it needs examples or statistics in any case.
    if args.data is None and (args.method not in (None, "dynamic") or not opened.is_onnx):
        raise InputError(
            f"there is no {default}; run metrix calibrate first, or give --statistics or --data"
        )
    return None


def _ignored(args: Namespace, layers: Sequence[Layer]) -> list[str]:
    names = {layer.name for layer in layers}
    found = [("--ignore", item) for text in args.ignore for item in split_layers(text, names)]
    for path in args.ignore_file:
        if not (items := read_layer_list(path, names)):
            note(f"{path}: names no layer")
        found += [(f"{path}, line {line}", item) for line, item in items]
    for where, pattern in found:
        try:
            select(layers, [pattern])
        except ValueError as error:
            raise prefixed(where, error) from None
    return [pattern for _, pattern in found]
