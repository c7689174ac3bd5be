"""``report.html``: one file, with no scripts and nothing to fetch."""

from base64 import b64encode

from jinja2 import Environment, StrictUndefined

from adapterbook import __version__
from adapterbook.compare import account
from adapterbook.compare.advice import luck, scored_rows
from adapterbook.compare.result import Comparison
from adapterbook.report import title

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
<div class="wide" tabindex="0"><table class="scores">
<thead>
<tr><th>method</th>{% for name in table.columns %}<th>{{ name }}</th>{% endfor %}</tr>
</thead>
<tbody>
{% for row in table.itertuples() %}
<tr><th>{{ row[0] }}</th>{% for cell in row[1:] %}<td>{{ cell }}</td>{% endfor %}</tr>
{% endfor %}
</tbody>
</table></div>
<p class="note"><b class="narrow">Scroll the table sideways for more columns.</b>
Higher is better. Intervals cover the training seeds. Those of differences are
paired by seed, and widened because several methods are compared (Bonferroni). So few seeds detect
only large differences: finding none does not show that two methods are equal.
{% if best %}
All methods answer the same {{ rows }} test rows; other rows could move every score by about
{{ "%.0f" % luck }} points. The best constant answer scores {{ "%.1f" % best.floor }}.
{% endif %}
“Trainable” counts values outside the head{{ ", in the last task" if result.summary.sequence }}.</p>
{{ bullets(result.cautions()) }}

<div class="figures">
{% for picture, png in pictures %}
<figure><img alt="{{ picture.heading }}" src="data:image/png;base64,{{ png }}">
<figcaption><b>{{ picture.heading }}.</b> {{ picture.caption }}</figcaption></figure>
{% endfor %}
</div>

{% if loading %}
<h2>The saved adapter</h2>
{% for place, run in result.saved.items() %}
<p><code>{{ place }}/</code> holds {{ title(run.spec.method.name) }},
{{ "the winner on validation data" if loop.first else "the recommended method" }}, in its best seed
there (seed {{ run.spec.seed }}). It scores {{ "%.2f" % run.score }} on test data.</p>
{% endfor %}
<p>These lines, also in <code>load.py</code>, score it again and answer new inputs.</p>
<pre><code>{{ loading }}</code></pre>
{% endif %}

<h2>What was read</h2>
{{ bullets(reading) }}
<div class="wide"><table class="rows">
<tr>{% for role in result.summary.head[0] %}<th>{{ role }}</th>{% endfor %}</tr>
{% for row in result.summary.head %}
<tr>{% for cell in row.values() %}<td>{{ cell|string|truncate(200, true) }}</td>{% endfor %}</tr>
{% endfor %}
</table></div>

<h2>What was trained</h2>
{{ bullets(planning) }}
<p class="note">The adapters change the same layers, and within a seed they see the same rows in the
same order. Rates, the winner and the saved seed were chosen on validation data alone.
Made by adapterbook {{ version }}.</p>
</html>
"""


def report(result: Comparison) -> str:
    """Return the page. Every value is escaped."""
    jinja = Environment(autoescape=True, trim_blocks=True, undefined=StrictUndefined)
    best = result.saved.get("adapter")
    return jinja.from_string(_PAGE).render(
        result=result,
        table=result.table(),
        best=best,
        rows=best and f"{scored_rows(best):,}",
        luck=best and luck(best, best.score),
        pictures=[(each, b64encode(each.png).decode()) for each in result.pictures().values()],
        loading=result.has_adapter and result.lines(f"Path({result.folder.as_posix()!r})"),
        reading=account.reading(result.summary),
        planning=account.planning(result.plan, result.summary, result.plan.request.model),
        title=title,
        version=__version__,
    )
