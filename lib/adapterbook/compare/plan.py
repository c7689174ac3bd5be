"""A comparison's plan, which is stored in its folder before anything is trained."""

import json
import math
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Literal, Self

from adapterbook.compare import arms
from adapterbook.compare.effort import LADDER, PAPER, SMOKE, Effort, Speed, Workload, reference
from adapterbook.data.cutting import sample
from adapterbook.data.task import Task, save_tasks
from adapterbook.errors import InputError
from adapterbook.formats import FORMAT, check_format
from adapterbook.runs import Data, Method, Spec, Training
from adapterbook.runs.files import layout, validated, write_whole, writing
from adapterbook.runs.spec import Frozen
from adapterbook.runs.written import Written

FILE = "plan.json"
#: What a comparison writes in its folder, beside its plan.
WRITTEN = ("report.html", "results.csv", "load.py", "example.png", "data", "runs")
ADAPTERS = ("adapter", "recommended")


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


class Plan(Frozen):
    """Every run of a comparison follows from this."""

    format: int = FORMAT
    request: Request
    effort: Effort
    #: For each method: a spec, whose rate and seed are still to be set, and its first rates.
    specs: dict[str, Spec]
    rates: dict[str, tuple[float, ...]]
    #: The estimate, if this machine was timed.
    seconds: float | None = None

    @classmethod
    def read(cls, folder: Path, request: Request) -> Self | None:
        """Return the folder's plan, if it has one. A folder that is in other use is refused."""
        path, remedy = folder / FILE, "Name another folder with --out"
        if any(place.is_file() for place in (folder, *folder.parents)):
            raise InputError(f"{folder} is a file, or lies under one. {remedy}.")
        if not path.exists():
            if taken := [name for name in (*WRITTEN, *ADAPTERS) if (folder / name).exists()]:
                raise InputError(f"{folder / taken[0]} would be overwritten. {remedy}.")
            return None
        try:
            fields = json.loads(path.read_bytes())
            version = fields["format"]
        except (ValueError, TypeError, KeyError):
            raise InputError(f"{path} is damaged, or is not a plan. {remedy}.") from None
        check_format(version, path)
        plan = validated(cls, fields, f"{path} is damaged")
        if "lora" not in plan.rates or not set(plan.rates) <= set(plan.specs):
            raise InputError(f"{path} is damaged. {remedy}.")
        if changed := [name for name, value in plan.request if value != getattr(request, name)]:
            was = plan.request.model_dump(mode="json", exclude={"data", "weights"})
            parts = (f"{name} (was {was[name]})" if name in was else name for name in changed)
            raise InputError(
                f"{folder} holds a comparison that differs in its {', '.join(parts)}. {remedy}, "
                "or repeat the earlier command to go on with it."
            )
        return plan

    def write(self, folder: Path) -> None:
        """Store the plan."""
        write_whole(folder / FILE, layout(self.model_dump(mode="json")) + "\n")

    def prepare(self, tasks: Sequence[Task], folder: Written) -> dict[str, Spec]:
        """Write the rows that the runs use into ``data``, and return specs that read them."""
        data, target = self.specs["lora"].data, folder.folder / "data"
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
        workers: How many runs there will be at a time.
        say: Takes each line of the account.
    """

    def __init__(
        self, request: Request, tasks: Sequence[Task], workers: int, say: Callable[[str], None]
    ) -> None:
        self.request, self.tasks, self.workers, self.say = request, tasks, workers, say
        self.kind, self.started = tasks[0].kind, time.monotonic()
        self.traits = arms.Traits()
        if request.model not in arms.MODELS[self.kind]:
            from adapterbook.compare.timing import examine

            self.traits = examine(request.model, tasks[0])
        self.workload = Workload.of(tasks, request.methods, self.traits.resizable)

    def default(self, minutes: float) -> Plan:
        """Plan by the data alone, for about so many minutes of the default model on two cores."""
        if self.request.scale == "cpu":
            return self._plan(self.workload.fit(LADDER[1:], reference(self.kind), 60 * minutes))
        return self._plan(self.workload.suited(SMOKE if self.request.scale == "smoke" else PAPER))

    def timed(self, plan: Plan) -> Plan:
        """Time this machine, and return the plan with its estimate, or one that fits the budget."""
        minutes, workload = self.request.minutes, self.workload
        speed = self._speed(plan)
        if minutes is None:
            return plan.but(seconds=workload.seconds(plan.effort, speed))
        ladder = (SMOKE,) if self.request.scale == "smoke" else LADDER
        spent = time.monotonic() - self.started
        effort = workload.fit(ladder, speed, 60 * minutes - spent)
        seconds = workload.seconds(effort, speed)
        if seconds + spent > 60 * minutes:
            least = math.ceil((seconds + spent) * 1.1 / 30) / 2  # with room for another timing
            raise InputError(
                f"The smallest comparison needs about {least:g} minutes here, and --minutes is "
                f"{minutes:g}. Give --minutes {least:g}, fewer --methods or a smaller --model."
            )
        return self._plan(effort).but(seconds=seconds)

    def _speed(self, plan: Plan) -> Speed:
        self.say("Timing a few steps on this machine.")
        from adapterbook.compare.timing import measure

        return measure(plan.specs, self.tasks[0], self.workload.tokens(plan.effort), self.workers)

    def _plan(self, effort: Effort) -> Plan:
        request, kind, traits = self.request, self.kind, self.traits
        data = Data(
            name=request.data,
            max_train=max(effort.steps * effort.batch_size, 2 * len(self.tasks[0].labels)),
            max_eval=self.workload.scored(effort),
            image_size=effort.pixels,
            max_length=effort.tokens,
            max_instruction_length=effort.tokens,
            max_answer_length=self.workload.answer_tokens(effort),
        )
        specs, rates = {}, {}
        for name in request.methods:
            trains = arms.trains(name, kind)
            options = arms.ARMS[name].options
            if name not in arms.CONTROLS:
                options = {**options, "target_modules": traits.targets}
            specs[name] = Spec(
                model=request.model,
                data=data,
                method=Method(name=name, options=options),
                training=Training(
                    steps=effort.steps * trains,
                    lr=1.0,
                    head_lr=arms.head_rate(name, kind, traits),
                    batch_size=effort.batch_size,
                    warmup=0.1,
                    clip=1.0,
                ),
                device=request.device,
                precision="bf16"
                if (request.scale, request.device) == ("paper", "cuda")
                else "fp32",
            )
            if trains:
                rates[name] = arms.grid(name, kind, traits, effort.trials, effort.steps)
        return Plan(request=request, effort=effort, specs=specs, rates=rates)
