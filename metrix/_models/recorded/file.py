"""The file that `record` writes: a ZIP archive of a header, and of an `.npz` for each batch.

ZIP gives each member a checksum, and a file that was cut short has no index. Nothing is pickled.
"""

import contextlib
import io
import zipfile
import zlib
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

import msgspec
import numpy as np

from metrix._data.tasks import Task
from metrix._models.tokenizers import TokenSample
from metrix._util.files import PathLike, replacing
from metrix._util.typing import HostArray

FORMAT, VERSION = "metrix.record", 1
_HEADER = "header.json"
_DAMAGE = zipfile.BadZipFile, zlib.error, KeyError, EOFError, NotImplementedError, RuntimeError


class _Kind(msgspec.Struct):
    format: str
    version: int


class Header(_Kind, kw_only=True):
    """All that a record holds but its batches.

    Attributes:
        vocabulary: its size, if the outputs are kept as a `Sketch`.
        has_inputs: whether the batches can be given again from the file.
        max_examples: as `record` was given it.
        provenance: the model, the data and the versions, as a report shows them.
    """

    task: Task | None
    num_batches: int
    vocabulary: int | None
    has_inputs: bool
    max_examples: int | None
    weight_bytes: int | None
    examples_per_second: float | None
    warm_up_seconds: float
    notes: list[str]
    provenance: dict[str, str]
    sample: TokenSample | None


@contextlib.contextmanager
def writing(path: PathLike) -> Iterator[Callable[[Mapping[str, HostArray] | Header], None]]:
    """Gives a function to call with each batch's arrays, and last with the header."""
    with replacing(path) as draft, zipfile.ZipFile(draft, "w", zipfile.ZIP_DEFLATED) as archive:

        def add(part: Mapping[str, HostArray] | Header) -> None:
            if isinstance(part, Header):
                archive.writestr(_HEADER, msgspec.json.encode(part))
                return
            content = io.BytesIO()
            np.savez(content, allow_pickle=False, **part)
            archive.writestr(f"{len(archive.filelist)}.npz", content.getbuffer(), compresslevel=1)

        yield add


def read_header(path: Path) -> Header:
    """The header, once the whole file is known to be sound, so that no run is spent in vain."""
    with _opened(path) as archive:
        content = archive.read(_HEADER)
        kind = msgspec.json.decode(content, type=_Kind)
        if kind.format == FORMAT and kind.version > VERSION:
            raise ValueError(f"{path} is from a newer metrix, of version {kind.version}; upgrade")
        header = msgspec.json.decode(content, type=Header)
        names = [*(f"{number}.npz" for number in range(header.num_batches)), _HEADER]
        if kind.format != FORMAT or archive.namelist() != names or archive.testzip():
            raise zipfile.BadZipFile
        return header


def read_batches(path: Path, count: int) -> Iterator[dict[str, HostArray]]:
    with _opened(path) as archive:
        for number in range(count):
            yield dict(np.load(io.BytesIO(archive.read(f"{number}.npz"))))


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[zipfile.ZipFile]:
    with path.open("rb") as file:
        try:
            yield zipfile.ZipFile(file)
        except (*_DAMAGE, OSError, UnicodeDecodeError, msgspec.MsgspecError):
            raise ValueError(
                f"{path} is damaged, or is no file of metrix's record; record the baseline again"
            ) from None
