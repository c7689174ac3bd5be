"""Probes of image models that have learnt classes in turn."""

from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from adapterbook.runs.training.bench import Bench, measures
from adapterbook.runs.training.evaluation import fastest


@measures(
    "an image classifier with a head",
    lambda spec: spec.training.head != "prompts",
    "image_classification",
)
@torch.no_grad()
def inference(bench: Bench) -> dict[str, Any]:
    """Count what one new image costs, with adapters merged where the method allows.

    ``flops`` counts two for each multiply-add of a matrix product. ``passes`` counts the trips
    through the backbone.
    """
    learner = bench.learner
    size, passes = learner.encoder.size, []
    pixels = torch.zeros(1, 3, size, size, device=learner.device, dtype=learner.core.dtype)
    learner.model.eval()
    embeddings = learner.core.base_model.embeddings
    with (
        fastest(learner, rounding=True),
        embeddings.register_forward_hook(lambda *_: passes.append(1)),
        sdpa_kernel(SDPBackend.MATH),  # the counter cannot see into the CPU's fused attention
        FlopCounterMode(display=False) as counter,
        learner._autocast(),
    ):
        learner.model(pixel_values=pixels)
    return {"flops": counter.get_total_flops(), "passes": len(passes)}


@measures("task arithmetic", lambda spec: spec.method.name == "task_arithmetic")
def without_memory(bench: Bench) -> dict[str, Any]:
    """Give task arithmetic's ``score`` as it stands before the stored images tune it."""
    model, repaired = bench.model, bench.model.repaired
    model.repaired = False
    try:
        return {"score": bench.score()}
    finally:
        model.repaired = repaired


@measures("MoE-LoRA", lambda spec: spec.method.name == "moe_lora")
def gates(bench: Bench) -> dict[str, Any]:
    """Give ``moved``: the mean share of MoE-LoRA's gates that lies off an even split."""
    shares = []

    def note(layer: Any, inputs: Any, found: torch.Tensor) -> None:
        shares.append((found - 1 / found.shape[-1]).clamp(min=0).sum(dim=-1).float().mean(dim=1))

    with bench.model.softmax.register_forward_hook(note):
        bench.score(merge=False)
    return {"moved": torch.cat(shares).mean().item()}


@measures("task arithmetic", lambda spec: spec.method.name == "task_arithmetic")
@torch.no_grad()
def optima(bench: Bench) -> dict[str, Any]:
    r"""Compare task arithmetic's LoRAs, over all adapted weights together.

    ``relative[i][j]`` is :math:`\|W_i - W_j\| / \|W_i - W_0\|`, where :math:`W_i` has LoRA ``i``.
    """
    grams = []
    for bank in bench.model.banks.values():
        down, up = bank.down.all().cpu().double(), bank.up.all().cpu().double()
        ups = torch.einsum("ior,jos->ijrs", up, up)
        grams.append((ups * torch.einsum("ird,jsd->ijrs", down, down)).sum(dim=(2, 3)))
    gram = torch.stack(grams).sum(dim=0)
    own = gram.diagonal()[:, None]
    relative = ((own + own.T - 2 * gram).clamp(min=0) / own).sqrt().nan_to_num()
    return {"relative": relative.round(decimals=5).tolist()}
