"""Checks a command's flags and files against each other, before any long work."""

import contextlib
import dataclasses
import os
from argparse import Namespace
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np

import metrix
from metrix._cli import values
from metrix._cli.commands.models import Opened
from metrix._cli.data.batches import Loader
from metrix._cli.data.corpus import TextLoader, is_text, open_text
from metrix._cli.data.sources import TEXT_FLAGS, open_data, refuse
from metrix._cli.output import InputError, note, prefixed
from metrix._data.outputs import main_output
from metrix._models.recorded.model import Recorded
from metrix._scoring.feeding import names_of
from metrix._scoring.fidelity import FIGURES
from metrix.quant._matching import OtherModelError


def chosen_metrics(args: Namespace) -> list[metrix.EvalMetric] | None:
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


def open_batches(
    args: Namespace,
    models: Sequence[Opened],
    *,
    outputs: Sequence[Path | None] = (),
    needs_labels: bool = False,
) -> Loader | TextLoader:
    """The batches that the flags name. Text also settles `args.task`."""
    files = [file for each in models for file in each.files]
    if is_text(args, [each.model for each in models]):
        texts = open_text(args, [each.model for each in models])
        tokenizer = values.path(args.tokenizer) if args.tokenizer else None
        check_outputs(outputs, [*files, *texts.files, tokenizer])
        return texts
    refuse(args, TEXT_FLAGS, "without text as --data")
    declaring = next((each for each in models if each.inputs), None)
    batches = open_data(
        args, *((declaring.inputs, declaring.files[0]) if declaring else ((), None))
    )
    examples = batches.examples
    check_outputs(outputs, [*files, args.data, args.labels, args.class_names, *examples.files])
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
    if examples.labels is None:
        refuse(args, ["label_offset"], "without labels")
    if examples.named_classes is not None:
        runnable = next(each.model for each in models if not isinstance(each.model, Recorded))
        # If a class were missing from the names, each one after it would get the wrong id.
        shape = np.shape(main_output(runnable(batches.first_inputs())))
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


def check_outputs(outputs: Iterable[Path | None], inputs: Iterable[Path | None]) -> None:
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


@contextlib.contextmanager
def naming_files(args: Namespace, calibration: Path | None = None) -> Iterator[None]:
    """Start an error about labels, or about statistics or a plan, with the file that holds them."""
    try:
        yield
    except metrix.InvalidInputError as error:
        raise prefixed(args.labels or args.data, error) from error
    except OtherModelError as error:
        raise prefixed(calibration or args.data, error) from error
