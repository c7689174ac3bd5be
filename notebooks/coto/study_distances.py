"""Where adapters lie in weight space."""

from typing import Any

import torch
from torch import Tensor

from adapterbook.errors import InputError
from adapterbook.methods.bridge import adapted_modules
from adapterbook.runs.training.bench import Trained
from adapterbook.runs.training.saved import learner_for


@torch.no_grad()
def distances(*runs: Trained) -> dict[str, Any]:
    """Compare LoRAs of one shape with each other, and with where they started.

    ``cosine`` and ``distance`` compare the updates, and are means over modules. They have a row for
    each run, and a last one for the pretrained weights. ``factors`` holds the distances between the
    raw factors, taken as one vector. It has a row for each run, then one for the start of each of
    ``seeds``.
    """
    bench = runs[0].open()
    names = ["default", *bench.load([run.adapter for run in runs[1:]])]
    vectors = [_factors(bench.model, name) for name in names]
    starts = {run.spec.seed: run.spec for run in runs}
    for spec in starts.values():
        vectors.append(_factors(learner_for(spec, bench.learner.problem).model, "default"))
    if len(set(map(len, vectors))) > 1:
        raise InputError("Distances need adapters of one rank, on the same modules.")

    cosines, gaps = [], []
    for layer in adapted_modules(bench.model).values():
        matrices = [*map(layer.get_delta_weight, names), layer.get_base_layer().weight]
        points = torch.stack([matrix.flatten().double() for matrix in matrices])
        units = torch.nn.functional.normalize(points)
        cosines.append(units @ units.T)
        gaps.append(_apart(points))
    return {
        "cosine": torch.stack(cosines).mean(dim=0).tolist(),
        "distance": torch.stack(gaps).mean(dim=0).tolist(),
        "factors": _apart(torch.stack(vectors)).tolist(),
        "seeds": list(starts),
    }


def _apart(points: Tensor) -> Tensor:
    return torch.cdist(points, points).fill_diagonal_(0)


def _factors(model: Any, name: str) -> Tensor:
    layers = adapted_modules(model).values()
    if not all(name in getattr(layer, "lora_A", ()) for layer in layers):
        raise InputError("Distances compare LoRAs on the same modules, with or without CoTo.")
    weights = [part[name].weight for layer in layers for part in (layer.lora_A, layer.lora_B)]
    return torch.cat([weight.flatten() for weight in weights]).double()
