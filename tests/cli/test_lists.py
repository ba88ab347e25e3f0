import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from metrix._cli import text
from metrix._cli.folders import find_pictures
from metrix._cli.label_list import read_label_list
from metrix._cli.layer_list import read_layer_list, split_layers
from metrix._cli.messages import InputError

LABELS = {"a.jpg": 2, "b c.PNG": 0, "é.jpeg": 1}
LAYERS = {"/stem/Conv", "fc", "head, last", "my dense"}
PLAIN = "a.jpg,2\nb c.PNG,0\né.jpeg,1\n"
FUZZ = settings(max_examples=8 * settings.default.max_examples)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("lists") / "pictures"
    folder.mkdir()
    for name in LABELS:
        (folder / name).touch()
    return folder


def saved(folder, content, name="list.txt"):
    path = folder.with_name(name)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def labels_in(folder, content, name="list.txt"):
    paths, labels, _ = find_pictures(folder, saved(folder, content, name))
    return dict(zip((path.name for path in paths), labels, strict=True))


@pytest.mark.parametrize(
    "content",
    [
        PLAIN,
        *(PLAIN.replace(",", separator) for separator in (";", "\t", " ", "   ", " , ", "|")),
        *(PLAIN.replace("\n", end) for end in ("\r\n", "\r", "\n\n", ",\n", "\n,\n")),
        *(PLAIN.encode(encoding) for encoding in ("utf-8-sig", "utf-16", "cp1252")),
        *(header + PLAIN for header in ("file,label\n", "Set 1\n\nname,id\n", "# a.jpg,9\n")),
        PLAIN.replace("é", "e\u0301").replace("b c.PNG", "./B C.png"),
        '"a.jpg","2.0"\n"b c.PNG","0.0"\n"é.jpeg","1.000000e+00"',
        f"```csv\n{PLAIN}```\n",
        "2 a.jpg\n0 b c.PNG\n1 é.jpeg",
        ",path,label,note\n0,a.jpg,2,\n1,b c.PNG,0,dark\n2,é.jpeg,1",
        "a.jpg,zebra\nb c.PNG,ant eater\né.jpeg,bee",
    ],
)
def test_label_lists_as_people_save_them(folder, content):
    assert labels_in(folder, content) == LABELS


def test_mxnets_lists(folder):
    content = "7\t2.000000\ta.jpg\n8\t0.000000\tb c.PNG\n9\t1.000000\té.jpeg\n"
    assert labels_in(folder, content, "val.lst") == LABELS
    with pytest.raises(InputError, match="line 1: expected"):
        labels_in(folder, content.replace("2.000000", ""), "val.lst")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("a.jpg,2\nb c.PNG\n", "line 2: expected a picture's file name and a label"),
        ("a.jgp,2\nb c.PNG,0\n", "line 1: expected a picture's file name and a label"),
        ("a.jpg,2\nb c.PNG,0,1\n", "line 2: expected"),
        ("a.jpg,2\nd.jpg,0\n", "line 2: there is no picture 'd.jpg'"),
        ("a.jpg,2\na.jpg,0\n", "line 2: 'a.jpg' has another label on line 1"),
        ("a.jpg,2\nb c.PNG,cat\n", "line 2: 'cat' is a name, but other classes"),
        ("0,,a.jpg\n1,0,b c.PNG\n", "line 2: expected"),
        ("a.jpg,cat.\nb c.PNG,cat\n", "keep to one spelling"),
        ("a.jpg,Cat\nb c.PNG,cat\n", "keep to one spelling"),
        *((f"a.jpg;{label}", "neither a class id") for label in ("-1", "0.5", "NaN", "1e99")),
        ("a.jpg;1.000", "may be in thousands"),
        ("a.jpg,2,1\n", "can't tell which of 3 columns"),
        ("2\n0\n1\n", "no line has a picture's file name"),
        (b"PK\x03\x04\x00", "not text"),
    ],
)
def test_an_unclear_label_list_is_refused(folder, content, message):
    with pytest.raises(InputError, match=rf"list\.txt.*{message}"):
        labels_in(folder, content)


@pytest.mark.parametrize("heading", ["index", "Row", "Unnamed: 0"])
def test_an_index_column_is_never_the_label(folder, heading):
    with pytest.raises(InputError, match=f"headed '{heading}', which is no label"):
        labels_in(folder, f"{heading},file\n0,a.jpg\n1,b c.PNG\n")
    assert labels_in(folder, f"{heading},file,label\n0,a.jpg,2\n") == {"a.jpg": 2}


def test_unlisted_pictures_are_mentioned(folder, capsys):
    assert labels_in(folder, "a.jpg,2") == {"a.jpg": 2}
    assert "doesn't list 2 of the pictures: b c.PNG" in capsys.readouterr().err


def test_a_first_line_that_may_be_a_row_is_mentioned(folder, capsys):
    assert labels_in(folder, "file,label\n" + PLAIN) == LABELS
    assert capsys.readouterr().err == ""
    assert labels_in(folder, "djpg,cat\n" + PLAIN) == LABELS
    assert "taken as a title or a header: 'djpg,cat'" in capsys.readouterr().err


def test_a_list_over_the_limit_is_refused(folder, monkeypatch):
    monkeypatch.setattr(text, "MAX_TEXT_BYTES", 10)
    with pytest.raises(InputError, match="over the limit"):
        labels_in(folder, PLAIN)


@pytest.mark.parametrize(
    "content",
    [
        "/stem/Conv\nblock.*\nmy dense\n",
        "\ufefflayer name\r\n\r\n/stem/Conv\r\nblock.*\r\nmy dense",
        "# Too noisy\n/stem/Conv  # the first\nblock.*;\nmy dense;\n",
        "/stem/Conv block.*, my dense",
        "/stem/Conv\tblock.*\t'my dense'".encode("utf-16"),
        'Kept in float\nwhy,layer\nnoisy,/stem/Conv\n"a, b",block.*\n,my dense\n',
    ],
)
def test_layer_lists_as_people_save_them(folder, content):
    found = read_layer_list(saved(folder, content), LAYERS)
    assert [name for _, name in found] == ["/stem/Conv", "block.*", "my dense"]


def test_a_layers_own_name_is_neither_split_nor_taken_for_a_header(folder):
    assert split_layers("head, last", LAYERS) == ["head, last"]
    assert split_layers('fc,"head, last"', LAYERS) == ["fc", "head, last"]
    assert read_layer_list(saved(folder, "layer\nfc"), {"layer", "fc"}) == [(1, "layer"), (2, "fc")]


_PIECES = [*LABELS, *LAYERS, *"\n\n\n,,;\t |\"'#\r\0\\/*.-09", "label", "layer", "1e5", "\ufeff"]
_CONTENTS = st.one_of(
    st.lists(st.sampled_from([*_PIECES, "x" * 300]), max_size=20).map("".join),
    st.builds(
        lambda i, it: PLAIN[:i] + it + PLAIN[i:], st.integers(0, 30), st.sampled_from(_PIECES)
    ),
    st.binary(max_size=20),
)


@FUZZ
@given(_CONTENTS)
def test_any_label_list_loads_whole_or_is_refused(folder, content):
    path = saved(folder, content)
    try:
        paths, labels, _ = find_pictures(folder, path)
    except InputError as error:
        refusal = str(error)
    else:
        refusal = str(path)
        assert all(each.is_file() for each in paths)
        assert len(paths) == len(labels) > 0
        lines = text.read_lines(path)
        rows = {n for n, line in lines if line.startswith(tuple(f"{name}," for name in LABELS))}
        assert rows <= {row.line for row in read_label_list(path)}
    assert refusal.startswith(str(path))


@FUZZ
@given(_CONTENTS)
def test_any_layer_list_loads_or_is_refused(folder, content):
    path = saved(folder, content)
    try:
        found = read_layer_list(path, LAYERS)
    except InputError as error:
        refusal = str(error)
    else:
        refusal = str(path)
        assert all(name and name == name.strip() for _, name in found)
        assert {(n, line) for n, line in text.read_lines(path) if line in LAYERS} <= set(found)
    assert refusal.startswith(str(path))
