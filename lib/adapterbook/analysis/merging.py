r"""Merge adapters, in the three ways that CoTo is tested with (Zhuang et al., 2025).

The ensemble averages updates, :math:`\sum_i w_i B_i A_i`. Fusion averages factors,
:math:`(\sum_i w_i B_i)(\sum_i w_i A_i)`, which keeps the rank and adds cross terms.
"""

import copy
import math
from collections.abc import Generator, Iterable, Sequence
from typing import Any, Literal

import torch
from torch import Tensor, nn

from adapterbook.analysis import adapters as stock
from adapterbook.analysis.adapters import Factors
from adapterbook.analysis.parts import copy_heads, read_heads
from adapterbook.errors import InputError, unknown
from adapterbook.methods.adamss import kmeans
from adapterbook.methods.bridge import base_of
from adapterbook.methods.files import within
from adapterbook.methods.options import Count, Index, Number, check
from adapterbook.methods.targets import find_heads

Merge = Literal["ensemble", "fusion", "lego"]
_CHOOSE_HEAD = "Pass head= with the adapter whose head to keep."


@torch.inference_mode(False)  # PEFT could not switch to tensors made in that mode
def merge(
    model: nn.Module,
    adapters: Sequence[str],
    weights: Sequence[float] | None = None,
    *,
    method: Literal["ensemble", "fusion", "lego"] = "ensemble",
    name: str = "merged",
    rank: int | None = None,
    head: str | None = None,
    seed: int = 0,
) -> None:
    """Merge LoRA, DoRA or HiRA adapters into a new one, and make it the active adapter.

    Args:
        model: A ``PeftModel`` with the adapters loaded. They are left as they are.
        adapters: Their names.
        weights: One for each adapter. By default they are equal, and add up to 1.
        method: ``ensemble`` is the weighted sum of the updates, and its rank is the sum of the
            ranks. ``fusion`` averages A and B separately, so it needs equal ranks and weights that
            add up to 1. ``lego`` clusters the rank-one parts of all adapters, at equal weights.
            DoRA allows only fusion, which averages its magnitudes too.
        name: The new adapter's name.
        rank: For ``lego``, the number of clusters. By default twice the adapters' mean rank.
        head: The adapter whose task head and other ``modules_to_save`` are copied. By default
            they are averaged. A module that only others save takes their weighted changes.
        seed: Seeds the clustering.
    """
    stock.check_new_adapter(model, name)
    factors, heads, weights = _merged(model, adapters, weights, method, rank, head, seed)
    stock.write(model, name, factors, heads, adapters, weights)
    stock.activate(model, name)


def interpolate(
    model: nn.Module,
    first: str,
    second: str,
    points: int = 11,
    *,
    method: Literal["ensemble", "fusion"] = "fusion",
) -> Generator[float, None, None]:
    """Yield the weight of ``second``, from 0 to 1, while the model holds that blend.

    The model is put back as it was when the loop ends, also by ``break`` or an error. If you keep
    the iterator in a variable and stop early, call its ``close()``.

    Args:
        model: A ``PeftModel`` with both adapters loaded.
        first: The adapter at weight 0.
        second: The adapter at weight 1.
        points: How many evenly spaced blends to visit, both ends included.
        method: As in :func:`merge`. Heads are blended too.
    """
    stock.check_model(model)
    check("method", method, Literal["ensemble", "fusion"])
    check("points", points, Count)
    if points < 2:
        raise InputError("points must be at least 2, for the two ends.")
    _merged(model, [first, second], None, method)  # so that bad input fails before the loop
    return _blends(model, [first, second], points, method)


def _blends(
    model: Any, pair: list[str], points: int, method: Merge
) -> Generator[float, None, None]:
    name = "blend"
    while name in model.peft_config:
        name += "_"
    for weight in (point / (points - 1) for point in range(points)):
        try:
            with stock.restored(model):
                with torch.inference_mode(False):
                    factors, heads, weights = _merged(model, pair, [1 - weight, weight], method)
                    stock.write(model, name, factors, heads, pair, weights, to_save=False)
                    stock.activate(model, name)
                yield weight
        finally:
            if name in model.peft_config:
                model.delete_adapter(name)


def ensemble(parts: Sequence[Factors], weights: Sequence[float]) -> tuple[Tensor, Tensor]:
    """Stack the factors, so that their product is the weighted sum of the updates."""
    ups = [weight * part.up for part, weight in zip(parts, weights, strict=True)]
    return torch.cat([part.down for part in parts]), torch.cat(ups, dim=1)


def fusion(parts: Sequence[Factors], weights: Sequence[float]) -> tuple[Any, Any]:
    """Average each factor on its own."""
    return _sum([p.down for p in parts], weights), _sum([p.up for p in parts], weights)


def lego(parts: Sequence[Factors], clusters: int | None, seed: int) -> tuple[Tensor, Tensor]:
    r"""Merge one module by LoRA-LEGO (Zhao et al., ICLR 2025, arXiv 2409.16167).

    Unit :math:`j` of an adapter is row :math:`j` of :math:`A` joined to column :math:`j` of
    :math:`B`. The :math:`k` centroids of all units, at most ``clusters``, form :math:`A'` and
    :math:`B'`, and the update is :math:`\sqrt{r / k} \, B' A'`.
    """
    units = torch.cat([torch.cat([part.down, part.up.T], dim=1) for part in parts])
    rank = len(units) / len(parts)
    clusters = clusters or round(2 * rank)
    if clusters < len(units):
        clusters = min(clusters, len(units.unique(dim=0)))
        labels = kmeans(units, clusters, seed)
        units = torch.stack([_centroid(units[labels == label]) for label in labels.unique()])
    d_in = parts[0].down.shape[1]
    return units[:, :d_in], math.sqrt(rank / len(units)) * units[:, d_in:].T


def _centroid(members: Tensor) -> Tensor:
    """Average the members, and undo the shrinking that averaging causes, in the max-norm."""
    mean = members.mean(dim=0)
    size = mean.abs().max()
    return mean * members.abs().amax(dim=1).mean() / size if size else mean


def check_alike(sources: dict[str, dict[str, Factors]], action: str, ranks: bool = True) -> None:
    """Refuse adapters that differ in their modules or, with ``ranks``, in a module's rank."""
    (first, ours), *others = sources.items()
    remedy = "Merge them with method='ensemble'."
    for other, theirs in others:
        if odd := sorted(ours.keys() ^ theirs.keys()):
            raise InputError(
                f"{action} needs adapters on the same modules, but only one of {first!r} and "
                f"{other!r} acts on {odd[0]}. {remedy}"
            )
        for module in ours if ranks else ():
            if (rank := len(ours[module].down)) != len(theirs[module].down):
                raise InputError(
                    f"{action} needs equal ranks, but in {module} {first!r} has {rank} and "
                    f"{other!r} has {len(theirs[module].down)}. {remedy}"
                )


def _merged(
    model: nn.Module,
    adapters: Sequence[str],
    weights: Sequence[float] | None,
    method: Merge,
    rank: int | None = None,
    head: str | None = None,
    seed: int = 0,
) -> tuple[dict[str, Factors], dict[str, nn.Module], list[float]]:
    """Check the input and work out the factors, heads and weights, without touching the model."""
    check("method", method, Merge)
    check("rank", rank, Count | None)
    check("seed", seed, Index)
    if isinstance(adapters, str) or not isinstance(adapters, Sequence) or not adapters:
        raise InputError(f"adapters must be a list of adapter names, not {adapters!r}.")
    weights = _weights(weights, len(adapters), method)
    sources = {adapter: stock.read_factors(model, adapter) for adapter in adapters}
    _check_method(sources, list(adapters), method, rank)
    _check_invocations(model, adapters)
    factors = {}
    for module in dict.fromkeys(module for source in sources.values() for module in source):
        present = [i for i, adapter in enumerate(adapters) if module in sources[adapter]]
        parts = [sources[adapters[i]][module] for i in present]
        shares = [weights[i] for i in present]
        if method == "lego":
            down, up = lego(parts, rank, seed)
        else:
            down, up = (fusion if method == "fusion" else ensemble)(parts, shares)
        bias = _sum([part.bias for part in parts], shares)
        magnitude = _sum([part.magnitude for part in parts], shares)
        factors[module] = Factors(down, up, parts[0].scale, bias, magnitude)
    heads = read_heads(model, adapters)
    if head is None:
        return factors, {name: _mean_head(name, heads[name], weights) for name in heads}, weights
    if head not in adapters:
        raise unknown("head", head, adapters)
    kept, base = copy_heads(model, head), base_of(model)
    for name, copies in heads.items():
        if name not in kept and not within(name, find_heads(base)):
            original = copies[adapters.index(head)]
            kept[name] = _weighted(name, [*copies, original], [*weights, 1 - sum(weights)])
    return factors, kept, weights


def _weights(given: Any, count: int, method: Merge) -> list[float]:
    if given is None:
        return [1 / count] * count
    weights = given.tolist() if hasattr(given, "tolist") else given
    check("weights", weights, list[Number])
    if len(weights) != count:
        raise InputError(f"There are {len(weights)} weights for {count} adapters. Give one each.")
    if method == "fusion" and not math.isclose(sum(weights), 1, abs_tol=1e-6):
        raise InputError(
            f"Fusion's weights must add up to 1, not {sum(weights):g}, since both factors are "
            "multiplied by them. To add or subtract updates, use method='ensemble'."
        )
    if method == "lego" and not all(math.isclose(w, 1 / count, abs_tol=1e-6) for w in weights):
        raise InputError("LoRA-LEGO has no weights. Leave them out, or use method='ensemble'.")
    return [float(weight) for weight in weights]


def _check_method(
    sources: dict[str, dict[str, Factors]], adapters: list[str], method: Merge, rank: int | None
) -> None:
    dora = {part.magnitude is not None for source in sources.values() for part in source.values()}
    if len(dora) > 1:
        raise InputError("DoRA and plain LoRA cannot be merged. Merge adapters of one kind.")
    if True in dora and method != "fusion":
        raise InputError(
            f"DoRA rescales the whole weight, so its update is not low-rank and method={method!r} "
            "cannot hold it. Use method='fusion', which averages its parameters."
        )
    if method != "ensemble":
        check_alike(sources, f"method={method!r}", ranks=method == "fusion")
    if rank is not None:
        if method != "lego":
            raise InputError(f"Only method='lego' takes a rank. Leave it out for {method!r}.")
        units = max(sum(len(sources[a][m].down) for a in adapters) for m in sources[adapters[0]])
        if rank > units:
            raise InputError(f"rank must be at most {units}, the sum of the ranks, not {rank}.")


def _check_invocations(model: Any, adapters: Sequence[str]) -> None:
    starts = [getattr(model.peft_config[a], "alora_invocation_tokens", None) for a in adapters]
    if any(start != starts[0] for start in starts):
        raise InputError(
            f"These adapters have the alora_invocation_tokens {starts}, so they act on different "
            "tokens, and no one adapter can. Merge adapters that have the same."
        )


def _mean_head(name: str, heads: list[nn.Module], weights: list[float]) -> nn.Module:
    if min(weights) < 0 or not any(weights):
        raise InputError(f"{name} has no average under the weights {weights}. {_CHOOSE_HEAD}")
    return _weighted(name, heads, [weight / sum(weights) for weight in weights])


def _weighted(name: str, heads: list[nn.Module], shares: list[float]) -> nn.Module:
    states = [head.state_dict() for head in heads]
    shapes = [{key: tensor.shape for key, tensor in state.items()} for state in states]
    if any(shape != shapes[0] for shape in shapes):
        raise InputError(f"The adapters' copies of {name} differ in shape. {_CHOOSE_HEAD}")
    mean = copy.deepcopy(heads[0])
    for key, tensor in mean.state_dict().items():
        if tensor.is_floating_point():
            tensor.copy_(_sum([state[key].cpu().double() for state in states], shares))
    return mean


def _sum(tensors: Iterable[Tensor | None], weights: Iterable[float]) -> Any:
    """Return the weighted sum of those that exist, or ``None`` if none does."""
    terms = [w * tensor for tensor, w in zip(tensors, weights, strict=True) if tensor is not None]
    return sum(terms) if terms else None
