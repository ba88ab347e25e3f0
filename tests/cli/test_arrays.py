import io
import zipfile

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from metrix._cli.data import arrays
from metrix._cli.output import InputError

X = np.arange(12.0).reshape(4, 3)


def test_a_npy_file_is_memory_mapped(tmp_path):
    np.save(tmp_path / "x.npy", X)
    found = arrays.read_npy(tmp_path / "x.npy")
    assert isinstance(found, np.memmap)
    np.testing.assert_array_equal(found, X)


def test_objects_are_never_unpickled(tmp_path):
    np.save(tmp_path / "x.npy", np.array([{}]))
    np.savez(tmp_path / "x.npz", x=X, names=np.array([{}]))
    with pytest.raises(InputError, match="never unpickles"):
        arrays.read_npy(tmp_path / "x.npy")
    with pytest.raises(InputError, match="never unpickles"):
        arrays.read_npz(tmp_path / "x.npz", ["names"])
    np.testing.assert_array_equal(arrays.read_npz(tmp_path / "x.npz", ["x"])["x"], X)


def test_expansion_is_limited(tmp_path, monkeypatch):
    np.savez_compressed(tmp_path / "x.npz", x=np.zeros(1000))
    monkeypatch.setattr(arrays, "MAX_ARCHIVE_BYTES", 4000)
    with pytest.raises(InputError, match=r"x\.npz: expands to .* use \.npy files"):
        arrays.read_npz(tmp_path / "x.npz", ["x"])
    with zipfile.ZipFile(tmp_path / "y.npz", "w", zipfile.ZIP_BZIP2) as archive:
        archive.writestr("x.npy", b"")
    with pytest.raises(InputError, match="unusual compression"):
        arrays.read_npz(tmp_path / "y.npz", ["x"])


@pytest.mark.parametrize(
    ("array", "message"),
    [(np.array(["cat"]), "numbers are needed"), (np.zeros((0, 3)), "no rows"), (3, "no rows")],
)
def test_arrays_without_rows_of_numbers_are_refused(tmp_path, array, message):
    np.savez(tmp_path / "x.npz", x=array)
    with pytest.raises(InputError, match=f"array 'x' .*{message}"):
        arrays.read_npz(tmp_path / "x.npz", ["x"])


@settings(max_examples=4 * settings.default.max_examples)
@given(st.sampled_from([np.savez, np.savez_compressed]), st.data())
def test_a_damaged_archive_loads_intact_or_is_refused(tmp_path_factory, save, data):
    save(buffer := io.BytesIO(), x=X)
    content = bytearray(buffer.getvalue())
    content[data.draw(st.integers(0, len(content) - 1))] = data.draw(st.integers(0, 255))
    path = tmp_path_factory.getbasetemp() / "damaged.npz"
    path.write_bytes(content[: data.draw(st.none() | st.integers(0, len(content)))])
    try:
        outcome = arrays.read_npz(path, ["x"])["x"].tolist()
    except InputError as error:
        outcome = str(error).partition(": ")[0]
    assert outcome in (X.tolist(), str(path))
