"""A saved adapter's model card names its method, and its code loads it."""

import re

import pytest
from peft import get_peft_model
from torch.testing import assert_close

import adapterbook as ab
import tiny

TITLES = {"lift": "LIFT", "adamss": "AdaMSS", "sd_lora": "SD-LoRA", "pfd": "PFD"}


def loaded_by_card(folder):
    (code,) = re.findall(r"```python\n(.*?)```", (folder / "README.md").read_text(), re.DOTALL)
    exec(code.replace("path/to/this/folder", folder.as_posix()), found := {})
    return found["model"], code


def from_disk(kind, folder):
    (base := tiny.base(kind)).save_pretrained(folder / "base")
    return type(base).from_pretrained(folder / "base")


@pytest.mark.parametrize(
    ("method", "kind"),
    [("lift", "llama"), ("adamss", "vit"), ("sd_lora", "t5"), ("pfd", "roberta")],
)
def test_the_card_names_the_method_and_its_code_loads_the_adapter(method, kind, tmp_path):
    config = tiny.CONFIGS[method](task_type=tiny.TASK_TYPES.get(kind))
    model = tiny.disturb(get_peft_model(from_disk(kind, tmp_path), config, "mine"))
    model.save_pretrained(tmp_path)
    assert f"## {TITLES[method]} adapter" in (tmp_path / "mine" / "README.md").read_text()
    loaded, code = loaded_by_card(tmp_path / "mine")
    assert "import adapterbook" in code
    assert_close(tiny.logits(loaded, kind), tiny.logits(model, kind))


def test_the_card_loads_the_class_that_was_trained_whatever_the_task_type(tmp_path):
    config = ab.SDLoraConfig(task_type="SEQ_CLS")  # which is how PEFT saves an image model's head
    get_peft_model(base := from_disk("vit", tmp_path), config).save_pretrained(tmp_path)
    assert type(loaded_by_card(tmp_path)[0].get_base_model()) is type(base)


def test_an_exports_card_needs_no_adapterbook_and_leaves_a_users_readme_alone(tmp_path):
    model = tiny.disturb(get_peft_model(from_disk("vit", tmp_path), ab.SDLoraConfig()))
    ab.export_lora(model, tmp_path / "out")
    loaded, code = loaded_by_card(tmp_path / "out")
    assert "import adapterbook" not in code
    assert_close(tiny.logits(loaded, "vit"), tiny.logits(model, "vit"), atol=1e-4, rtol=1e-4)
    (tmp_path / "out" / "README.md").write_text("Mine.")
    ab.export_lora(model, tmp_path / "out")
    assert (tmp_path / "out" / "README.md").read_text() == "Mine."


def test_saving_again_replaces_the_section_and_keeps_what_a_person_wrote(tmp_path):
    card = tmp_path / "README.md"
    card.write_text("---\nlicense: mit\n---\n# Café\n\nBefore.\n", encoding="utf-8")
    tiny.adapted("lift", "vit").save_pretrained(tmp_path)
    card.write_bytes(card.read_bytes() + b"\nAfter.\n")
    tiny.adapted("pfd", "vit").save_pretrained(tmp_path)
    text = card.read_text(encoding="utf-8")
    assert re.search("license: mit.*# Café\n\nBefore.*## PFD adapter.*After", text, re.DOTALL)
    assert "LIFT" not in text


def test_notes_that_replaced_the_end_mark_outlast_later_saves(tmp_path):
    (model := tiny.adapted("lift", "vit")).save_pretrained(tmp_path)
    card = tmp_path / "README.md"
    card.write_bytes(card.read_bytes().replace(b"<!-- end -->", b"My notes."))
    for _ in range(2):
        model.save_pretrained(tmp_path)
    assert b"My notes." in card.read_bytes()


def test_a_lora_that_coto_trained_is_tagged_so(tmp_path):
    for coto in (ab.CoTo(), None):
        model = get_peft_model(tiny.base("llama"), tiny.FIVE["coto"]())
        tiny.train(model, "llama", 1, coto=coto)
        model.save_pretrained(folder := tmp_path / str(bool(coto)))
        assert (b"- coto" in (folder / "README.md").read_bytes()) == bool(coto)
