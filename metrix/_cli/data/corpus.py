"""Opens text as the data of a language model."""

from argparse import Namespace
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from metrix._cli.data.batches import progress_bar
from metrix._cli.data.sources import refuse_all_but_text
from metrix._cli.output import InputError
from metrix._data.batch import Batch
from metrix._data.sampling import first_examples
from metrix._data.source import Source
from metrix._data.texts import JSON_LINES, TextBatches, files_in
from metrix._models import Model, as_tokenizer
from metrix._models.tokenizers import TokenSample
from metrix._scoring.recording import LENGTH, text_batches

_SUFFIXES = (".txt", ".text", ".md", ".raw", *JSON_LINES)


class TextLoader(Source):
    """The windows that the flags pick. They show progress on a terminal."""

    def __init__(self, texts: TextBatches, path: Path, max_examples: int | None) -> None:
        self._texts, self._max_examples, self.files = texts, max_examples, files_in(path)
        self.description, self.tokenizer = texts.description, texts.tokenizer
        self._first = next(iter(texts))  # Too short a text is refused before a model is loaded.

    def __iter__(self) -> Iterator[Batch]:
        with progress_bar(None, "tokens") as advance:
            for batch in first_examples(iter(self._texts), self._max_examples):
                yield batch
                advance(int(batch.inputs["attention_mask"].sum()))

    def first_inputs(self) -> object:
        return self._first.inputs


def is_text(args: Namespace, models: Sequence[Model]) -> bool:
    if args.data is None or args.random_input or args.data.suffix.lower() in (".npy", ".npz"):
        return False
    if args.task == "next_token" or args.tokenizer or any(x.predicts_tokens for x in models):
        return True
    # Without any of those, a text file may be a list of labels that was given in the wrong place.
    is_all_text = all(each.suffix.lower() in _SUFFIXES for each in files_in(args.data))
    return is_all_text and any(each.tokenizer for each in models)


def open_text(args: Namespace, models: Sequence[Model]) -> TextLoader:
    refuse_all_but_text(args)
    if args.task not in (None, "next_token"):
        raise InputError("text is for predicting next tokens; give an embedding model an .npz file")
    args.task = "next_token"
    own = (each.tokenizer for each in models)
    tokenizer = as_tokenizer(args.tokenizer) if args.tokenizer else next(filter(None, own), None)
    if tokenizer is None:
        raise InputError("no model brings a tokenizer; name one with --tokenizer")
    texts = text_batches(args.data, tokenizer, args.length or LENGTH, key=args.text_key or "text")
    assert isinstance(texts, TextBatches)
    loader = TextLoader(texts, args.data, args.max_examples)
    if getattr(args, "max_drop", None) is not None and not any(x.cluster.any() for x in loader):
        raise InputError(
            f"{args.data} is too short for a verdict, which needs several documents or runs of "
            "windows; give more text, or a smaller --length"
        )
    return loader


def check_tokenizers(batches: Iterable[Batch], models: Sequence[Model]) -> None:
    """Refuse a candidate before the baseline's long run, and not only at its own turn."""
    if isinstance(batches, TextLoader) and batches.tokenizer:
        inputs = next(iter(batches)).inputs
        ids = inputs["input_ids"][inputs["attention_mask"] != 0].tolist()
        if sample := TokenSample.of(batches.tokenizer, ids):
            sample.check(filter(None, (each.tokenizer for each in models)))
