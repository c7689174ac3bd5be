"""The memory that a training step needs, counted from a language model's shapes."""

import math
from typing import Any, Literal

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from adapterbook.errors import InputError
from adapterbook.methods.adamss import AdaMSSConfig
from adapterbook.methods.options import Count, check
from adapterbook.methods.pfd import PFDConfig
from adapterbook.methods.sd_lora import SDLoraConfig
from adapterbook.methods.targets import block_of, find_targets
from adapterbook.methods.weights import matrix

Kind = Literal["full", "lora", "coto", "lift", "adamss", "sd_lora", "pfd"]
Quantisation = Literal["4bit", "8bit"] | None
Precision = Literal["fp32", "bf16"]
#: The methods that adapt query and value by default, with their configs.
_CONFIGS: dict[str, Any] = {"adamss": AdaMSSConfig, "sd_lora": SDLoraConfig, "pfd": PFDConfig}


def training_memory(
    model: Any,
    method: Kind,
    *,
    r: int | None = None,
    target_modules: list[str] | str | None = None,
    tasks: int = 1,
    batch_size: int = 1,
    length: int = 1024,
    answer_length: int | None = None,
    precision: Precision = "bf16",
    quantisation: Quantisation = None,
    checkpointing: bool = False,
) -> dict[str, int]:
    """Count the bytes at the peak of one step of AdamW, without loading or downloading weights.

    Whatever trains is kept in float32, with its gradient and moments, so full fine-tuning has
    float32 weights at either precision. Activations are those of a LLaMA-like block on a padded
    batch, with fused attention and no dropout. The allocator's slack, images and LIFT's earlier
    masks (eight bytes for each entry that has left) are not counted.

    Args:
        model: A decoder-only model's name on the hub, its folder, or its Transformers config.
        method: ``"full"``, ``"lora"``, ``"coto"``, ``"lift"``, ``"adamss"``, ``"sd_lora"`` or
            ``"pfd"``. The other options of a method's config are taken at their defaults.
        r: The rank. By default 128 for LoRA, CoTo and LIFT, and the config's for the others.
        target_modules: By default every projection for LoRA, CoTo and LIFT, and query and value
            for the others. ``"mlp"`` gives LIFT_MLP.
        tasks: For SD-LoRA and PFD, the number of tasks so far, with the one that trains.
        batch_size: Texts in one forward pass.
        length: Tokens in each text.
        answer_length: How many of them have logits. By default, all.
        precision: That of the frozen weights and the activations.
        quantisation: ``"4bit"`` or ``"8bit"``, for projections that bitsandbytes holds. Double
            quantisation saves a further 0.4 bits a weight.
        checkpointing: Whether each block's activations are recomputed in the backward pass.

    Returns:
        The bytes of ``weights``, ``adapter`` (trained values, and all that is kept beside them),
        ``gradients``, ``optimiser``, ``activations`` and ``other`` (the largest passing buffers).
    """
    check("method", method, Kind)
    check("precision", precision, Precision)
    check("quantisation", quantisation, Quantisation)
    for name, value in {"tasks": tasks, "batch_size": batch_size, "length": length}.items():
        check(name, value, Count)
    check("r", r, Count | None)
    check("answer_length", answer_length, Count | None)
    if quantisation and method == "full":
        raise InputError("Quantised weights cannot train. Choose an adapter, or no quantisation.")
    try:
        config = model if hasattr(model, "model_type") else AutoConfig.from_pretrained(model)
        with torch.device("meta"):
            base = AutoModelForCausalLM.from_config(config)
    except (OSError, ValueError) as error:
        cause = str(error).partition("\n")[0]
        raise InputError(
            f"Give a decoder-only model's name, folder or config. The cause: {cause}"
        ) from error

    def shapes(names: Any, default: tuple[str, ...] = ()) -> dict[str, torch.Size]:
        found = find_targets(base, names, default)
        return {name: matrix(base.get_submodule(name)).shape for name in found}

    size, full = 4 if precision == "fp32" else 2, method == "full"
    total, config = sum(p.numel() for p in base.parameters()), config.get_text_config()
    everything = {name: shape for name, shape in shapes("all-linear").items() if block_of(name)}
    roles = ("query", "value") if method in _CONFIGS else ("attention", "mlp")
    targets = shapes(target_modules or None, roles)
    r = r or (_CONFIGS[method].r if method in _CONFIGS else 128)
    counts = [_counts(method, r, tasks, *shape) for shape in targets.values()]
    trained, beside, rank = sum(c[0] for c in counts), sum(c[1] for c in counts), counts[0][2]
    trained, weights = total if full else trained, total * (4 if full else size)
    for rows, columns in everything.values() if quantisation else ():
        # A float32 scale serves 64 entries at 4 bits, and a row at 8.
        each_row = columns * (1 / 2 + 4 / 64) if quantisation == "4bit" else columns + 4
        weights -= int(rows * (size * columns - each_row))

    # What one block keeps for the backward pass, in values for each token.
    block = block_of(list(everything)[-1])
    inside = {name: shape for name, shape in everything.items() if block_of(name) == block}
    width, inner = config.hidden_size, max(map(max, inside.values()))
    if experts := getattr(config, "num_experts_per_tok", None):  # each token passes so many
        expert = getattr(config, "moe_intermediate_size", None) or config.intermediate_size
        inner = max(inner, experts * expert)
    attention = 4 * width + length  # the query, key, value and output, and the mask
    values = attention + 3 * inner  # the gate before and after its activation, and "up"
    if full:
        values += 2 * width  # the unit vectors of two norms that train
    keeps_all = full or quantisation == "8bit"
    read = [(name, shape[1]) for name, shape in inside.items() if keeps_all or name in targets]
    values += rank * len(inside.keys() & targets.keys())
    if precision == "bf16" and method != "lift":  # each product casts its input for itself
        values += sum(columns for _, columns in read)
    else:  # neighbours share an input
        values += sum(c for _, c in {(name.rpartition(".")[0], c) for name, c in read})
    kept = size * values + 4 * 2 * width  # the inputs of the two norms are in float32

    # Nothing is kept from below the first layer that trains.
    below = 0 if full else 4 * width
    if not full and targets.keys().isdisjoint(shapes("attention")):
        below += size * attention + 4 * width

    blocks, tokens = config.num_hidden_layers, batch_size * length
    each = blocks * size * width + kept if checkpointing else blocks * kept - below
    logits = 4 * config.vocab_size * batch_size * (answer_length or length)
    casts = 2 * total if full and precision == "bf16" else 0
    if method in _CONFIGS:  # these stack their factors anew for each pass
        casts = size * rank * sum(map(sum, targets.values()))
    activations = tokens * each + logits + (0 if checkpointing else casts)

    # The peak comes in the loss's backward pass, in a block's, or once activations are freed.
    largest = max(map(math.prod, everything.values()))
    rebuilt = size * largest * (bool(quantisation) + (method == "lift"))
    between = 4 * trained + (20 * largest if method == "lift" else 0)  # as it chooses a new mask
    other = max(2 * logits, 2 * size * tokens * inner + rebuilt, between - activations)
    return {
        "weights": weights,
        "adapter": 0 if full else 4 * trained + beside,
        "gradients": 4 * trained,
        "optimiser": (16 if method == "adamss" else 8) * trained,  # with its importance scores
        "activations": activations,
        "other": other,
    }


def _counts(method: str, r: int, tasks: int, rows: int, columns: int) -> tuple[int, int, int]:
    """Return one layer's trained values, the bytes kept beside them, and its update's rank."""
    lora = r * (rows + columns)
    if method in ("full", "lift"):
        return (entries := min(lora, rows * columns)), 4 * entries, 0
    if method == "adamss":
        width, rank = min(AdaMSSConfig.basis_rank, rows, columns), r * int(AdaMSSConfig.subspaces)
        trained = rank * width + r * rows
        return trained, 4 * (width * columns + rows) + 16 * trained, rank  # basis and layout
    if method in ("sd_lora", "pfd"):
        means = tasks * rows if method == "pfd" else 0
        return lora, 4 * (lora * (tasks - 1) + means), r * tasks
    return lora, 0, r
