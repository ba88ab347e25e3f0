import io
import threading

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, TiffImagePlugin

from metrix._cli.data import pictures
from metrix._cli.data.batches import decoded_ahead
from metrix._cli.data.folders import find_pictures
from metrix._cli.data.pictures import Decoder
from metrix._cli.output import InputError

PIXELS = np.random.default_rng(0).integers(0, 256, (8, 12, 3), np.uint8)


def touch(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).touch()


@pytest.mark.parametrize(
    ("name", "mode", "colour", "expected"),
    [
        ("a.JPG", "RGB", (200, 100, 50), (200, 100, 50)),
        ("a.jpg", "CMYK", (55, 155, 205, 0), (200, 100, 50)),
        ("a.png", "L", 77, (77, 77, 77)),
        ("a.png", "1", 1, (255, 255, 255)),
        ("a.png", "I;16", 77 * 257, (77, 77, 77)),
        ("a.png", "RGBA", (0, 0, 255, 128), (127, 127, 255)),
        ("a.png", "LA", (0, 0), (255, 255, 255)),
        ("a.gif", "P", (200, 100, 50), (200, 100, 50)),
    ],
)
def test_every_mode_becomes_rgb(tmp_path, name, mode, colour, expected):
    Image.new(mode, (9, 7), colour).save(tmp_path / name)
    found = Decoder(size=(4, 4), layout="nhwc")(tmp_path / name)
    np.testing.assert_allclose(found, np.broadcast_to(expected, (4, 4, 3)), atol=2)


def test_a_rotated_picture_is_turned_upright(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(np.rot90(PIXELS)).save(tmp_path / "a.png", exif=exif)
    np.testing.assert_array_equal(Decoder(size=(8, 12), layout="nhwc")(tmp_path / "a.png"), PIXELS)


def test_the_centre_is_cropped_and_normalised(tmp_path):
    Image.fromarray(PIXELS).save(tmp_path / "a.png")
    mean, std = (0.1, 0.2, 0.3), (0.5, 0.25, 1.0)
    found = Decoder(size=(4, 6), resize=8, mean_and_std=(mean, std))(tmp_path / "a.png")
    expected = (PIXELS[2:6, 3:9] / 255 - mean) / std
    np.testing.assert_allclose(found, expected.transpose(2, 0, 1), atol=1e-6)


def test_a_picture_over_the_limit_is_refused(tmp_path, monkeypatch):
    Image.fromarray(PIXELS).save(tmp_path / "a.png")
    monkeypatch.setattr(pictures, "MAX_PIXELS", 95)
    with pytest.raises(InputError, match=r"a\.png: over the limit of 95 pixels"):
        Decoder(size=(4, 4))(tmp_path / "a.png")


@given(st.sampled_from(["PNG", "JPEG", "BMP"]), st.floats(0, 0.9))
def test_a_truncated_picture_is_refused(tmp_path_factory, kind, share):
    Image.fromarray(PIXELS).save(content := io.BytesIO(), kind)
    path = tmp_path_factory.getbasetemp() / "cut.jpg"
    path.write_bytes(content.getvalue()[: int(share * content.tell())])
    with pytest.raises(InputError, match=r"cut\.jpg: "):
        Decoder(size=(4, 4))(path)


def test_sub_folders_are_classes_and_strays_are_mentioned(tmp_path, capsys):
    touch(tmp_path, "dog/1.JPEG", "cat/deep/2.png", "cat/notes.txt", "cat/._2.png", "cover.jpg")
    touch(tmp_path, ".git/3.png", "__MACOSX/cat/2.png", "dog/Thumbs.db")
    paths, labels, named = find_pictures(tmp_path)
    assert ([path.name for path in paths], labels, named) == (["2.png", "1.JPEG"], [0, 1], 2)
    assert "(2): cat/notes.txt, cover.jpg" in capsys.readouterr().err


def test_numbered_sub_folders_are_class_ids(tmp_path):
    touch(tmp_path, "10/a.png", "2/a.png", "007/a.png")
    assert find_pictures(tmp_path)[1:] == ([7, 10, 2], None)


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["notes.txt"], "holds no pictures"),
        (["cat/a.png", "dog/notes.txt"], "dog: holds no pictures, so it may or may not be a class"),
        (["cat/a.png", "3/a.png"], "other classes are given by number"),
    ],
)
def test_an_unclear_folder_is_refused(tmp_path, names, message):
    touch(tmp_path, *names)
    with pytest.raises(InputError, match=message):
        find_pictures(tmp_path)


def test_decoding_runs_a_bounded_way_ahead_of_the_model():
    decoded = [threading.Event() for _ in range(9)]

    def decode(index):
        decoded[index].set()
        return index

    batches = decoded_ahead(decode, [[index] for index in range(9)], threads=2)
    assert next(batches) == [0]
    assert decoded[2].wait(60)
    assert not decoded[3].is_set()
    assert np.concatenate(list(batches)).tolist() == list(range(1, 9))


def write_tiff(path, planes, bits, *, photometric=1, sample_format=1):
    """An uncompressed TIFF of 4 x 2 pixels, with one flat plane for each value in `planes`."""
    rows = [int(f"{value:0{bits}b}" * 8, 2).to_bytes(bits, "big") for value in planes]
    rows = [row[::-1] for row in rows] if bits == 16 else rows
    tags = TiffImagePlugin.ImageFileDirectory_v2()
    tags.update({256: 4, 257: 2, 258: (bits,) * len(rows), 259: 1, 262: photometric})
    tags.update({277: len(rows), 278: 2, 284: 1 + (len(rows) > 1), 339: sample_format})
    tags.update({273: tuple(bits * i for i in range(len(rows))), 279: (bits,) * len(rows)})
    path.write_bytes(b"II*\0\x08\0\0\0" + tags.tobytes(8) + b"".join(rows))
    return path


@pytest.mark.parametrize(
    ("planes", "bits", "photometric", "expected"),
    [
        ([3276], 12, 1, 204),
        ([204 * 257], 16, 1, 204),
        ([204 * 257], 16, 0, 51),
        ([200 * 256, 100 * 256, 50 * 256], 16, 2, (200, 100, 50)),
    ],
)
def test_deep_tiffs_keep_their_brightness(tmp_path, planes, bits, photometric, expected):
    path = write_tiff(tmp_path / "a.tif", planes, bits, photometric=photometric)
    found = Decoder(size=(2, 4), layout="nhwc")(path)
    np.testing.assert_array_equal(found, np.broadcast_to(expected, (2, 4, 3)))


@pytest.mark.parametrize(
    ("bits", "sample_format", "message"),
    [(8, 2, "no set range"), (16, 2, "no set range"), (32, 3, "no set range"), (14, 1, "depth")],
)
def test_a_tiff_whose_brightness_is_unknown_is_refused(tmp_path, bits, sample_format, message):
    with pytest.raises(InputError, match=message):
        Decoder(size=(2, 4))(write_tiff(tmp_path / "a.tif", [9], bits, sample_format=sample_format))


def test_twelve_bit_values_in_sixteen_bits_are_mentioned(tmp_path, capsys):
    pictures._mention_dark_pictures.cache_clear()
    Decoder(size=(2, 4))(write_tiff(tmp_path / "a.tif", [4096], 16))
    assert capsys.readouterr().err == ""
    Decoder(size=(2, 4))(write_tiff(tmp_path / "a.tif", [4095], 16))
    assert "12-bit values in 16 bits" in capsys.readouterr().err


# An orientation of 6, and then a resolution that is text where a fraction must be.
TURNED = b"II*\0\x08\0\0\0\2\0\x12\1\3\0\1\0\0\0\6\0\0\0\x1a\1\2\0\2\0\0\0x\0\0\0\0\0\0\0"


@pytest.mark.parametrize("name", ["a.jpg", "a.png"])
@pytest.mark.parametrize(("exif", "turns"), [(b"no TIFF header", 0), (b"II*\0", 0), (TURNED, 1)])
def test_broken_exif_data_does_not_stop_a_picture(tmp_path, name, exif, turns):
    upright = np.repeat(np.uint8([[0], [255]]), 8, axis=0).repeat(8, axis=1)
    stored = Image.fromarray(np.rot90(upright, turns))
    stored.save(tmp_path / name, exif=b"Exif\0\0" + exif, dpi=(72, 72))
    found = Decoder(size=(16, 8), channels=1)(tmp_path / name)
    np.testing.assert_allclose(found[0], upright, atol=2)
