"""From a file to a model and its answers, on tiny models."""

import csv
import json
import re
import shutil
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pandas as pd
import pytest
import torch
import transformers
from PIL import Image
from safetensors.torch import load_file

from adapterbook import cli
from adapterbook.apply import predict, predicting, train, training
from adapterbook.apply.card import About
from adapterbook.compare import compare, flow, plan
from adapterbook.errors import InputError
from adapterbook.runs import budget
from adapterbook.runs.estimate import Speed
from adapterbook.runs.training import models, run, saved

NAMES = ("=1+1", "007", "größe", "four", "five")
SAMPLES = Path(__file__).parents[1] / "formats" / "format_1"


def table(path, kinds=(0, 1, 2), rows=20, seed=0):
    """Texts whose letter tells their class and their amount."""
    random, kinds = np.random.RandomState(seed), np.tile(kinds, rows)
    texts = [
        "".join(random.choice([*"abcde"[kind] * 12, *"yz"], 20)) + str(i)
        for i, kind in enumerate(kinds)
    ]
    frame = {"note": texts, "label": [NAMES[kind] for kind in kinds], "amount": 100.5 + 10 * kinds}
    pd.DataFrame(frame).to_csv(path, index=False)
    return path


def smoke(data, out="model", **options):
    columns = {"text_column": "note", "label_column": "label"} if Path(data).is_file() else {}
    return train(data, out, **{"scale": "smoke", **columns, **options})


def answers(folder, data, **options):
    Path("answers.csv").unlink(missing_ok=True)
    predict(folder, data, "answers.csv", **options)
    return pd.read_csv("answers.csv", dtype={"prediction": str, "label": str})


def files(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def held_out(folder):
    return training.held_out(About.read(Path(folder)))


@pytest.fixture(autouse=True)
def quick(tmp_path, monkeypatch):
    def machine(self, *_):
        return budget.Machine(dict.fromkeys(self.request.methods, Speed(0, 0, 0)), 1)

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(plan.Planner, "machine", machine)
    monkeypatch.setattr(budget, "SMOKE", budget.SMOKE.but(trials=1, rows=100, scored=100))
    table("data.csv")


def test_two_commands_answer_and_the_cards_lines_give_the_same(capsys):
    config = models.tiny_config("tiny/bert")
    models.tiny_model(transformers.AutoModel, config).save_pretrained("base")
    (tokenizer := models.tiny_tokenizer("tiny/bert")).save_pretrained("base")
    table("new.csv", seed=1, rows=5)
    flags = "--scale smoke --model base --method lora --text-column note --label-column label"
    for line in (f"train data.csv --out model {flags}", "predict model new.csv --out new.tsv"):
        with pytest.raises(SystemExit, match="0"):
            cli.main(line.split())
    assert re.search(r"linear probe [\d.]+; LoRA [\d.]+; the majority", capsys.readouterr().out)
    found = pd.read_csv("new.tsv", sep="\t", dtype={"label": str, "prediction": str})
    assert list(found) == ["note", "label", "amount", "prediction", "confidence"]
    assert list(found["note"]) == list(pd.read_csv("new.csv")["note"])
    assert list(found["prediction"]) == list(found["label"]) == ["'=1+1", "007", "größe"] * 5

    card = Path("model/README.md").read_text()
    assert not re.search(f"data.csv|{Path.cwd().name}", card)
    lines = card.split("```python")[1].split("```")[0]
    exec(lines.replace("THIS_FOLDER", "model"), space := {})
    with torch.no_grad():
        logits = space["model"](**tokenizer(list(found["note"]), padding=True, return_tensors="pt"))
    shares, classes = logits.logits.softmax(1).max(1)
    assert [space["labels"][at] for at in classes] == list(NAMES[:3]) * 5
    assert shares.tolist() == pytest.approx(list(found["confidence"]), abs=1e-3)


@pytest.mark.parametrize("method", [None, "lift", "sd_lora", "pfd"])
def test_new_classes_join_the_old_ones_without_their_rows(method):
    smoke("data.csv", method=method)
    assert not Path("model/.unfinished").exists()
    Path("data.csv").unlink()
    before = files("model")
    smoke(table("one.csv", (3,)), "second", start="model", method=method)
    scores = smoke(table("mixed.csv", (4, 0), seed=2), "third", start="second", method=method)
    assert files("model") == before
    assert json.loads(Path("third/labels.json").read_text()) == ["007", "=1+1", *NAMES[2:]]
    found = answers("third", table("all.csv", range(5), seed=3))
    assert (found["prediction"] == found["label"]).mean() > 0.85
    old = pd.concat(map(pd.read_parquet, held_out("second").glob("*.parquet")))
    labels = json.loads(Path("third/labels.json").read_text())
    given = saved.predict("third", {"text": list(old["text"])})
    right = np.equal([labels.index(name) for name in given], old["label"])
    assert scores["earlier_now"] == pytest.approx(100 * right.mean())


def test_the_earlier_columns_are_read_again_and_the_earlier_folder_may_move():
    for name, kinds, spelt in (("a.csv", (0, 3), "four"), ("b.csv", (3, 4), "FOUR.")):
        frame = pd.read_csv(table(name, kinds), dtype=str).rename(columns={"label": "team"})
        frame.replace("four", spelt).assign(label=["x", "y"] * 20).to_csv(name, index=False)
    smoke("a.csv", label_column="team", method="frozen")
    stopped = patch.object(flow.Job, "carry_out", side_effect=KeyboardInterrupt)
    with stopped, pytest.raises(KeyboardInterrupt):
        train("b.csv", "next", start="model", scale="smoke", method="frozen")
    Path("model").rename("moved")
    train("b.csv", "next", start="moved", scale="smoke", method="frozen")
    assert json.loads(Path("next/labels.json").read_text()) == ["=1+1", "four", "five"]


def test_the_folder_holds_no_row_of_the_data():
    smoke("data.csv", method="lora")
    assert not list(Path("model").rglob("*.parquet"))
    everything = b"".join(files("model").values())
    assert not any(text.encode() in everything for text in pd.read_csv("data.csv")["note"])
    assert Path.cwd() not in held_out("model").parents


def test_without_held_out_rows_only_the_head_changes():
    smoke("data.csv", method="lora")
    shutil.rmtree(held_out("model"))
    assert "earlier_now" not in smoke(table("more.csv", (3, 4)), "second", start="model")
    old, new = (load_file(f"{name}/adapter_model.safetensors") for name in ("model", "second"))
    changed = {name.split(".")[-2] for name in old if not torch.equal(old[name], new[name])}
    assert changed == {"out_proj"}


def test_amounts_keep_their_scale_and_go_on():
    smoke("data.csv", label_column="amount", task="regression", method="lora")
    smoke(table("more.csv", (3, 4)), "second", start="model", label_column="amount")
    found = answers("second", table("all.csv", range(5), seed=3))
    assert "confidence" not in found
    assert (found["prediction"].astype(float) - found["amount"]).abs().mean() < 6


def test_chats_are_answered_and_a_new_task_goes_on():
    def write(name, word, turns):
        chat = [("user", "{}"), ("assistant", "hm"), ("user", "so?"), ("assistant", word + " {}")]
        rows = [[{"role": r, "content": c.format(i)} for r, c in chat[:turns]] for i in range(12)]
        Path(name).write_text("".join(json.dumps({"messages": row}) + "\n" for row in rows))
        return name

    train(write("a.jsonl", "yes", 4), "model", scale="smoke", method="lora")
    assert "earlier_now" in train(write("b.jsonl", "no", 4), "next", scale="smoke", start="model")
    predict("model", write("c.jsonl", "", 3), "out.jsonl")
    first = json.loads(Path("out.jsonl").read_text().splitlines()[0])
    prompt = "user: 0\n\nassistant: hm\n\nuser: so?"
    assert len(first["messages"]) == 3
    assert [first["prediction"]] == saved.predict("model", {"text": [prompt]})


def test_a_folder_of_images():
    random = np.random.RandomState(0)
    for index in range(24):
        pixels = random.randint(0, 50, (8, 8, 3)) + 200 * (index % 2)
        Path("photos", "ab"[index % 2]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels.astype(np.uint8)).save(f"photos/{'ab'[index % 2]}/{index}.png")
    smoke("photos")
    found = answers("model", "photos")
    assert (
        list(found["prediction"]) == [name[0] for name in found["image"]] == [*"a" * 12, *"b" * 12]
    )


def test_an_interruption_loses_no_step(monkeypatch):
    smoke("data.csv", method="lora")
    more, steps, real = table("more.csv", (3, 4)), [], run._Run._on_step
    smoke(more, "whole", start="model", method="lora")

    def stop_once(self, step, *rest):
        real(self, step, *rest)
        steps.append(step)
        if len(steps) == 2:
            raise KeyboardInterrupt

    monkeypatch.setattr(saved, "INTERVAL", 0)
    monkeypatch.setattr(run._Run, "_on_step", stop_once)
    with pytest.raises(KeyboardInterrupt):
        smoke(more, "cut", start="model", method="lora")
    with pytest.raises(InputError, match="no trained model"):
        predict("cut", more)
    for _ in range(2):
        smoke(more, "cut", start="model", method="lora")
    assert steps == [1, 2, 3, 4]
    for name in ("adapter_model.safetensors", "sketch.safetensors"):
        torch.testing.assert_close(load_file(f"cut/{name}"), load_file(f"whole/{name}"))


def test_nothing_is_overwritten_and_bad_input_is_refused():
    smoke("data.csv", method="lora")
    Path("mine").mkdir()
    Path("mine/README.md").write_text("mine")
    for name in (
        "theirs/.unfinished/notes",
        "model/.unfinished/left",
        "old/runs/a",
        "old/plan.json",
    ):
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).touch()
    Path("ragged.csv").write_text("id,note\n" + "1,abc\n" * 3000 + "1,2,3\n")
    other, before = table("other.csv", seed=1), files(".")
    refusals = {
        r"README\.md would be overwritten": lambda: smoke("data.csv", "mine"),
        "notes would be overwritten": lambda: smoke("data.csv", "theirs"),
        "holds a comparison": lambda: smoke("data.csv", "old"),
        "holds a model from": lambda: compare("data.csv", out="model", text_column="note"),
        "differs in its data": lambda: smoke(other, method="lora"),
        "is a file": lambda: smoke("data.csv", "data.csv"),
        "Did you mean 'lift'": lambda: smoke("data.csv", "new", method="lyft"),
        "Leave out --method": lambda: smoke(other, "new", start="model", method="lift"),
        "Leave out --model": lambda: smoke(other, "new", start="model", model="tiny/bert"),
        "same roles": lambda: smoke(other, "new", start="model", pair_column="amount"),
        r"train\.json is missing": lambda: smoke(other, "new", start="mine"),
        r"other\.csv would be overwritten": lambda: predict("model", other, other),
        "must end in": lambda: predict("model", other, "answers.xlsx"),
        "row 3002 has 3 field": lambda: predict("model", "ragged.csv", "answers.csv"),
        "reads texts": lambda: predict("model", "mine"),
    }
    for message, call in refusals.items():
        with pytest.raises(InputError, match=message):
            call()
    assert files(".") == before


def test_a_comparison_of_the_release_is_given_no_pair_that_it_never_saw():
    Path("rows.csv").write_text("question,context\nabab abab abab,cdcd cdcd cdcd\n")
    with pytest.raises(InputError, match="one input, and no pair"):
        predict(SAMPLES / "comparison", "rows.csv", header_row=1)


def test_a_comparison_of_the_release_answers_in_batches(monkeypatch):
    rows = [("-1.5", "aaaaaaaa", "x"), ("@a;=b", "", "y"), ("3", "=cc\ncc", "z")] * 2
    with open("rows.csv", "w", newline="") as file:
        csv.writer(file).writerows([("=id", "text", "prediction"), *rows])
    monkeypatch.setattr(predicting, "_TEXTS", 4)
    found = answers(SAMPLES / "comparison", "rows.csv").fillna({"text": "", "prediction (2)": ""})
    one, other = saved.predict(SAMPLES / "comparison/adapter", {"text": [rows[0][1], rows[2][1]]})
    expected = [
        ["-1.5", "aaaaaaaa", "x", one],
        ["'@a;'=b", "", "y", ""],
        ["3", "'=cc\ncc", "z", other],
    ]
    assert list(found)[:4] == ["'=id", "text", "prediction", "prediction (2)"]
    assert found.iloc[:, :4].to_numpy().tolist() == expected * 2
