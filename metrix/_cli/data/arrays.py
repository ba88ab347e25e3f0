"""Reads .npz and .npy files. Nothing is ever unpickled."""

import contextlib
import tokenize
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from metrix._cli.output import InputError
from metrix._util.text import listing

MAX_ARCHIVE_BYTES = 4 * 2**30

# zipfile expands these two no further than the declared size. For bzip2 and LZMA it has no limit.
_BOUNDED = (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED)
_DAMAGE = (
    ValueError,
    TypeError,
    EOFError,
    OSError,
    RuntimeError,
    MemoryError,
    OverflowError,
    SyntaxError,
    tokenize.TokenError,
    zipfile.BadZipFile,
    zlib.error,
)


def read_npy(path: Path) -> NDArray[np.generic]:
    """The file's array, memory-mapped."""
    with _reading(path, "a .npy"):
        return _checked(np.lib.format.open_memmap(path, mode="r"), str(path))


def npz_names(path: Path) -> list[str]:
    with _reading(path, "an .npz"), zipfile.ZipFile(path) as archive:
        return list(_members(archive))


def read_npz(
    path: Path, names: Sequence[str], ids: str | None = None
) -> dict[str, NDArray[np.generic]]:
    """The named arrays, of which `ids` may hold strings. Others in the archive are not read."""
    with _reading(path, "an .npz"), zipfile.ZipFile(path) as archive:
        members = _members(archive)
        for name in names:
            if name not in members:
                raise InputError(
                    f"{path}: no array is named {name!r} (found: {listing(members, 8) or 'none'})"
                    "; choose with --input-key, --label-key, --mask-key and --cluster-key"
                )
            if members[name].compress_type not in _BOUNDED:
                raise InputError(f"{path}: unusual compression; save it with numpy.savez")
        if (size := sum(members[name].file_size for name in set(names))) > MAX_ARCHIVE_BYTES:
            raise InputError(
                f"{path}: expands to {size / 2**30:.1f} GiB, and the limit is "
                f"{MAX_ARCHIVE_BYTES / 2**30:g} GiB; use .npy files, which are memory-mapped"
            )
        arrays = {}
        for name in names:
            with archive.open(members[name]) as member:
                array = np.lib.format.read_array(member, allow_pickle=False)
            arrays[name] = _checked(
                array, f"{path}: array {name!r}", "biufUS" if name == ids else "biuf"
            )
        return arrays


def _members(archive: zipfile.ZipFile) -> dict[str, zipfile.ZipInfo]:
    return {info.filename.removesuffix(".npy"): info for info in archive.infolist()}


def _checked(array: NDArray[np.generic], where: str, kinds: str = "biuf") -> NDArray[np.generic]:
    if array.dtype.kind not in kinds:
        raise InputError(f"{where} holds {array.dtype}, where numbers are needed")
    if array.ndim == 0 or array.size == 0:
        raise InputError(f"{where} has shape {array.shape}, which holds no rows")
    return array


@contextlib.contextmanager
def _reading(path: Path, kind: str) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except _DAMAGE as error:
        raise InputError(
            f"{path}: can't be read as {kind} file ({error}). It must be complete and hold only "
            "numbers, since metrix never unpickles Python objects"
        ) from None
