"""Whole comparisons, on tiny models."""

import csv
import json
import re
import subprocess
import sys
from html.parser import HTMLParser
from unittest.mock import patch

import numpy as np
import pandas as pd
import pytest
from PIL import Image
from safetensors.torch import load_file

from adapterbook import cli
from adapterbook.compare import Comparison, arms, compare, plan
from adapterbook.compare.result import WEIGHTS
from adapterbook.errors import InputError
from adapterbook.runs import budget, training
from adapterbook.runs.estimate import Speed
from adapterbook.runs.registry import METHODS
from adapterbook.runs.training import models

PICTURES = Comparison.pictures
LABELS = ("=1+1", "<script>alert(1)</script>", r"$\nope$", "007")


def table(path, rows=140):
    """Texts whose letters tell their class, their amount and their answer."""
    random = np.random.RandomState(0)
    frame = pd.DataFrame({"kind": np.arange(rows) % 4})
    letters = (list("abcdefgh"[2 * kind : 2 * kind + 2] * 3 + "yz") for kind in frame["kind"])
    frame["text"] = ["".join(random.choice(each, random.randint(12, 44))) for each in letters]
    frame["other"] = frame["text"].str[::-1]
    frame["label"] = [LABELS[kind] for kind in frame["kind"]]
    frame["amount"] = frame["kind"] + random.rand(rows)
    frame["reply"] = ["a a a a" if kind else "b a a" for kind in frame["kind"]]
    frame["part"] = np.where(np.arange(rows) < rows // 2, "early", "late")
    frame.drop(columns="kind").to_csv(path, index=False)
    return path


def pictures(folder):
    random = np.random.RandomState(0)
    for index in range(48):
        (own := folder / "abcd"[index % 4]).mkdir(parents=True, exist_ok=True)
        pixels = random.randint(0, 100, (8, 8, 3)) + 50 * (index % 4)
        Image.fromarray(pixels.astype(np.uint8)).save(own / f"{index}.png")
    return folder


def smoke(data, out, **options):
    columns = {} if data.is_dir() else {"text_column": "text", "label_column": "label"}
    return compare(data, out=out, **{"scale": "smoke", "methods": "lora", **columns, **options})


def untimed(planner, *_):
    return budget.Machine(dict.fromkeys(planner.request.methods, Speed(1, 1e-4, 1e-4)), 1)


def files(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture
def data(tmp_path):
    return table(tmp_path / "data.csv")


@pytest.fixture(autouse=True)
def quick(whole, monkeypatch):
    """Only the whole comparison is timed, tries several rates, and draws its figures."""
    monkeypatch.setattr(Comparison, "pictures", lambda _: {})
    monkeypatch.setattr(plan.Planner, "machine", untimed)
    monkeypatch.setattr(budget, "SMOKE", budget.SMOKE.but(trials=1, seeds=1))


@pytest.fixture
def intercept(monkeypatch):
    """Call a function with each spec that is about to be trained."""
    real = training.train

    def intercept(function):
        monkeypatch.setattr(training, "train", lambda s, *rest: real(function(s) or s, *rest))

    return intercept


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    folder, lines = tmp_path_factory.mktemp("whole"), []
    data = table(folder / '=HYPERLINK("<b>").csv')
    with data.open("a") as file:
        file.write("no label,,,,,\n")
    return smoke(data, folder / "out", methods=None, say=lines.append), lines


def test_methods_get_equal_treatment(whole):
    trials = whole[0].trials
    assert list(trials.final) == ["frozen", "lora", "coto", "lift", "adamss"]
    assert not trials.errors
    assert len({len(tuning.trials) for tuning in trials.tuned.values()}) == 1
    assert all("test" not in t.outcome.metrics for x in trials.tuned.values() for t in x.trials)
    assert [run.spec.training.steps for run in trials.final["frozen"]] == [0]
    for name in trials.tuned:
        runs = trials.final[name]
        assert [run.spec.seed for run in runs] == [0, 1]
        for run, lora in zip(runs, trials.final["lora"], strict=True):
            assert run.spec.training.lr == trials.tuned[name].rate
            assert run.spec.training.steps == lora.spec.training.steps
            assert run.outcome.data == lora.outcome.data
            assert run.spec.method.options["target_modules"] == ["query", "value"]


def test_every_method_starts_from_the_probe_and_the_table_shows_the_floors(whole):
    result = whole[0]

    def head(run):
        stored = load_file(result.folder / f"runs/weights/{run.spec.key}/adapter" / WEIGHTS[0])
        return next(tensor for name, tensor in stored.items() if name.endswith("out_proj.weight"))

    probe, *others = (runs[0] for runs in result.trials.final.values())
    assert probe.score > 2 * probe.floor
    assert all(head(run).equal(head(probe)) for run in others)
    assert list(result.table().index[:3]) == ["Majority answer", "Linear probe", "LoRA"]


def test_any_registered_method_takes_part(data, tmp_path):
    (tmp_path / "own.py").write_text(
        "from adapterbook.runs import register\n"
        "register('mine', 'peft.LoraConfig', defaults={'use_rslora': True})\n"
    )
    flags = "--scale smoke --text-column text --label-column label --methods mine,full,pfd"
    with patch.dict(METHODS), pytest.raises(SystemExit, match="0"):
        cli.main(
            f"compare {data} --out {tmp_path}/out {flags} --register {tmp_path}/own.py".split()
        )
    found = pd.read_csv(tmp_path / "out" / "results.csv")
    assert list(found["method"]) == ["frozen", "lora", "pfd", "full", "mine"]
    assert set(found["status"]) == {"finished"}


def test_the_account_and_the_page_say_what_was_read_left_out_and_cut(whole):
    result, lines = whole
    page = (result.folder / "report.html").read_text()
    for words in ("text classification", "Left out, no label: 1", "16 of 20 test", "means nothing"):
        assert words in "\n".join(lines)
        assert words in page
    assert lines[-2].startswith("Estimated time")
    assert "the linear probe scores" in lines[-1]
    assert re.search(r"Truncated: [1-9]\d* of 64 inputs, to 32 tokens", page)


def test_users_text_stays_text_and_the_page_fetches_nothing(whole):
    folder, tags, texts = whole[0].folder, [], []
    parser = HTMLParser()
    parser.handle_starttag = lambda tag, attributes: tags.append((tag, dict(attributes)))
    parser.handle_data = texts.append
    parser.feed((folder / "report.html").read_text())
    assert "script" not in dict(tags)
    assert all(label in "".join(texts) for label in (*LABELS, '=HYPERLINK("<b>").csv'))
    links = [found[name] for _, found in tags for name in ("src", "href") if name in found]
    assert len(links) == 7
    assert all("Horizontal axis: " in found["alt"] for tag, found in tags if tag == "img")
    assert all(link.startswith("data:") for link in links)
    with (folder / "results.csv").open() as file:
        rows = list(csv.DictReader(file))
    assert [row["data"] for row in rows] == ['\'=HYPERLINK("<b>").csv'] * 9
    assert set(json.loads((folder / "adapter" / "labels.json").read_text())) == set(LABELS)


def test_the_lines_reproduce_the_score_in_a_new_process(whole, data, tmp_path, monkeypatch):
    # Enough training that no score is zero, which anything would reproduce.
    monkeypatch.setattr(budget, "SMOKE", budget.SMOKE.but(steps=12))
    monkeypatch.setattr(arms, "grid", lambda *_: (0.05,))
    cases = [
        (data, {"pair_column": "other"}),
        (data, {"label_column": "amount"}),
        (data, {"label_column": "reply", "task": "generation", "model": "tiny/llama"}),
        (pictures(tmp_path / "pictures"), {}),
        (tmp_path / "pictures", {"tasks": 2, "methods": "SD-LoRA,class_means"}),
        (data, {"label_column": "amount", "task_column": "part", "methods": "pfd"}),
    ]
    results = [smoke(d, tmp_path / str(i), **options) for i, (d, options) in enumerate(cases)]
    assert [result.trials.errors for result in results] == [{}] * len(cases)
    assert list(results[-2].trials.final) == ["frozen", "class_means", "lora", "sd_lora"]
    assert list(results[-1].trials.final) == ["frozen", "lora", "pfd"]
    assert "sequence" in PICTURES(results[-2])
    stored = [load_file(path) for path in results[-1].folder.rglob("adapter_model.safetensors")]
    noises = [tensor for each in stored for name, tensor in each.items() if name.endswith(".noise")]
    assert noises
    assert all(noise.all() for noise in noises)
    folders = [whole[0].folder, *(r.folder.rename(f"{r.folder} moved") for r in results)]
    program = "import runpy, sys\nfor path in sys.argv[1:]: runpy.run_path(path)"
    command = [sys.executable, "-c", program, *(folder / "load.py" for folder in folders)]
    lines = subprocess.check_output(command, text=True, cwd=tmp_path).splitlines()
    for result, score, answers in zip([whole[0], *results], lines[::2], lines[1::2], strict=True):
        assert float(score) == result.saved["adapter"].score != 0
        assert answers.startswith("[")
        if labels := result.summary["labels"]:
            assert answers in [repr([label]) for label in labels]


def test_an_interrupted_comparison_goes_on_with_its_plan(data, tmp_path, intercept, monkeypatch):
    keys = []

    def stop_once(spec):
        keys.append(spec.key)
        if len(keys) == 2:
            raise KeyboardInterrupt

    intercept(stop_once)
    with pytest.raises(KeyboardInterrupt):
        smoke(data, tmp_path / "out", minutes=30)
    monkeypatch.setattr(budget, "SMOKE", budget.SMOKE.but(steps=9))
    monkeypatch.delattr(plan.Planner, "machine")
    result = smoke(data, tmp_path / "out", minutes=30)
    assert (len(keys), len(set(keys)), result.plan.effort.steps) == (3, 2, 4)

    before = files(tmp_path / "out")
    with pytest.raises(InputError, match=r"differs in its minutes \(was 30"):
        smoke(data, tmp_path / "out")
    with pytest.raises(InputError, match="differs in its data"):
        smoke(table(data, rows=100), tmp_path / "out", minutes=30)
    assert files(tmp_path / "out") == before


def test_a_failed_or_diverged_method_stays_visible_and_loses_no_other(data, tmp_path, intercept):
    def spoil(spec):
        if spec.method.name == "lift":
            raise ZeroDivisionError("no luck")
        if spec.method.name == "coto" and spec.split == "test":
            return spec.but(training=spec.training.but(lr=1e30))

    intercept(spoil)
    result = smoke(data, tmp_path / "out", methods="lift, CoTo")
    status = pd.read_csv(result.folder / "results.csv").groupby("method")["status"].agg(list)
    assert (status["lift"], status["coto"]) == (["failed"], ["diverged"])
    assert result.winner in ("frozen", "lora")
    page = (result.folder / "report.html").read_text()
    assert "no luck" in page
    assert "CoTo diverged in 1 of 1 runs" in page
    assert list(result.table()["each seed"][["CoTo", "LIFT"]]) == ["diverged", "failed"]
    assert len(PICTURES(result)) == 5

    intercept(lambda spec: None)
    assert len(smoke(data, tmp_path / "out", methods="coto,lift").trials.final["lift"]) == 1


def test_a_local_model_with_a_fused_layer(data, tmp_path):
    models.load_base("tiny/gpt2", "generation").model.save_pretrained(tmp_path / "model")
    models.tiny_tokenizer("tiny/gpt2").save_pretrained(tmp_path / "model")
    result = smoke(data, tmp_path / "out", model=tmp_path / "model", methods="lift")
    assert not result.trials.errors
    assert result.plan.specs["lift"].method.options["target_modules"] == ["c_attn"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"methods": "lyft"}, "Did you mean 'lift'"),
        ({"methods": "l2p"}, "classifies images"),
        ({"minutes": float("nan")}, "above zero"),
        ({"minutes": 0.01}, r"needs about [\d.]+ minutes"),
        ({"scale": "gpu"}, "Unknown scale"),
        ({"device": "tpu"}, "device"),
        ({"model": "tiny/vit"}, "cannot do text classification"),
        ({"label_colum": "x"}, "Did you mean 'label_column'"),
    ],
)
def test_bad_options_are_refused_before_anything_is_written(data, tmp_path, options, message):
    with pytest.raises(InputError, match=message):
        smoke(data, tmp_path / "out", **options)
    assert not (tmp_path / "out").exists()


def test_a_folder_in_other_use_is_refused(data, tmp_path):
    (tmp_path / "results.csv").write_text("mine")
    with pytest.raises(InputError, match=r"results\.csv would be overwritten"):
        smoke(data, tmp_path)
    with pytest.raises(InputError, match="is a file"):
        smoke(data, data)
    with pytest.raises(InputError, match="inside the data"):
        smoke(pictures(tmp_path / "pictures"), tmp_path / "pictures" / "out")
    (tmp_path / "plan.json").write_text('{"format": 2}')
    with pytest.raises(InputError, match="format 2"):
        smoke(data, tmp_path)


def test_the_commands(data, tmp_path, monkeypatch, capsys):
    def command(*words, code=0):
        with pytest.raises(SystemExit) as stop:
            cli.main(words)
        assert stop.value.code == code
        return capsys.readouterr()[code != 0]

    for name in ("inspect", "compare"):
        assert "mean 'label'" in command(name, str(data), "--label-column", "lable", code=2)
    flags = ["--text-column", "text", "--pair-column", "other", "--label-column", "amount"]
    found = json.loads(command("inspect", str(data), *flags, "--task-column", "part"))
    assert (found["task"], found["rows"], len(found["columns"])) == ("regression", 140, 4)

    monkeypatch.chdir(pictures(tmp_path / "pictures"))
    said = command("compare", ".", "--scale", "smoke", "--methods", "lora")
    (report,) = tmp_path.glob("compare-pictures-*/report.html")
    assert str(report) in said
    assert "Going on" in command("compare", ".", "--scale", "smoke", "--methods", "lora")
