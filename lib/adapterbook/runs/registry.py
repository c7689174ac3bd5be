"""The methods that a spec can name. Importing this loads no torch."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from adapterbook.errors import unknown
from adapterbook.runs.cells import Code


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
    #: Its name in tables and figures, and its colour there.
    title: str | None = None
    colour: str = "#7a5c45"
    #: What a worker must run to know it, if a notebook has registered it.
    code: Code | None = None

    def at_rank(self, rank: int) -> dict[str, int]:
        """Return the options that give the method a rank."""
        return {"r": rank}


def _incremental(path: str, *, title: str, colour: str, mergeable: bool = False) -> Registration:
    return Registration(
        1,
        title=title,
        colour=colour,
        mergeable=mergeable,
        baseline=f"adapterbook.baselines.incremental.{path}",
    )


_LORA = "peft.LoraConfig", {"use_dora": False}
_BASELINES = "adapterbook.baselines"
_RIVALS = f"{_BASELINES}.regularisers"
#: The five methods' colours are from Okabe and Ito's colour-blind set.
METHODS = {
    # The floor: a trained head on the frozen model or, where there is no head, no training at all.
    "frozen": Registration(1, mergeable=False, title="Frozen", colour="#8c8c8c"),
    # The nearest class mean, by cosine, on frozen features (SimpleCIL). It takes no steps.
    "class_means": Registration(1, mergeable=False, title="Class means", colour="#555555"),
    "full": Registration(1, mergeable=False, title="Full fine-tuning", colour="#222222"),
    "lora": Registration(1, *_LORA, title="LoRA", colour="#0072b2"),
    "dora": Registration(1, "peft.LoraConfig", {"use_dora": True}, title="DoRA", colour="#332288"),
    "hira": Registration(1, "peft.HiraConfig", title="HiRA", colour="#882255"),
    "pissa": Registration(
        1, "peft.LoraConfig", {"init_lora_weights": "pissa"}, title="PiSSA", colour="#8c8c22"
    ),
    # Its options are those of CoTo, ``adapter`` (one of GATED), and those of that adapter.
    "coto": Registration(1, title="CoTo", colour="#d55e00"),
    "progressive_dropout": Registration(
        1,
        *_LORA,
        callback=f"{_RIVALS}.ProgressiveDropout",
        title="Progressive dropout",
        colour="#44aa99",
    ),
    "stochastic_depth": Registration(
        1, *_LORA, callback=f"{_RIVALS}.StochasticDepth", title="Stochastic depth", colour="#aa4499"
    ),
    "adalora": Registration(
        1,
        "peft.AdaLoraConfig",
        {"orth_reg_weight": 0},
        callback=f"{_BASELINES}.adalora.Allocator",
        title="AdaLoRA",
        colour="#5e81ac",
    ),
    "lora_pro": Registration(
        1, *_LORA, optimizer=f"{_BASELINES}.lora_pro.LoraPro", title="LoRA-Pro", colour="#003f5c"
    ),
    "loretta": Registration(
        1, f"{_BASELINES}.loretta.LorettaConfig", title="LoRETTA", colour="#b5651d"
    ),
    "wegeft": Registration(
        1, f"{_BASELINES}.wegeft.WeGeFTConfig", title="WeGeFT", colour="#2a9d8f"
    ),
    "s2ft": Registration(1, f"{_BASELINES}.s2ft.S2FTConfig", title="S2FT", colour="#a23b72"),
    "lift": Registration(1, "adapterbook.LiftConfig", title="LIFT", colour="#009e73"),
    "adamss": Registration(1, "adapterbook.AdaMSSConfig", title="AdaMSS", colour="#cc79a7"),
    "sd_lora": Registration(
        1, "adapterbook.SDLoraConfig", continual=True, title="SD-LoRA", colour="#e69f00"
    ),
    "pfd": Registration(
        1, "adapterbook.PFDConfig", continual=True, mergeable=False, title="PFD", colour="#56b4e9"
    ),
    # PFD's rivals. Its O-LoRA is that of SD-LoRA's rivals, as an adapter for any model.
    "o_lora_adapter": Registration(
        1, f"{_BASELINES}.o_lora.OLoraConfig", continual=True, title="O-LoRA", colour="#6f4e9c"
    ),
    "sapt": Registration(
        1,
        f"{_BASELINES}.sapt.SaptConfig",
        continual=True,
        mergeable=False,
        title="SAPT-LoRA",
        colour="#c0504d",
    ),
    # SD-LoRA's rivals, for classes of images that come in turn.
    "aper": _incremental("bottlenecks.Aper", title="APER", colour="#7fb069"),
    "ranpac": _incremental("bottlenecks.RanPac", title="RanPAC", colour="#117733"),
    "ease": _incremental("bottlenecks.Ease", title="EASE", colour="#5a7d2a"),
    "o_lora": _incremental("loras.OLora", mergeable=True, title="O-LoRA", colour="#4b8fc9"),
    "inf_lora": _incremental("loras.InfLora", mergeable=True, title="InfLoRA", colour="#1d3f8f"),
    "moe_lora": _incremental("loras.MoELora", title="MoE-LoRA", colour="#6f63c2"),
    "one_direction": _incremental(
        "loras.OneDirection", mergeable=True, title="One direction", colour="#a67c00"
    ),
    "task_arithmetic": _incremental(
        "arithmetic.TaskArithmetic", mergeable=True, title="Task arithmetic", colour="#2a8c99"
    ),
    "l2p": _incremental("prompts.L2P", title="L2P", colour="#e07b7b"),
    "dual_prompt": _incremental("prompts.DualPrompt", title="DualPrompt", colour="#c23b3b"),
    "pgp": _incremental("prompts.Pgp", title="PGP", colour="#a8557a"),
    "coda_prompt": _incremental("prompts.CodaPrompt", title="CODA-Prompt", colour="#d1477a"),
    "hide_prompt": _incremental("hide.HidePrompt", title="HiDe-Prompt", colour="#7d1128"),
}

#: The adapters that CoTo can gate. The first is the default.
GATED = ("lora", "dora", "hira")


def registration(name: str) -> Registration:
    """Look a method up, suggesting the nearest name if there is none."""
    if name not in METHODS:
        raise unknown("method", name, METHODS)
    return METHODS[name]
