"""The methods that a spec can name. Importing this loads no torch."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from adapterbook.errors import unknown


@dataclass(frozen=True)
class Registration:
    """How a named method is built."""

    #: Raise this when the method's numerics change, so that its old records stop matching.
    version: int
    #: The import path of its PEFT config. ``None`` means that the method has no adapter.
    config: str | None = None
    #: Arguments of the config that define the method, which options cannot change.
    fixed: Mapping[str, object] = field(default_factory=dict)
    #: Whether it opens a block for each task. The others train the same weights throughout.
    continual: bool = False
    mergeable: bool = True
    #: The import path of a dataclass that is a ``Trainer`` callback. Its fields are options too.
    callback: str | None = None
    #: The import path of a class-incremental baseline, whose fields are the method's options.
    baseline: str | None = None
    #: The import path of an optimiser that takes AdamW's place.
    optimizer: str | None = None


def _incremental(path: str, *, mergeable: bool = False) -> Registration:
    return Registration(
        1, mergeable=mergeable, baseline=f"adapterbook.baselines.incremental.{path}"
    )


_LORA = "peft.LoraConfig", {"use_dora": False}
_BASELINES = "adapterbook.baselines"
_RIVALS = f"{_BASELINES}.regularisers"
METHODS = {
    # The floor: a trained head on the frozen model or, where there is no head, no training at all.
    "frozen": Registration(1, mergeable=False),
    # The nearest class mean, by cosine, on frozen features (SimpleCIL). It takes no steps.
    "class_means": Registration(1, mergeable=False),
    "full": Registration(1, mergeable=False),
    "lora": Registration(1, *_LORA),
    "dora": Registration(1, "peft.LoraConfig", {"use_dora": True}),
    "hira": Registration(1, "peft.HiraConfig"),
    "pissa": Registration(1, "peft.LoraConfig", {"init_lora_weights": "pissa"}),
    # Its options are those of CoTo, ``adapter`` (one of GATED), and those of that adapter.
    "coto": Registration(1),
    "progressive_dropout": Registration(1, *_LORA, callback=f"{_RIVALS}.ProgressiveDropout"),
    "stochastic_depth": Registration(1, *_LORA, callback=f"{_RIVALS}.StochasticDepth"),
    "adalora": Registration(
        1, "peft.AdaLoraConfig", {"orth_reg_weight": 0}, callback=f"{_BASELINES}.adalora.Allocator"
    ),
    "lora_pro": Registration(1, *_LORA, optimizer=f"{_BASELINES}.lora_pro.LoraPro"),
    "loretta": Registration(1, f"{_BASELINES}.loretta.LorettaConfig"),
    "wegeft": Registration(1, f"{_BASELINES}.wegeft.WeGeFTConfig"),
    "s2ft": Registration(1, f"{_BASELINES}.s2ft.S2FTConfig"),
    "lift": Registration(1, "adapterbook.LiftConfig"),
    "adamss": Registration(1, "adapterbook.AdaMSSConfig"),
    "sd_lora": Registration(1, "adapterbook.SDLoraConfig", continual=True),
    "pfd": Registration(1, "adapterbook.PFDConfig", continual=True, mergeable=False),
    # PFD's rivals. Its O-LoRA is that of SD-LoRA's rivals, as an adapter for any model.
    "o_lora_adapter": Registration(1, f"{_BASELINES}.o_lora.OLoraConfig", continual=True),
    "sapt": Registration(1, f"{_BASELINES}.sapt.SaptConfig", continual=True, mergeable=False),
    # SD-LoRA's rivals, for classes of images that come in turn.
    "aper": _incremental("bottlenecks.Aper"),
    "ranpac": _incremental("bottlenecks.RanPac"),
    "ease": _incremental("bottlenecks.Ease"),
    "o_lora": _incremental("loras.OLora", mergeable=True),
    "inf_lora": _incremental("loras.InfLora", mergeable=True),
    "moe_lora": _incremental("loras.MoELora"),
    "one_direction": _incremental("loras.OneDirection", mergeable=True),
    "task_arithmetic": _incremental("arithmetic.TaskArithmetic", mergeable=True),
    "l2p": _incremental("prompts.L2P"),
    "dual_prompt": _incremental("prompts.DualPrompt"),
    "pgp": _incremental("prompts.Pgp"),
    "coda_prompt": _incremental("prompts.CodaPrompt"),
    "hide_prompt": _incremental("hide.HidePrompt"),
}

#: The adapters that CoTo can gate. The first is the default.
GATED = ("lora", "dora", "hira")


@dataclass(frozen=True)
class Measurement:
    """What is known of a study before its code is loaded."""

    #: Raise this when the study's numerics change.
    version: int
    #: How many runs it reads together. If that is always one, its function takes no list.
    least: int = 1
    most: int | None = 1


STUDIES = {
    "alignment": Measurement(1, least=2, most=2),
    "closing": Measurement(1),
    "distances": Measurement(1, least=2, most=None),
    "forgetting": Measurement(1),
    "generation": Measurement(1, most=None),
    "heads": Measurement(1),
    "joined": Measurement(1, least=2, most=None),
    "leak": Measurement(1),
    "losses": Measurement(1),
    "memory": Measurement(1),
    "merging": Measurement(1, least=2, most=None),
    "multi_task": Measurement(1, least=2, most=None),
    "path": Measurement(1),
    "perturbation": Measurement(1),
    "privacy": Measurement(1),
    "progress": Measurement(1, least=2, most=2),
    "pruning": Measurement(1),
    "reuse": Measurement(1),
    "routes": Measurement(1),
    "shapley": Measurement(1),
    "soup": Measurement(1, least=2, most=None),
    "structure": Measurement(1),
    "unseen": Measurement(1),
    "update": Measurement(1),
}


def registration(name: str) -> Registration:
    """Look a method up, suggesting the nearest name if there is none."""
    if name not in METHODS:
        raise unknown("method", name, METHODS)
    return METHODS[name]
