r"""AdaMSS: a tiny update for each subspace of a weight's rows (Zheng et al., NeurIPS 2025).

With :math:`P` the frozen top right singular vectors of :math:`[W \mid b]`, the rows :math:`I_k`
of subspace :math:`k` gain :math:`C_k B_k P [x; 1]`. Stacking the :math:`B_k` and scattering the
:math:`C_k` makes all subspaces one low-rank product. The least useful are frozen as training goes.
"""

import math
import warnings
from dataclasses import dataclass
from typing import Any, Literal, Self

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

from adapterbook.errors import InputError
from adapterbook.methods.base import (
    Method,
    Step,
    Update,
    add_low_rank,
    distributed,
    generator,
    matrix,
    precise,
    randomised_svd,
    take_from_first_rank,
)
from adapterbook.methods.bridge import AdapterConfig, register
from adapterbook.methods.options import Count, Decay, Index, Positive, PositiveShare, Share


@dataclass
class AdaMSSConfig(AdapterConfig):
    """AdaMSS. Nothing scales its update, so it wants learning rates of 1e-3 to 1e-2 or more.

    Args:
        r: The rank of one subspace.
        target_modules: By default query and value.
        subspaces: How many subspaces a layer has, or ``"auto"`` to estimate that from its weight.
        min_subspaces: The least that the estimate may give.
        threshold: Below this, an eigenvalue of the Laplacian counts towards the estimate.
        affinity_power: The power of the cosine between rows that makes their affinity.
        segmentation: How rows are grouped. ``"kmeans"`` is far cheaper for wide layers, and
            ``"random"`` is a control.
        basis_rank: How many singular directions the update reads its input through.
        basis: One basis a layer, as in the authors' code, or one a subspace, as in the paper.
        init: How each :math:`B_k` starts. The two controls are Gaussian: ``"random"`` as in the
            authors' code, and ``"random_unit"`` with rows as long as the orthogonal ones.
        allocation: Which subspaces keep training. ``None`` freezes none: AdaMSS-base.
        target_subspaces: How many still train at the end, over all layers; by default a quarter.
        freeze_start: The share of the run after which the budget starts to fall.
        freeze_end: The share of the run at which it reaches its target.
        freeze_every: The share of the run between two decisions.
        decay_power: The budget falls as this power of the time left.
        smoothing: The decay of the running averages behind the importance scores.
        seed: Seeds the clustering and every other random choice.
    """

    r: Count = 1
    subspaces: Count | Literal["auto"] = 10
    min_subspaces: Count = 10
    threshold: Positive = 0.01
    affinity_power: Count = 4
    segmentation: Literal["spectral", "kmeans", "random"] = "spectral"
    basis_rank: Count = 100
    basis: Literal["shared", "per_subspace"] = "shared"
    init: Literal["orthogonal", "random", "random_unit"] = "orthogonal"
    allocation: Literal["importance", "random", "l1"] | None = "importance"
    target_subspaces: Count | None = None
    freeze_start: Share = 0.05
    freeze_end: PositiveShare = 0.95
    freeze_every: PositiveShare = 0.1
    decay_power: Positive = 3.0
    smoothing: Decay = 0.85
    seed: Index = 0

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.freeze_start >= self.freeze_end:
            raise InputError("freeze_start must come before freeze_end.")


def budget(step: int, start: int, end: int, total: int, target: int, power: float) -> int:
    """Return how many of ``total`` subspaces may train after ``step`` steps."""
    left = min(1.0, max(0.0, (end - step) / (end - start)))
    return math.floor(target + (total - target) * left**power + 1e-9)


def with_bias(base: Any) -> Tensor:
    """Return a layer's weight, with its bias as one more column if it has one."""
    weight = precise(matrix(base))
    return weight if base.bias is None else torch.cat([weight, precise(base.bias)[:, None]], dim=1)


def truncated_svd(weight: Tensor, rank: int, seed: int) -> tuple[Tensor, Tensor, Tensor]:
    """Return the top ``rank`` terms of the SVD: exact up to ViT-Large's width, then randomised."""
    if min(weight.shape) > 1025:
        return randomised_svd(weight, rank, seed)
    left, values, right = torch.linalg.svd(weight, full_matrices=False)
    return left[:, :rank], values[:rank], right[:rank]


def laplacian(left: Tensor, power: int = 4) -> Tensor:
    r"""Return :math:`I - D^{-1/2} F D^{-1/2}`, where :math:`F_{ij} = |\cos(U_i, U_j)|^p`.

    ``left`` is :math:`U`, the ``(rows, R)`` top left singular vectors of the weight.
    """
    unit = F.normalize(left, dim=1)
    affinity = (unit @ unit.T).abs_().pow_(power)
    scale = affinity.sum(1).clamp_min(1e-12).rsqrt()  # a zero row has no neighbours
    normalised = affinity.mul_(-scale[:, None]).mul_(scale)
    normalised.diagonal().add_(1)
    return normalised


def count_subspaces(eigenvalues: Tensor, threshold: float = 0.01) -> int:
    """Count the Laplacian's near-zero eigenvalues, softly below ``threshold``."""
    nonzero = torch.log2(1 + (eigenvalues / threshold) ** 2).clamp(max=1)
    return len(eigenvalues) - round(float(nonzero.sum()))


def kmeans(points: Tensor, clusters: int, seed: int) -> Tensor:
    """Label each row with its cluster. Labels run from 0 without gaps."""
    from sklearn.cluster import KMeans  # slow to import, and needless for a saved adapter

    with warnings.catch_warnings(action="ignore"):  # equal rows just give fewer clusters
        labels = KMeans(clusters, n_init=4, random_state=seed).fit_predict(points.cpu().numpy())
    return torch.as_tensor(labels).unique(return_inverse=True)[1].to(points.device)


def normalised_cut(eigenvectors: Tensor, clusters: int, seed: int) -> Tensor:
    """Cluster rows by the Laplacian's lowest eigenvectors."""
    return kmeans(F.normalize(eigenvectors[:, :clusters], dim=1), clusters, seed)


def segment(left: Tensor, config: AdaMSSConfig, stream: torch.Generator) -> Tensor:
    """Give each row of the left singular vectors its subspace."""
    if config.subspaces == "auto" or config.segmentation == "spectral":
        spectrum = torch.linalg.eigh(laplacian(left, config.affinity_power))
    if config.subspaces == "auto":
        estimate = count_subspaces(spectrum.eigenvalues, config.threshold)
        count = min(max(config.min_subspaces, estimate), len(left))
    else:
        count = min(config.subspaces, len(left))
    if config.segmentation == "spectral":
        return normalised_cut(spectrum.eigenvectors, count, config.seed)
    if config.segmentation == "kmeans":
        return kmeans(left, count, config.seed)
    return (torch.randperm(len(left), generator=stream) % count).to(left.device)


class AdaMSSUpdate(Update):
    """All subspaces of one layer. ``B`` and ``C`` hold their entries flat, with no padding."""

    resizable = ("B", "C", "ranks", "widths", "rotations", "active")
    layout = (*Update.layout, "groups", "widths", "owners")
    layout += ("B_places", "B_owners", "C_places", "C_owners")
    basis: Tensor  # P: (R, in), or (R, in + 1) for a layer with a bias
    groups: Tensor  # the subspace of each row: (out,)
    ranks: Tensor  # r_k: (K,)
    widths: Tensor  # the size of each subspace's basis: (K,)
    rotations: Tensor  # each subspace's basis in terms of P: (K, R, R), or empty if P is shared
    active: Tensor  # which subspaces still train: (K,)
    owners: Tensor  # the subspace of each row of the stacked B: (q,)
    B_places: Tensor
    B_owners: Tensor
    C_places: Tensor
    C_owners: Tensor

    def __init__(self, config: AdaMSSConfig, base: Any, name: str) -> None:
        super().__init__(config, base, name)
        like = precise(matrix(base).new_empty(0))
        rows, self.inputs = matrix(base).shape
        columns = self.inputs + (base.bias is not None)
        width = min(config.basis_rank, rows, columns)
        count = min(config.min_subspaces if config.subspaces == "auto" else config.subspaces, rows)
        # Until it is initialised or loaded, this is an even partition that adds nothing.
        groups = torch.arange(rows) % count
        ranks = groups.bincount().clamp(max=min(config.r, width))
        self.register_buffer("basis", like.new_zeros(width, columns))
        self.register_buffer("rotations", like.new_zeros(0, width, width))
        self.register_buffer("groups", groups.int().to(like.device))
        self.register_buffer("ranks", ranks.to(like.device))
        self.register_buffer("widths", torch.full_like(self.ranks, width))
        self.register_buffer("active", torch.ones_like(self.ranks, dtype=torch.bool))
        self.B = nn.Parameter(like.new_zeros(int(ranks.sum()) * width))
        self.C = nn.Parameter(like.new_zeros(int(ranks[groups].sum())))
        self._lay_out(groups, ranks, torch.full_like(ranks, width))
        self.ready = self.has_frozen = False

    @torch.no_grad()
    def initialise(self, config: AdaMSSConfig, base: Any) -> None:
        """Segment the weight, and start from ``C = 0``."""
        left, values, basis = truncated_svd(with_bias(base), len(self.basis), config.seed)
        stream = generator(config.seed, self.name)
        groups = segment(left, config, stream)
        downs, rotations = [], []
        for rows in (left[groups == k] for k in range(int(groups.max()) + 1)):
            if config.basis == "shared":
                down = torch.linalg.svd(rows, full_matrices=False).Vh
            else:
                own_left, own_values, rotation = torch.linalg.svd(
                    rows * values, full_matrices=False
                )
                down = torch.linalg.qr((own_left * own_values).T @ rows @ rows.T).Q.T
                rotations.append(F.pad(rotation, (0, 0, 0, len(basis) - len(rotation))))
            down = down[: config.r]
            if config.init != "orthogonal":
                down = torch.randn(down.shape, generator=stream).to(down)
            downs.append(F.normalize(down, dim=1) if config.init == "random_unit" else down)
        self.basis, self.groups = basis.contiguous().clone(), groups.int()
        self.ranks, self.widths = (groups.new_tensor([d.shape[i] for d in downs]) for i in (0, 1))
        self.rotations = torch.stack(rotations) if rotations else self.rotations
        self.active = torch.ones_like(self.ranks, dtype=torch.bool)
        self.B.data = torch.cat([down.flatten() for down in downs])
        self.C.data = self.C.new_zeros(int(self.ranks[groups].sum()))
        self.loaded()

    def loaded(self) -> None:
        self._lay_out(self.groups, self.ranks, self.widths)
        self.ready, self.has_frozen = True, not self.active.all()

    def _lay_out(self, groups: Tensor, ranks: Tensor, widths: Tensor) -> None:
        """Work out where each flat entry stands in the stacked B and the scattered C."""
        owners = torch.repeat_interleave(ranks)
        in_B = torch.arange(len(self.basis), device=ranks.device) < widths[owners, None]  # (q, R)
        in_C = groups[:, None] == owners  # (out, q)
        B_places, C_places = in_B.flatten().nonzero()[:, 0], in_C.flatten().nonzero()[:, 0]
        layout = {
            "owners": owners,
            "B_places": B_places,
            "B_owners": owners[B_places // len(self.basis)],
            "C_places": C_places,
            "C_owners": owners[C_places % len(owners)],
        }
        for name, value in layout.items():
            self.register_buffer(name, value.to(self.basis.device), persistent=False)

    def factors(self) -> tuple[Tensor, Tensor, Tensor | None]:
        down, up = self.stacked()
        bias = up @ down[:, -1] if down.shape[1] > self.inputs else None
        return down[:, : self.inputs], up, bias

    def forward(self, base: nn.Module, x: Tensor) -> Tensor:
        down, up = self.stacked()
        bias = down[:, -1] if down.shape[1] > self.inputs else None
        return add_low_rank(base(x), F.linear(x.to(down.dtype), down[:, : self.inputs], bias), up)

    def stacked(self) -> tuple[Tensor, Tensor]:
        """Return ``B P``, shape ``(q, in [+ 1])``, and ``C``, shape ``(out, q)``."""
        B: Tensor = self.B
        C: Tensor = self.C
        # Frozen entries must not weigh on gradient clipping. One compiled graph serves every step.
        if torch.compiler.is_compiling() or self.has_frozen:
            B = torch.where(self.active[self.B_owners], B, B.detach())
            C = torch.where(self.active[self.C_owners], C, C.detach())
        q = len(self.owners)
        if len(self.rotations):
            B = B.new_zeros(q * len(self.basis)).scatter(0, self.B_places, B).view(q, 1, -1)
            B = B @ self.rotations[self.owners]
        up = C.new_zeros(len(self.groups) * q).scatter(0, self.C_places, C).view(-1, q)
        return (B.view(q, -1) @ self.basis).to(up.dtype), up


class AdaMSS(Method):
    """Ranks the subspaces of the whole model, and freezes those outside the budget."""

    title = "AdaMSS"
    update_type = AdaMSSUpdate
    gateable = True

    @property
    def needs_hooks(self) -> bool:
        return self.config.allocation is not None or self.first.has_frozen or not self.first.ready

    def initialise(self) -> None:
        for name, update in self.updates.items():
            if not update.ready:
                update.initialise(self.config, self.bases[name])

    def agree(self) -> None:
        take_from_first_rank(self.updates.values())

    def inherit(self, other: Self) -> None:
        for name, update in self.updates.items():
            theirs = other.updates[name].state_dict()
            layout = ("basis", "groups", "rotations")  # another machine's SVD may give another
            if not all(torch.equal(getattr(update, part), theirs[part]) for part in layout):
                zero, active = torch.zeros_like(theirs["C"]), torch.ones_like(theirs["active"])
                update.load_state_dict(theirs | {"C": zero, "active": active})

    def active(self) -> Tensor:
        """Return, for every subspace of the model in turn, whether it still trains."""
        return self._join([update.active for update in self.updates.values()])

    def before_update(self, step: Step) -> None:
        self._before = self._join([p.detach() for p in self.parameters()])

    @torch.no_grad()
    def after_update(self, step: Step) -> None:
        # Momentum and weight decay move an entry whose gradient is zero, so undo the step there.
        before = iter(self._before.split([len(p) for p in self.parameters()]))
        for update in self.updates.values():
            for factor, owners in ((update.B, update.B_owners), (update.C, update.C_owners)):
                old = next(before)
                if update.has_frozen:
                    factor.copy_(torch.where(update.active[owners], factor, old.to(factor.device)))
        if self.config.allocation == "importance":
            self._track_importance(step.memory)
        if self.config.allocation is not None:
            self._allocate(step)

    def _track_importance(self, memory: dict[str, Any]) -> None:
        grads = [torch.zeros_like(p) if p.grad is None else p.grad for p in self.parameters()]
        now = (self._before * self._join(grads)).abs()
        mean, spread = (memory.get(k, now.new_zeros(())).to(now) for k in ("mean", "spread"))
        memory["mean"] = mean.lerp(now, 1 - self.config.smoothing)
        memory["spread"] = spread.lerp((now - memory["mean"]).abs(), 1 - self.config.smoothing)

    def _allocate(self, step: Step) -> None:
        config, done = self.config, step.done + 1
        start = min(round(config.freeze_start * step.total), step.total - 1)
        end = max(start + 1, round(config.freeze_end * step.total))
        every = max(1, round(config.freeze_every * step.total))
        if done <= start or (done < end and (done - start) % every):
            return
        active = self.active()
        target = min(config.target_subspaces or math.ceil(len(active) / 4), len(active))
        keep = budget(done, start, end, len(active), target, config.decay_power)
        if done >= end and active.sum() <= keep:
            return
        scores = self.scores(step)
        if not scores.any() or not any(update.C.any() for update in self.updates.values()):
            return  # while C is zero, nothing tells the subspaces apart
        if config.allocation != "random":  # only the random control lets a subspace return
            scores, keep = scores.masked_fill(~active, -math.inf), min(keep, int(active.sum()))
        best = scores.argsort(descending=True, stable=True)[:keep]
        if distributed():
            dist.broadcast(best, src=0)
        kept = torch.zeros_like(active).index_fill_(0, best, True)
        counts = [len(update.active) for update in self.updates.values()]
        for update, own in zip(self.updates.values(), kept.split(counts), strict=True):
            update.active, update.has_frozen = own.to(update.active, copy=True), not own.all()
        step.memory.clear()

    def scores(self, step: Step) -> Tensor:
        """Score every subspace of the model."""
        owners, count = [], 0  # factor B of subspace k is number 2k, and its C is 2k + 1
        for update in self.updates.values():
            owners += [2 * (count + update.B_owners), 2 * (count + update.C_owners) + 1]
            count += len(update.active)
        owner = self._join(owners)
        if self.config.allocation == "random":
            stream = generator(self.config.seed, "allocation", step.done)
            return torch.rand(count, generator=stream).to(owner.device)
        if self.config.allocation == "l1":
            entries = self._join([p.detach() for p in self.parameters()]).abs()
        else:
            entries = step.memory["mean"] * step.memory["spread"] / owner.bincount()[owner]
        return entries.new_zeros(count).index_add_(0, owner // 2, entries)

    def stats(self) -> dict[str, float]:
        layers = self.updates.values()
        values = sum(u.active[u.B_owners].sum() + u.active[u.C_owners].sum() for u in layers)
        return {"active_subspaces": int(self.active().sum()), "active_values": int(values)}

    def _join(self, tensors: list[Tensor]) -> Tensor:
        return torch.cat([tensor.to(self.first.basis.device) for tensor in tensors])


register("ADAMSS", AdaMSSConfig, AdaMSS)
