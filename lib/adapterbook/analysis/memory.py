"""The memory that a training step needs, counted from a language model's shapes."""

import math
from typing import Any, Literal

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from adapterbook.errors import InputError
from adapterbook.methods.base import matrix
from adapterbook.methods.options import Count, check
from adapterbook.methods.targets import block_of, find_targets

Kind = Literal["full", "lora", "lift"]
Precision = Literal["fp32", "bf16"]


def training_memory(
    model: Any,
    method: Kind,
    *,
    r: int = 128,
    target_modules: list[str] | str | None = None,
    batch_size: int = 1,
    length: int = 1024,
    answer_length: int | None = None,
    precision: Precision = "bf16",
    checkpointing: bool = False,
) -> dict[str, int]:
    """Count the bytes of one step of AdamW, without loading or downloading any weights.

    Whatever trains is kept in float32, with its gradient and moments, so full fine-tuning has
    float32 weights at either precision. Activations are those of a LLaMA-like block on a padded
    batch, with fused attention and no dropout. Passing buffers, the allocator's slack and
    LIFT's earlier masks (eight bytes for each entry that has left) are not counted.

    Args:
        model: A decoder-only model's name on the hub, its folder, or its Transformers config.
        method: ``"full"``, ``"lora"`` or ``"lift"``.
        r: LoRA's rank, or LIFT's budget rank.
        target_modules: By default every projection. ``"mlp"`` gives LIFT_MLP.
        batch_size: Texts in one forward pass.
        length: Tokens in each text.
        answer_length: How many of them have logits. By default, all.
        precision: That of the frozen weights and the activations.
        checkpointing: Whether each block's activations are recomputed in the backward pass.

    Returns:
        The bytes of ``weights``, ``adapter`` (trained values, and LIFT's indices), ``gradients``,
        ``optimiser`` and ``activations``.
    """
    check("method", method, Kind)
    check("precision", precision, Precision)
    for name, value in {"r": r, "batch_size": batch_size, "length": length}.items():
        check(name, value, Count)
    check("answer_length", answer_length, Count | None)
    try:
        config = model if hasattr(model, "model_type") else AutoConfig.from_pretrained(model)
        with torch.device("meta"):
            base = AutoModelForCausalLM.from_config(config)
    except (OSError, ValueError) as error:
        cause = str(error).partition("\n")[0]
        raise InputError(
            f"Give a decoder-only model's name, folder or config. The cause: {cause}"
        ) from error

    def shapes(names: Any) -> dict[str, torch.Size]:
        found = find_targets(base, names, ("attention", "mlp"))
        return {name: matrix(base.get_submodule(name)).shape for name in found}

    size, full = 4 if precision == "fp32" else 2, method == "full"
    total, targets = sum(p.numel() for p in base.parameters()), shapes(target_modules)
    ceiling = math.prod if method == "lift" else lambda shape: math.inf
    trained = total if full else sum(min(r * sum(s), ceiling(s)) for s in targets.values())

    # What one block keeps for the backward pass, in values for each token.
    everything = shapes(None)
    block = block_of(list(everything)[-1])
    inside = {name: shape for name, shape in everything.items() if block_of(name) == block}
    width, inner = config.hidden_size, max(map(max, inside.values()))
    attention = 4 * width + length  # the query, key, value and output, and the mask
    values = attention + 3 * inner  # the gate before and after its activation, and "up"
    if full:
        values += 2 * width  # the unit vectors of two norms that train
    read = [(name, shape[1]) for name, shape in inside.items() if full or name in targets]
    if method == "lora":
        values += r * len(read)
    if precision == "bf16" and method != "lift":  # each product casts its input for itself
        values += sum(columns for _, columns in read)
    else:  # neighbours share an input
        values += sum(c for _, c in {(name.rpartition(".")[0], c) for name, c in read})
    kept = size * values + 4 * 2 * width  # the inputs of the two norms are in float32

    # Nothing is kept from below the first layer that trains.
    below = 0 if full else 4 * width
    if not full and targets.keys().isdisjoint(find_targets(base, None, ("attention",))):
        below += size * attention + 4 * width

    blocks, tokens = config.num_hidden_layers, batch_size * length
    each = blocks * size * width + kept if checkpointing else blocks * kept - below
    logits = 4 * config.vocab_size * batch_size * (answer_length or length)
    casts = 2 * total if full and precision == "bf16" and not checkpointing else 0
    return {
        "weights": total * (4 if full else size),
        "adapter": {"full": 0, "lora": 4, "lift": 8}[method] * int(trained),
        "gradients": 4 * int(trained),
        "optimiser": 8 * int(trained),
        "activations": tokens * each + logits + casts,
    }
