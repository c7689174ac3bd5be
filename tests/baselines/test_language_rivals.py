"""PFD's rivals against slow versions, and the runs and studies of its chapter."""

import pytest
import torch
import torch.nn.functional as F
from datasets import Dataset
from peft import PeftModel, get_peft_model

import adapterbook as ab
import tiny
from adapterbook.baselines.o_lora import OLoraConfig
from adapterbook.baselines.sapt import SaptConfig
from adapterbook.data.loading import load
from adapterbook.errors import InputError
from adapterbook.methods.bridge import method_of
from adapterbook.methods.targets import block_of
from adapterbook.notebooks.pfd.languages import rescored
from adapterbook.notebooks.pfd.reading import Reader, share
from adapterbook.notebooks.pfd.routes import mean_routes, router_options
from adapterbook.runs import Data, Study
from adapterbook.runs.parameters import Session
from adapterbook.runs.runner import Runner
from adapterbook.runs.store import Store
from adapterbook.runs.training import saved, train
from adapterbook.runs.training.bench import Trained
from adapterbook.runs.training.encoding import Prompts
from adapterbook.runs.training.kinds import Writer
from adapterbook.runs.training.learner import Problem
from adapterbook.runs.training.models import load_base
from training_specs import make, weights


def prompts(kind, seed):
    return {k: v for k, v in tiny.batch(kind, seed, task=seed).items() if k != "labels"}


def three_tasks(config, kind):
    torch.manual_seed(0)
    model = get_peft_model(tiny.base(kind), config)
    for task in range(3):
        if task:
            method_of(model).end_task([prompts(kind, task - 1)])
            ab.next_task(model)
        tiny.disturb(model, seed=task, size=0.05)
    return model.eval()


def with_mixture(model, kind, mixture):
    """The base model, with each layer's blocks merged at these weights."""
    plain = tiny.base(kind)
    for name, update in method_of(model).updates.items():
        for weight, block in zip(mixture, update.blocks(), strict=True):
            plain.get_submodule(name).weight.data += weight * block.scale * block.B @ block.A
    return plain


@torch.no_grad()
def test_o_lora_adds_its_blocks_and_pays_for_their_overlap():
    model, batch = three_tasks(OLoraConfig(r=2), "t5"), tiny.batch("t5")
    slow = with_mixture(model, "t5", [1, 1, 1])(**batch).logits
    torch.testing.assert_close(model(**batch).logits, slow, atol=1e-4, rtol=1e-4)
    method, total = method_of(model), 0
    for update in method.updates.values():
        *old, new = update.blocks()
        total += sum(abs(a @ b) for block in old for a in block.A for b in new.A)
    torch.testing.assert_close(method.penalty(), 0.5 * total)
    for update in method.updates.values():
        update.A -= update.A @ update.old_A.pinverse() @ update.old_A
    assert method.penalty() < 1e-4 * total


def slow_route(method, ids):
    first = method.first
    down, up, _, norm = first.query
    query = norm(F.silu(up.weight @ down.weight @ method.embedding.weight[ids].amax(dim=0)))
    return (torch.cat([first.old_keys, first.key]) @ query / 4).softmax(dim=0)


@pytest.mark.parametrize("kind", ["t5", "llama"])
@torch.no_grad()
def test_sapt_mixes_by_its_prompt_alone_and_reloads(kind, tmp_path):
    model, batch = three_tasks(SaptConfig(r=2, bottleneck=5), kind), tiny.batch(kind)
    logits = model(**batch).logits
    for row in range(2):
        read = batch["attention_mask"][row].bool() & (kind == "t5" or torch.arange(9) < 5)
        route = slow_route(method_of(model), batch["input_ids"][row][read])
        slow = with_mixture(model, kind, route)(**batch).logits
        torch.testing.assert_close(logits[row], slow[row], atol=1e-4, rtol=1e-4)
    ids = batch["input_ids"][row][read][None]
    search = {"input_ids": ids, "max_new_tokens": 4, "num_beams": 2}
    assert torch.equal(
        model.generate(**search), with_mixture(model, kind, route).generate(**search)
    )
    model.save_pretrained(tmp_path)
    again = PeftModel.from_pretrained(tiny.base(kind), tmp_path)
    assert torch.equal(again(**batch).logits, logits)
    assert method_of(again).penalty() == method_of(model).penalty() > 0


def test_sapts_replay_is_a_divergence_that_trains_only_the_router():
    config = SaptConfig(r=2, replay_share=1, replay_weight=2)
    model = get_peft_model(tiny.base("t5"), config)
    method, old = method_of(model), []
    for task in range(2):
        batch = prompts("t5", task)
        rows = [ids[ids > 0] for ids in batch["input_ids"]]
        mean = torch.stack([slow_route(method, ids) for ids in rows]).mean(dim=0).detach()
        old.append((rows, mean))
        method.end_task([batch])
        ab.next_task(model)
    slow = sum(
        (mean * (mean / slow_route(method, ids)[: len(mean)]).log()).sum() / len(rows)
        for rows, mean in old
        for ids in rows
    )
    torch.testing.assert_close(method.penalty(), 2 * slow)
    method.penalty().backward()
    moved = [name for name, weight in model.named_parameters() if weight.grad is not None]
    assert {name.split(".default.")[1].partition(".")[0] for name in moved} == {"query", "key"}


def test_sapts_router_learns_from_the_task_with_or_without_checkpointing():
    grads = []
    for checkpointing in (False, True):
        model = three_tasks(SaptConfig(r=2), "llama").train()
        if checkpointing:
            model.gradient_checkpointing_enable({"use_reentrant": False})
        model(**tiny.batch("llama"), use_cache=False).loss.backward()
        grads.append(method_of(model).first.key.grad)
    assert grads[0].any()
    torch.testing.assert_close(*grads)


def test_what_does_not_suit_is_refused(tmp_path):
    with pytest.raises(InputError, match="reads text"):
        get_peft_model(tiny.base("vit"), SaptConfig())
    with pytest.raises(InputError, match="answers in text"):
        train(make("vit", replay=0.1), tmp_path)
    with pytest.raises(InputError, match="is for PFD"):
        train(make("t5", refit_means=True), tmp_path)
    with pytest.raises(InputError, match="joined by"):
        load("generated/texts+generated/pairs")


@pytest.mark.parametrize(
    ("keep_end", "kept"), [(0, "abcde"), (2, "abcgh"), (5, "defgh"), (9, "defgh")]
)
def test_a_long_input_can_keep_its_end(keep_end, kept):
    base = load_base("tiny/llama", "generation")
    data = Data(name="", max_length=5, keep_end=keep_end, cue="?")
    rows = Dataset.from_dict({"text": ["abcdefgh", "abcd", "a"]})
    encoded = Prompts(base.processor, base.model.config, data).encode(rows).rows
    texts = [base.processor.decode(row["input_ids"][1:]) for row in encoded]
    assert texts == [f"{kept}?", "abcd?", "a?"]


TWO = {"name": "generated/sums/0+generated/sums/5", "max_eval": 12}


def test_a_runs_loss_holds_the_penalty(tmp_path):
    losses = [
        train(make("t5", "o_lora_adapter", {"penalty": p}, data=TWO, steps=1), tmp_path).curves[
            "loss"
        ]
        for p in (0, 1)
    ]
    assert losses[0][0] == losses[1][0]
    assert losses[1][1] > losses[0][1] + 1


def test_replay_mixes_in_its_share_of_the_old_task(tmp_path, monkeypatch):
    collate, seen = Writer.collate, set()

    def spy(self, rows):
        seen.update((self.task, tuple(row["input_ids"])) for row in rows)
        return collate(self, rows)

    monkeypatch.setattr(Writer, "collate", spy)
    data = TWO | {"max_train": 20, "final_only": True}
    outcome = train(make("t5", data=data, steps=1, batch_size=24, replay=0.2), tmp_path)
    first, second = ({row for task, row in seen if task == at} for at in range(2))
    assert (len(first), len(second), len(first & second)) == (20, 24, 4)
    assert [len(row) for row in outcome.curves["scores"]] == [2]


def test_refitted_means_count_each_example_once(tmp_path):
    train(make("t5", "pfd", data=TWO | {"max_train": 20}, refit_means=True), tmp_path)
    counts = [value.tolist() for key, value in weights(tmp_path).items() if "counts" in key]
    assert max(counts) == [20, 20]


@pytest.fixture(scope="module")
def runner(tmp_path_factory):
    return Runner(Store(folder=tmp_path_factory.mktemp("runs")), Session(workers=0))


def found(runner, name, spec, *others, **options):
    study = Study(name=name, options=options, others=others)
    return runner.run([spec.but(study=study)])[0].outcome.probes


LEARNT = {"steps": 30, "batch_size": 16}
PFD = make("llama", "pfd", {"lora_alpha": 4}, data=TWO, lr=0.03, **LEARNT)


def test_routes_change_only_what_a_variant_names(runner):
    variants = {
        "a": {"top_k": None, "temperature": 1e9},
        "b": {},
        **{force: {"force": force} for force in ("uniform", "true_task")},
    }
    got = found(runner, "routes", PFD, variants=variants, watch=True)
    scores = got["scores"]
    assert scores["b"] == scores["true_task"] == pytest.approx(runner.run([PFD])[0].score, abs=1e-3)
    assert scores["a"] == scores["uniform"] < scores["b"]
    assert next(iter(got["weights"].values())) == [[1, 0], [0, 1]]
    with pytest.raises(InputError, match="top_k"):
        found(runner, "routes", PFD, variants={"a": {"top_k": 0}})


def test_a_variant_narrows_the_layers_that_route_for_itself_alone(runner):
    (record,) = runner.run([PFD])
    bench = Trained(PFD, runner.store.adapter(PFD).parent).open()

    def layers():
        return {block_of(name) for name in mean_routes(bench.learner, bench.exams)}

    every = layers()
    with router_options(bench.model, {"layers": [0]}):
        assert layers() == {min(every)} != every
    with pytest.raises(InputError, match="layers"), router_options(bench.model, {"layers": [1]}):
        pass
    assert layers() == every
    assert bench.score() == pytest.approx(record.score, abs=1e-3)


def test_a_rerouted_run_has_its_variants_score(runner):
    variants = {"own": {}, "uniform": {"force": "uniform"}}
    (record,), got = runner.run([PFD]), found(runner, "routes", PFD, variants=variants, marks=True)
    scores = {label: rescored(record, marks).score for label, marks in got["marks"].items()}
    assert scores == pytest.approx(got["scores"], abs=1e-3)
    assert scores["uniform"] < scores["own"]
    lost = rescored(record, float("nan"))  # what a study that did not finish gives
    assert (lost.finished, lost.outcome.metrics) == (False, {})


def test_sapts_gate_tells_a_taught_router_from_a_blind_one(runner):
    options = {"supervised": True, "replay_weight": 10, "replay_share": 1}
    taught = make("llama", "sapt", options, data=TWO, lr=0.03, router_lr=0.01, **LEARNT)
    assert min(found(runner, "sapt_routes", taught)["right"]) > 90
    blind = taught.but(training=taught.training.but(lr=1e-9, router_lr=1e-9, steps=1))
    assert sum(found(runner, "sapt_routes", blind)["right"]) < 150


@pytest.mark.parametrize("model", ["llama", "t5"])
def test_the_solver_reads_exact_means_and_not_noisy_ones(model):
    spec = make(model, "pfd", data=TWO)
    tasks = saved.tasks_of(spec)
    reader = Reader(saved.learner_for(spec, Problem.of(tasks)))
    rows = [{"input_ids": [9, 17, 17, 30]}]
    assert set(reader.guess(rows, noise=0, count=3)) == {9, 17, 30}
    assert share({9, 17, 30}, reader.guess(rows, noise=5, count=3)) < 50


def test_joined_loras_answer_as_each_does_alone(runner):
    apart = [
        make("llama", "lora", {"r": r}, data=TWO | {"name": name}, lr=0.03, **LEARNT)
        for r, name in zip((4, 8), TWO["name"].split("+"), strict=True)
    ]
    own = [record.score for record in runner.run(apart)]
    got = found(runner, "joined", *apart, prompts=8, marks=True)
    assert rescored(runner.run(apart)[0], got["marks"]).score == pytest.approx(sum(own) / 2, 1e-3)
    assert got["scores"] == pytest.approx(own, abs=1e-3)
    assert got["without_last"] == pytest.approx([own[0], 0], abs=1e-3)
    assert min(own) > 0
    other = found(runner, "unseen", apart[0], data={"name": TWO["name"]})
    assert other["scores"] == pytest.approx([own[0], 0], abs=1e-3)
    with pytest.raises(InputError, match="beams"):
        found(runner, "unseen", apart[0], data={"beams": 2})


def test_a_mean_of_one_example_gives_it_away_and_one_of_many_does_not(runner):
    got = found(runner, "privacy", PFD, sizes=[1, 80], rows=10)
    for (one, many), stored in zip(got["by_size"], got["stored"], strict=True):
        assert one == 1
        assert (many, stored) == pytest.approx((0.5, 0.5), abs=0.25)
    few = PFD.but(data=PFD.data.but(max_train=1), training=PFD.training.but(steps=1, lr=1e-9))
    assert found(runner, "privacy", few, sizes=[], rows=10)["stored"] == [1, 1]


def test_sapts_query_network_takes_its_own_rate(tmp_path):
    moved = {}
    for router_lr in (1e-6, None):
        data = {"name": "generated/sums/0+generated/sums/1", "max_eval": 2}
        train(make("t5", "sapt", data=data, steps=3, router_lr=router_lr), tmp_path)
        saved = weights(tmp_path)
        (shift,) = (values for name, values in saved.items() if name.endswith("query.3.bias"))
        moved[router_lr] = shift.abs().max()  # it starts at zero
        assert max(v.abs().max() for name, v in saved.items() if name.endswith(".B")) > 0.01
    assert 0 < moved[1e-6] < 1e-5
    assert moved[None] > 0.01
