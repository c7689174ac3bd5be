"""Reads the tokens of a task's prompts back from the means that PFD stores."""

from collections.abc import Collection, Sequence
from contextlib import suppress
from typing import Any

import torch
from numpy.linalg import norm
from sklearn.linear_model import lars_path
from torch import Tensor

import adapterbook as ab
from adapterbook.methods.pfd.layout import prompt_reader
from adapterbook.methods.pfd.tasks import pfd_of
from adapterbook.runs.training.encoding import Examples, Row
from adapterbook.runs.training.learner import Learner

_AT_ONCE = 4096  # tokens of the vocabulary
_STEPS = 400  # of the solver, at most


class _Read(Exception):
    """The first block has been read, and the others need not run."""


class Reader:
    """Knows the model, and so what each token adds to the first block's means.

    That needs a model whose first projections see a token without its position, as T5's and
    LLaMA's do. Their means are then a weighted sum of the features of the prompts' tokens.
    """

    def __init__(self, learner: Learner) -> None:
        self.learner, self.pfd = learner, pfd_of(learner.model)
        self.routers = self.pfd.routers[:2]  # the first block's query and value
        tokens = torch.arange(len(learner.encoder.tokenizer), device=learner.device)
        features = torch.cat([self._features(some) for some in tokens.split(_AT_ONCE)])
        # Whitening makes the tokens as unlike as they can be, which the solver needs.
        self.scale = torch.cat([part.std().expand(part.shape[1]) for part in self._parts(features)])
        features = features / self.scale
        values, vectors = torch.linalg.eigh(features.T @ features)
        kept = values.argsort()[-learner.core.config.hidden_size :]  # the rest is rounding
        self.whiten = vectors[:, kept] / values[kept].sqrt()
        self.atoms = torch.nn.functional.normalize(features @ self.whiten, dim=1)

    def _parts(self, features: Tensor) -> Sequence[Tensor]:
        return features.split([router.means.shape[1] for router in self.routers], dim=1)

    @torch.no_grad()
    def _features(self, tokens: Tensor) -> Tensor:
        first, second = (self.pfd.bases[router.name] for router in self.routers)
        found = []

        def read(layer: Any, inputs: tuple[Tensor, ...]) -> None:
            found.append(torch.cat([first(inputs[0]), second(inputs[0])], dim=-1)[:, 0])
            raise _Read

        adapted = self.pfd.model.get_submodule(self.routers[0].name)
        with adapted.register_forward_pre_hook(read), self.learner._autocast(), suppress(_Read):
            prompt_reader(self.pfd.model)(input_ids=tokens[:, None])
        return found[0].float().cpu()

    def guess(self, rows: Sequence[Row], noise: float, count: int) -> list[int]:
        """Store some prompts' means as the library does, and name ``count`` tokens from them."""
        self.pfd.config.noise = noise
        ab.fit_means(self.learner.model, self.learner.inputs(Examples(list(rows))))
        stored = torch.cat([router.means[-1].cpu() for router in self.routers]) / self.scale
        atoms, target = self.atoms.T.numpy(), (stored @ self.whiten).numpy()
        # The lasso seeks few tokens, of which none occurs fewer than zero times.
        options = {"method": "lasso", "positive": True, "return_path": False}
        *_, weights = lars_path(atoms, 1e3 * target / norm(target), max_iter=_STEPS, **options)
        return [token for token in (-weights).argsort()[:count].tolist() if weights[token] > 0]


def tokens_of(rows: Sequence[Row]) -> set[int]:
    """Return the tokens that occur in some prompts."""
    return {token for row in rows for token in row["input_ids"]}


def share(tokens: Collection[int], guessed: Collection[int]) -> float:
    """Return the percentage of some tokens that were guessed."""
    return 100 * len(set(tokens) & set(guessed)) / max(len(tokens), 1)
