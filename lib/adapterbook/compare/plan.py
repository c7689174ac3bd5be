"""A comparison's plan: as much work as fits a budget, stored before anything is trained."""

import json
import math
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Literal, Self

from pydantic import Field

from adapterbook.compare import arms
from adapterbook.compare.arms import BASELINE, CONTROLS, FLOOR
from adapterbook.data.cutting import sample
from adapterbook.data.task import Task, save_tasks
from adapterbook.errors import InputError
from adapterbook.formats import FORMAT, check_format
from adapterbook.runs import Data, Method, Spec, Training, budget
from adapterbook.runs.budget import Effort, Machine, Workload
from adapterbook.runs.estimate import Speed
from adapterbook.runs.files import layout, validated, write_whole, writing
from adapterbook.runs.registry import METHODS
from adapterbook.runs.spec import Frozen
from adapterbook.runs.written import Written

FILE = "plan.json"
ADAPTERS = ("adapter", "recommended")
#: What a comparison writes in its folder, beside its plan.
WRITTEN = ("report.html", "results.csv", "load.py", "example.png", "data", "runs", *ADAPTERS)
_MOST_SPENT = 45  # seconds before planning that count. More go to a download, or to a large file
_MARGIN = 1.1  # on a timing, for padding and for workers that slow each other down


@dataclass(frozen=True)
class Earlier:
    """A trained model that a plan goes on from."""

    folder: Path
    spec: Spec
    columns: dict[str, str]


class Request(Frozen):
    """All that the user asked for. A folder holds the answer to one request."""

    #: A fingerprint of the rows, their splits and their tasks.
    data: str
    model: str
    #: A hash of a local model's weights.
    weights: str | None
    scale: Literal["smoke", "cpu", "paper"]
    minutes: float | None
    methods: tuple[str, ...]
    device: Literal["cpu", "cuda", "mps"]
    #: A hash of the weights that training goes on from.
    start: str | None = Field(default=None, exclude_if=lambda value: value is None)

    def check(self, stored: Self, folder: Path, what: str) -> None:
        """Refuse a folder that answers another request."""
        if changed := [name for name, value in stored if value != getattr(self, name)]:
            was = stored.model_dump(mode="json", exclude={"data", "weights", "start"})
            parts = (f"{name} (was {was[name]})" if name in was else name for name in changed)
            raise InputError(
                f"{folder} holds {what} that differs in its {', '.join(parts)}. Name another "
                "folder with --out, or repeat the earlier command to go on with it."
            )


class Plan(Frozen):
    """Every run of a comparison follows from this."""

    format: int = FORMAT
    request: Request
    effort: Effort
    #: Each method's spec, whose learning rate and seed are still to be set, and its first grid.
    specs: dict[str, Spec]
    rates: dict[str, tuple[float, ...]]
    #: The estimate, if this machine was timed.
    seconds: float | None = None
    #: The minutes that would tell the methods apart, if this plan is too small for that.
    enough: int | None = None
    #: The data's columns, by role.
    columns: dict[str, str] = Field(default_factory=dict)

    @classmethod
    def read(cls, folder: Path, request: Request) -> Self | None:
        """Return the folder's plan, if it has one. A folder that is in other use is refused."""
        path, remedy = folder / FILE, "Name another folder with --out"
        if any(place.is_file() for place in (folder, *folder.parents)):
            raise InputError(f"{folder} is a file, or lies under one. {remedy}.")
        if (folder / "train.json").exists():  # predict would answer with that model
            raise InputError(f"{folder} holds a model from `adapterbook train`. {remedy}.")
        if not path.exists():
            if taken := [name for name in WRITTEN if (folder / name).exists()]:
                raise InputError(f"{folder / taken[0]} would be overwritten. {remedy}.")
            return None
        try:
            fields = json.loads(path.read_bytes())
            version = fields["format"]
        except (ValueError, TypeError, KeyError):
            raise InputError(f"{path} is damaged, or is not a plan. {remedy}.") from None
        check_format(version, path)
        plan = validated(cls, fields, f"{path} is damaged")
        if FLOOR not in plan.specs or not set(plan.rates) <= set(plan.specs):
            raise InputError(f"{path} is damaged. {remedy}.")
        request.check(plan.request, folder, "work")
        return plan

    def write(self, folder: Path) -> None:
        """Store the plan."""
        write_whole(folder / FILE, layout(self.model_dump(mode="json")) + "\n")

    def prepare(self, tasks: Sequence[Task], folder: Written) -> dict[str, Spec]:
        """Write the rows that the runs use into ``data``, and return specs that read them."""
        data, target = self.specs[FLOOR].data, folder.folder / "data"
        used = [sample(task, None, data.max_train, data.max_eval, 0) for task in tasks]
        with TemporaryDirectory(prefix=".data-", dir=folder.folder) as draft:
            with writing(target):
                data = data.but(name=save_tasks(used, Path(draft)), folder=str(target))
            for path in sorted(Path(draft).iterdir()):
                folder.put(f"data/{path.name}", path.read_bytes(), stays=False)
        return {name: spec.but(data=data) for name, spec in self.specs.items()}


class Planner:
    """Makes the plan for a request.

    Args:
        request: What was asked for.
        tasks: The data.
        single: Whether one model is wanted, and no comparison.
        earlier: The model that it goes on from.
    """

    def __init__(
        self, request: Request, tasks: Sequence[Task], single: bool, earlier: Earlier | None
    ) -> None:
        self.request, self.tasks, self.single, self.earlier = request, tasks, single, earlier
        self.kind, self.traits = tasks[0].kind, arms.Traits.of(request.model, tasks[0])
        self.workload = Workload.of(tasks, self.traits.shape, single)
        if earlier:
            settled = {"pixels": earlier.spec.data.image_size}
            if earlier.spec.method.name != FLOOR:
                layers: Any = earlier.spec.method.options.get("layers_to_transform")
                settled["blocks"] = layers and len(layers)
            self.workload = replace(self.workload, settled=settled)

    def fixed(self) -> Plan:
        """Plan by the scale alone, as for the book's demonstration."""
        efforts = {"smoke": budget.SMOKE, "cpu": budget.DEMO, "paper": budget.PAPER}
        return self._plan(self.workload.suited(efforts[self.request.scale]))

    def timed(self, minutes: float | None, machine: Machine, started: float) -> Plan:
        """Fit a plan to what is left of some minutes. With none, estimate the fixed plan."""
        workload, spent = self.workload, min(time.monotonic() - started, _MOST_SPENT)
        effort, smoke = self.fixed().effort, self.request.scale == "smoke"
        if minutes and not smoke:
            effort = workload.fit(machine, 60 * minutes - spent)
        seconds = workload.seconds(effort, machine)
        if self.request.minutes and seconds + spent > 60 * self.request.minutes:
            least = math.ceil((seconds + spent) * 1.1 / 30) / 2  # half minutes, with 10% to spare
            raise InputError(
                f"The smallest plan needs about {least:g} minutes here, and --minutes is "
                f"{minutes:g}. Give --minutes {least:g}, fewer methods or a smaller --model."
            )
        plan = self._plan(effort).but(seconds=seconds)
        if minutes and not (self.single or smoke or workload.is_enough(effort)):
            return plan.but(enough=workload.enough(machine, minutes))
        return plan

    def machine(self, workers: int, say: Callable[[str], None]) -> Machine:
        """Time LoRA on all blocks, and the methods that set up slowly. With no ``workers``, runs
        are trained in this process, on all its threads."""
        from adapterbook.runs.training import time_run, time_setup

        say("Timing a few steps on this machine.")
        effort = self.fixed().effort.but(steps=12, rows=192, blocks=None)

        def spec(name: str) -> Spec:
            made = self._spec(name, effort).but(start=None)
            return made.but(training=made.training.but(head="trained", sketch=False))

        found = time_run(spec(BASELINE), self.tasks[0], alone=not workers)
        scale = _MARGIN / self.workload.tokens(effort)
        plain = Speed(setup=found.setup, train=found.train * scale, score=found.score * scale)
        speeds = dict.fromkeys(self.request.methods, plain)
        for name in speeds:
            if times := arms.arm(name).decompositions:
                with suppress(Exception):  # if the method fails, its own runs will say why
                    decomposing = max(time_setup(spec(name), self.tasks[0]) - plain.setup, 0)
                    speeds[name] = replace(plain, setup=plain.setup + times * decomposing)
        return Machine(speeds, workers or 1)

    def _plan(self, effort: Effort) -> Plan:
        specs = {name: self._spec(name, effort) for name in self.request.methods}
        rates = {
            name: arms.grid(name, self.kind, self.traits, effort.trials, effort.steps)
            for name in specs
            if name not in CONTROLS
        }
        return Plan(request=self.request, effort=effort, specs=specs, rates=rates)

    def _spec(self, name: str, effort: Effort) -> Spec:
        request, registered, earlier = self.request, METHODS[name], self.earlier
        options, own_head = dict(arms.arm(name).options), registered.trains == "means"
        if registered.baseline:
            options, own_head = {}, True
        elif registered.trains == "adapter":
            options["target_modules"] = self.traits.targets
        if effort.blocks and not own_head:
            options["layers_to_transform"] = list(range(-effort.blocks, 0))
        method = Method(name=name, options=options)
        if earlier and earlier.spec.method.name != FLOOR:
            method = earlier.spec.method
        probes = not own_head and self.kind != "generation"
        return Spec(
            model=request.model,
            data=Data(
                name=request.data,
                max_train=max(effort.rows, 2 * self.workload.classes),
                max_eval=effort.scored,
                image_size=effort.pixels,
                max_length=effort.tokens,
                max_instruction_length=effort.tokens,
                max_answer_length=self.workload.answer_tokens(effort),
                keep_end=effort.tokens // 2,  # a chat's last turn is the one to answer
            ),
            method=method,
            training=Training(
                steps=0 if name in CONTROLS else effort.steps,
                lr=1.0,
                batch_size=effort.batch_size,
                warmup=0.1,
                clip=1.0,
                head="probe" if probes else "trained",
                sketch=probes and (self.single or len(self.tasks) > 1),
            ),
            start=str(earlier.folder) if earlier else None,
            device=request.device,
            precision="bf16" if request.scale == "paper" and request.device == "cuda" else "fp32",
        )
