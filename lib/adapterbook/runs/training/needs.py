"""The memory that runs need, counted from their models' configs with no weights downloaded."""

from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple, get_args

import torch
import transformers
from huggingface_hub.errors import HfHubHTTPError, LocalEntryNotFoundError
from transformers.utils import cached_file

from adapterbook.analysis.memory import Kind, training_memory
from adapterbook.errors import InputError
from adapterbook.methods.blocks import stacks
from adapterbook.runs.estimate import Needs, ranks_for, task_count
from adapterbook.runs.registry import METHODS, resolve
from adapterbook.runs.spec import Spec
from adapterbook.runs.training import models, process, sharding
from adapterbook.runs.training.learner import TOKENS

#: Main memory for a process's libraries and texts, and for a whole data set of decoded images.
_LIBRARIES, _IMAGES = 4 * 10**9, 40 * 10**9


class _Shape(NamedTuple):
    """A model's own config, or that of its image tower, and its size without a head."""

    config: Any
    parameters: int
    blocks: int


def needs_of(specs: Sequence[Spec], processes: int = 1) -> list[Needs | str | InputError]:
    """Return about how much memory each run needs, or why that is not known.

    A run whose model is gated, missing or unreadable gets the error that training would raise.
    """
    shape_of = cache(_shape)

    @cache
    def needs(spec: Spec) -> Needs | str | InputError:
        if not isinstance(shape := shape_of(spec.model), _Shape):
            return shape
        try:
            return _count(spec, shape, ranks_for(spec, processes))
        except (InputError, AttributeError) as error:  # an option or a config that it cannot read
            return str(error)

    with process.quiet():
        alike = (s.but(seed=0, training=s.training.but(lr=1.0)) for s in specs)
        return list(map(needs, alike))


def _shape(name: str) -> _Shape | str | InputError:
    try:
        with models.explained(name):
            if name.startswith(models.TINY) and not Path(name).is_dir():
                config = None if name in ("tiny/ddpm", "tiny/sdxl") else models.tiny_config(name)
            elif cached_file(name, "model_index.json", _raise_exceptions_for_missing_entries=False):
                config = None
            else:
                where = {"revision": models.commit(name), "trust_remote_code": False}
                config = transformers.AutoConfig.from_pretrained(name, **where)
            if config is None:
                return "diffusion models are not counted"
            with torch.device("meta"):
                model = transformers.AutoModel.from_config(config, trust_remote_code=False)
    except InputError as error:
        unfound = models.caused_by(error, LocalEntryNotFoundError)
        if unfound and not models.caused_by(error, HfHubHTTPError):
            return f"{name} is not here, and the hub cannot be reached"
        return error
    tower = getattr(config, "vision_config", config)
    return _Shape(tower, model.num_parameters(), sum(stacks(model).values()))


def _count(spec: Spec, shape: _Shape, ranks: int) -> Needs:
    config, method = shape.config, METHODS[spec.method.name]
    full = method.trains == "model"
    size = 4 if full or spec.precision == "fp32" else 2
    step = _step(spec, shape, ranks, size)
    weights, state = step["weights"], step["adapter"] + step["optimiser"]
    if method.optimizer:  # LoRA-Pro's two moments have the size of the weights
        state += 8 * shape.parameters

    passing = step["gradients"] + step["other"]
    if spec.device == "cuda" and sharding.suits(spec, shape.parameters, ranks):
        training = (weights + state + passing) // ranks + step["activations"]
    else:  # DDP keeps a second copy of the gradients
        buckets = step["gradients"] if ranks > 1 else 0
        training = weights + state + passing + buckets + step["activations"]

    # Every process scores with the whole model, on a batch of many tokens.
    scoring = weights + step["adapter"] + TOKENS * size * 12 * config.hidden_size
    if full and spec.precision == "bf16":
        scoring += weights // 2  # their copy in bf16
    if _writes(config):  # each block's keys and values
        heads = getattr(config, "num_key_value_heads", None) or config.num_attention_heads
        width = config.hidden_size * heads // config.num_attention_heads
        scoring += TOKENS * size * 2 * shape.blocks * width
    trains = spec.training.steps and not spec.study
    device = max(training, scoring) if trains else scoring

    # Weights pass through main memory, as do a checkpoint and the copies that a study makes.
    images = _IMAGES if spec.data.whole and hasattr(config, "patch_size") else 0
    each = _LIBRARIES + images + weights + (0 if spec.device == "cuda" else device)
    return Needs(device, ranks * each + (8 * shape.parameters if spec.study else state))


def _writes(config: Any) -> bool:
    reads = type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING
    return config.is_encoder_decoder or not (reads or hasattr(config, "patch_size"))


def _step(spec: Spec, shape: _Shape, ranks: int, size: int) -> dict[str, int]:
    """Count a step on the longest texts. A rival counts as LoRA, and any encoder as a LLaMA."""
    config, data, training = shape.config, spec.data, spec.training
    method, name = METHODS[spec.method.name], spec.method.name
    options: dict[str, Any] = spec.method.options
    kind: Any = "full" if method.trains == "model" else name if name in get_args(Kind) else "lora"
    targets = options.get("target_modules") or (None if kind == "lift" else ["query", "value"])
    answer = data.max_answer_length if _writes(config) else 1
    length = data.max_length + answer
    if hasattr(config, "patch_size"):
        length = ((data.image_size or config.image_size) // config.patch_size) ** 2 + 1
    if decoder := _writes(config) and not config.is_encoder_decoder:
        model = config
    else:
        model = transformers.LlamaConfig(
            hidden_size=config.hidden_size,
            intermediate_size=4 * config.hidden_size,
            num_hidden_layers=shape.blocks,
            num_attention_heads=1,
            vocab_size=getattr(config, "vocab_size", 3),
        )
    step = training_memory(
        model,
        kind,
        r=options.get("r") or getattr(method.config and resolve(method.config), "r", 8),
        target_modules=targets if decoder else None,
        tasks=task_count(spec),
        batch_size=-(-training.batch_size // (training.accumulate * ranks)),
        length=length,
        answer_length=answer,
        precision="fp32" if spec.precision == "fp32" else "bf16",
        checkpointing=training.checkpointing,
    )
    return step if decoder else step | {"weights": size * shape.parameters}
