import pytest

from adapterbook.errors import InputError
from adapterbook.runs import Lab, Record, register
from adapterbook.runs import lab as lab_module
from adapterbook.runs.parameters import Session, check_injected, interpret
from adapterbook.runs.tuning import tune
from fake_training.fake_train import outcome_of
from toy_book import SETTINGS, spec

pytestmark = [
    pytest.mark.usefixtures("book", "trained"),
    pytest.mark.filterwarnings("ignore:more noise"),
]
GRID = [1e-3, 1e-2, 1e-1]


@pytest.fixture(autouse=True)
def in_process(monkeypatch):
    monkeypatch.setattr(Session, "current", lambda: Session(workers=0))


def test_scales_are_laid_over_the_common_section():
    smoke, paper = Lab("toy", scale="smoke").spec("gated"), Lab("toy", scale="paper").spec("gated")
    assert (smoke.training.steps, smoke.training.lr, smoke.method.name) == (2, 0.01, "coto")
    assert (paper.training.steps, paper.model, paper.precision) == (10, "some/large-model", "bf16")
    changed = Lab("toy").spec("gated", options={"r": 8}, data={"tasks": 2})
    assert (changed.method.options, changed.data.tasks) == ({"r": 8, "gain": 3}, 2)


def test_overrides_reach_the_records():
    lab = Lab("toy", seeds="2", steps=7, model="tiny/dinov2", dataset="generated/texts")
    runs = lab.final(lab.specs())
    assert [record.spec.seed for record in runs["lora"]] == [0, 1]
    last = runs["lora"][1].spec
    assert (last.model, last.data.name, last.split) == ("tiny/dinov2", "generated/texts", "test")
    assert [group[0].spec.training.steps for group in runs.values()] == [0, 7, 7]
    assert lab.adapter(runs["lora"][0]).is_dir()


def test_papermills_strings_are_read_as_meant(trained):
    for fresh in (None, "false", "null", "None", "no", False):
        Lab("toy", fresh=fresh).run([spec()])
    assert len(trained()) == 1
    Lab("toy", fresh="true").run([spec()])
    assert len(trained()) == 2
    lab = Lab("toy", rank="8", noise="1e-4", verbose="false", order="none", sizes="[3, 1e-2]")
    assert lab.extra == {
        "rank": 8,
        "noise": 1e-4,
        "verbose": False,
        "order": "none",
        "sizes": [3, 0.01],
    }


@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        ({"seed": 1}, "Did you mean 'seeds'"),
        ({"scale": "smok"}, "Did you mean 'smoke'"),
        ({"seeds": 0}, "seeds.*greater than 0"),
        ({"seeds": True}, "seeds.*a number"),
        ({"steps": "many"}, "steps.*'many'"),
        ({"fresh": "flase"}, "fresh"),
        ({"device": "gpu"}, "'cuda'"),
        ({"rank": "high"}, "rank takes a value like 4"),
    ],
)
def test_bad_parameters_are_refused(parameters, message):
    with pytest.raises(InputError, match=message):
        Lab("toy", **parameters)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("precision:", "precison:", "paper scale.*Did you mean 'precision'"),
        ("{steps: 0}", "{step: 0}", "frozen.*Did you mean 'steps'"),
        ("paper:", "papr:", "Did you mean 'paper'"),
        ("cpu:\n", "", "no section for cpu"),
        ("cpu:\n", "cpu:\ncpu:\n", "appears twice"),
        ("format: 1", "format: 2", "Upgrade"),
        ("[1, 2]}", "[1, 2}", "not valid YAML"),
    ],
)
def test_a_slip_at_any_scale_is_found(book, old, new, message):
    (book / "notebooks" / "toy.yml").write_text(SETTINGS.replace(old, new))
    with pytest.raises(InputError, match=f"toy.yml.*{message}"):
        Lab("toy", scale="smoke")


def test_a_gpu_machine_rebuilds_the_book_but_reruns_on_its_gpu(monkeypatch):
    monkeypatch.setattr(lab_module, "gpus", lambda: ("0",))
    for parameters in ({}, {"seeds": 3}, {"scale": "smoke"}, {"fresh": True, "device": "cpu"}):
        assert Lab("toy", **parameters).spec("lora").device == "cpu"
    for parameters in ({"fresh": True}, {"seeds": 5}, {"rank": 1}, {"scale": "paper"}):
        assert Lab("toy", **parameters).spec("lora").device == "cuda"


@pytest.mark.parametrize("text", ["007", "1:00:00", "0x10", "a: b", "2026-01-01", "- a", "[a"])
def test_text_that_yaml_would_misread_stays_text(text):
    assert interpret("anything", text) == text


def test_only_papermills_cell_is_checked_for_names():
    check_injected(["", "scale = None", "# Parameters\nscale = 'cpu'\n", "other = 1"])
    check_injected(["", "import os", "# Parameters\nscale = None"])
    with pytest.raises(InputError, match="Did you mean 'seeds'"):
        check_injected(["", "scale = None\nseeds: int | None = None", "# Parameters\nsedes = 2\n"])


def tuned(specs, widen=2, always=False):
    batches = []

    def run(batch):
        batches.append(batch)
        return [Record(spec=one, outcome=outcome_of(one)) for one in batch]

    return tune(run, specs, dict.fromkeys(specs, GRID), widen, always=always), batches


def test_an_edge_widens_the_grid_and_every_method_gets_the_same_trials():
    specs = {"high": spec(peak=1), "low": spec(peak=1e-3), "inside": spec(peak=0.03)}
    found, batches = tuned({label: one.but(split="test") for label, one in specs.items()})
    assert [found[label].rate for label in specs] == [1, 1e-3, 0.0316]
    assert [len(tuning.trials) for tuning in found.values()] == [5, 5, 5]
    assert not any(tuning.at_edge for tuning in found.values())
    assert [len(batch) for batch in batches] == [9, 3, 3]
    assert {one.split for batch in batches for one in batch} == {"validation"}


def test_widening_stops_inside_the_grid_or_at_its_limit():
    assert len(tuned({"a": spec()})[1]) == 1
    far = tuned({"a": spec(peak=50)}, widen=1)[0]["a"]
    assert (far.rate, far.at_edge) == (1, True)


def test_a_rate_can_be_made_independent_of_the_methods_beside_it():
    inside = {"inside": spec(peak=0.025)}
    alone, beside = tuned(inside, always=True)[0], tuned(inside | {"edge": spec(peak=50)})[0]
    assert alone["inside"].trials == beside["inside"].trials
    assert len(alone["inside"].trials) == 5


def test_a_diverged_trial_never_wins_and_the_grid_moves_down():
    assert tuned({"a": spec(peak=1, limit=0.02)}, widen=0)[0]["a"].rate == 0.01
    assert tuned({"a": spec(limit=2e-4)})[0]["a"].rate == 1e-4


def test_the_lab_tunes_one_spec_or_several(book):
    lab = Lab("toy")
    assert lab.tune(lab.spec("lora"), [0.005, 0.012, 0.05]).rate == 0.012
    assert [len(tuning.trials) for tuning in lab.tune(lab.specs()).values()] == [1, 3, 3]
    unequal = SETTINGS.replace("name: coto,", "name: coto, rates: [0.1],")
    (book / "notebooks" / "toy.yml").write_text(unequal)
    with pytest.raises(InputError, match="same number of rates"):
        Lab("toy").tune(lab.specs())


def test_a_sequence_is_tuned_on_its_first_task_and_then_run_whole():
    lab = Lab("toy")
    found = lab.tune(lab.specs("lora", data={"tasks": 3}, training={"lr": 1}), first_tasks=1)
    assert {trial.spec.data.first_tasks for trial in found["lora"].trials} == {1}
    final = lab.final(found)["lora"][0].spec
    assert (final.data.tasks, final.data.first_tasks, final.training.lr) == (3, None, 0.01)


@pytest.fixture
def no_own_rank(book):
    settings = SETTINGS.replace("extra: {rank: 4, ", "extra: {").replace(
        "    gated:",
        "    one: {name: lora, options: {r: 1}, keep_rank: true, rates: [5]}\n    gated:",
    )
    (book / "notebooks" / "toy.yml").write_text(settings)


@pytest.mark.usefixtures("no_own_rank")
def test_a_researchers_parameters_reach_every_run():
    given = {"lr": "3e-4", "rank": 8, "batch_size": 2, "precision": "bf16", "other": "ignored"}
    lab = Lab.of("toy", given)
    specs = lab.specs("frozen", "lora", "gated", "one", "adalora", training={"accumulate": 4})
    tuned = lab.tune(specs)
    assert {len(tuning.trials) for tuning in tuned.values()} == {1}
    final = [records[0].spec for records in lab.final(tuned, 1).values()]
    assert {(s.training.lr, s.training.batch_size, s.precision) for s in final} == {
        (3e-4, 2, "bf16")
    }
    assert [spec.method.options.get("r") for spec in final] == [None, 8, 8, 1, None]
    assert final[-1].method.options == {"target_r": 8}
    assert lab.spec("lora", options={"r": 3}).method.options["r"] == 3


def test_a_chapters_own_parameter_keeps_its_meaning():
    lab = Lab("toy", rank=8)
    assert (lab.extra["rank"], lab.spec("lora").method.options["r"]) == (8, 2)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"name": "lora"}, "library's methods"),
        ({"name": "my method"}, "underscores"),
        ({"colour": "bluish"}, "not a colour"),
        ({"continuous": True}, "Did you mean 'continual'"),
        ({"rate_groups": {"x": "alpha"}}, "Did you mean 'alpha_lr'"),
        ({"config": "peft.NoSuchConfig"}, "peft.NoSuchConfig"),
    ],
)
def test_a_slip_in_a_registration_is_named(arguments, message):
    with pytest.raises(InputError, match=message):
        register(**{"name": "mine", "config": "peft.LoraConfig", **arguments})
