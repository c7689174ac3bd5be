"""Checkpoints by elapsed time. Each appears whole or not at all, and none holds a pickle."""

import json
import shutil
import time
from pathlib import Path
from typing import Any

import torch
from pydantic import BaseModel, Field
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file

from adapterbook.errors import InputError
from adapterbook.formats import FORMAT, check_format
from adapterbook.runs.files import damaged, writing
from adapterbook.runs.training import process
from adapterbook.runs.training.learner import Learner

#: Seconds between checkpoints, so that a short run writes none.
INTERVAL = 60.0


class History(BaseModel):
    """Where a run stands, and what it has measured so far."""

    task: int = 0
    step: int = 0
    trained: bool = False  # whether only the scoring of this task remains
    logs: list[dict[str, Any]] = Field(default_factory=list)
    scores: list[list[float]] = Field(default_factory=list)
    overall: list[float] = Field(default_factory=list)
    truncated: dict[str, int] = Field(default_factory=dict)
    train_seconds: float = 0.0
    seconds: float = 0.0
    peak_memory_bytes: int = 0


class Checkpoints:
    """The checkpoints of one run. One that has another ``identity`` is never resumed."""

    def __init__(self, folder: Path, identity: str, learner: Learner) -> None:
        self.folder, self.identity, self.learner = folder, identity, learner
        self._next = time.monotonic() + INTERVAL

    def due(self) -> bool:
        """Say whether it is time for a checkpoint. Every rank must ask."""
        return process.agree(time.monotonic() >= self._next, self.learner.device)

    def save(self, history: History, optimizer: torch.optim.Optimizer | None) -> None:
        """Write a checkpoint, and only then remove the one before it."""
        start = time.monotonic()
        if process.ranks()[0] == 0:
            draft, earlier = self.folder / "draft", self._finished()
            shutil.rmtree(draft, ignore_errors=True)
            tensors: dict[str, torch.Tensor] = {}
            state = {
                "format": FORMAT,
                "identity": self.identity,
                "history": history.model_dump(),
                "optimizer": optimizer and _pack(optimizer.state_dict(), tensors),
            }
            with writing(draft):
                self.learner.save_weights(draft)
                save_file(tensors, draft / "optimizer.safetensors")
                (draft / "state.json").write_text(json.dumps(state))
            draft.rename(self.folder / str(int(earlier[-1].name) + 1 if earlier else 0))
            for folder in earlier:
                shutil.rmtree(folder)
        now = time.monotonic()
        self._next = now + INTERVAL * max(1.0, (now - start) / 3)  # a slow disk costs 5% at most

    def restore(self) -> tuple[History, dict[str, Any] | None]:
        """Load the last checkpoint into the learner. Return its history and optimiser state."""
        if not (finished := self._finished()):
            return History(), None
        folder = finished[-1]
        try:
            state = json.loads((folder / "state.json").read_text())
            check_format(state["format"], "it")
            if not self.identity.startswith(state["identity"]):  # see ``inputs.revision``
                return History(), None
            history = History(**state["history"])
            optimizer = _unpack(state["optimizer"], load_file(folder / "optimizer.safetensors"))
            self.learner.load_weights(folder, history.task)
        except (OSError, ValueError, KeyError, TypeError, SafetensorError) as error:
            remedy = f"Delete {self.folder} to start the run again."
            place = damaged(sorted(folder.iterdir())) or folder
            raise InputError(f"Cannot resume from {place}: {error}. {remedy}") from error
        return history, optimizer

    def clear(self) -> None:
        """Remove every checkpoint. Renaming comes first, so that no half of one can be found."""
        if process.ranks()[0] == 0:
            for folder in self._finished():
                shutil.rmtree(self.folder / "draft", ignore_errors=True)
                folder.rename(self.folder / "draft")
            shutil.rmtree(self.folder, ignore_errors=True)

    def _finished(self) -> list[Path]:
        return sorted(self.folder.glob("[0-9]*"), key=lambda folder: int(folder.name))


def _pack(value: Any, tensors: dict[str, torch.Tensor]) -> Any:
    """Describe nested state in JSON, moving its tensors to ``tensors``."""
    if isinstance(value, torch.Tensor):
        name = str(len(tensors))
        tensors[name] = value.detach().to("cpu", copy=True).contiguous()
        return {"tensor": name}
    if isinstance(value, dict):
        return {"dict": [[key, _pack(item, tensors)] for key, item in value.items()]}
    if isinstance(value, list | tuple):
        kind = "list" if isinstance(value, list) else "tuple"
        return {kind: [_pack(item, tensors) for item in value]}
    return value


def _unpack(value: Any, tensors: dict[str, torch.Tensor]) -> Any:
    match value:
        case {"tensor": name}:
            return tensors[name]
        case {"dict": pairs}:
            return {key: _unpack(item, tensors) for key, item in pairs}
        case {"list": items}:
            return [_unpack(item, tensors) for item in items]
        case {"tuple": items}:
            return tuple(_unpack(item, tensors) for item in items)
    return value
