"""The commands' flags and help."""

import argparse
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn

import metrix
from metrix._cli import values
from metrix._cli.data.pictures import MAX_SIDE
from metrix._cli.data.sources import DEFAULTS
from metrix._cli.output import note
from metrix._data.tasks import TASKS
from metrix.quant._calibration.ranges import METHODS
from metrix.quant._scheme import ACTIVATION_FORMATS, ROUNDINGS, WEIGHT_FORMATS
from metrix.quant._search.tune import AIMS

_MODEL = "file.onnx, file.gguf, a Hugging Face folder or hf://name, or package.module:callable"
_QUANTIZABLE = "file.onnx, or package.module:callable for a JAX model"
_STATUS = "exit status: 0 pass, 1 fail, 2 bad usage or input, 3 inconclusive"
_EXAMPLES = {
    "metrix": [
        "metrix calibrate net.onnx --data calibration.npz",
        "metrix quantize net.onnx",
        "metrix compare net.onnx net_int8.onnx --data val.npz --max-drop 0.01",
    ],
    "score": [
        "metrix score net.onnx --data val.npz",
        "metrix score net.onnx --data val/ --resize 256 --mean imagenet --std imagenet",
        "metrix score net.onnx --data val/ --labels val.csv --class-names synsets.txt",
        "metrix score nets:model --data x.npy --labels y.npy --metrics acc,ce:from_logits=true",
        "metrix score net.onnx --random-input --batch-size 1",
    ],
    "calibrate": [
        "metrix calibrate net.onnx --data calibration.npz",
        "metrix calibrate net.onnx --data train/ --shuffle-seed 0 --max-examples 256",
    ],
    "quantize": [
        "metrix quantize net.onnx                         # int8 weights, with no data",
        "metrix quantize net.onnx --data calibration.npz  # int8 inputs as well",
        "metrix quantize net.onnx --weights int4 --block-size 32 --rounding gptq --data x.npy",
        "metrix quantize net.onnx --method entropy --ignore '/head/*'",
        "metrix quantize net.onnx --data val.npz --max-drop 0.005 --html report.html",
        "metrix quantize net.onnx --data val.npz --max-drop 0.01 --by speed",
    ],
    "evaluate": [
        "metrix evaluate preds.csv --label truth --pred new --metrics acc,f1 --by language",
        "metrix evaluate preds.csv --label truth --pred old --pred new --max-drop 0.01",
        "metrix evaluate old.jsonl new.jsonl --id doc_id --pred acc",
        "metrix evaluate run.txt --labels qrels.txt --metrics ndcg@10",
        "metrix evaluate detections.json --labels instances_val2017.json",
    ],
    "record": [
        "metrix record f16.gguf --data wiki.txt --output baseline.metrix",
        "metrix record net.onnx --data val.npz",
    ],
    "compare": [
        "metrix compare hf://owner/model Q8_0.gguf Q4_0.gguf --data wiki.txt --max-drop 1%",
        "metrix compare baseline.metrix tomorrow.gguf  # the record holds the tokens",
        "metrix compare net.onnx net_int8.onnx --data val.npz --max-drop 0.01",
        "metrix compare net.onnx a.onnx b.onnx --data x.npy --max-drop 0.02 --judge-by agreement",
        "metrix compare bert.onnx a.onnx b.onnx --data tokens.npz --task embedding",
        "metrix compare nets:model model_int8.json --data val.npz --html report.html",
        "metrix compare net.onnx net_int8.onnx --random-input",
    ],
}


class _Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        # An abbreviation that works today would stop working when a flag is added.
        formatter = argparse.RawDescriptionHelpFormatter
        super().__init__(allow_abbrev=False, formatter_class=formatter, **options)
        self.register("action", None, _Once)

    def error(self, message: str) -> NoReturn:
        note(f"error: {message} (see {self.prog} --help)")
        self.exit(2)


class _Once(argparse.Action):
    """Refuses a second value, where argparse would silently drop the first."""

    is_given = False

    def __call__(self, parser: Any, namespace: Any, values: Any, name: str | None = None) -> None:
        if self.is_given:
            parser.error(f"{name} takes one value, but is given twice")
        self.is_given = True
        setattr(namespace, self.dest, values)


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser, commands = parsers()
    args, unknown = parser.parse_known_args(argv)
    if unknown:
        commands.get(args.command, parser).error(f"unknown: {' '.join(unknown)}")
    if args.command is None:
        parser.print_help(sys.stderr)
        parser.exit(2)
    return args


def parsers() -> tuple[argparse.ArgumentParser, Mapping[str, argparse.ArgumentParser]]:
    """The parser of the whole line, and each command's."""
    parser = _Parser(
        prog="metrix",
        description="Score a model, quantize it, and see whether it is still as good.",
        epilog=_epilog("metrix"),
    )
    parser.add_argument("--version", action="version", version=f"metrix {metrix.__version__}")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND")

    def command(name: str, summary: str, *models: str) -> argparse.ArgumentParser:
        usage = f"metrix {name} {' '.join(models).upper() or 'FILE...'} [options]"
        each = commands.add_parser(
            name, help=summary, description=summary, usage=usage, epilog=_epilog(name)
        )
        each.prog = f"metrix {name}"
        for model in models:
            dest, several, _ = model.partition("...")
            text = _QUANTIZABLE if name in ("calibrate", "quantize") else _MODEL
            text += "; or the .json plan that quantize wrote; one or more" * bool(several)
            each.add_argument(dest, metavar=dest.upper(), nargs="+" if several else None, help=text)
        if models:
            _flag(
                each, "--provider", "NAME", str, "where ONNX files run, as in cuda (default: cpu)"
            )
        each.add_argument("--json", action="store_true", help="print the result as JSON")
        each.add_argument("--traceback", action="store_true", help="show where an error arose")
        return each

    score = command("score", "measure a model's metrics and speed", "model")
    calibrate = command("calibrate", "gather statistics, for quantized inputs", "model")
    quantize = command("quantize", "make an INT8 or a 4-bit model", "model")
    compare = command("compare", "judge models against a baseline", "baseline", "candidate...")
    record = command("record", "run a baseline once, and save what compare needs of it", "model")
    _evaluate_flags(command("evaluate", "judge predictions that were saved to files"))
    commands.add_parser("demo", help="show the whole job on a small model")

    _file(calibrate, "--output", "where to write (default: NAME_statistics.json, by the model)")
    _file(record, "--output", "where to write (default: NAME.metrix, by the model)")
    _quantize_flags(quantize)
    sizes = "state a model's size, as in nets:small=92MB, where metrix can't find it"
    for each in (compare, record):
        _flag(each, "--size", "MODEL=SIZE", values.named_size, sizes, action="append", default=[])
    _verdict_flags(compare, "give a verdict: is the first metric at most DROP worse?")
    summary = "the outputs must be probabilities, as a softmax gives; perplexity then reads them so"
    compare.add_argument("--probabilities", action="store_true", help=summary)
    for each in (score, calibrate, quantize, compare, record):
        _data_flags(each)
        _text_flags(each)
        _picture_flags(each)
        each.set_defaults(random_input=False, input_shape=None, **DEFAULTS)
    tasks = "for a text model: predict each next token, or embed the text (mean over tokens)"
    for each in (score, quantize, compare, record):
        each.add_argument("--task", type=values.task, choices=TASKS, help=tasks)
    calibrate.set_defaults(task=None)
    clusters = "the .npz array of ids that join examples, such as the chunks of a document"
    for each in (quantize, compare):
        _flag(each, "--cluster-key", "KEY", str, clusters)
    for each in (score, compare):
        _speed_flags(each)
    return parser, commands.choices


def _epilog(name: str) -> str:
    examples = "".join(f"\n  {line}" for line in _EXAMPLES[name])
    return f"examples:{examples}" + f"\n\n{_STATUS}" * (name in ("compare", "quantize", "evaluate"))


def _flag(
    group: argparse._ActionsContainer,
    name: str,
    metavar: str,
    read: Callable[[str], object],
    summary: str,
    **options: Any,
) -> None:
    group.add_argument(name, metavar=metavar, type=read, help=summary, **options)


def _file(group: argparse._ActionsContainer, name: str, summary: str, **options: Any) -> None:
    _flag(group, name, "PATH", values.path, summary, **options)


def _quantize_flags(parser: argparse.ArgumentParser) -> None:
    _file(parser, "--output", "where to write (default: NAME_int8.onnx, or NAME_tuned.onnx)")
    _file(parser, "--statistics", "what calibrate wrote (default: where it writes by default)")

    def choice(name: str, choices: Sequence[str], summary: str) -> None:
        parser.add_argument(name, type=str.lower, choices=choices, metavar="NAME", help=summary)

    methods = [*METHODS, "dynamic"]
    choice("--method", methods, f"how to pick ranges: {', '.join(methods)} (default: percentile)")
    choice("--weights", [*WEIGHT_FORMATS], "the weights' format, such as int4 (default: int8)")
    summary = "the format of the layers' inputs; none leaves them in float (default: by layer)"
    choice("--activations", [*ACTIVATION_FORMATS, "none"], summary)
    summary = (
        "the format of embedding tables (default: --weights, but none with --activations int8)"
    )
    choice("--embeddings", [*WEIGHT_FORMATS, "none"], summary)
    _flag(parser, "--block-size", "N", values.whole(1), "give each N weights a scale of their own")
    _flag(
        parser, "--smooth", "ALPHA", values.strength, "SmoothQuant's strength, such as 0.5, or none"
    )
    choice("--rounding", ROUNDINGS, "nearest, bias_corrected, or gptq, which needs --data")
    summary = "use zero points of 0 and float biases, as TensorRT asks"
    parser.add_argument("--symmetric", action="store_const", const=True, help=summary)
    many = {"action": "append", "default": []}
    _flag(parser, "--ignore", "LAYERS", str, "names, globs or types to leave in float", **many)
    _file(parser, "--ignore-file", "the same, from a text file", **many)
    _verdict_flags(parser, "find the smallest model whose first metric is at most DROP worse")
    choice("--by", AIMS, "what --max-drop searches for: size (the default) or speed")


def _evaluate_flags(parser: argparse.ArgumentParser) -> None:
    kinds = "CSV, TSV, Parquet or JSON Lines, a TREC run, or COCO's results; the baseline first"
    parser.add_argument("file", metavar="FILE", nargs="+", type=values.path, help=kinds)
    many = {"action": "append", "default": []}
    _flag(parser, "--label", "COLUMN", str, "the right answers; without them, --pred holds scores")
    _flag(parser, "--pred", "COLUMN", str, "the predictions; repeat it to compare models", **many)
    _flag(parser, "--id", "COLUMN", str, "what joins the rows of several files")
    _flag(parser, "--by", "COLUMN", str, "also give each metric by these groups")
    _flag(parser, "--cluster", "COLUMN", str, "what joins rows that aren't independent")
    _flag(parser, "--where", "COLUMN=VALUE", values.condition, "keep only these rows", **many)
    _flag(parser, "--positive", "CLASS", str, "which of two classes the scores and F1 are for")
    parser.add_argument("--decimal", choices=".,", help="the decimal mark, where that is unclear")
    _file(parser, "--labels", "a table with the --label, TREC's judgements, or COCO's annotations")
    metrics = "names with options, as in acc,f1 or acc:threshold=0.5,auroc (default: accuracy)"
    _flag(parser, "--metrics", "LIST", str, metrics, action="append")
    _verdict_flags(parser, "give a verdict: is the first metric at most DROP worse?")


def _verdict_flags(parser: argparse.ArgumentParser, summary: str) -> None:
    units = "0.01 is a point of accuracy, and 1%% is relative to the baseline"
    _flag(parser, "--max-drop", "DROP", values.drop, f"{summary} ({units})")
    figures = "another metric, or without labels: agreement, kl_divergence or cosine"
    _flag(parser, "--judge-by", "NAME", str, f"what --max-drop is for: {figures}")
    _file(parser, "--html", "also write the report as one self-contained page")
    _file(parser, "--markdown", "also write it for a model card or a pull request")


def _data_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("data")
    count, natural = values.whole(1), values.whole(0)
    _file(
        group, "--data", "an .npz or .npy file, a folder of pictures, or text: a file or a folder"
    )
    _file(group, "--labels", "a .npy file, or for pictures a list of file names and labels")
    keys = "the .npz array of inputs (default: x); repeat it for several inputs"
    _flag(group, "--input-key", "[INPUT=]KEY", str, keys, action="append")
    _flag(group, "--label-key", "KEY", str, "the .npz array of labels (default: y)")
    masks = "the .npz array that is 0 at padding (default: an input named attention_mask)"
    _flag(group, "--mask-key", "KEY", str, masks)
    _file(group, "--class-names", "the names that pictures' labels use, in the model's order")
    offset = "add N to each label; 1 suits a model whose class 0 is the background"
    _flag(group, "--label-offset", "N", values.whole(-(2**31), 2**31), offset)
    _flag(group, "--batch-size", "N", count, "examples in a batch (default: 32)")
    _flag(group, "--shuffle-seed", "N", natural, "shuffle the examples first, with this seed")
    _flag(group, "--skip-batches", "N", natural, "leave out the first N batches")
    _flag(group, "--max-examples", "N", count, "stop after N examples")
    metrics = "names with options, as in acc,top3,f1:num_classes=10:average=macro"
    _flag(group, "--metrics", "LIST", str, f"{metrics} (default: top-1 and top-5)", action="append")


def _text_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("text", "Each window of tokens is an example.")
    _flag(group, "--length", "N", values.whole(2), "the tokens in a window (default: 512)")
    whose = "a GGUF file, a Hugging Face folder or hf://name (default: the first model's own)"
    _flag(group, "--tokenizer", "MODEL", str, whose)
    _flag(group, "--text-key", "KEY", str, "where a .jsonl file has its texts (default: text)")


def _picture_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group(
        "pictures",
        "Each becomes (pixel / 255 - mean) / std. Without --mean and --std, they are prepared as\n"
        "the preprocessor_config.json beside an ONNX file says.",
    )
    size = "the centre crop, as SIDE or HEIGHTxWIDTH (default: 224)"
    _flag(group, "--image-size", "SIZE", values.image_size, size)
    resize = "first scale the shorter side to N (default: just cover the crop)"
    _flag(group, "--resize", "N", values.whole(1, MAX_SIDE), resize)
    for name in ("mean", "std"):
        summary = "one number, one for each channel, or 'imagenet'"
        _flag(group, f"--{name}", "R,G,B", values.per_channel(name), summary)
    group.add_argument("--channels", type=int, choices=(1, 3), help="grey or RGB (default: 3)")
    group.add_argument(
        "--layout", type=str.lower, choices=("nchw", "nhwc"), help="axis order (default: nhwc)"
    )
    threads = "threads that decode while the model runs (default: 4)"
    _flag(group, "--decode-threads", "N", values.whole(1, 256), threads)


def _speed_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("speed only")
    group.add_argument("--random-input", action="store_true", help="run on noise, with no --data")
    shapes = "one example's shape, as in 3x224x224, where the model doesn't fix it"
    _flag(group, "--input-shape", "[INPUT=]SHAPE", values.named_shape, shapes, action="append")
