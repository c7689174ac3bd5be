"""The Python examples of the README and the guides run, on tiny stand-ins for their models."""

import math
import re
import runpy

import papermill
import pytest
import torch
from jupyter_client.provisioning import local_provisioner
from peft import PeftModel
from transformers import AutoModelForCausalLM

from adapterbook.runs.settings import load_settings
from adapterbook.runs.training.models import load_base
from adapterbook.runs.workers import stop_workers
from toy_book import CHECKOUT, write_notebook
from warm import WarmKernel

STAND_INS = {
    "sentence-transformers/all-MiniLM-L6-v2": ("tiny/bert", "text_classification"),
    "HuggingFaceTB/SmolLM2-135M": ("tiny/llama", "generation"),
    "HuggingFaceTB/SmolLM2-135M-Instruct": ("tiny/llama", "generation"),
}
CHAT = "{% for m in messages %}{{ m.role }}: {{ m.content }}</s>{% endfor %}"
CHAT += "{% if add_generation_prompt %}assistant: {% endif %}"
#: Each page with examples, and a name that its last one sets.
PAGES = {
    "README.md": "model",
    "book/your-model.md": "router",
    "book/your-adapters.md": "shares",
    "book/rerunning.md": "runs",
}
CHAT_MODEL = "book/chat-model.md"
NEW_METHOD = "book/new-method.md"
PROTOCOL = "book/reading.md"  # whose example tests/report/test_evidence.py runs


def blocks(page, language="python"):
    text = (CHECKOUT / page).read_text(encoding="utf-8")
    return re.findall(rf"```{language}\n(.*?)```", text, re.DOTALL)


def at_smoke_scale(code):
    smoke = 'scale="smoke", steps=3, results_dir="runs", workers=0'
    return code.replace('Lab("tour",', f'Lab("tour", {smoke},')


def test_no_page_has_examples_that_are_not_run():
    pages = ["README.md", *(f"book/{path.name}" for path in CHECKOUT.glob("book/*.md"))]
    assert {page for page in pages if blocks(page)} == {*PAGES, CHAT_MODEL, NEW_METHOD, PROTOCOL}


@pytest.mark.parametrize("path", sorted(CHECKOUT.glob("notebooks/**/*.yml")), ids=lambda p: p.name)
def test_a_readers_own_label_has_a_grid_at_every_scale(path):
    assert all(load_settings(path, scale).rates for scale in ("smoke", "cpu", "paper"))


@pytest.fixture
def stand_ins(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, (stand_in, kind) in STAND_INS.items():
        base = load_base(stand_in, kind, ("no", "yes"))
        base.model.save_pretrained(name)
        base.processor.chat_template = CHAT if name.endswith("Instruct") else None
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
    offline = [code for code in blocks(page) if "torchmetrics" not in code]  # that one downloads
    (tmp_path / "example.py").write_text(at_smoke_scale("\n".join(offline)))
    try:
        assert runpy.run_path("example.py")[result]
    finally:
        stop_workers()


@pytest.mark.usefixtures("stand_ins")
def test_the_chat_guide_serves_the_model_that_it_trained():
    exec("\n".join(blocks(CHAT_MODEL)), found := {})
    sft, dpo = ([e["loss"] for e in found[n].state.log_history[:-1]] for n in ("sft", "dpo"))
    assert sft[-1] < sft[0]
    assert dpo[-1] < dpo[0] == pytest.approx(math.log(2), abs=1e-4)
    merged = AutoModelForCausalLM.from_pretrained("merged")
    exported = PeftModel.from_pretrained(found["load_base"](), "lora")
    for layer in exported.modules():  # that kernel of bitsandbytes needs a wider model than this
        vars(layer)["support_avx512bf16_for_cpu"] = False
    trained = found["dpo"].model.eval()(**found["chat"]).logits
    for served in (merged, exported):
        torch.testing.assert_close(served(**found["chat"]).logits, trained, atol=1e-3, rtol=1e-3)


CHECKS = """
from peft import PeftModel
from adapterbook.runs.training.models import load_base

first = runs["lora_xs"][0]
base = load_base("tiny/dinov2", "image_classification", tuple("0123456789")).model
model = PeftModel.from_pretrained(base, lab.adapter(first)).eval()
assert any(weight.any() for name, weight in model.named_parameters() if name.endswith(".R"))
images = torch.randn(2, 3, base.config.image_size, base.config.image_size)
torch.testing.assert_close(model(images).logits, model.merge_and_unload()(images).logits)
assert report.colour("LoRA-XS") == "#aa3377"
assert "LoRA-XS" in [label.get_text() for label in report.plot_seeds(runs).get_yticklabels()]

def train():
    return lab.run([lab.spec("lora_xs", options={"r": 16}, training={"lr": 0.01})])[0]

def losses(record):
    return record.outcome.curves["loss"]

def largest(run, *, times):
    return {"R": times * max(p.max() for n, p in run.open().model.named_parameters() if ".R" in n)}

before = train()
once, twice = (lab.study(largest, {"xs": [before]}, times=n)["xs"][0] for n in (1, 2))
assert twice.outcome.probes["R"] > 1.99 * once.outcome.probes["R"] > 0
"""


def test_a_sixth_method_is_added_from_a_notebook_and_an_edit_trains_it_again(tmp_path, monkeypatch):
    method, experiment = blocks(NEW_METHOD)
    cells = [
        method,
        at_smoke_scale(experiment).replace("workers=0", "workers=1"),
        CHECKS,
        method.replace("#aa3377", "#000000") + "assert train().spec.key == before.spec.key",
        method.replace("(U * S)", "(U * 4)") + "assert losses(train()) != losses(before)",
        method.replace('colour="#aa3377"', r'rate_groups={r"\.R$": 4.0}'),
        "assert losses(train()) != losses(before)",
    ]
    write_notebook(tmp_path / "mine.ipynb", cells)
    monkeypatch.setenv("ADAPTERBOOK_ROOT", str(CHECKOUT))
    monkeypatch.setattr(local_provisioner, "launch_kernel", WarmKernel)
    done = papermill.execute_notebook(
        tmp_path / "mine.ipynb", None, cwd=tmp_path, progress_bar=False
    )
    printed = "".join(output.get("text", "") for output in done.cells[2].outputs)
    assert "LoRA-XS" in printed
    assert "3 seeds" in printed
