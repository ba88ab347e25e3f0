"""Opens the data that the flags name: arrays, pictures or noise."""

import warnings
from argparse import Namespace
from collections.abc import Iterator, Sequence
from pathlib import Path

import jax
import numpy as np

from metrix._cli.data import arrays
from metrix._cli.data.batches import Dataset, HostInputs, Loader, RowIndices, decoded_ahead, take
from metrix._cli.data.folders import find_pictures
from metrix._cli.data.pictures import Decoder
from metrix._cli.data.preprocessor import CONFIG, Preprocessor, config_beside
from metrix._cli.output import InputError, note
from metrix._models import Input
from metrix._util.extras import require
from metrix._util.text import listing
from metrix._util.typing import HostArray

DEFAULTS = {"batch_size": 32, "skip_batches": 0}
TEXT_FLAGS = ("tokenizer", "length", "text_key")
_NOISE_BATCHES = 10
_LABEL_FLAGS = ("labels", "label_offset", "metrics")
_ARCHIVE_FLAGS = ("input_key", "label_key", "mask_key", "cluster_key")
_DECODER_FLAGS = ("image_size", "resize", "mean", "std", "channels", "layout", "decode_threads")
_PICTURE_FLAGS = ("class_names", *_DECODER_FLAGS)


def open_data(args: Namespace, inputs: Sequence[Input], model_file: Path | None) -> Loader:
    """The batches that the flags name. `inputs` are those that `model_file` declares, if any."""
    optional = [each.name for each in inputs if each.has_default]
    inputs = [each for each in inputs if not each.has_default]
    if args.random_input:
        unused = (
            "data",
            "max_drop",
            "shuffle_seed",
            "skip_batches",
            *_LABEL_FLAGS,
            *_ARCHIVE_FLAGS,
            *_PICTURE_FLAGS,
        )
        refuse(args, unused, "with --random-input")
        return Loader(_noise(args, inputs), args)
    refuse(args, ["input_shape"], "without --random-input")
    if args.data is None:
        raise InputError("name the examples with --data: an .npz or .npy file, pictures or text")
    args.data.stat()
    if args.data.is_dir():
        refuse(args, _ARCHIVE_FLAGS, "with a folder of pictures")
        return Loader(_pictures(args, inputs, model_file), args)
    if args.data.suffix.lower() not in (".npy", ".npz"):
        raise InputError(
            f"{args.data}: --data is an .npz or .npy file, a folder of pictures, or text for a "
            "language model, with --tokenizer if the model brings none; a label list goes in "
            "--labels"
        )
    refuse(args, _PICTURE_FLAGS, "with arrays, which reach the model as they are")
    return Loader(_arrays(args, inputs, optional), args)


def refuse_all_but_text(args: Namespace) -> None:
    unused = ("labels", "label_offset", "shuffle_seed", "skip_batches", "batch_size", "input_shape")
    refuse(args, (*unused, *_ARCHIVE_FLAGS, *_PICTURE_FLAGS), "with text")


def refuse_data_flags(args: Namespace, but: Sequence[str] = ()) -> None:
    unused: tuple[str, ...] = (
        *_LABEL_FLAGS,
        "task",
        "max_examples",
        "shuffle_seed",
        "skip_batches",
        "batch_size",
    )
    unused += (*_ARCHIVE_FLAGS, *_PICTURE_FLAGS, *TEXT_FLAGS)
    refuse(args, [name for name in unused if name not in but], "without --data")


def refuse(args: Namespace, names: Sequence[str], when: str) -> None:
    """Raise if any of these flags was given, since it would have no effect."""
    for name in names:
        if getattr(args, name, None) not in (None, DEFAULTS.get(name)):
            raise InputError(f"--{name.replace('_', '-')} can't be used {when}")


def _arrays(args: Namespace, inputs: Sequence[Input], optional: Sequence[str]) -> Dataset:
    if args.data.suffix.lower() == ".npy":
        refuse(args, _ARCHIVE_FLAGS, "with a .npy file, which holds one array")
        x: HostInputs = arrays.read_npy(args.data)
        labels = mask = clusters = None
    else:
        x, labels, mask, clusters = _from_archive(args, inputs, optional)
    if args.labels is not None:
        refuse(args, ["label_key"], "with --labels")
        if args.labels.suffix.lower() != ".npy":
            raise InputError(f"{args.labels}: the labels of arrays come in a .npy file")
        labels = arrays.read_npy(args.labels)
    if len(counts := {len(array) for array in jax.tree.leaves(x)}) > 1:
        raise InputError(f"{args.data}: the inputs differ in length ({listing(sorted(counts))})")
    count = counts.pop()
    if labels is not None and len(labels) != count:
        raise InputError(f"{args.labels or args.data}: {len(labels)} labels for {count} examples")
    for name, column in (("mask", mask), ("cluster array", clusters)):
        if column is not None and len(column) != count:
            raise InputError(f"{args.data}: the {name} has {len(column)} rows for {count} examples")
    if len(inputs) == 1 and inputs[0].dtype.kind == "f" and getattr(x, "dtype", None) == np.uint8:
        note(f"{args.data}: the inputs are bytes, and reach the model unscaled, from 0 to 255")

    def read(batches: Sequence[RowIndices]) -> Iterator[HostInputs]:
        for rows in batches:
            yield jax.tree.map(lambda array, rows=rows: take(array, rows), x)

    return Dataset(count, read, labels, mask, clusters=clusters, description=str(args.data))


def _from_archive(
    args: Namespace, inputs: Sequence[Input], optional: Sequence[str]
) -> tuple[HostInputs, HostArray | None, HostArray | None, HostArray | None]:
    present = arrays.npz_names(args.data)
    fed = [name for name in optional if name in (args.input_key or present)]
    keys = _input_keys(args.input_key, [*(each.name for each in inputs), *fed], present)
    names = jax.tree.leaves(keys)
    label_key = args.label_key
    if label_key is None and args.labels is None and "y" in present and "y" not in names:
        label_key = "y"
    cluster_key = getattr(args, "cluster_key", None)  # Only commands with verdicts have it.
    columns = label_key, args.mask_key, cluster_key
    found = arrays.read_npz(args.data, jax.tree.leaves([names, columns]), cluster_key)
    labels, mask, clusters = (found[key] if key else None for key in columns)
    return jax.tree.map(found.__getitem__, keys), labels, mask, clusters


def _input_keys(
    given: list[str] | None, declared: list[str], present: list[str]
) -> str | tuple[str, ...] | dict[str, str]:
    """The model's inputs as one key, a tuple of keys, or a dict of them."""
    if given is None:
        by_name = declared and set(declared) <= set(present)
        given = declared if by_name and (len(declared) > 1 or "x" not in present) else ["x"]
    pairs = [("", key) if key in present else key.rpartition("=")[::2] for key in given]
    if not any(name for name, _ in pairs):
        if len(given) > 1 and sorted(given) == sorted(declared):
            return {key: key for key in given}
        return tuple(given) if len(given) > 1 else given[0]
    if len(keys := {name or key: key for name, key in pairs}) < len(pairs):
        raise InputError("--input-key names one input twice")
    return keys


def _pictures(args: Namespace, inputs: Sequence[Input], model_file: Path | None) -> Dataset:
    # These warnings name no file. The decoder has its own size limit, and allows for broken EXIF.
    warnings.filterwarnings("ignore", module=r"PIL\.TiffImagePlugin")
    warnings.simplefilter("ignore", require("PIL.Image", extra="images").DecompressionBombWarning)
    decoder = _decoder(args, inputs, model_file and config_beside(model_file))
    if args.labels is not None and args.labels.suffix.lower() in (".npy", ".npz"):
        raise InputError(f"{args.labels}: pictures need a text list of file names and labels")
    paths, labels, named_classes = find_pictures(args.data, args.labels, args.class_names)
    note(words := f"{args.data}: {len(paths)} pictures, read as {decoder}")

    def read(batches: Sequence[RowIndices]) -> Iterator[HostInputs]:
        files: Iterator[list[Path]] = ([paths[row] for row in rows] for rows in batches)
        return decoded_ahead(decoder, files, args.decode_threads or 4)

    ids = None if labels is None else np.array(labels)
    return Dataset(
        len(paths), read, ids, files=paths, named_classes=named_classes, description=words
    )


def _decoder(
    args: Namespace, inputs: Sequence[Input], config: Path | None
) -> Decoder | Preprocessor:
    shape = inputs[0].shape if inputs else None
    if len(inputs) > 1 or (shape is not None and len(shape) != 4):
        raise InputError(f"the model takes {listing(inputs)}, not a batch of pictures")
    sizes = (shape or (None,) * 4)[1:]
    layout = args.layout
    if layout is None:
        first, last = sizes[0] in (1, 3), sizes[2] in (1, 3)
        if inputs and first == last:
            raise InputError(f"the model takes {inputs[0]}; say where channels go with --layout")
        layout = "nchw" if first else "nhwc"
    channels, height, width = sizes if layout == "nchw" else (sizes[2], *sizes[:2])
    channels = args.channels or (1 if channels == 1 else 3)
    size = args.image_size or (height or 224, width or 224)
    if args.resize is not None and args.resize < max(size):
        raise InputError(f"--resize {args.resize} is less than the crop, {size[0]}x{size[1]}")
    if is_raw := bool(inputs and inputs[0].dtype == np.uint8):
        refuse(args, ["mean", "std"], "with a model that takes uint8 pixels")
    elif config and not (args.mean or args.std):
        refuse(
            args,
            ["image_size", "resize", "channels"],
            f"with {config}, unless --mean and --std take its place",
        )
        return Preprocessor(config, layout)
    elif not (args.mean and args.std):
        raise InputError(
            f"{args.data}: say how the model's pictures are scaled, as with --mean imagenet --std "
            "imagenet, or --mean 0 --std 1 for pixels from 0 to 1; or put its "
            f"{CONFIG} beside an ONNX file"
        )
    elif max(len(args.mean), len(args.std)) > channels:
        raise InputError("grey pictures take one number for --mean and one for --std")
    return Decoder(
        size=size,
        resize=args.resize,
        channels=channels,
        layout=layout,
        mean_and_std=None if is_raw else (args.mean, args.std),
    )


def _noise(args: Namespace, inputs: Sequence[Input]) -> Dataset:
    """Random inputs: normal floats, and integer ones, which suit token ids and masks alike."""
    shapes = dict(args.input_shape or [])
    wanted = inputs or [Input(name, np.dtype(np.float32), None) for name in shapes or [""]]
    if unknown := set(shapes) - {"", *(each.name for each in wanted)}:
        raise InputError(f"--input-shape names {min(unknown)!r}; the model has {listing(inputs)}")
    count = args.max_examples or _NOISE_BATCHES * args.batch_size
    is_fixed = all(each.shape is not None and None not in each.shape[1:] for each in wanted)
    if "" in shapes and len(wanted) > 1 and is_fixed:
        raise InputError("--input-shape would do nothing, since the model fixes its inputs' shapes")
    random, batch = np.random.default_rng(0), {}
    for each in wanted:
        declared = None if each.shape is None or None in each.shape[1:] else each.shape[1:]
        shape = shapes.get(each.name, shapes.get("") if len(wanted) == 1 else None)
        if shape is None and (shape := shapes.get("") if declared is None else declared) is None:
            whose = f"the model takes {each}" if inputs else "a callable doesn't declare its input"
            raise InputError(f"{whose}; give one example's shape with --input-shape")
        shape = (min(args.batch_size, count), *shape)
        noise = random.standard_normal(shape, np.float32) if each.dtype.kind == "f" else 1
        batch[each.name] = np.full(shape, noise, each.dtype)
    x = batch if len(batch) > 1 else batch.popitem()[1]

    def read(batches: Sequence[RowIndices]) -> Iterator[HostInputs]:
        for rows in batches:
            yield jax.tree.map(lambda array, rows=rows: array[: len(rows)], x)

    return Dataset(count, read)
