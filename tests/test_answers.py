"""What the book says of its verdicts follows them, and each page says how it was made."""

import re
import shlex
from pathlib import Path

import nbformat
import pytest
from nbformat.v4 import new_output

from adapterbook import cli, report
from adapterbook.book import answers, effects, opening, stored, unused, verdicts
from adapterbook.errors import InputError
from adapterbook.report.claims import questions
from adapterbook.report.intervals import Estimate
from adapterbook.runs import Record
from adapterbook.runs.estimate import duration
from adapterbook.runs.store import Store
from toy_book import CELLS, CHECKOUT, SETTINGS, record, write_notebook

TOY = Path("notebooks/toy.ipynb")
AHEAD, BEHIND, LEVEL = ([mean - 1, mean, mean + 1] for mean in (30, -30, 0))


def answered(notebook, **source):
    method = {"does": "does", "use": "merging", "measure": "Accuracy", **source}
    notebooks = {TOY: notebook}
    sources = answers.Sources(methods={"coto": method})
    return answers.Answers(sources, notebooks, verdicts.read(notebooks))


@pytest.mark.parametrize(
    ("values", "caveat", "advice"),
    [
        (AHEAD, None, "**Yes,** for merging"),
        (AHEAD, "LoRA is broken.", "**Perhaps,**"),
        (BEHIND, None, "**No:** it is behind"),
        (LEVEL, None, "**Not on our evidence:**"),
    ],
)
def test_the_advice_follows_a_claim_and_a_glued_gap_alike(shown, values, caveat, advice):
    gap = Estimate(values, lowest=1, floor=2 if caveat else 0)
    report.claim("coto.merging", gap, ">", scale="cpu", caveat=caveat)
    report.glue_gap("lora", gap)
    effect, low, high = map(gap.format, (gap.effect, *gap.interval))
    for source in ({"claim": "coto.merging"}, {"page": "toy", "gap": "lora"}):
        text = answered(shown, **source).table()
        assert advice in text
        assert f"{effect} points (95% interval {low} to {high}, " in text
    row = verdicts.substitutions(verdicts.read({TOY: shown}), {})["coto_table"]
    assert f"{effect} points<small>{low} to {high}, " in row


def test_what_is_no_evidence_gives_no_advice_and_no_mark(shown):
    report.set_aside("coto.merging", "by construction", "It must.", Estimate(AHEAD), scale="cpu")
    found = answered(shown, claim="coto.merging")
    assert "**We cannot say.**" in found.table()
    assert "+30" not in found.table()
    assert "<circle" not in effects.figure(found.claims)


def test_every_decisive_verdict_is_listed_and_a_lost_value_is_named(shown):
    report.claim("coto.pruning", Estimate(BEHIND), ">", scale="cpu")
    report.claim("coto.variants", Estimate(LEVEL), ">", scale="cpu")
    report.glue("share", 0.25)
    quote = {"page": "toy", "text": "It keeps {glue:text}`share:.0%`."}
    text = answered(shown, claim="coto.merging", also=[quote]).findings()
    assert re.findall(r"^- \*\*(\w+)", text, re.MULTILINE) == ["Contradicted"]
    assert "It keeps 25%." in text
    with pytest.raises(InputError, match="glued value lost of toy"):
        answered(shown, also=[{"page": "toy", "text": "{glue:text}`lost`"}]).findings()
    with pytest.raises(InputError, match="glue_gap"):
        answered(shown, page="toy", gap="lost").table()


def test_the_figure_puts_both_effects_on_one_axis(shown):
    report.claim("coto.merging", Estimate([5.1, 6.1, 7.1]), ">", scale="cpu")
    claims = [claim for claim in verdicts.read({TOY: shown}) if claim["id"] == "coto.merging"]
    drawn = effects.figure(claims)
    ticks = {int(at): float(x) for x, at in re.findall(r'x="([\d.]+)%"[^>]*>(-?\d+)<', drawn)}
    (ours,) = re.findall(r'cx="([\d.]+)%', drawn)
    assert float(ours) == pytest.approx(ticks[0] + 6.1 / 5 * (ticks[5] - ticks[0]), abs=0.01)
    assert f'class="theirs" x="{ours}%"' in drawn


def test_a_claim_in_another_unit_is_drawn_in_points_with_no_verdict(shown):
    report.claim("lift.arithmetic", Estimate([-0.3, -0.2, -0.25]), "<", scale="cpu")
    other = {"statement": "LIFT solves more", "effects": "1.3", "ours": "points"}
    found = answered(shown, claim="lift.arithmetic", in_points=other)
    with pytest.raises(InputError, match="glued value points"):
        found.drawn()
    report.glue("points", [3.5, -3.0, 10.0])
    drawn = effects.figure([claim for claim in found.drawn() if claim["id"] == "lift.arithmetic"])
    assert "LIFT solves more</a> <small>no verdict</small>" in drawn
    assert "Ours: +3.5 points (95% interval -3.0 to +10.0" in drawn


def test_a_deciding_figure_says_its_finding(shown, tmp_path):
    figure = {"image/png": "", "text/plain": "Two rows of dots."}
    shown.cells[0].outputs.append(new_output("display_data", figure))
    shown.cells[0].metadata.tags = ["decides:coto.merging"]
    report.claim("coto.merging", Estimate(AHEAD), ">", scale="cpu")
    page = opening.opened(CHECKOUT, TOY, shown, verdicts.read({TOY: shown}), Store.open(tmp_path))
    (alt,) = (out.data["text/plain"] for out in stored.outputs(page) if "image/png" in out.data)
    assert re.match(r"Two rows of dots\. We find that .*: \+30\.0 points", alt)


def test_every_test_is_stated_and_its_effects_are_those_that_were_published():
    for name, row in questions().items():
        assert bool(row["statement"] and row["unit"]) == bool(row["expect"]), name
        quoted = map(float, re.findall(r"[-+][\d.]*\d", row["published"]))
        assert set(effects.published(row)) <= set(quoted), name
        assert not row["effects"] or row["unit"] == "points", name
    for answer in answers.read(CHECKOUT).methods.values():
        if answer.in_points:
            assert f"+{answer.in_points.effects} points" in questions()[answer.claim]["published"]


def run(line):
    with pytest.raises(SystemExit) as stop:
        cli.main(shlex.split(line))
    return stop.value.code


@pytest.mark.usefixtures("trained")
def test_a_page_opens_with_what_really_ran_and_unused_records_can_go(book, capsys):
    top = "  methods: {lora: {options: {layers_to_transform: [-2, -1]}}}\n"  # at paper scale
    (book / "notebooks/toy.yml").write_text(SETTINGS.replace("cpu:", "cpu:\n  protocol: 2") + top)
    cells = [
        "tuned = lab.tune(lab.specs('lora', training={'batch_size': 7}))\nlab.final(tuned)",
        "gate = report.gate('It learns', lab.pilot(tuned)['lora'], above=0, scale=lab.scale)",
        "from IPython.display import HTML\nHTML('<table></table>')",
        "gain = report.Estimate([9, 10, 11])\n"
        "report.claim('coto.merging', gain, '>', scale=lab.scale, gates=[gate])",
    ]
    write_notebook(book / TOY, [*CELLS[:2], *cells])
    notebook = stored.read(book / TOY)
    notebook.cells[-2].metadata.tags = ["decides:coto.merging"]
    stored.write(notebook, book / TOY)
    assert run("unused --delete") == 2  # the notebook does not say yet which records it uses
    assert run("run toy --publish --workers 0") == 0

    used = sorted(book.glob("book/results/*.json"))
    (spare := book / "book/results" / f"{record().spec.key}.json").write_text(record().text())
    capsys.readouterr()
    assert (run("unused"), capsys.readouterr().out, spare.exists()) == (0, f"{spare}\n", True)
    assert (run("unused --delete"), sorted(book.glob("book/results/*.json"))) == (0, used)

    notebook = stored.read(book / TOY)
    claims = verdicts.read({TOY: notebook})
    assert "protocol 2" in verdicts.substitutions(claims, {})["coto_table"]
    page = opening.opened(book, TOY, notebook, claims, Store.open())
    seconds = sum(Record.read(path).outcome.seconds for path in used)
    parts = [
        *("# Toy", "**Supported.**", "+10.0 points", "| Model | vit | large-model |"),
        *("| Batch | 7 |", "| Adapted blocks | all | the top 2 |", "| Protocol | 2 | 1 |"),
        *("**Gate passed:** It learns", "$ adapterbook run toy --fresh"),
        f"Its {len(used)} runs and studies, tuning included, took {duration(seconds)}",
    ]
    assert re.search(".*".join(map(re.escape, parts)), page.cells[0].source, re.DOTALL)
    assert 'id="claim-coto-merging"' in page.cells[-2].outputs[0].data["text/html"]


def test_the_command_of_a_readers_own_run_has_their_parameters():
    cells = map(nbformat.v4.new_code_cell, ['seeds = 5\ntasks = ["a", "b"]', "Lab.of('toy')"])
    notebook = nbformat.v4.new_notebook(cells=list(cells))
    notebook.cells[0].metadata.tags = [stored.INJECTED]
    line = """adapterbook run toy -p seeds 5 -p tasks '["a", "b"]' --fresh"""
    assert opening.command(TOY, notebook) == line


@pytest.mark.parametrize("path", stored.find(CHECKOUT), ids=str)
def test_a_published_page_has_its_records_its_finding_and_its_figures(path):
    notebook = stored.read(CHECKOUT / path)
    keys, claims = stored.records(notebook) or [], stored.marks(notebook, "claim")
    assert [key for key in keys if not (CHECKOUT / f"book/results/{key}.json").is_file()] == []
    if keys and stored.trains(notebook):
        assert claims or opening.own_finding(notebook), "Write the page's finding."
    for cell in notebook.cells:
        for tag in cell.metadata.get("tags", ()):
            if tag.startswith(opening.DECIDES):
                assert tag.removeprefix(opening.DECIDES) in [claim["id"] for claim in claims]
                assert any(
                    {"image/png", "text/html"} & set(o.get("data", ())) for o in cell.outputs
                )


def test_every_record_is_used_by_some_page():
    assert unused(CHECKOUT) == [], "Run `adapterbook unused --delete`."
