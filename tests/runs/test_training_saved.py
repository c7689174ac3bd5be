"""Models from folders, and using what a run leaves behind."""

import json
import shutil
import subprocess
import sys

import pytest
import torch
from peft import PeftModel
from transformers import BertConfig, BertForMaskedLM

from adapterbook.errors import InputError
from adapterbook.runs.training import models, predict, saved, score, train
from adapterbook.runs.training.encoding import Images
from adapterbook.runs.training.models import load_base
from training_specs import make, weights


@pytest.fixture
def bert(tmp_path):
    """A checkpoint with no pooler, which a classifier therefore starts at random."""
    shape = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = BertForMaskedLM(BertConfig(vocab_size=259, intermediate_size=16, **shape))
    model.save_pretrained(tmp_path / "bert")
    models.tiny_tokenizer("roberta").save_pretrained(tmp_path / "bert")
    return tmp_path / "bert"


def test_a_new_process_reproduces_the_scores(tmp_path, bert):
    specs = [
        make("roberta").but(model=str(bert)),
        make("vit", "adamss", data={"image_size": 24}),
        make("vit", "full", data={"image_size": 24}),
        make("llama", "pfd", data={"tasks": 2}, steps=25, lr=0.01),
    ]
    outcomes = [train(s.but(split="test"), tmp_path / str(n)) for n, s in enumerate(specs)]
    code = "import sys; from adapterbook.runs.training import score; "
    code += "print([score(folder) for folder in sys.argv[1:]])"
    folders = [tmp_path / str(n) / "adapter" for n in range(len(specs))]
    printed = subprocess.check_output([sys.executable, "-c", code, *folders])
    assert json.loads(printed) == [outcome.metrics["test"] for outcome in outcomes]


@pytest.mark.parametrize("method", ["frozen", "lora", "pissa", "lift", "sd_lora"])
def test_peft_loads_the_adapter_on_a_fresh_base(method, tmp_path):
    spec = make("vit", method, data={"tasks": 2}, steps=8)
    outcome = train(spec, tmp_path)
    tasks = saved.tasks_of(spec)
    base = load_base(spec.model, "image_classification", tasks[-1].labels).model
    model, images = PeftModel.from_pretrained(base, tmp_path / "adapter"), Images({}, None, 16)
    for task, reported in zip(tasks, outcome.curves["scores"][-1], strict=True):
        rows = task.validation
        found = model(**images.collate(images.encode(rows).rows)).logits.argmax(dim=1)
        assert 100 * (found == torch.tensor(rows["label"])).double().mean() == reported
    names = predict(tmp_path / "adapter", {"image": list(rows["image"])})
    assert names == [tasks[-1].labels[index] for index in found]


def test_a_folders_revision_follows_its_weights(tmp_path, bert):
    outcome = train(make("roberta").but(model=str(bert)), tmp_path)
    assert outcome.model_revision.startswith("sha256:")
    assert outcome.sizes["trainable"] == 2 * 8 * 32 + 16 * 17  # LoRA and the pooler
    BertForMaskedLM(BertConfig.from_pretrained(bert)).save_pretrained(bert)
    with pytest.raises(InputError, match="has changed"):
        score(tmp_path / "adapter")


@pytest.mark.parametrize("fault", ["pickle", "cut", "remote", "tokenizer", "absent"])
def test_a_model_that_cannot_be_loaded_safely_is_explained(fault, bert):
    file = bert / "model.safetensors"
    if fault == "pickle":
        torch.save(BertForMaskedLM.from_pretrained(bert).state_dict(), bert / "pytorch_model.bin")
        file.unlink()
    elif fault == "cut":
        file.write_bytes(file.read_bytes()[:-9])
    elif fault == "remote":
        config = {"model_type": "mine", "auto_map": {"AutoConfig": "code.Config"}}
        (bert / "config.json").write_text(json.dumps(config))
        (bert / "code.py").write_text("raise SystemExit")
    elif fault == "tokenizer":
        for path in bert.glob("tokenizer*"):
            path.unlink()
    else:
        shutil.rmtree(bert)
    with pytest.raises(InputError, match=r"Cannot load the model.*bert"):
        load_base(str(bert), "text_classification", ("a", "b"))


def test_a_damaged_or_newer_folder_is_named(tmp_path):
    train(make("llama", steps=1), tmp_path)
    adapter = tmp_path / "adapter"
    assert len(predict(adapter, {"text": ["1+0", ""]})) == 2
    with pytest.raises(InputError, match="as columns"):
        predict(adapter, {"text": "1+0"})
    file = adapter / "adapter_model.safetensors"
    file.write_bytes(file.read_bytes()[:-9])
    with pytest.raises(InputError, match=r"adapter_model\.safetensors is missing, cut short"):
        score(adapter)
    (adapter / "run.json").write_text('{"format": 2}')
    with pytest.raises(InputError, match="format 2"):
        score(adapter)
    with pytest.raises(InputError, match=r"run\.json is missing"):
        score(tmp_path)


def test_a_cut_model_keeps_its_first_blocks_and_reopens_cut(tmp_path):
    whole = load_base("tiny/vit", "image_classification", ("a", "b")).model
    whole.save_pretrained(tmp_path / "vit")
    (tmp_path / "vit" / "preprocessor_config.json").write_text('{"size": 16}')
    spec = make("vit", split="test", blocks=1).but(model=str(tmp_path / "vit"))
    outcome = train(spec, tmp_path / "cut")
    assert {
        name.split(".layers.")[1][0] for name in weights(tmp_path / "cut") if "lora" in name
    } == {"0"}
    assert score(tmp_path / "cut" / "adapter") == outcome.metrics["test"]

    cut = load_base(spec.model, "image_classification", ("a", "b"), blocks=1).model.state_dict()
    assert len(cut) < len(whole.state_dict())
    assert all(torch.equal(weight, whole.state_dict()[name]) for name, weight in cut.items())


@pytest.mark.parametrize(("model", "cause"), [("vit", "has only"), ("t5", "not one stack")])
def test_a_model_that_cannot_be_cut_there_is_refused(tmp_path, model, cause):
    with pytest.raises(InputError, match=cause):
        train(make(model, blocks=99), tmp_path)
