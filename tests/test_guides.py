"""The Python examples of the README and the guides run, on tiny stand-ins for their models."""

import os
import re
import runpy
import shutil
import subprocess
import sys

import pytest
import torch
from transformers import AutoModelForCausalLM

from adapterbook.runs.settings import load_settings
from adapterbook.runs.training.models import load_base
from adapterbook.runs.workers import stop_workers
from toy_book import CHECKOUT

STAND_INS = {
    "sentence-transformers/all-MiniLM-L6-v2": ("tiny/bert", "text_classification"),
    "HuggingFaceTB/SmolLM2-135M": ("tiny/llama", "generation"),
}
#: Each page with examples, and a name that its last one sets.
PAGES = {
    "README.md": "model",
    "book/your-model.md": "router",
    "book/your-adapters.md": "shares",
    "book/rerunning.md": "runs",
}
NEW_METHOD = "book/new-method.md"


def blocks(page, language="python"):
    text = (CHECKOUT / page).read_text(encoding="utf-8")
    return re.findall(rf"```{language}\n(.*?)```", text, re.DOTALL)


def at_smoke_scale(code):
    smoke = 'scale="smoke", steps=3, results_dir="runs", workers=0'
    return code.replace('Lab("tour",', f'Lab("tour", {smoke},')


def test_no_page_has_examples_that_are_not_run():
    pages = ["README.md", *(f"book/{path.name}" for path in CHECKOUT.glob("book/*.md"))]
    assert {page for page in pages if blocks(page)} == {*PAGES, NEW_METHOD}


@pytest.mark.parametrize("path", sorted(CHECKOUT.glob("notebooks/**/*.yml")), ids=lambda p: p.name)
def test_a_readers_own_label_has_a_grid_at_every_scale(path):
    assert all(load_settings(path, scale).rates for scale in ("smoke", "cpu", "paper"))


@pytest.fixture
def stand_ins(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, (stand_in, kind) in STAND_INS.items():
        base = load_base(stand_in, kind, ("no", "yes"))
        base.model.save_pretrained(name)
        base.processor.save_pretrained(name)


@pytest.mark.usefixtures("stand_ins")
@pytest.mark.filterwarnings("error::UserWarning")
def test_the_readme_trains_merges_and_reloads_without_a_warning():
    name, found = "HuggingFaceTB/SmolLM2-135M", {}
    AutoModelForCausalLM.from_pretrained(name).bfloat16().save_pretrained(name)  # as published
    exec("\n".join(blocks("README.md")), found)
    ids = torch.tensor([found["ids"]])
    before, after = AutoModelForCausalLM.from_pretrained(name), found["model"]
    assert after(ids, labels=ids).loss < before(ids, labels=ids).loss
    torch.testing.assert_close(after(ids).logits, found["base"].eval()(ids).logits)


@pytest.mark.usefixtures("stand_ins")
@pytest.mark.parametrize(("page", "result"), PAGES.items())
def test_the_examples_run(page, result, tmp_path):
    (tmp_path / "example.py").write_text(at_smoke_scale("\n".join(blocks(page))))
    try:
        assert runpy.run_path("example.py")[result]
    finally:
        stop_workers()


RELOAD = """
import torch
from peft import PeftModel
from adapterbook.methods.lora_xs import LoraXSConfig
from adapterbook.runs.training.models import load_base

record = runs["LoRA-XS"][0]
base = load_base("tiny/dinov2", "image_classification", tuple("0123456789")).model
model = PeftModel.from_pretrained(base, lab.adapter(record)).eval()
assert any(weight.any() for name, weight in model.named_parameters() if name.endswith(".R"))
images = torch.randn(2, 3, base.config.image_size, base.config.image_size)
torch.testing.assert_close(model(images).logits, model.merge_and_unload()(images).logits)
"""


def test_a_sixth_method_takes_one_file_and_one_line(tmp_path):
    (method, notebook), (line,) = blocks(NEW_METHOD), blocks(NEW_METHOD, "text")
    package = shutil.copytree(CHECKOUT / "lib/adapterbook", tmp_path / "adapterbook")
    (package / "methods/lora_xs.py").write_text(method)
    registry = package / "runs/registry.py"
    registry.write_text(registry.read_text().replace("METHODS = {\n", f"METHODS = {{\n{line}"))
    variables = {"ADAPTERBOOK_ROOT": str(CHECKOUT)}
    done = subprocess.run(
        [sys.executable, "-c", at_smoke_scale(notebook) + RELOAD],
        cwd=tmp_path,
        env=os.environ | variables,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    assert "LoRA-XS" in done.stdout
    assert "3 seeds" in done.stdout
