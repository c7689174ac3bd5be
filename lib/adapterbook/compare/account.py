"""Sentences on what was read, what is planned, and what was left out or cut."""

from collections.abc import Mapping
from typing import Any

from adapterbook.compare.effort import TUNED_TASKS
from adapterbook.compare.plan import Plan
from adapterbook.report import title
from adapterbook.runs import Record

SMOKE = "Smoke scale: a few steps that only check the set-up. The result means nothing."


def _listed(items: list[str], most: int = 12) -> str:
    return ", ".join(items[:most]) + (f" and {len(items) - most:,} more" * (len(items) > most))


def _counted(counts: Mapping[str, int]) -> str:
    return _listed([f"{name} ({count:,})" for name, count in counts.items()])


def reading(summary: Mapping[str, Any]) -> list[str]:
    """Say how the data was read."""
    columns = ", ".join(f"{role} = {name!r}" for role, name in summary["columns"].items())
    splits = ", ".join(f"{count:,} {split}" for split, count in summary["splits"].items())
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
    effort, data, tasks = plan.effort, plan.specs["lora"].data, summary["sequence"]
    trials = f"{effort.trials}" + f" to {effort.trials + effort.widen}" * bool(effort.widen)
    tuned = f" on the first {TUNED_TASKS} tasks" * bool(tasks)
    lines = [
        f"Model: {model}, on {plan.request.device}. "
        f"Methods: {', '.join(map(title, plan.request.methods))}.",
        f"Each method: {trials} learning rates{tuned}, then {effort.seeds} seeds at the best. "
        f"Each {'task' if tasks else 'run'}: {effort.steps:,} steps of {effort.batch_size} rows"
        + (f", at {effort.pixels} pixels." if effort.pixels else "."),
    ]
    sampled = []
    for split, total in summary["splits"].items():
        most = (data.max_train if split == "train" else data.max_eval) or total
        used = sum(min(task["splits"][split], most) for task in tasks or [summary])
        sampled += [f"{used:,} of {total:,} {split} rows"] * (used < total)
    if sampled:
        lines.append(f"Sampled to save time: {', '.join(sampled)}.")
    return lines + [SMOKE] * (plan.request.scale == "smoke")


def cutting(record: Record) -> list[str]:
    """Say how many texts a final run cut short."""
    data = record.spec.data
    found: Any = record.outcome.data
    limits = {"instruction": data.max_instruction_length, "answer": data.max_answer_length}
    used = sum(found["rows"][split] for split in ("train", "validation", "test"))
    return [
        f"Truncated: {count:,} of {used:,} {part}s, to {limits.get(part, data.max_length)} tokens."
        for part, count in found["truncated"].items()
        if count
    ]
