"""What a comparison tells the user, and the files that it leaves in its folder.

The user may have added to the folder or changed it, so every file goes through ``Written``.
"""

import codecs
import csv
import io
import json
from base64 import b64encode
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import pandas as pd
from jinja2 import Environment, StrictUndefined

from adapterbook import __version__
from adapterbook.compare.advice import phrase, scored_rows, validation
from adapterbook.compare.arms import FLOOR
from adapterbook.compare.plan import ADAPTERS, Plan
from adapterbook.compare.result import SMOKE_WARNING, WEIGHTS, Comparison, run_in
from adapterbook.data.task import Task
from adapterbook.data.user.values import inert
from adapterbook.report import title
from adapterbook.runs import Record
from adapterbook.runs.budget import TUNED_TASKS
from adapterbook.runs.files import damaged
from adapterbook.runs.store import Store
from adapterbook.runs.written import Written

_CONFIGS = ("adapter_config.json", "config.json")
#: The files that may be written in an adapter's folder. The last one marks it as complete.
ADAPTER = (*WEIGHTS, *_CONFIGS, "sketch.safetensors", "labels.json", "run.json")
_PREAMBLE = """\
from adapterbook.exits import without_tracebacks

if __name__ == "__main__":
    without_tracebacks()

"""
#: The report is one file, with no scripts and nothing to fetch.
_PAGE = """\
<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>Which method for {{ result.name }}?</title>
<link rel="icon" href="data:,">
<style>
:root { color-scheme: light dark; --ink: #1c1e21; --soft: #555; --ground: #fff; --panel: #f1f5f9;
  --rule: #d5dae0; --mark: #0072b2 }
@media (prefers-color-scheme: dark) {
  :root { --ink: #e6e8eb; --soft: #aab1ba; --ground: #15181c; --panel: #222830; --rule: #3a424c;
    --mark: #56b4e9 } }
body { font: 16px/1.5 system-ui, sans-serif; color: var(--ink); background: var(--ground);
  max-width: 62rem; margin: 0 auto; padding: 1rem; overflow-wrap: anywhere }
h1 { font-size: 1.6rem; line-height: 1.25 }
h2 { font-size: 1.25rem; margin: 2rem 0 .5rem }
ul { padding-left: 1.2rem }
.advice { background: var(--panel); border-left: 4px solid var(--mark); padding: .1rem 1rem }
.advice h2 { margin-top: .8rem }
.wide { overflow-x: auto }
pre { background: var(--panel); padding: .8rem; font-size: .85rem; white-space: pre-wrap }
@media (min-width: 62rem) { .narrow { display: none } }
table { border-collapse: collapse; font-size: .9rem; font-variant-numeric: tabular-nums }
th, td { border-bottom: 1px solid var(--rule); padding: .35rem .55rem; text-align: left;
  vertical-align: top; overflow-wrap: normal }
.scores td, .scores tbody th { white-space: nowrap }
.scores th:first-child { position: sticky; left: 0; background: var(--ground) }
.rows td { overflow-wrap: anywhere; min-width: 5rem }
.figures { display: grid; gap: 1.5rem;
  grid-template-columns: repeat(auto-fill, minmax(min(22rem, 100%), 1fr)) }
figure { margin: 0 }
img { width: 100%; border-radius: 4px }
figcaption, .note { color: var(--soft); font-size: .9rem }
</style>
{% macro bullets(lines) %}<ul>{% for line in lines %}<li>{{ line }}</li>{% endfor %}</ul>
{% endmacro %}
<h1>Which method for {{ result.name }}?</h1>
<section class="advice">
<h2>{{ result.advice.headline }}</h2>
<p>{{ result.advice.reasons | join(" ") }}</p>
</section>

<h2>Scores: {{ result.metric }}</h2>
<div class="wide" tabindex="0">{{ scores | safe }}</div>
<p class="note"><b class="narrow">Scroll the table sideways for more columns.</b>
Higher is better. Intervals cover the choice of the {{ rows }} test rows and, if there are several,
the training seeds. Those of differences are paired, and widened because several methods are
compared (Bonferroni). Finding no difference does not show that two methods are equal.
“Rate” is the learning rate. “Trainable” counts the parameters outside the
head{{ ", in the last task" if result.summary.sequence }}.</p>
{{ bullets(result.cautions()) }}

<div class="figures">
{% for picture, png in pictures %}
<figure><img alt="{{ picture.alt }}" src="data:image/png;base64,{{ png }}">
<figcaption><b>{{ picture.heading }}.</b> {{ picture.caption }}</figcaption></figure>
{% endfor %}
</div>

{% if loading %}
<h2>The saved adapter</h2>
{% for place, run in result.saved.items() %}
<p><code>{{ place }}/</code> holds {{ phrase(run.spec.method.name, run) }},
{{ "the winner on validation data" if loop.first else "the recommended method" }}, in its best seed
there (seed {{ run.spec.seed }}). It scores {{ "%.2f" % run.score }} on test data.</p>
{% endfor %}
<p><code>adapterbook predict</code> applies <code>{{ result.place }}/</code> to a file. These lines,
also in <code>load.py</code>, score it again and answer new inputs.</p>
<pre><code>{{ loading }}</code></pre>
{% endif %}

<h2>What was read</h2>
{{ bullets(reading) }}
<div class="wide">{{ first_rows | safe }}</div>

<h2>What was trained</h2>
{{ bullets(planning) }}
<p class="note">The adapters change the same layers, and within a seed they see the same rows in the
same order. Learning rates, the winner and the saved seed were chosen on validation data alone.
Made by adapterbook {{ version }}.</p>
</html>
"""


def _listed(items: list[str], most: int = 12) -> str:
    if len(items) > most:
        return f"{', '.join(items[:most])} and {len(items) - most:,} more"
    return ", ".join(items)


def _counted(counts: Mapping[str, int]) -> str:
    return _listed([f"{name} ({count:,})" for name, count in counts.items()])


def reading(summary: Mapping[str, Any]) -> list[str]:
    """Say how the data was read."""
    columns = ", ".join(f"{role} = {name!r}" for role, name in summary["columns"].items())
    splits = ", ".join(f"{count:,} {split}" for split, count in summary["splits"].items() if count)
    lines = [
        f"Task: {summary['task'].replace('_', ' ')}. Columns: {columns}.",
        f"Rows: {summary['rows']:,} ({splits}).",
    ]
    if summary["labels"]:
        lines.append(f"{len(summary['labels']):,} classes: {_counted(summary['labels'])}.")
    if sequence := {task["name"]: sum(task["splits"].values()) for task in summary["sequence"]}:
        lines.append(f"A sequence of {len(sequence)} tasks: {_counted(sequence)}.")
    if summary["ignored_columns"]:
        lines.append(f"Ignored columns: {_listed(list(map(repr, summary['ignored_columns'])))}.")
    if summary["duplicates"]:
        lines.append(f"Repeated inputs: {summary['duplicates']:,}. Copies share one split.")
    for reason, found in summary["left_out"].items():
        lines.append(f"Left out, {reason}: {found['count']:,} (first: {found['first'][0]}).")
    return lines + [f"Note: {note}" for note in summary["notes"]]


def planning(plan: Plan, summary: Mapping[str, Any], model: str) -> list[str]:
    """Say what will be trained, and on how much of the data."""
    effort, data, tasks = plan.effort, plan.specs[FLOOR].data, summary["sequence"]
    lines = [f"Model: {model}, on {plan.request.device}."]
    if effort.pixels:
        lines.append(f"Images are read at {effort.pixels} pixels.")
    if plan.rates:
        tuning = f"{effort.trials} learning rate(s)"
        if effort.widen:
            tuning = f"{effort.trials} to {effort.trials + effort.widen} learning rates"
        if tasks and effort.trials > 1:
            tuning += f" on the first {TUNED_TASKS} tasks"
        blocks = f"the top {effort.blocks}" if effort.blocks else "all"
        lines.append(
            f"{', '.join(map(title, plan.rates))}: {tuning} and {effort.seeds} seed(s). Each "
            f"{'task' if tasks else 'run'}: {effort.steps:,} steps of {effort.batch_size} rows, "
            f"in {blocks} blocks."
        )
    sampled = []
    for split, total in summary["splits"].items():
        most = (data.max_train if split == "train" else data.max_eval) or total
        used = sum(min(task["splits"][split], most) for task in tasks or [summary])
        if used < total:
            sampled.append(f"{used:,} of {total:,} {split} rows")
    if sampled:
        lines.append(f"Sampled to save time: {', '.join(sampled)}.")
    if plan.request.scale == "smoke":
        lines.append(SMOKE_WARNING)
    if plan.enough:
        lines.append(
            "This budget is too small to tell the methods apart, unless they differ widely. "
            f"--minutes {plan.enough} would be enough for three seeds of full-length runs."
        )
    return lines


def floor_line(name: str, run: Record) -> str:
    """Say what a floor scores on validation data."""
    constant = run.outcome.metrics["floor_validation"]
    return (
        f"On validation data, {phrase(name, run)} scores {validation(run):.1f}, "
        f"and the best constant answer {constant:.1f}."
    )


def write(result: Comparison, tasks: Sequence[Task], store: Store, folder: Written) -> None:
    """Write the table, the adapters, the lines that load them, and the report."""
    table = _table(result)
    folder.assume("results.csv", table)
    folder.put("results.csv", codecs.BOM_UTF8 + table)  # Excel takes no other hint of UTF-8
    for place in ADAPTERS:
        _adapter(place, result.saved.get(place), tasks[-1].labels, store, folder)
    if result.has_adapter:
        if tasks[0].kind == "image_classification":
            tasks[0].validation[0]["image"].save(picture := io.BytesIO(), "PNG")
            folder.put("example.png", picture.getvalue(), stays=True)
        lines = result.lines("Path(__file__).parent")
        folder.assume("load.py", lines.encode())
        folder.put("load.py", (_PREAMBLE + lines).encode(), stays=True)
    folder.put("report.html", _report(result).encode(errors="replace"))


def _table(result: Comparison) -> bytes:
    """Return the runs as CSV. A text that a spreadsheet would compute gets an apostrophe."""
    frame = result.runs()
    for name in frame.select_dtypes(exclude="number"):
        frame[name] = list(map(inert, frame[name]))
    return frame.to_csv(index=False, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n").encode()


def _adapter(
    place: str, record: Record | None, labels: Sequence[str], store: Store, folder: Written
) -> None:
    """Copy a run's adapter and label names to a folder, and set aside any other run's."""
    target = folder.folder / place
    if record and not store.has_weights(record.spec):
        return
    if not record or run_in(target) not in (None, record.spec.key):
        for name in reversed(ADAPTER):
            folder.move(f"{place}/{name}")
    if not record:
        with suppress(OSError):  # unless the user keeps something in it
            target.rmdir()
        return
    for name, content in adapter_files(record, labels, store).items():
        if store.sealed(record.spec) is None:  # an older release kept no hashes of these files
            folder.assume(f"{place}/{name}", content)
        folder.put(f"{place}/{name}", content, stays=False if damaged([target / name]) else None)


def adapter_files(record: Record, labels: Sequence[str], store: Store) -> dict[str, bytes]:
    """Return the files of a run's adapter and its label names, in the order to write them."""
    found = {path.name: path.read_bytes() for path in store.adapter(record.spec).iterdir()}
    if labels:
        found["labels.json"] = (json.dumps(labels, indent=1) + "\n").encode()
    return {name: found[name] for name in ADAPTER if name in found}


def _shortened(cell: object, most: int = 200) -> str:
    """Return a cell's text on one line."""
    text = " ".join(str(cell).split())
    return text if len(text) <= most else f"{text[:most]}..."


def _report(result: Comparison) -> str:
    """Return the page. Jinja escapes every value, and pandas every cell of a table."""
    jinja = Environment(autoescape=True, trim_blocks=True, undefined=StrictUndefined)
    best = result.saved.get("adapter")
    first_rows = pd.DataFrame(result.summary["head"], dtype=object).map(_shortened)
    return jinja.from_string(_PAGE).render(
        result=result,
        scores=result.table().to_html(classes="scores", border=0),
        first_rows=first_rows.to_html(classes="rows", border=0, index=False),
        best=best,
        rows=best and f"{scored_rows(best):,}",
        pictures=[(each, b64encode(each.png).decode()) for each in result.pictures().values()],
        loading=result.has_adapter and result.lines(f"Path({result.folder.as_posix()!r})"),
        reading=reading(result.summary),
        planning=planning(result.plan, result.summary, result.plan.request.model),
        phrase=phrase,
        version=__version__,
    )
