"""How the sections that take ``images.yml`` choose their rates."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from adapterbook.runs import Lab, Spec, Tuning

#: What is measured of some methods' final runs, beside the cost of a prediction.
_PROBES = {"task_arithmetic": ["without_memory"], "moe_lora": ["gates"]}


def tune(lab: Lab, *labels: str) -> dict[str, Tuning]:
    """Choose some methods' rates, on the validation data of the first tasks."""
    return lab.tune(lab.specs(*labels, probes=["inference"]), first_tasks=lab.extra["tuned_on"])


def chosen(lab: Lab, tuned: Mapping[str, Tuning]) -> dict[str, Spec]:
    """Return the specs of final runs. O-LoRA's penalty is chosen here, on the whole sequence."""
    specs = {label: tuning.spec for label, tuning in tuned.items()}
    if "o_lora" in specs:
        trials = lab.run(specs["o_lora"].with_options(penalty=p) for p in lab.extra["penalties"])
        specs["o_lora"] = max(trials, key=lambda trial: np.nan_to_num(trial.score)).spec
    return {
        label: spec.but(probes=(*spec.probes, *_PROBES.get(spec.method.name, ())))
        for label, spec in specs.items()
    }


def elsewhere(lab: Lab, specs: Mapping[str, Spec], other: Mapping[str, Any]) -> dict[str, Tuning]:
    """Choose the rates again, for one of the settings' ``datasets``."""
    moved = {}
    for label, spec in specs.items():
        training = spec.training.but(steps=round(spec.training.steps * other.get("length", 1)))
        moved[label] = spec.but(data=spec.data.but(**other["data"]), training=training)
    return lab.tune(moved, first_tasks=lab.extra["tuned_on"])
