"""Keep a LIFT update right when its parameter alone is copied from another, or averaged with it.

An EMA, ``AveragedModel`` and a reference model all do ``copy += share * (source - copy)`` to
parameters, and know nothing of masks. So an update that does not train remembers its values. If
they have moved straight towards those of another live update of the same layer, the distance gives
``share``, and the same is done to the whole weight.
"""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Self
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from adapterbook.methods.base import Update

#: The live updates of each layer, oldest first.
_LIVE: defaultdict[str, WeakKeyDictionary[Any, None]] = defaultdict(WeakKeyDictionary)


class Copyable(Update):
    """An update whose ``values`` mean nothing without its ``indices``.

    Its ``resizable`` tensors are saved, loaded and moved as buffers are, but are not listed among
    them, since ``AveragedModel`` copies buffers and needs them to keep their size.
    """

    values: Tensor
    indices: Tensor
    #: Whether an optimiser moves it.
    trains = False
    #: If not, its tensors as last seen, from the time that it has a twin.
    seen: dict[str, Tensor] | None = None
    #: The ``id`` of the twin that was last copied into it, and of the one that it keeps following.
    copied = follows = 0
    #: The last twin to be deleted since this update was used, which may have been copied into it.
    departed: tuple[Self, ...] = ()

    def mix(self, source: Self, share: float) -> None:
        """Move the adapted weight by ``share`` of the way to that of ``source``."""
        raise NotImplementedError

    def watch(self) -> None:
        """Take the present tensors to be sound, and notice any later change."""
        _LIVE[self.name][self] = None
        twins = self._twins()
        for twin in twins:
            if len(twins) > 1 and not twin.trains and (twin is self or twin.seen is None):
                names = ("indices", "values", *twin.resizable)
                twin.seen = {name: getattr(twin, name).detach().clone() for name in names}

    def start_training(self) -> None:
        """Leave the values to an optimiser from now on."""
        self.catch_up()
        self.trains, self.seen = True, None

    def catch_up(self) -> None:
        """Complete any copy into this update."""
        if self._changed():
            self.complete_copies()
        if self.departed:
            self.departed = ()

    def complete_copies(self) -> None:
        """Complete all copies between this update's twins, before their sources change."""
        changed = [twin for twin in self._twins() if twin._changed()]
        for twin in list(changed):
            with torch.inference_mode(False), torch.no_grad():
                twin._follow([each for each in self._twins() if each not in changed])
                twin.watch()
            changed.remove(twin)

    def share_mask(self) -> None:
        """Give a new mask to the running averages of this update, without changing their weights.

        An average over ``state_dict()`` needs their tensors to have the sizes of this one's.
        """
        for twin in self._twins():
            if twin.follows == id(self) and not twin.trains:
                twin.mix(self, 0.0)
                twin.watch()

    def _twins(self) -> list[Self]:
        live = (each for each in list(_LIVE[self.name]) if not each.values.is_meta)
        return [each for each in live if each.values.shape == self.values.shape]

    def _changed(self) -> bool:
        if (seen := self.seen) is None or self.values.is_meta:  # as when it is offloaded
            return False
        pairs = ((seen[name], getattr(self, name)) for name in ("values", "indices"))
        return not all(torch.equal(old.to(new), new) for old, new in pairs)

    def _follow(self, sources: list[Self]) -> None:
        assert self.seen is not None
        seen, self.seen = self.seen, None
        before = seen.pop("values").to(self.values)
        moved = self.values - before
        fits = [(float(moved.norm()), 0.0, self)]
        for source in (*sources, *self.departed):
            if (gap := source.values.to(before) - before).any():
                share = float((moved * gap).sum() / gap.square().sum())
                fits.append((float((moved - share * gap).norm()), share, source))
        miss, share, source = min(fits, key=lambda fit: fit[0])
        if miss <= 8 * torch.finfo(before.dtype).eps * (before.norm() + moved.norm()):  # rounding
            for name, tensor in seen.items():  # some averages write to these too
                setattr(self, name, tensor.to(getattr(self, name)))
            if source is not self:
                self.values.copy_(before)
                self.mix(source, share)
                once = abs(share - 1) < 1e-3 and self.copied != id(source)
                self.copied, self.follows = id(source), 0 if once else id(source)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state | {"trains": False, "copied": 0, "follows": 0})
        _LIVE[self.name][self] = None
        if self.seen is None:  # or else it is a copy of a copy, with the same still to complete
            self.watch()

    def __del__(self) -> None:
        if "past_indices" in vars(self) and (self.trains or len(vars(self)["past_indices"])):
            self.method, self.seen, self.departed = None, None, ()  # so its base model can go
            for twin in self._twins():
                if twin.seen is not None:
                    twin.departed = (self,)

    def __setattr__(self, name: str, value: Any) -> None:
        # Transformers' loader makes a parameter of whatever is no buffer.
        super().__setattr__(name, value.detach() if name in self.resizable else value)

    @contextmanager
    def _as_buffers(self) -> Iterator[None]:
        self._buffers.update({name: vars(self).pop(name) for name in self.resizable})
        try:
            yield
        finally:
            vars(self).update({name: self._buffers.pop(name) for name in self.resizable})

    def _apply(self, *args: Any, **kwargs: Any) -> Self:
        with self._as_buffers():
            return super()._apply(*args, **kwargs)

    def _save_to_state_dict(self, *args: Any) -> None:
        self.catch_up()
        with self._as_buffers():
            super()._save_to_state_dict(*args)

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *args: Any) -> None:
        self.complete_copies()
        with self._as_buffers():
            super()._load_from_state_dict(state, prefix, *args)
        if prefix + "indices" in state:
            self.watch()
