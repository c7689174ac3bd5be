"""The methods that a spec can name. Importing this loads no torch."""

from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, field
from pkgutil import resolve_name
from typing import Any, Literal

from adapterbook.errors import unknown
from adapterbook.runs.cells import Code


@dataclass(frozen=True)
class Registration:
    """All that shared code knows of a method. A class may be given by its import path."""

    #: Raise this when the method's numerics change, so that its old records stop matching.
    version: int
    #: Its PEFT config, whose fields are the method's options. ``None`` means that it has none.
    config: type | str | None = None
    #: Arguments of the config that define the method, which options cannot change.
    fixed: Mapping[str, object] = field(default_factory=dict)
    _: KW_ONLY
    #: Its name in tables and figures, and its colour there.
    title: str | None = None
    colour: str = "#7a5c45"
    #: The option, or options, that a notebook's ``rank`` sets. ``None`` if it has no rank.
    rank: str | tuple[str, ...] | None = "r"
    #: Parameters with a learning rate of their own, by a regular expression for their names. The
    #: rate is a multiple of ``lr``, or the field of ``Training`` with that name if it is set.
    rate_groups: Mapping[str, str | float] = field(default_factory=dict)
    #: Arguments of the config that a run sets, unless an option does.
    defaults: Mapping[str, object] = field(default_factory=dict)
    #: Attributes that a run sets on its ``Method`` object.
    attributes: Mapping[str, object] = field(default_factory=dict)

    #: What changes: an adapter and the head, the whole model, or the head alone. With ``means``,
    #: the head is set to the class means, and no step is taken.
    trains: Literal["adapter", "model", "head", "means"] = "adapter"
    #: Whether it opens a block for each task. The others train the same weights throughout.
    continual: bool = False
    mergeable: bool = True
    #: Whether it routes on the prompt, and so must be told where the answer begins.
    routed: bool = False
    #: Whether it keeps a mean for each task, which ``Training.refit_means`` takes again.
    task_means: bool = False
    #: Whether ``Training.gated`` may put it under CoTo's gates.
    gateable: bool = False
    #: The methods whose adapters it trains under those gates. Its option ``adapter`` picks one, by
    #: default the first, and its other options are those of that adapter and of ``CoTo``.
    gates: tuple[str, ...] = ()

    #: A ``Driver``, which acts on the adapter between steps. Its fields are options too.
    driver: type | str | None = None
    #: An optimiser that takes AdamW's place, built from the model, the groups and the betas.
    optimizer: type | str | None = None
    #: A class-incremental baseline in place of a config. Its fields are the method's options.
    baseline: type | str | None = None
    #: What a worker must run to know the method, if a notebook has registered it.
    code: Code | None = None

    def at_rank(self, rank: int) -> dict[str, int]:
        """Return the options that give the method a rank."""
        names = [self.rank] if isinstance(self.rank, str) else self.rank or ()
        return dict.fromkeys(names, rank)


def resolve(part: type | str) -> Any:
    """Return a class that is given as itself or by its import path."""
    return resolve_name(part) if isinstance(part, str) else part


def _incremental(path: str, *, mergeable: bool = False, **fields: Any) -> Registration:
    baseline = f"{_BASELINES}.incremental.{path}"
    return Registration(1, baseline=baseline, mergeable=mergeable, **fields)


_BASELINES = "adapterbook.baselines"
_LORA = "peft.LoraConfig", {"use_dora": False}
_NO_ADAPTER: dict[str, Any] = {"rank": None, "mergeable": False}
_MAGNITUDES = {r"\balpha$": "alpha_lr"}
# fmt: off
METHODS = {
    # The five methods. Their colours are from Okabe and Ito's colour-blind set. In a run, SD-LoRA
    # and PFD start as their papers have them: the head's rows train, and the means have no noise.
    "coto": Registration(1, title="CoTo", colour="#d55e00", gates=("lora", "dora", "hira")),
    "lift": Registration(
        1, "adapterbook.LiftConfig", title="LIFT", colour="#009e73",
        attributes={"sorts_slots": True},
    ),
    "adamss": Registration(
        1, "adapterbook.AdaMSSConfig", title="AdaMSS", colour="#cc79a7", gateable=True
    ),
    "sd_lora": Registration(
        1, "adapterbook.SDLoraConfig", title="SD-LoRA", colour="#e69f00",
        defaults={"head": "random"}, rate_groups=_MAGNITUDES, continual=True, gateable=True,
    ),
    "pfd": Registration(
        1, "adapterbook.PFDConfig", title="PFD", colour="#56b4e9",
        defaults={"head": "random", "noise": 0.0},
        continual=True, mergeable=False, routed=True, task_means=True, gateable=True,
    ),

    # The floor: a trained head on the frozen model or, where there is no head, no training at all.
    "frozen": Registration(1, title="Frozen", colour="#8c8c8c", trains="head", **_NO_ADAPTER),
    # The nearest class mean, by cosine, on frozen features (SimpleCIL).
    "class_means": Registration(
        1, title="Class means", colour="#555555", trains="means", **_NO_ADAPTER
    ),
    "full": Registration(
        1, title="Full fine-tuning", colour="#222222", trains="model", **_NO_ADAPTER
    ),
    "lora": Registration(1, *_LORA, title="LoRA", colour="#0072b2"),
    "dora": Registration(1, "peft.LoraConfig", {"use_dora": True}, title="DoRA", colour="#332288"),
    "hira": Registration(1, "peft.HiraConfig", title="HiRA", colour="#882255"),
    "pissa": Registration(
        1, "peft.LoraConfig", {"init_lora_weights": "pissa"}, title="PiSSA", colour="#8c8c22"
    ),

    # CoTo's rivals.
    "progressive_dropout": Registration(
        1, *_LORA, title="Progressive dropout", colour="#44aa99",
        driver=f"{_BASELINES}.regularisers.ProgressiveDropout",
    ),
    "stochastic_depth": Registration(
        1, *_LORA, title="Stochastic depth", colour="#aa4499",
        driver=f"{_BASELINES}.regularisers.StochasticDepth",
    ),

    # The rivals of AdaMSS and LIFT.
    "adalora": Registration(
        1, "peft.AdaLoraConfig", {"orth_reg_weight": 0}, title="AdaLoRA", colour="#5e81ac",
        rank="target_r", driver=f"{_BASELINES}.adalora.Allocator",
    ),
    "lora_pro": Registration(
        1, *_LORA, title="LoRA-Pro", colour="#003f5c", optimizer=f"{_BASELINES}.lora_pro.LoraPro"
    ),
    "loretta": Registration(
        1, f"{_BASELINES}.loretta.LorettaConfig", title="LoRETTA", colour="#b5651d"
    ),
    "wegeft": Registration(
        1, f"{_BASELINES}.wegeft.WeGeFTConfig", title="WeGeFT", colour="#2a9d8f"
    ),
    "s2ft": Registration(
        1, f"{_BASELINES}.s2ft.S2FTConfig", title="S2FT", colour="#a23b72", rank=None
    ),

    # PFD's rivals. Its O-LoRA is that of SD-LoRA's rivals, as an adapter for any model.
    "o_lora_adapter": Registration(
        1, f"{_BASELINES}.o_lora.OLoraConfig", title="O-LoRA", colour="#6f4e9c", continual=True
    ),
    "sapt": Registration(
        1, f"{_BASELINES}.sapt.SaptConfig", title="SAPT-LoRA", colour="#c0504d",
        rate_groups={r"\.query\.\d\.": "router_lr"}, continual=True, mergeable=False, routed=True,
    ),

    # SD-LoRA's rivals, for classes of images that come in turn.
    "aper": _incremental("bottlenecks.Aper", title="APER", colour="#7fb069", rank=None),
    "ranpac": _incremental("bottlenecks.RanPac", title="RanPAC", colour="#117733", rank=None),
    "ease": _incremental("bottlenecks.Ease", title="EASE", colour="#5a7d2a", rank=None),
    "o_lora": _incremental("loras.OLora", title="O-LoRA", colour="#4b8fc9", mergeable=True),
    "inf_lora": _incremental("loras.InfLora", title="InfLoRA", colour="#1d3f8f", mergeable=True),
    "moe_lora": _incremental("loras.MoELora", title="MoE-LoRA", colour="#6f63c2"),
    "one_direction": _incremental(
        "loras.OneDirection", title="One direction", colour="#a67c00",
        rate_groups=_MAGNITUDES, mergeable=True,
    ),
    "task_arithmetic": _incremental(
        "arithmetic.TaskArithmetic", title="Task arithmetic", colour="#2a8c99", mergeable=True
    ),
    "l2p": _incremental("prompts.L2P", title="L2P", colour="#e07b7b", rank=None),
    "dual_prompt": _incremental(
        "prompts.DualPrompt", title="DualPrompt", colour="#c23b3b", rank=None
    ),
    "pgp": _incremental("prompts.Pgp", title="PGP", colour="#a8557a", rank=None),
    "coda_prompt": _incremental(
        "prompts.CodaPrompt", title="CODA-Prompt", colour="#d1477a", rank=None
    ),
    "hide_prompt": _incremental(
        "hide.HidePrompt", title="HiDe-Prompt", colour="#7d1128", rank=None
    ),
}
# fmt: on


def registration(name: str) -> Registration:
    """Look a method up, suggesting the nearest name if there is none."""
    if name not in METHODS:
        raise unknown("method", name, METHODS)
    return METHODS[name]
