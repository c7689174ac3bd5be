"""The book's rows come out of any copy of a data set, or an error says what differs."""

import io
import json
import re
from zipfile import ZipFile

import datasets
import numpy as np
import pytest
from datasets import ClassLabel, Dataset
from PIL import Image

from adapterbook.data import copies, samples
from adapterbook.data.fetching import fetch
from adapterbook.data.loading import load
from adapterbook.data.sources import SOURCES, SUITES, members
from adapterbook.data.task import describe
from adapterbook.errors import InputError, OtherRowsError
from adapterbook.runs.record import Record
from adapterbook.runs.settings import load_settings
from adapterbook.runs.staleness import Checker
from adapterbook.runs.store import Store
from adapterbook.runs.training.models import REVISIONS
from toy_book import CHECKOUT

pytestmark = pytest.mark.usefixtures("root")
LISTS = samples.FOLDER
NAMES = [path.relative_to(LISTS).with_suffix("").as_posix() for path in LISTS.rglob("*.json")]
TEXTS = [(f"row {at}", at % 2) for at in range(40)]
CHOSEN = [TEXTS[at] for at in (31, 4, 17, 8, 8, 23, 2, 39, 12, 5)]
PIXELS = np.random.RandomState(0).randint(256, size=(30, 4, 5, 3), dtype=np.uint8)


def picture(at, kind="PNG", **options):
    Image.fromarray(PIXELS[at]).save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def archive(files):
    with ZipFile(file := io.BytesIO(), "w") as opened:
        for name, content in files.items():
            opened.writestr(name, content)
    return file.getvalue()


@pytest.fixture
def relist(tmp_path, monkeypatch):
    """Put other rows in a set's list. Its public files and its reader stay as they are."""

    def change(name, **splits):
        stored = json.loads((LISTS / f"{name}.json").read_text())
        for split, rows in splits.items():
            stored["splits"][split] |= samples.describe(rows)
        monkeypatch.setattr(samples, "FOLDER", tmp_path / "lists")
        (path := samples.FOLDER / f"{name}.json").parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(stored))

    return change


@pytest.fixture
def public(monkeypatch):
    """The public files, by the ends of their addresses."""
    files = {}

    def urlopen(url, timeout):
        (content,) = (content for end, content in files.items() if url.endswith(end))
        return io.BytesIO(content if isinstance(content, bytes) else content.encode())

    monkeypatch.setattr(copies, "urlopen", urlopen)
    return files


def supply(root, name, split, rows):
    columns = dict(zip(SOURCES[name].columns.values(), zip(*rows, strict=True), strict=True))
    table = Dataset.from_dict(columns)
    if isinstance(rows[0][0], bytes):
        table = table.cast_column(next(iter(columns)), datasets.Image())
    table.to_parquet(root / name / f"{split}.parquet")


def tsv(rows):
    return "sentence\tlabel\n" + "".join(f"{text}\t{label}\n" for text, label in rows)


def test_the_source_the_whole_set_and_the_sample_give_the_same_rows(root, relist, public):
    relist("glue/sst2", train=CHOSEN)
    public["SST-2/train_full.tsv"] = tsv(TEXTS)
    downloaded = load("glue/sst2")
    public.clear()
    assert describe(load("glue/sst2")) == describe(downloaded)
    for rows in (TEXTS[::-1], CHOSEN):
        supply(root, "glue/sst2", "train", rows)
        assert describe(load("glue/sst2")) == describe(downloaded)
    assert downloaded[0].labels == ("negative", "positive")
    rows = fetch("glue/sst2", SOURCES["glue/sst2"], "train")
    assert [(row["sentence"], row["label"]) for row in rows] == CHOSEN


def test_other_rows_are_refused_and_the_error_says_what_differs(root, relist, public):
    relist("glue/sst2", train=CHOSEN)
    public["train_full.tsv"] = tsv(TEXTS[:20])
    with pytest.raises(OtherRowsError, match=r"train_full\.tsv lacks 3 of the 10 train rows"):
        load("glue/sst2")
    supply(root, "glue/sst2", "train", [*CHOSEN[:2], ("row 17", 0), *CHOSEN[3:]])
    with pytest.raises(OtherRowsError, match=r"lacks 1 of .* row 2 .* differ: label\. .*whole"):
        load("glue/sst2")


def test_an_error_page_is_not_kept(relist, public):
    relist("glue/sst2", train=CHOSEN)
    public["train_full.tsv"] = "<html>Sign in</html>"
    with pytest.raises(InputError, match="could not be read"):
        load("glue/sst2")
    public["train_full.tsv"] = tsv(TEXTS)
    assert len(load("glue/sst2")[0].train) > 5


def test_a_split_may_be_cut_from_another_split_of_the_source(root, relist):
    rows = [("Rate it.", text, "good") for text, _ in TEXTS]
    relist("long_sequence/imdb", train=rows[:10], test=rows[12:9:-1])
    supply(root, "long_sequence/imdb", "train", rows[:20])
    supply(root, "long_sequence/imdb", "test", rows[20:])
    (task,) = load("long_sequence/imdb", test=True)
    assert list(task.test["text"]) == ["row 12", "row 11", "row 10"]


def test_the_whole_set_is_never_the_sample(root, relist, monkeypatch):
    relist("glue/sst2", train=CHOSEN)
    supply(root, "glue/sst2", "train", TEXTS[:30])
    assert describe(load("glue/sst2", whole=True))["rows"] == {"train": 24, "validation": 6}
    supply(root, "glue/sst2", "train", CHOSEN)
    with pytest.raises(InputError, match="holds only the book's sample"):
        load("glue/sst2", whole=True)
    texts, labels = zip(*TEXTS, strict=True)
    hub = Dataset.from_dict({"sentence": texts, "label": labels})
    hub = hub.cast_column("label", ClassLabel(num_classes=2))
    monkeypatch.setattr(datasets, "load_dataset", lambda *name, split: hub)
    assert describe(load("glue/sst2", whole=True))["rows"] == {"train": 32, "validation": 8}


def test_no_encoder_moves_the_fingerprint_of_the_original_signs(root, relist, public):
    train, test = [(at, at % 2) for at in range(19, 4, -1)], [(25, 1), (21, 0)]
    splits = {"train": train, "test": test}
    relist("gtsrb_original", **{s: [(picture(at), y) for at, y in splits[s]] for s in splits})
    files = {f"Training/Images/{at % 2:05}/{at}.ppm": picture(at, "PPM") for at in range(20)}
    files |= {f"Test/Images/{at}.ppm": picture(at, "PPM") for at in (21, 25)}
    files["Test/GT-final_test.csv"] = "Filename;Width;ClassId\n21.ppm;5;0\n25.ppm;5;1\n"
    public[".zip"] = archive({f"signs-0/GTSRB/Final_{name}": data for name, data in files.items()})
    downloaded = load("gtsrb_original", test=True)
    assert (np.asarray(downloaded[0].test[0]["image"]) == PIXELS[25]).all()
    for split, rows in splits.items():
        supply(root, "gtsrb_original", split, [(picture(a, compress_level=0), y) for a, y in rows])
    assert describe(load("gtsrb_original", test=True)) == describe(downloaded)
    supply(root, "gtsrb_original", "test", [(picture(25, "JPEG"), 1), (b"cut short", 0)])
    with pytest.raises(OtherRowsError, match=r"lacks 2 of the 2 test rows.* differ: image\."):
        load("gtsrb_original", test=True)


def numbered(**row):
    return json.dumps({"0": row})


PAIR = {"text_a": '"Is ""a"" b?"', "text_b": "c"}
PROMPT = 'first sentence: "Is ""a"" b?"\nsecond sentence: c'
JPEG = picture(0, "JPEG")
#: For a set and a split: a file in the source's layout, and the row in it.
LAYOUTS = {
    "cifar100 test": (
        archive({"c-0/test/baby/b_1.png": b"1", "c-0/train/bear/b_2.png": b"2", "c-0/a.md": ""}),
        (b"1", 2),
    ),
    "omniglot test": (archive({"images_1/Balinese/character02/1_01.png": b"1"}), (b"1", 1)),
    "dtd10_original test": (archive({"d-0/images/braided/braided_1.jpg": b"1"}), (b"1", 2)),
    "dreambooth_original/dog6 train": (JPEG, (JPEG,)),
    "banking77 test": ('text,category\r\n"\nA, b",card_linking\r\n', ("\nA, b", 1)),
    "gsm8k/main test": ('{"question": "q", "answer": "#### 1"}\n', ("q", "#### 1")),
    "glue/cola train": (numbered(text_a="a", text_b=None, label="0"), ("a", 0)),
    "glue/cola validation": ("gj04\t0\t*\ta\n", ("a", 0)),
    "glue/mrpc validation": ('\ufeffQuality\t#1\t#2\tA\tB\n1\t7\t8\t" a\tb\n', ('" a', "b", 1)),
    "glue/rte validation": ("index\tA\tB\tlabel\n0\ta\tb\tnot_entailment\n", ("a", "b", 1)),
    "glue/stsb train": (numbered(text_a="a", text_b="b", label="4.4"), ("a", "b", 4.4)),
    "glue/qqp train": (numbered(**PAIR, label="1"), ('Is "a" b?', "c", 1)),
    "glue/qqp validation": (
        json.dumps([{"sentence": PROMPT, "label": "False"}]),
        ('Is "a" b?', "c", 0),
    ),
    "long_sequence/yahoo test": (numbered(ori="q", label="2"), (copies._YAHOO, "q", "Health")),
}


@pytest.mark.parametrize("which", LAYOUTS)
def test_each_layout_is_read(which, public):
    name, split = which.split()
    public[""], row = LAYOUTS[which]
    sample = samples.find(name)
    assert copies.download(sample.splits[split]["files"][0], sample.reader, sample.labels) == [row]


@pytest.mark.parametrize("name", ["gtsrb", "dtd10", "dtd10/banded", "dreambooth/dog6"])
def test_a_sample_with_no_public_source_names_the_set_to_use(name):
    with pytest.raises(InputError, match=f"encoded again.* Use {name.split('/')[0]}_original"):
        load(name)


@pytest.mark.parametrize("name", NAMES)
def test_a_list_is_whole_and_its_files_are_pinned(name):
    sample, source = samples.find(name), SOURCES.get(name)
    if source:
        assert sample.columns == list(dict.fromkeys(source.columns.values()))
        assert set(sample.splits) == {source.train, source.test} - {None}
    for split in sample.splits.values():
        assert len(" ".join(split["rows"]).split()) == split["count"]
        assert bool(split["files"]) == (sample.reader in copies.READERS)
        assert all(re.search(r"/[0-9a-f]{40}[/.]", address) for address in split["files"])
        if source and source.urls and sample.complete:
            assert set(split["files"]) <= set(source.urls.values())


@pytest.fixture(scope="module")
def records():
    return [Record.read(path) for path in sorted((CHECKOUT / "book" / "results").glob("*.json"))]


def test_every_record_rests_on_listed_rows_and_a_pinned_model(records):
    for record in records:
        assert REVISIONS[record.spec.model] == record.outcome.model_revision
    for name in {record.spec.data.name for record in records}:
        parts = [*SUITES[name].train, *SUITES[name].tests] if name in SUITES else members(name)
        for part in parts:
            if not part.startswith(("digits", "generated/", "prepared/")):
                assert re.sub(r"^(dtd10\w*)/.*", r"\1", part) in NAMES


def test_other_rows_in_the_folder_leave_the_books_records_standing(root, records):
    supply(root, "glue/sst2", "train", TEXTS)
    spec = next(each.spec for each in records if each.spec.data.name == "glue/sst2")
    store = Store(folder=root / "runs", book=CHECKOUT / "book" / "results")
    assert store.locate(spec.key)
    assert not Checker(store).stale(spec)
    assert spec.but(data=spec.data.but(whole=True)).key != spec.key


def test_only_the_paper_scale_reads_whole_sets():
    for path in (CHECKOUT / "notebooks").rglob("*.yml"):
        assert load_settings(path, "paper").data.whole
        assert not load_settings(path, "cpu").data.whole
