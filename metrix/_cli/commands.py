"""The commands. Each checks its flags and files before it does any long work."""

import contextlib
import dataclasses
import json
import os
from argparse import Namespace
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

import metrix
from metrix import quant
from metrix._cli import values
from metrix._cli.batches import Batches
from metrix._cli.data import open_data, refuse, refuse_data_flags
from metrix._cli.layer_list import read_layer_list, split_layers
from metrix._cli.messages import InputError, in_flags, note, prefixed
from metrix._cli.models import Opened, open_model
from metrix._models import Layer, as_model
from metrix._scoring.fidelity import FIGURES
from metrix._scoring.outputs import main_output
from metrix._scoring.report import jsonable
from metrix._scoring.scorer import names_of
from metrix._scoring.tasks import task_batches
from metrix._util.text import number, printable
from metrix.quant._matching import OtherModelError, select

_STATUS = {"pass": 0, "inconclusive": 3, "fail": 1}


class Outcome(NamedTuple):
    """What a command prints, as text and as JSON, and its exit status."""

    text: str
    json: str
    status: int = 0


def score(args: Namespace) -> Outcome:
    opened, metrics = open_model(args.model, args.provider), _metrics(args)
    batches = _batches(args, [opened], needs_labels=not args.random_input)
    with _naming_files(args):
        result = metrix.score(opened.model, batches, metrics, task=args.task)
    result = dataclasses.replace(result, notes=tuple(map(in_flags, result.notes)))
    return Outcome(str(result), _json("score", vars(result)))


def calibrate(args: Namespace) -> Outcome:
    opened, metrics = open_model(args.model, args.provider), _metrics(args)
    output = args.output or _default_statistics(opened)
    batches = _batches(args, [opened], outputs=[output])
    with _naming_files(args):
        stats = quant.collect_statistics(opened.model, batches, metrics)
        scores = stats.metrics
        stats.save(output)
    # The file holds no examples, so only now can `quantize_model` warn of layers that int8 ruins.
    with contextlib.suppress(ValueError):  # Any other fault is for `metrix quantize` to report.
        quant.quantize_model(opened.model, stats)
    lines = [f"FP32 {printable(name)}: {number(value)}" for name, value in scores.items()]
    lines.append(
        f"Wrote the statistics of {len(stats.layers)} layers on {stats.num_examples:,} examples "
        f"to {printable(output)}"
    )
    fields = {"metrics": scores, "num_examples": stats.num_examples, "layers": stats.layers}
    return Outcome("\n".join(lines), _json("calibrate", fields, output=str(output)))


def quantize(args: Namespace) -> Outcome:
    opened, metrics = open_model(args.model, args.provider), _metrics(args)
    suffix = ".onnx" if opened.is_onnx else ".json"
    output = args.output or opened.beside(f"_int8{suffix}")
    if output.suffix.lower() != suffix:
        kind = "an ONNX model" if opened.is_onnx else "a callable's plan"
        raise InputError(f"--output {output}: the name of {kind} must end in {suffix}")
    source, outputs = _statistics_file(args, opened), [output, args.html]
    inputs = [source, *args.ignore_file]
    _check_outputs(outputs, [*opened.files, *inputs])
    stats = None if source is None else quant.Statistics.load(source)
    batches: Iterable[metrix.Batch] = ()
    if args.data is not None:
        batches = _batches(args, [opened], outputs=outputs)
    ignore = []
    if args.ignore or args.ignore_file:  # These are checked before the long calibration.
        layers = stats._layers if stats else opened.model.layers(next(iter(batches)).inputs)
        ignore = _ignored(args, layers)

    report = None
    with _naming_files(args, source):
        if stats is None:
            stats = quant.collect_statistics(opened.model, task_batches(batches, args.task))
        if args.max_drop is None:
            method = args.method or "percentile"
            int8 = quant.quantize_model(opened.model, stats, method=method, ignore=ignore)
        else:
            int8, report = quant.tune(
                opened.model,
                stats,
                batches,
                metrics,
                max_drop=args.max_drop,
                metric=args.judge_by,
                ignore=ignore,
                task=args.task,
            )
    (int8 if opened.is_onnx else int8.plan).save(output)

    fields = {"method": int8.plan.method, "precisions": int8.precisions, "output": str(output)}
    count = list(int8.precisions.values()).count("int8")
    written = f"Wrote {printable(output)}, with {count} of {len(int8.precisions)} layers in int8"
    if report is None:
        return Outcome(f"{int8}\n\n{written}", _json("quantize", fields, report=None))
    judged = _judged(report, args, str(report))
    text = f"{int8}\n\n{judged.text}\n\n{written}"
    return Outcome(text, _json("quantize", fields, report=json.loads(judged.json)), judged.status)


def compare(args: Namespace) -> Outcome:
    baseline, metrics = open_model(args.baseline), _metrics(args)
    if repeated := [text for text in args.candidate if args.candidate.count(text) > 1]:
        raise InputError(f"{repeated[0]} is given twice as a candidate")
    names = _short_names(args.candidate)
    candidates = {names[text]: _open_candidate(text, baseline, args) for text in args.candidate}
    batches = _batches(args, [baseline, *candidates.values()], outputs=[args.html])
    with _naming_files(args):
        found = metrix.compare(
            baseline.model,
            {name: each.model for name, each in candidates.items()},
            batches,
            metrics,
            from_logits=False if args.probabilities else None,
            provider=args.provider,
            task=args.task,
        )
    reports = {
        name: dataclasses.replace(report, notes=tuple(map(in_flags, report.notes)))
        for name, report in found.items()
    }
    if len(reports) > 1:
        table = metrix.Comparison(reports)
        return _judged(table, args, str(table._ranking(args.max_drop, args.judge_by)))
    (report,) = reports.values()
    if args.max_drop is None:
        return _judged(report, args, str(report))
    verdict = report.verdict(args.max_drop, args.judge_by)
    return _judged(report, args, f"{report}\n\n{verdict}: {printable(verdict.reason)}")


def _open_candidate(text: str, baseline: Opened, args: Namespace) -> Opened:
    if not text.lower().endswith(".json"):
        return open_model(text)
    with _naming_files(args, plan := values.path(text)):
        return Opened(as_model(quant.quantize_model(baseline.model, plan=plan)), [plan], plan)


def _short_names(paths: Sequence[str]) -> dict[str, str]:
    """Each file's name without its folders, unless another file has that name too."""
    names = [Path(text).name for text in paths]
    return {text: x if names.count(x) == 1 else text for text, x in zip(paths, names, strict=True)}


def _judged(result: metrix.Report | metrix.Comparison, args: Namespace, text: str) -> Outcome:
    """Write the page, and give the status of the best verdict."""
    max_drop, metric = args.max_drop, args.judge_by
    if args.html is not None:
        result.to_html(args.html, max_drop=max_drop, metric=metric)
        note(f"wrote {args.html}")
    reports = [result] if isinstance(result, metrix.Report) else result.values()
    verdicts = [] if max_drop is None else [each.verdict(max_drop, metric) for each in reports]
    status = next((status for outcome, status in _STATUS.items() if outcome in verdicts), 0)
    return Outcome(text, result.to_json(max_drop=max_drop, metric=metric), status)


def _metrics(args: Namespace) -> list[metrix.EvalMetric] | None:
    metrics = values.metrics(args.metrics)
    if getattr(args, "max_drop", None) is None:
        refuse(args, ["judge_by"], "without --max-drop")
    elif args.judge_by is None:
        if metrics and metrics[0].higher_is_better is None:
            raise InputError(
                f"--max-drop judges the first metric, but {metrics[0].name} has no better direction"
            )
    else:
        defaults = ["perplexity"] if args.task == "next_token" else ["accuracy", "top_k_accuracy_5"]
        names = [name for each in metrics for name in names_of(each)] if metrics else defaults
        if args.judge_by not in (choices := [*names, *FIGURES]):
            raise InputError(f"--judge-by {args.judge_by}: choose from {', '.join(choices)}")
    return metrics


def _batches(
    args: Namespace,
    models: Sequence[Opened],
    *,
    outputs: Sequence[Path | None] = (),
    needs_labels: bool = False,
) -> Batches:
    batches = open_data(args, next((each.inputs for each in models if each.inputs), ()))
    examples = batches.examples
    files = [file for each in models for file in each.files]
    _check_outputs(outputs, [*files, args.data, args.labels, args.class_names, *examples.files])
    needs_labels |= any(x is not None for x in (args.metrics, args.class_names, args.label_offset))
    if judges := getattr(args, "max_drop", None) is not None:
        default = "cosine" if args.task == "embedding" else None
        needs_labels |= (args.judge_by or default) not in FIGURES
    if needs_labels and examples.labels is None and args.task != "next_token":
        instead = f". Without labels, --judge-by takes {', '.join(FIGURES)}" if judges else ""
        raise InputError(
            f"{args.data}: has no labels; give them with --labels, as an array named by "
            f"--label-key (default: y), or as a sub-folder for each class{instead}"
        )
    if examples.named_classes is not None:
        # If a class were missing from the names, each one after it would get the wrong id.
        shape = np.shape(main_output(models[0].model(batches.first_inputs())))
        named, offset = examples.named_classes, args.label_offset or 0
        if len(shape) == 2 and (classes := max(shape[1], 2)) != named + offset:
            source = args.class_names or args.labels or args.data
            added = f" and --label-offset adds {offset}" if offset else ""
            fault = (
                f"{source}: names {named} classes{added}, but the model has {classes}; "
                "list all of the model's classes in --class-names"
            )
            if abs(classes - named) == 1:
                fault += f", or if only class 0 differs, give --label-offset {classes - named}"
            if needs_labels:
                raise InputError(fault)
            note(f"{fault}. Going on without labels")
            batches.examples = dataclasses.replace(examples, labels=None)
    return batches


def _check_outputs(outputs: Iterable[Path | None], inputs: Iterable[Path | None]) -> None:
    """Refuse an output that can't be written, or that is an input under any name."""
    targets = [path for path in outputs if path is not None]
    if len({path.resolve() for path in targets}) < len(targets):
        raise InputError(f"{targets[0]} is named for two outputs")
    for path in targets:
        folder = path.resolve().parent
        if not folder.is_dir():
            raise InputError(f"cannot write {path}: there is no folder {folder}")
        if path.exists() and not path.is_file():
            raise InputError(f"cannot write {path}: it is a folder or a device; name a file")
        if not os.access(folder, os.W_OK):
            raise InputError(f"cannot write {path}: {folder} is read-only; choose another place")
    if existing := [path for path in targets if path.exists()]:
        for source in (path for path in inputs if path is not None and path.exists()):
            if any(map(source.samefile, existing)):
                raise InputError(f"{source} is an input, and won't be overwritten")


def _default_statistics(opened: Opened) -> Path:
    return opened.beside("_statistics.json")


def _statistics_file(args: Namespace, opened: Opened) -> Path | None:
    """Where `quantize` reads statistics; None if it collects them from the data."""
    default, tunes = _default_statistics(opened), args.max_drop is not None
    if tunes:
        refuse(args, ["method"], "with --max-drop, which picks the method")
        if args.data is None:
            raise InputError("--max-drop tunes on examples; name them with --data")
    else:
        refuse(args, ["html", "metrics"], "without --max-drop; compare reports on any two models")
        if args.data is None:
            refuse_data_flags(args)
        else:
            refuse(args, ["statistics"], "with --data, unless --max-drop tunes on that data")
    if args.statistics is not None:
        return Path(args.statistics)
    if default.exists() and (tunes or args.data is None):
        note(f"using the statistics in {default}")
        return default
    if args.data is None:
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
            select(layers, pattern)
        except ValueError as error:
            raise prefixed(where, error) from None
    return [pattern for _, pattern in found]


@contextlib.contextmanager
def _naming_files(args: Namespace, calibration: Path | None = None) -> Iterator[None]:
    """Start an error about labels, or about statistics or a plan, with the file that holds them."""
    try:
        yield
    except metrix.InvalidInputError as error:
        raise prefixed(args.labels or args.data, error) from error
    except OtherModelError as error:
        raise prefixed(calibration or args.data, error) from error


def _json(command: str, fields: Mapping[str, object], **more: object) -> str:
    content = {"format": f"metrix.{command}", "version": 1, **fields, **more}
    return json.dumps(jsonable(content), indent=2, allow_nan=False)
