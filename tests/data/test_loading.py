import io
import json
from collections import Counter
from functools import partial

import datasets
import numpy as np
import pytest
from datasets import ClassLabel, Dataset
from PIL import Image

from adapterbook.data import copies
from adapterbook.data.cutting import identities
from adapterbook.data.loading import load
from adapterbook.data.sources import ORDERS, SOURCES
from adapterbook.data.task import describe, save_tasks
from adapterbook.errors import InputError


def sentences(texts, classes=2):
    labels = [index % classes for index in range(len(texts))]
    rows = Dataset.from_dict({"sentence": texts, "label": labels})
    return rows.cast_column("label", ClassLabel(names=[f"c{n}" for n in range(classes)]))


def numbered(word, count):
    return [f"{word} {index}" for index in range(count)]


whole = partial(load, whole=True)
pytestmark = pytest.mark.usefixtures("root")


def supply(root, **splits):
    for split, rows in splits.items():
        rows.to_parquet(root / "glue/sst2" / f"{split}.parquet")


def serve(monkeypatch, content):
    asked = []

    def urlopen(url, timeout):
        asked.append(url)
        return io.BytesIO(json.dumps(content(url)).encode())

    monkeypatch.setattr(copies, "urlopen", urlopen)
    return asked


def test_validation_is_stratified_seeded_and_shares_no_input_with_training(root):
    supply(root, train=sentences(numbered("row", 100) + numbered("ROW!  ", 100)))
    (task,) = whole("glue/sst2")
    assert Counter(task.validation["label"]) == {0: 20, 1: 20}
    assert len(task.train) == 160
    assert not set(identities(task.train)) & set(identities(task.validation))
    assert describe(whole("glue/sst2")) == describe([task])
    assert (
        describe(whole("glue/sst2", split_seed=1))["split_hash"] != describe([task])["split_hash"]
    )


def test_numbers_keep_inputs_apart():
    texts = ["1.5 + 2", "1.5+2", "15+2", "1.5-2"]
    keys = identities(Dataset.from_dict({"text": texts}))
    assert keys[0] == keys[1]
    assert len(set(keys)) == 3


def test_a_leaked_test_row_is_left_out_and_tuning_never_opens_the_test_file(root):
    supply(root, train=sentences(numbered("row", 50)))
    tuning = whole("glue/sst2")
    assert tuning[0].test is None
    with pytest.raises(InputError, match=r"validation\.parquet is missing"):
        whole("glue/sst2", test=True)
    supply(root, validation=sentences(["new", "R ow  7?", "newer"]))
    final = whole("glue/sst2", test=True)
    assert list(final[0].test["text"]) == ["new", "newer"]
    assert describe(final)["rows"]["leaked"] == 1
    assert describe(final)["split_hash"] == describe(tuning)["split_hash"]


def test_classes_are_ordered_as_by_the_authors_of_sd_lora(root):
    supply(root, train=sentences(numbered("row", 2000), classes=200))
    first, second = whole("glue/sst2", classes=4, tasks=2, shots=3, order_seed=1993)
    assert first.labels == ("c168", "c136")
    assert second.labels == ("c168", "c136", "c51", "c9")
    assert Counter(second.train["label"]) == {2: 3, 3: 3}
    for row in [*second.train, *second.validation]:
        assert second.labels[row["label"]] == f"c{int(row['text'].split()[1]) % 200}"
    tuning = whole("glue/sst2", classes=4, tasks=2, shots=3, order_seed=1993, first_tasks=1)
    assert describe(tuning) == describe([first])


def test_samples_keep_every_class():
    (task,) = load("digits", test=True, max_train=50, max_eval=20)
    assert Counter(task.train["label"]) == dict.fromkeys(range(10), 5)
    assert Counter(task.test["label"]) == dict.fromkeys(range(10), 2)
    assert task.train[0]["image"].size == (8, 8)


def test_no_seed_moves_a_test_split_of_our_own():
    one, other = (load("generated/texts", test=True, split_seed=seed)[0] for seed in (0, 1))
    assert one.test.to_dict() == other.test.to_dict()


def test_the_hub_is_used_only_without_a_local_folder(root, monkeypatch):
    asked = []

    def hub(*name, split):
        asked.append((*name, split))
        return sentences(numbered(split, 10))

    monkeypatch.setattr(datasets, "load_dataset", hub)
    assert whole("glue/sst2", test=True)[0].labels == ("c0", "c1")
    assert asked == [("nyu-mll/glue", "sst2", "train"), ("nyu-mll/glue", "sst2", "validation")]
    supply(root, train=sentences(numbered("local", 10)))
    assert whole("glue/sst2")[0].train[0]["text"].startswith("local")
    assert len(asked) == 2


def test_sapts_files_are_read_once_and_in_order(monkeypatch):
    rows = [{"input": text, "output": ["a", "b"]} for text in numbered("row", 10)]
    asked = serve(monkeypatch, lambda url: {"Definition": ["Do it. "], "Instances": rows})
    for _ in range(2):
        first, second = whole("superni/order_1", first_tasks=2)
    assert [url.split("/", 6)[6] for url in asked] == [
        "CL_Benchmark/SuperNI/task1572_samsum_summary/train.json",
        "CL_Benchmark/SuperNI/task363_sst2_polarity_classification/train.json",
    ]
    assert (first.metric, second.metric) == ("rouge_l", "exact_match")
    row = first.train[0]
    assert row["instruction"] == "Definition: Do it.\n\nNow complete the following example -"
    assert (row["answer"], row["references"]) == ("a", ["a", "b"])

    rows = [{"input": text, "output": "B"} for text in numbered("row", 10)]
    serve(monkeypatch, lambda url: {"Definition": [], "Instances": rows})
    row = whole("long_sequence/copa")[0].train[0]
    assert (row["instruction"], row["answer"]) == ("", "B")


def test_llm_adapters_files_are_read(monkeypatch):
    train = [{"original_text": text, "equation": "x=1+1", "ans": 2.0} for text in numbered("q", 9)]
    test = [{"instruction": "new", "input": "", "output": "", "answer": 3}]
    serve(monkeypatch, lambda url: test if url.endswith("mawps/test.json") else train)
    (task,) = whole("arithmetic/mawps", test=True)
    assert (task.train[0]["answer"], task.train[0]["references"]) == ("x=1+1", ["2.0"])
    assert task.test[0]["references"] == ["3"]


@pytest.mark.parametrize("read", [load, whole])
@pytest.mark.parametrize("name", ["cifar100", "glue/rte", "long_sequence/cb"])
def test_a_set_that_cannot_be_had_is_named_with_the_cause_and_the_remedy(name, read):
    message = f"'{name}' is not available.*ConnectionError: no route.*ADAPTERBOOK_DATA.*{name}/"
    with pytest.raises(InputError, match=message) as raised:
        read(name)
    assert isinstance(raised.value.__cause__, ConnectionError)


def test_class_folders(root):
    random = np.random.RandomState(0)
    for split, count in (("train", 5), ("test", 2)):
        for label in ("cat", "dog"):
            (folder := root / "pets" / split / label).mkdir(parents=True)
            (folder / "._0.png").touch()
            for litter in (".ipynb_checkpoints", "@eaDir/0.png"):
                (folder / litter).mkdir(parents=True)
                (folder / litter / "0.png").touch()
            for index in range(count):
                pixels = random.randint(0, 255, (4, 4), dtype=np.uint8)
                Image.fromarray(pixels).save(folder / f"{index}.{'PNG' if index else 'pgm'}")
    found = load("pets", test=True)
    assert found[0].labels == ("cat", "dog")
    assert describe(found)["rows"] == {"train": 8, "validation": 2, "test": 4, "leaked": 0}
    assert len(load("pets/train", test=True)[0].test) == 2


def test_prepared_data_loads_by_name_and_can_be_cut(root):
    name = save_tasks(load("generated/texts", test=True), root / "mine")
    cut = {"test": True, "tasks": 2, "max_train": 20}
    again = load(name, folder=str(root / "mine"), **cut)
    assert describe(again) == describe(load("generated/texts", **cut))


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("cifar-100", {}, "Did you mean 'cifar100'"),
        ("generated/texts", {"classes": 11}, "has 10 classes"),
        ("generated/texts", {"tasks": 6}, "at least two"),
        ("generated/texts", {"shots": 99}, "Lower shots"),
        ("generated/sums", {"shots": 1}, "max_train"),
        ("arithmetic/svamp", {}, "is a test set"),
        ("prepared/0", {}, "which folder"),
    ],
)
def test_impossible_requests_are_explained(name, options, message):
    with pytest.raises(InputError, match=message):
        load(name, **options)


def test_each_order_holds_fifteen_known_sets():
    assert {len(set(order) & set(SOURCES)) for order in ORDERS.values()} == {15}
