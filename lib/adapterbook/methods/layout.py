"""Keep the whole numbers that lay an update out exact in a copy that becomes an average."""

from typing import Any, ClassVar

from torch import Tensor, nn


class ExactLayout(nn.Module):
    """A module whose copies ignore whatever is written into their ``layout`` buffers in place.

    An EMA over buffers or over ``state_dict()`` computes ``0.999 * 10 + 0.001 * 10``, and stores 9.
    """

    layout: ClassVar[tuple[str, ...]] = ("shape", "ranks")
    #: In a copy, what those buffers should hold.
    _exact: dict[str, Tensor] | None = None

    def _remember(self) -> None:
        buffers = self._buffers.items()
        self._exact = {n: b.clone() for n, b in buffers if n in self.layout and b is not None}

    def _restore(self) -> None:
        self._buffers.update({name: getattr(self, name).clone() for name in self._exact or ()})

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if self._exact is None:
            self._remember()

    def __getattr__(self, name: str) -> Any:
        value: Any = super().__getattr__(name)
        if self._exact and name in self._exact:
            return self._exact[name].to(value.device)
        return value

    def register_buffer(self, name: str, tensor: Any, persistent: bool = True) -> None:
        super().register_buffer(name, tensor, persistent)  # assigning to a buffer comes here too
        if self._exact and name in self._exact:
            self._exact[name] = tensor.clone()

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, *args: Any) -> None:
        super()._save_to_state_dict(destination, prefix, *args)
        for name in self._exact or ():
            if prefix + name in destination:
                destination[prefix + name] = getattr(self, name).clone()

    def _load_from_state_dict(self, *args: Any) -> None:
        self._restore()
        is_copy, self._exact = self._exact is not None, None
        super()._load_from_state_dict(*args)
        if is_copy:
            self._remember()
