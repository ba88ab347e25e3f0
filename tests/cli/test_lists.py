import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from metrix._cli.data import text
from metrix._cli.data.folders import find_pictures
from metrix._cli.data.label_list import read_label_list
from metrix._cli.data.layer_list import read_layer_list, split_layers
from metrix._cli.output import InputError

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


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32", "cp1252"])
@pytest.mark.parametrize("content", ["€", "a»", "é.jpg,1", "\x1b[0m;;;,,,%%%", "+/v8 a+b-"])
def test_text_that_is_unlike_prose_is_decoded_as_it_was_written(folder, content, encoding):
    assert text.read_lines(saved(folder, content.encode(encoding))) == [(1, content)]


@pytest.fixture
def published(tmp_path):
    """Reads a list beside these files, and gives each file's label."""

    def read(files, content, class_names=None, names_file="names.txt"):
        folder = tmp_path / "set"
        for name in files.split():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).touch()
        names = class_names and saved(folder, class_names, names_file)
        paths, labels, read.classes = find_pictures(folder, saved(folder, content), names)
        found = dict(zip(paths, labels, strict=True))
        return [found[folder / name] for name in files.split() if folder / name in found]

    return read


@pytest.mark.parametrize(
    ("files", "content"),
    [
        ("1.png 2.png 3.png", "id,label\n1,truck\n2,cat\n3,frog\n"),
        ("1.png 2.png 3.png", "Set 1\nid,label\n3,1\n1,2\n2,0\n"),
        ("1.png 2.png 3.png", "label,id\n2,1\n0,2\n1,3\n"),
        ("001.png 002.png 010.png", "id,label\n1,2\n2.0,0\n010,1\n"),
        ("1.png 2.png 3.png", "1 2\n2 0\n3 1\n"),
        ("0.png 1.png 2.png", ",id,label\n0,2,1\n1,0,2\n2,1,0\n"),
        ("0.png 1.png 2.png", "n,image_id,label\n0,2,1\n1,0,2\n2,1,0\n"),
        ("0.png 1.png 2.png", "2,0.png\n0,1.png\n1,2.png\n"),
        ("0a1f.jpg 77.b.jpg c3.JPG", "id,breed\n0a1f,pug\n77.b,boxer\nc3,collie\n"),
        (
            "n9/pic_7.JPEG n1/pic_8.JPEG pic_9.JPEG",
            "ImageId,PredictionString\npic_7,n9 4 5 60 70 \npic_8,n1 1 2 3 4 n1 5 6 7 8 \n"
            "pic_9,n5 0 0 9 9\n",
        ),
        (
            "images/val_0.JPEG images/val_1.JPEG images/val_2.JPEG",
            "val_0.JPEG\tn9\t0\t32\t44\t62\nval_1.JPEG\tn1\t1\t2\t3\t4\nval_2.JPEG\tn5\t0\t0\t9\t9",
        ),
        ("a.jpg b.jpg c.jpg", "a.jpg,1,2,3,4,pug\nb.jpg,1,2,3,4,boxer\nc.jpg,1,2,3,4,collie\n"),
        ("a.jpg x/a.jpg y/a.jpg", "a 2\nx/a 0\ny\\a 1\n"),
    ],
)
def test_label_lists_as_data_sets_publish_them(published, files, content):
    assert published(files, content) == [2, 0, 1]


@pytest.mark.parametrize(
    ("files", "content", "message"),
    [
        ("1.png 2.png", "id,label\n9,frog\n1,cat\n", "line 2: there is no picture '9'"),
        ("1.png 2.png", "id,label\n1,frog\n9,cat\n", "line 3: there is no picture '9'"),
        ("1.png 2.png", "id,label\n9,1\n8,2\n", "line 2: there is no picture '9'"),
        ("a.png", "id,label\nb,frog\na,cat\n", "line 2: there is no picture 'b'"),
        ("1.png 2.png", "1,2\n2,1\n", "can't tell which column names the pictures"),
        ("1.png 1.jpg", "id,label\n1,frog\n", "'1' may be any of"),
        ("train/a.png test/a.png", "a.png,1\n", r"'a\.png' may be any of"),
        ("a.png", "a,n1 1 2 3 4 n2 1 2 3 4\n", "boxes of several classes"),
        ("a.png", "a.png 3 0 32 44 62\n", "can't tell which of 6 columns"),
    ],
)
def test_an_unclear_published_list_is_refused(published, files, content, message):
    with pytest.raises(InputError, match=message):
        published(files, content)


@pytest.mark.parametrize(
    ("labels", "names"),
    [
        ("owl,cat", "cat\ntiger cat\ndog\nowl\n"),
        ("Owl,tiger_cat", "Birds and beasts\nclass\ntiger cat\ntiger\ndog\nowl\n"),
        ("owl,cat", '"cat", "eel", "dog", "owl"'),
        ("n03,n09", "n09 tench, Tinca tinca\nn01 crane\nn02 crane\nn03 owl\n"),
        ("owl,Tinca tinca", "n09\ttench, Tinca tinca\nn01\tcrane\nn02\tcrane\nn03\towl\n"),
        ("owl,cat", "index,name\n3,owl\n0,cat\n1,eel\n2,dog\n"),
        ("owl,cat", "owl;3\ncat;0\neel;1\ndog;2\n"),
        ("owl,cat", "{0: 'cat, true cat',\n 1: 'eel',\n 2: 'dog',\n 3: 'owl'}\n"),
        ("2,1", "1\n10\n11\n2\n"),
        ("type 0,type 3", "type 3\ntype 2\ntype 1\ntype 0\n"),
        ("1 star,4 stars", "4 stars\n3 stars\n2 stars\n1 star\n"),
        ("a,A", "A\nB\nb\na\n"),
        ("owl,cat", '["cat", "eel", "dog", "owl"] '),
        ("n3,n0", '{"3": ["n3", "owl"], "0": ["n0", "cat"], "1": ["n1", "a"], "2": ["n2", "b"]} '),
        ("owl,cat", '{"id2label": {"0": "cat", "1": "eel", "3": "owl", "2": "dog"}, "tie": true} '),
        ("owl,cat", '{"owl": 3, "cat": 0, "eel": 1, "dog": 2} '),
    ],
)
def test_class_names_number_the_labels_in_their_own_order(published, labels, names):
    content = "a.png,{}\nb.png,{}\n".format(*labels.split(","))
    name = "names.json" if names.endswith(" ") else "names.txt"
    assert (published("a.png b.png", content, names, name), published.classes) == ([3, 0], 4)


@pytest.mark.parametrize(
    ("label", "message"),
    [("tiger", r"line 1: 'tiger' is not in .*names\.txt"), ("crane", "each of classes 1, 2")],
)
def test_a_label_must_be_exactly_one_of_the_class_names(published, label, message):
    with pytest.raises(InputError, match=message):
        published("a.png", f"a.png,{label}", "tiger shark\ncrane\ncrane\n")
