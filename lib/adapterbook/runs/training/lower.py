"""The frozen blocks under ``layers_to_transform``, whose output a run computes only once."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from typing import Any, Self

from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from adapterbook.methods.blocks import block_numbers, stacks
from adapterbook.methods.wrapping import Wrap
from adapterbook.runs.training.encoding import Batch, Row
from adapterbook.runs.training.models import remove_dropout


class _Reached(Exception):
    """The lower blocks have run, and the others need not."""


class Lower:
    """Lets a model take ``lower``, the output of some blocks, and then skip those blocks."""

    def __init__(self, core: nn.Module, blocks: Sequence[nn.Module], weights: set[str]) -> None:
        #: The blocks, and the names of the frozen weights that decide their output.
        self.blocks, self.weights = blocks, weights
        #: What follows the output, if a block returns a tuple.
        self.rest: tuple[None, ...] | None = None
        Wrap(core, "forward", self._forward, keywords=("lower",))

    @classmethod
    def under(cls, core: nn.Module, layers: int | Sequence[int]) -> Self | None:
        """Take the blocks under these, and remove all dropout up to there.

        A model with several stacks, such as an encoder and a decoder, passes more than one tensor
        from block to block, and so gets ``None``.
        """
        if len(found := stacks(core)) != 1:
            return None
        ((name, count),) = found.items()
        if not (first := min(block_numbers(layers, count))):
            return None
        weights: set[str] = set()
        for path, module in core.named_modules():
            if path == f"{name}.{first}":
                break
            if path and not f"{name}.".startswith(f"{path}."):
                remove_dropout(module)
                weights.update(at for at, w in module.named_parameters(path) if not w.requires_grad)
        return cls(core, [core.get_submodule(f"{name}.{index}") for index in range(first)], weights)

    def read(self, run: Callable[[], object]) -> Tensor | None:
        """Return the blocks' output as ``run`` calls the model, unless it is several tensors."""
        seen: list[Any] = []

        def stop(block: nn.Module, inputs: Any, output: Any) -> None:
            seen.append(output)
            raise _Reached

        with self.blocks[-1].register_forward_hook(stop), suppress(_Reached):
            run()
        if isinstance(output := seen[0], Tensor):
            return output
        self.rest = tuple(output[1:])
        return output[0] if all(each is None for each in self.rest) else None

    def _forward(self, forward: Callable[..., Any], inputs: dict[str, Any]) -> Any:
        if (lower := inputs.pop("lower", None)) is None:
            return forward(**inputs)
        output = lower if self.rest is None else (lower, *self.rest)
        with ExitStack() as wraps:
            for block in self.blocks:
                wraps.callback(Wrap(block, "forward", lambda *_: output).remove)
            return forward(**inputs)


def with_lower(batch: Batch, rows: Sequence[Row]) -> Batch:
    """Add to a batch, padded on the right, what its rows hold of the lower blocks' output."""
    if "lower" not in rows[0]:
        return batch
    return {**batch, "lower": pad_sequence([row["lower"] for row in rows], batch_first=True)}
