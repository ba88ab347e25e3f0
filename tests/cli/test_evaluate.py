import contextlib
import io
import json
import shlex
from pathlib import Path

import duckdb
import numpy as np
import pandas as pd
import pytest
import pytrec_eval
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from sklearn import metrics as sk

import metrix
from metrix._cli import main

pytestmark = pytest.mark.usefixtures("quick_compiles")

RNG, ROWS = np.random.default_rng(0), 120
FRAME = pd.DataFrame({"truth": RNG.choice(["cat", "dog", "o'wl"], ROWS), "id": range(ROWS)})
for name, share in (("old", 0.9), ("new", 0.4)):
    FRAME[name] = np.where(RNG.random(ROWS) < share, FRAME.truth, "dog")
FRAME["kind"] = np.where(FRAME.truth == "cat", "fraud", "legit")
FRAME["p"] = ((FRAME.truth == "cat") * 0.3 + RNG.random(ROWS) * 0.7).round(4)
FRAME["language"], FRAME["doc"] = RNG.choice(["de", "en"], ROWS), np.arange(ROWS) // 4
CSV = FRAME.to_csv(index=False)


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("a.csv").write_text(CSV)

    def run(command, status=0):
        found = main(["evaluate", "--json", *shlex.split(command)])
        out, error = capsys.readouterr()
        assert found == status, error
        return json.loads(out) if out else error

    return run


def as_a_spreadsheet_saves_it(path, encoding):
    lines = FRAME.rename(columns=str.title).to_csv(index=False, sep=";", decimal=",").splitlines()
    lines = ["Run of Friday", ";;", *lines[:5], "", ";;;", *lines[5:], ";;"]
    Path(path).write_text("\n".join(lines), encoding, newline="\r\n")


WRITERS = {
    "a.csv": lambda path: None,
    "a[1].TSV": lambda path: FRAME.to_csv(path, sep="\t"),
    "b.csv": lambda path: as_a_spreadsheet_saves_it(path, "utf-8-sig"),
    "c.txt": lambda path: as_a_spreadsheet_saves_it(path, "utf-16"),
    "a.jsonl": lambda path: FRAME.to_json(path, orient="records", lines=True),
    "a.json": lambda path: FRAME.to_json(path, orient="records", indent=1),
    "a.parquet": lambda path: duckdb.read_csv("a.csv").write_parquet(path),
}


@pytest.mark.parametrize("path", WRITERS)
def test_every_form_gives_scikit_learns_values(run, path):
    WRITERS[path](path)
    found = run(f"{path} --label truth --pred new --metrics acc,f1 --by language --cluster doc")
    german, values = FRAME[FRAME.language == "de"], found["metrics"]
    assert values["accuracy"] == sk.accuracy_score(FRAME.truth, FRAME.new)
    assert values["f1_macro"] == pytest.approx(sk.f1_score(FRAME.truth, FRAME.new, average="macro"))
    assert values["accuracy_by_group/de"] == sk.accuracy_score(german.truth, german.new)
    assert (
        found["intervals"]["accuracy"][0] < values["accuracy"] < found["intervals"]["accuracy"][1]
    )
    found = run(f"{path} --label kind --pred p --positive fraud --metrics auroc,f1:threshold=0.5")
    wanted = (
        sk.roc_auc_score(FRAME.kind == "fraud", FRAME.p),
        sk.f1_score(FRAME.kind == "fraud", FRAME.p > 0.5),
    )
    assert list(found["metrics"].values()) == pytest.approx(wanted)


def test_two_columns_or_two_files_get_the_verdict_of_compare(run):
    wanted = metrix.compare_predictions(FRAME.truth, FRAME.old, FRAME.new).metrics["accuracy"]
    FRAME.sample(frac=1, random_state=0).drop(columns="truth").to_csv("b.csv")
    for files in ("a.csv", "a.csv b.csv --id id"):
        found = run(f"{files} --label truth --pred old --pred new --max-drop 0.01 --html a.html", 1)
        assert found["metrics"]["accuracy"]["interval"] == list(wanted.interval)
        assert found["examples_per_second"] == {"baseline": None, "candidate": None}
    assert "fail" in Path("a.html").read_text()
    run("a.csv --label truth --pred new --pred old --max-drop 0.01", 0)


def test_the_harnesss_logs_are_read_as_they_are(run):
    for name in ("old", "new"):
        logs = (
            {"doc_id": at, "doc": {"q": [at] * (at % 3)}, "filter": kind, "acc": float(right)}
            for kind in ("strict", "loose")
            for at, right in enumerate((FRAME[name] == FRAME.truth) | (kind == "loose"))
        )
        Path(f"{name}.jsonl").write_text("\n".join(map(json.dumps, logs)))
    assert "--where filter=loose" in run("old.jsonl --pred acc", 2)
    found = run("old.jsonl new.jsonl --id doc_id --pred acc --where filter=strict")["metrics"]
    assert found["score"]["candidate"] == np.mean(FRAME.new == FRAME.truth)
    run("old.jsonl new.jsonl --id doc_id --pred acc --where filter=loose --max-drop 0.001", 3)


@pytest.mark.parametrize(
    ("content", "flags", "message"),
    [
        ('Title\ny,p\n\n"a\nb",a\n,b', "", "line 6: 'y' is empty"),
        ("y,p\n1,1\n0,NA\n", "", "line 3: 'p' ('NA') is no number"),
        ("y,p\n1,1\n0,0,5\n", "--metrics mae", "more cells than the header: 0 | 0 | 5"),
        ("y;p\n1;1,250\n2;3\n", "--metrics mae", "line 2: 'p' ('1,250') may have a decimal mark"),
        ("y,p\ncaf\u00e9,cafe\u0301\n", "", "in Unicode form"),
        ("y,p\ncat,Cat\n", "", "differ only in letter case"),
        ("y,p\nham,0.2\nspam,0.9\n", "--metrics auroc", "say which, with --positive"),
        ("y,p\n1.5,1.2\n", "", "name --metrics for numbers"),
        ("y,q\n1,1\n", "", "no column named 'p'; its columns are 'y', 'q'"),
        ("y,p\n", "", "has no rows"),
        ("y,p,i\n1,1,7\n0,0,7\n", "--id i", "line 3: 'i' ('7') is repeated"),
        ("y,p,id\n1,1,0\n", "a.csv --id id", "a.csv, line 3: 'id' ('1') is missing from b.csv"),
        ('y,p,text\na,a,"x\nb,b,y\n', "", "unterminated quote"),
        ('y,p,text\na,a,"x\nb,b,"y" z\n', "", "unterminated quote"),
        ("y,p\na,a\ny,p\nb,b\n", "", "the header comes again"),
        ('y,p,text\na,a,"x\nb,a,y\n\nb,b,5"\nb,b,z', "", "line 5: a quote ends here"),
        ("y,p\n0,no\n1,yes", "", "the predictions ('no', 'yes') have no class in common"),
        ('y,p\n0,"[1, 0]"\n1,"[0, 1]"', "--metrics top2", "save lists as Parquet"),
        ("y,p\n0,0.2\n1,0.7", "--metrics auroc,f1", "pass --metrics NAME:threshold=0.5"),
        ("y,p\na b,\nTotal", "--metrics wer", "line 3: 'p' is empty"),
        ("y,p\n0,0.2\n1,0.7", "--metrics ce", '"bce"'),
        ("y,p\n0,0\n1,1", "--by y --by p", "--by takes one value"),
        ("y,p,q\n0,0,1\n1,1,1", "--pred q --max-drop 1", "would let anything pass"),
        ("y,p\na,a\nNA,b\n", "", "line 3: 'y' ('NA') stands for an empty cell"),
        ("y,p,s\na,a,t\nb,a,\n", "--where s=t", "line 3: 's' is empty"),
        ('y,p\n1,"1,5"\n', "--metrics mae --decimal .", "('1,5') is no number"),
        ("y,p\ncat,0\ndog,2\nowl,1\n", "", "give both as names, or both as ids"),
        ("y,p\ncat,cat\ndog,owl\n", "--metrics acc,mae", "is no number"),
        ("y,p\n0,0.2\n1,0.9\n", "", "name --metrics for scores"),
        ("y,p\nham,0.2\nspam,0.9\n", "--metrics auroc:num_classes=2", "say which"),
        ("y,p\nb,0.2\na,0.9\n", """--metrics 'auroc:class_names=["b","a"]'""", "leave class_names"),
        ("y,p\n0,0\n1,1\n", "--metrics auroc --positive 0", "may be a class, or a score"),
    ],
)
def test_nothing_is_dropped_or_guessed(run, content, flags, message):
    Path("b.csv").write_text(content)
    assert message in run(f"b.csv {flags} --label y --pred p", 2)


def write_lines(labels, preds):
    rows = ({"y": y, "p": p} for y, p in zip(labels, preds, strict=True))
    Path("b.jsonl").write_text("\n".join(map(json.dumps, rows)))


@pytest.mark.parametrize(
    ("labels", "preds", "metric"),
    [
        (["cat", "7"], ["owl", 7], "acc"),
        (["01-02-2020", "03-04-2021"], ["01-02-2020", "never"], "acc"),
        ([1.0, 2.0], ["1", "none"], "acc"),
        ([["x y", "z"], ["w"]], ["z", "v"], "token_f1"),
        ([["B-A", "O"], ["B-A"]], [["B-A", "O"], ["B-B"]], "entity_f1"),
        (["a", "b"], [["a", "b", "a"], ["a", "b", "a"]], "majority_vote"),
    ],
)
def test_json_values_are_read_as_they_were_written(run, labels, preds, metric):
    write_lines(labels, preds)
    assert [*run(f"b.jsonl --label y --pred p --metrics {metric}")["metrics"].values()] == [0.5]


@pytest.mark.parametrize(
    ("preds", "flags", "message"),
    [
        ([1, np.nan], "", "line 2: 'p' ('nan') is empty"),
        ([[1, 0], [None, 1]], "--label y", "has an empty entry"),
        ([{"a": 0}, {"a": 1}], "--label y", "holds an object"),
        ([[-30, 5], [-20, 8]], "", "holds lists"),
    ],
)
def test_json_values_that_are_no_predictions_are_named(run, preds, flags, message):
    write_lines([0, 1], preds)
    assert message in run(f"b.jsonl --pred p {flags}", 2)


def test_json_of_columns_is_not_one_example(run):
    Path("b.json").write_text('{"y": [1, 0], "p": [1, 1]}')
    assert "holds one object" in run("b.json --label y --pred p --metrics mae", 2)


def test_a_lone_column_keeps_its_empty_cells(run):
    pd.DataFrame({"p": [1, None, 0]}).to_csv("b.csv", index=False)
    assert "line 3: 'p' is empty" in run("b.csv --pred p", 2)


@pytest.mark.parametrize(("column", "flags"), [("truth", "--label truth"), ("doc_hash", "")])
def test_joined_rows_must_be_the_same_examples(run, column, flags):
    frame = FRAME[["id", "doc"]].assign(**{column: FRAME.truth})
    frame.to_csv("a.csv")
    frame.assign(id=FRAME.id[::-1].to_numpy()).to_csv("b.csv")
    assert "must hold the same examples" in run(f"a.csv b.csv --id id --pred doc {flags}", 2)


def test_windows_text_truth_values_and_clusters(run):
    Path("b.csv").write_bytes(b"y,p,t,s\r\no\x92wl,5,True,0.9\ncat,7,False,0.2\rcat,7,False,0.1")
    assert run("b.csv --label y --pred p --metrics ari")["metrics"] == {"adjusted_rand": 1}
    assert run("b.csv --label t --pred s --metrics auroc --positive True")["metrics"]["auroc"] == 1


def test_labels_may_lie_in_a_file_of_their_own(run):
    FRAME.assign(y=FRAME.truth == "dog", late=FRAME.id > 50)[["id", "y", "late"]].to_csv("gold.csv")
    FRAME.assign(y=FRAME.new == "dog")[["id", "y"]][::-1].to_csv("sent.csv")
    flags = "--id id --label y --pred y --by late --metrics mcc,confusion_matrix"
    found = run(f"sent.csv --labels gold.csv {flags}")["metrics"]
    pair = np.array([FRAME.truth == "dog", FRAME.new == "dog"])
    assert found["mcc"] == pytest.approx(sk.matthews_corrcoef(*pair))
    assert found["mcc_by_group/True"] == pytest.approx(sk.matthews_corrcoef(*pair[:, 51:]))
    assert found["confusion_matrix/0/1"] == sk.confusion_matrix(*pair)[0, 1]


def test_ratings_are_ranked(run):
    FRAME.assign(stars=(FRAME.p * 5).astype(int), y=FRAME.kind == "fraud").to_csv("b.csv")
    wanted = sk.roc_auc_score(FRAME.kind == "fraud", (FRAME.p * 5).astype(int))
    found = run("b.csv --label y --pred stars --metrics auroc")["metrics"]
    assert found == {"auroc": pytest.approx(wanted)}


def test_predicted_texts_may_be_empty_or_of_several_lines(run):
    Path("b.csv").write_text('y,p\na b,\nc d,"c\nd"\ne f g,"e\nf, g"\n')
    assert run("b.csv --label y --pred p --metrics wer")["metrics"] == {"wer": pytest.approx(3 / 7)}
    assert "line 2: 'p' is empty" in run("b.csv --label p --pred y --metrics wer", 2)


def test_numbers_texts_and_lists_of_scores(run):
    Path("b.csv").write_text("y;p\n1.000,5;1,250\n2;3\n")
    assert run("b.csv --label y --pred p --metrics mae --decimal ,")["metrics"] == {"mae": 500.125}
    Path("b.csv").write_text('y,p\n"one, two",one\n42,42\n')
    assert run("b.csv --label y --pred p --metrics wer")["metrics"]["wer"] == pytest.approx(2 / 3)
    Path("b.jsonl").write_text('{"y": 2, "p": [0.5, 0.1, 0.4]}\n{"y": 0, "p": [1, 0, 0]}')
    found = run("b.jsonl --label y --pred p --metrics acc,top2")["metrics"]
    assert list(found.values()) == [0.5, 1]


def test_trec_runs_give_trec_evals_figures(run, rng):
    names = [f"d{number}" for number in range(40)]
    grades = {f"q{x}": {n: int(rng.integers(-1, 3)) for n in names[x::3]} for x in range(12)}
    grades["q0"] = {"d0": 0}
    scores = {f"q{x}": {n: float(rng.integers(4)) for n in names[5:30]} for x in (*range(11), 99)}
    Path("qrels").write_text(
        "".join(f"{q} 0 {n} {g}\n" for q in grades for n, g in grades[q].items())
    )
    Path("run").write_text(
        "".join(f"{q}\tQ0 {n} 1 {s} x\n" for q in scores for n, s in scores[q].items())
    )
    measures = ["ndcg_cut_10", "map", "recip_rank", "recall_5"]
    each = pytrec_eval.RelevanceEvaluator(grades, measures).evaluate(scores).values()
    wanted = [sum(x[name] for x in each) / len(grades) for name in measures]
    found = run("run --labels qrels --metrics ndcg@10,mean_average_precision,mrr,recall@5")
    assert list(found["metrics"].values()) == pytest.approx(wanted)
    Path("same").write_text(Path("run").read_text())
    assert run("run same --labels qrels")["metrics"]["mrr"]["candidate"] == pytest.approx(wanted[2])


def test_cocos_files_give_pycocotools_figures(run, rng):
    boxes = [
        {"id": at + 1, "image_id": int(rng.integers(9)), "category_id": int(rng.choice([3, 7]))}
        | {"bbox": (box := rng.uniform(5, 150, 4).tolist()), "area": box[2] * box[3] / 2}
        | {"iscrowd": int(at % 9 == 0)}
        for at in range(40)
    ]
    found = [
        {"image_id": x["image_id"], "category_id": x["category_id"], "score": int(rng.integers(3))}
        | {"bbox": (x["bbox"] * rng.uniform(0.85, 1.15, 4)).tolist()}
        for x in boxes[5:] * 2
    ]
    truth = {"images": [{"id": x} for x in range(10)], "categories": [{"id": 3}, {"id": 7}]}
    Path("truth.json").write_text(json.dumps(truth | {"annotations": boxes, "info": {}}))
    Path("found.json").write_text(json.dumps(found))
    with contextlib.redirect_stdout(io.StringIO()):
        reference = COCOeval(own := COCO("truth.json"), own.loadRes("found.json"), "bbox")
        for step in (reference.evaluate, reference.accumulate, reference.summarize):
            step()
    values = run("found.json --labels truth.json")["metrics"]
    assert [-1 if x is None else x for x in values.values()] == pytest.approx(reference.stats, 1e-6)
    Path("same.json").write_text(json.dumps(found))
    assert run("found.json same.json --labels truth.json")["metrics"]["detection/ap"]["delta"] == 0
