"""Find a model's projections and its task head by role, since their names differ between models."""

import re
from collections.abc import Container, Iterable

from torch import nn
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightRenaming, apply_renamings
from transformers.pytorch_utils import Conv1D

from adapterbook.errors import InputError, unknown

_PROJECTIONS = {
    "query": {"q", "q_proj", "q_lin", "query", "query_proj", "to_q", "wq", "linear_q"}
    | {"q_attn", "q_b_proj"},
    "key": {"k", "k_proj", "k_lin", "key", "key_proj", "to_k", "wk", "linear_k"},
    "value": {"v", "v_proj", "v_lin", "value", "value_proj", "to_v", "wv", "linear_v"},
}
_FUSED = {"c_attn", "in_proj", "qkv", "qkv_proj", "query_key_value", "Wqkv", "kv_b_proj"}
_HEADS = {"classifier", "pre_classifier", "score", "classification_head", "qa_outputs"}
_EXPERT_LAYERS = ("gate_proj", "up_proj", "down_proj", "gate_up_proj", "w1", "w2", "w3")
ROLES = (*_PROJECTIONS, "attention", "mlp")


def block_of(name: str) -> str:
    """Return the path of the transformer block that holds a module, or "" if none does."""
    inner = re.match(r"(.*\.)?(transformer_)?blocks?\.\d+(?=\.)", name)
    match = inner or re.match(r"(.*?\.)??\d+(?=\.|$)", name)
    return match.group() if match else ""


def find_heads(model: nn.Module) -> list[str]:
    """Name the modules that make up the task head. A language-model head is not one."""
    backbone = getattr(model, "base_model", model)
    has_head = re.search(r"Classification|QuestionAnswering|MultipleChoice", type(model).__name__)
    return [
        name
        for name, child in model.named_children()
        if any(True for _ in child.parameters())
        and (name in _HEADS or (has_head and backbone is not model and child is not backbone))
    ]


def output_layer(model: nn.Module) -> nn.Module | None:
    """Return a model's language-model head, if it has one."""
    return getattr(model, "get_output_embeddings", lambda: None)()


def _fused_experts(model: nn.Module) -> list[str]:
    return [name for name, p in model.named_parameters() if p.ndim == 3 and "expert" in name]


def check_experts(model: nn.Module, names: str | Iterable[str] | None) -> None:
    """Refuse targets that ask for MLPs where those are fused experts, which would be left out."""
    fused, words = _fused_experts(model), [names] if isinstance(names, str) else names or ()
    layers = [f"{name.rpartition('.')[0]}.0.{leaf}" for name in fused for leaf in _EXPERT_LAYERS]
    for word in words if fused else ():
        matches = isinstance(names, str) and any(re.fullmatch(word, layer) for layer in layers)
        if matches or word in ("all-linear", "mlp", "experts", *_EXPERT_LAYERS):
            raise InputError(
                f"{type(model).__name__} holds its experts in one tensor, {fused[0]}, which cannot "
                f"be adapted, so {word!r} would leave them out. Pass target_modules='attention', "
                "or the full names of the layers to adapt."
            )


def find_targets(
    model: nn.Module,
    names: str | Iterable[str] | None = None,
    default: Iterable[str] = ("query", "value"),
) -> list[str]:
    """Resolve ``names`` to the full names of linear layers, in the model's order.

    Args:
        model: The base model. Its task head is never a target.
        names: Module names, matched on their last parts as in PEFT, or roles: ``query``, ``key``,
            ``value``, ``attention`` (all four projections) and ``mlp``. A single string may also
            be ``all-linear`` or a regular expression.
        default: The roles to use when ``names`` is ``None``. Where query, key and value are one
            fused layer, as in GPT-2, the default takes that whole layer. It leaves out MLPs where
            those are fused experts.

    Raises:
        InputError: If a name matches nothing, or asks for a part of a fused layer.
    """
    layers = _linear_layers(model)
    for name in layers.keys() - set(names if isinstance(names, list | set) else ()):
        # WavLM's attention reads its layers' weights, so an adapter on them would never run.
        if hasattr(model.get_submodule(name.rpartition(".")[0]), "torch_multi_head_self_attention"):
            del layers[name]
    if names is None:
        default = [role for role in default if role != "mlp" or not _fused_experts(model)]
        found = {name for role in default for name in layers if _has_role(name, role, fused=True)}
    elif names == "all-linear":
        output = output_layer(model)
        found = {name for name, layer in layers.items() if layer is not output}
    else:
        pattern = isinstance(names, str)
        wanted = [names] if isinstance(names, str) else renamed(model, list(names), layers)
        found = {name for word in wanted for name in _matches(word, list(layers), pattern)}
    if not found:
        raise InputError(
            f"Found no layers to adapt in {type(model).__name__}. Pass target_modules, "
            f"choosing from: {', '.join(sorted({_leaf(name) for name in layers})) or '(none)'}."
        )
    return [name for name in layers if name in found]


def renamed(model: nn.Module, names: list[str], known: Container[str]) -> list[str]:
    """Bring full names up to date, where Transformers has since renamed them to ``known`` ones."""
    stale = [name for name in names if "." in name and name not in known]
    mapping = (
        get_model_conversion_mapping(model) if stale and hasattr(model, "base_model_prefix") else ()
    )
    rules = [rule for rule in mapping if isinstance(rule, WeightRenaming)]
    new = {n: apply_renamings(f"{n}.weight", rules).removesuffix(".weight") for n in stale}
    return [new[name] if name in new and new[name] in known else name for name in names]


def _linear_layers(model: nn.Module) -> dict[str, nn.Module]:
    """Every Linear and Conv1D outside the head, seen through any adapters already there."""
    skipped = tuple(f"{head}." for head in find_heads(model))
    layers = {}
    for name, module in model.named_modules():
        if f"{name}.".startswith(skipped):
            continue
        if isinstance(module, nn.MultiheadAttention):  # it never calls its output layer
            skipped += (f"{name}.",)
        elif isinstance(layer := getattr(module, "base_layer", module), nn.Linear | Conv1D):
            layers[name] = layer
            skipped += (f"{name}.",)
    return layers


def _matches(word: str, layers: list[str], pattern: bool) -> list[str]:
    found = [name for name in layers if f".{name}".endswith(f".{word}")]
    found = found or [name for name in layers if _has_role(name, word)]
    if not found and pattern:
        try:
            found = [name for name in layers if re.fullmatch(word, name)]
        except re.error as error:
            raise InputError(f"target_modules={word!r} is not a valid pattern: {error}.") from None
    if found:
        return found
    fused = [name for name in layers if _leaf(name) in _FUSED]
    if fused and any(word in names for names in _PROJECTIONS.values()):
        raise InputError(
            f"{word!r} cannot be adapted alone: this model fuses it with other projections in one "
            f"layer. Target {_leaf(fused[0])!r} to adapt them all."
        )
    roles = [role for role in ROLES if any(_has_role(name, role) for name in layers)]
    raise unknown("target module", word, {*map(_leaf, layers), *roles})


def _has_role(name: str, role: str, fused: bool = False) -> bool:
    if role in _PROJECTIONS:
        return _leaf(name) in _PROJECTIONS[role] or (fused and _leaf(name) in _FUSED)
    block = block_of(name)
    in_attention = re.search(r"attention|attn", name.removeprefix(block), re.IGNORECASE)
    return bool(block) and role == ("attention" if in_attention else "mlp")


def _leaf(name: str) -> str:
    return name.rpartition(".")[2]
