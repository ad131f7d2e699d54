"""One of the user's functions of a module and a batch, as a function of flat tensors."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import torch
from torch import Tensor

from fedweave.errors import FedweaveTypeError, FedweaveValueError, Location
from fedweave.kernels.torch.attributes import attributes, lent


@dataclass(frozen=True)
class ModuleCall:
    """`function(*columns)` uses `module`, once `prepare()` has set its mode.

    `trained` names the parameters that have a gradient, and `state` the buffers that may change.
    A shape has None for a size that varies, as the rows do.
    """

    name: str
    location: Location | None
    module: torch.nn.Module
    prepare: Callable[[], None]
    function: Callable[..., Any]
    trained: Sequence[str]
    state: Sequence[str]
    columns: Sequence[tuple[tuple[int | None, ...], torch.dtype]]

    def tensors(self) -> list[Tensor]:
        """The trained ones, then the state, and then all others that the module holds."""
        named = [*map(self.module.get_parameter, self.trained), *self.buffers()]
        held = [x for x in attributes(self.module).values() if isinstance(x, Tensor)]
        return [*{id(x): x for x in [*named, *held] if x.layout == torch.strided}.values()]

    def buffers(self) -> list[Tensor]:
        return [*map(self.module.get_buffer, self.state)]

    def stand_ins(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """They share the memory of `tensors`, and only the trained ones require a gradient."""
        return [x.detach().requires_grad_(at < len(self.trained)) for at, x in enumerate(tensors)]

    def batch(self, rows: int) -> list[Tensor]:
        """Made-up columns that nearly any model can read: floats in (0, 1), and zeros and ones."""
        generator = torch.Generator().manual_seed(rows)
        device = next((x.device for x in self.module.parameters()), None)

        def column(shape: tuple[int | None, ...], dtype: torch.dtype) -> Tensor:
            sizes = [(7 if axis else rows) if n is None else n for axis, n in enumerate(shape)]
            values = 0.05 + 0.9 * torch.rand(sizes, generator=generator)
            if not dtype.is_floating_point:
                values = values > 0.3
                values.view(len(values), -1)[:, :1] = True  # so that a mask leaves something
            return values.to(device, dtype)

        return [column(*each) for each in self.columns]

    @contextlib.contextmanager
    def on(self, tensors: Sequence[Tensor], given: Sequence[Tensor]) -> Iterator[dict[int, Tensor]]:
        """Lends the module, with `given` in place of `tensors`. All but parameters are copies."""
        shared = {*map(id, self.module.parameters())}
        pairs = zip(tensors, given, strict=True)
        stand_ins = {id(x): new if id(x) in shared else new.clone() for x, new in pairs}
        with lent(self.module, stand_ins):
            self.prepare()
            yield stand_ins

    def results(self, columns: Sequence[Tensor]) -> tuple[list[Tensor], Any]:
        """The leaves of the result followed by the state, and the result's structure."""
        before = self.buffers()
        leaves, structure = jax.tree.flatten(_plain(self.function(*(x.clone() for x in columns))))
        for name, old, new in zip(self.state, before, self.buffers(), strict=True):
            if new is None or new.shape != old.shape:
                raise FedweaveValueError(f"The buffer {name} must keep its shape.", self.location)
        return [*map(self._tensor, leaves), *self.buffers()], structure

    def _tensor(self, leaf: Any) -> Tensor:
        if isinstance(leaf, int | float | torch.SymInt | torch.SymFloat):
            return torch.full((), leaf)
        if not isinstance(leaf, Tensor):
            raise FedweaveTypeError(
                f"The model's {self.name} must give tensors, found {type(leaf).__name__}.",
                self.location,
            )
        return leaf


def _plain(result: Any) -> Any:
    """With dicts in place of other mappings, such as the outputs of `transformers`."""

    def foreign(x: Any) -> bool:
        return isinstance(x, Mapping) and type(x) is not dict

    return jax.tree.map(lambda x: _plain({**x}) if foreign(x) else x, result, is_leaf=foreign)
