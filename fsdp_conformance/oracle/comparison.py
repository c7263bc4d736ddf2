"""Compares sets of named tensors, and explains the first one that differs."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NoReturn

import torch
import torch.distributed as dist
from torch import Tensor

from fsdp_conformance.observe.records import Notes
from fsdp_conformance.observe.writers import writers_of
from fsdp_conformance.oracle.looks import Suspects, look_of
from fsdp_conformance.oracle.tolerance import blindness, deviations
from fsdp_conformance.spec.difference import Difference
from fsdp_conformance.spec.errors import HarnessError, Mismatch

Tensors = Mapping[str, Tensor]


def widen(tensors: Tensors) -> dict[str, Tensor]:
    return {name: _widened(tensor) for name, tensor in tensors.items()}


def _widened(tensor: Tensor) -> Tensor:
    on_host = tensor.detach().to("cpu")
    return (torch.view_as_real(on_host.resolve_conj()) if on_host.is_complex() else on_host).double()


def raw_bytes(tensor: Tensor) -> Tensor:
    return tensor.detach().to("cpu").clone(memory_format=torch.contiguous_format).view(-1).view(torch.uint8)


@dataclass
class Comparison:
    """Raises `Mismatch`. `what` is the kind of tensor, as in "gradient"."""

    rank: int
    notes: Notes
    #: Optimizer steps so far.
    step: int = 0

    def same_shapes(self, what: str, actual: Tensors, expected: Tensors) -> None:
        missing = [name for name in expected if name not in actual]
        surplus = [name for name in actual if name not in expected]
        if missing or surplus:
            lacks = f"lacks {_listed(missing)}" if missing else ""
            has = f"has the unexpected {_listed(surplus)}" if surplus else ""
            raise Mismatch(f"the {what} {' and '.join(filter(None, (lacks, has)))}")
        for name, tensor in expected.items():
            if actual[name].shape != tensor.shape:
                raise Mismatch(
                    f"{what} {name} has shape {tuple(actual[name].shape)}, not {tuple(tensor.shape)}"
                )
            if actual[name].is_complex() != tensor.is_complex():
                raise Mismatch(f"{what} {name} has dtype {actual[name].dtype}, not {tensor.dtype}")

    def identical(self, what: str, actual: Tensors, expected: Tensors) -> None:
        """Bit for bit, for data that is only moved."""
        self.same_shapes(what, actual, expected)
        for name, tensor in expected.items():
            if actual[name].dtype != tensor.dtype:
                raise Mismatch(f"{what} {name} has dtype {actual[name].dtype}, not {tensor.dtype}")
            if not torch.equal(raw_bytes(actual[name]), raw_bytes(tensor)):
                got, wanted = widen({"got": actual[name], "wanted": tensor}).values()
                error = float((got - wanted).square().mean().sqrt())
                self._fail(what, name, got, wanted, error, 0.0, "is not bit for bit the same")

    def close(
        self,
        what: str,
        actual: Tensors,
        plain: Tensors,
        exact: Tensors,
        dtype: torch.dtype,
        storage_noise: Mapping[str, float] | None = None,
        suspects: Callable[[str], Suspects] = lambda name: (),
        peers: Sequence[tuple[Tensor, Tensor]] = (),
    ) -> None:
        """Within rounding of `exact`; `plain` shows how much rounding there is.

        `suspects` gives what the tensor of a name would be under some faults, to say which it looks like.
        `peers` has the plain and exact tensors of every rank, where ranks have different ones.
        """
        self.same_shapes(what, actual, exact)
        actual, plain, exact = widen(actual), widen(plain), widen(exact)
        peers = [(_widened(low), _widened(high)) for low, high in peers]
        found = list(deviations(actual, plain, exact, dtype, storage_noise, peers))
        if not all(math.isfinite(deviation.tolerance) for deviation in found):
            raise HarnessError(f"the oracle's own {what} is not finite, so nothing can be judged against it")
        if (share := blindness(found)) is not None and all(deviation.margin <= 1 for deviation in found):
            raise HarnessError(
                f"the tolerance for the {what.removesuffix(' of')} would be {share:.0%} of its size, too "
                "wide to see a gross fault: plain PyTorch is that far from float64. The model has randomness "
                "that the oracle cannot share, or trains unstably; use fewer steps or a lower learning rate."
            )
        self.notes.margin = max([self.notes.margin or 0.0, *(deviation.margin for deviation in found)])
        for deviation in found:
            if deviation.margin > 1:
                name, share = deviation.name, deviation.error / (deviation.size or math.nan)
                extent = f"differs from the oracle by {deviation.error:.3g}"
                extent += f" ({share:.2%} of its size)" if math.isfinite(share) else ""
                extent += f", where rounding allows {deviation.tolerance:.3g}"
                figures = deviation.error, deviation.tolerance
                self._fail(what, name, actual[name], exact[name], *figures, extent, suspects(name))

    def _fail(
        self,
        what: str,
        name: str,
        got: Tensor,
        wanted: Tensor,
        error: float,
        tolerance: float,
        extent: str,
        suspects: Suspects = (),
    ) -> NoReturn:
        worst = int((got - wanted).abs().nan_to_num(math.inf).argmax())
        place = [int(i) for i in torch.unravel_index(torch.tensor(worst), got.shape)] if got.dim() else []
        detail = f"at {place}: got {got.flatten()[worst]:.9g}, expected {wanted.flatten()[worst]:.9g}"
        subject = f"{what} {name}".strip()
        look = look_of(
            got, wanted, tolerance, dist.get_world_size() if dist.is_initialized() else 1, suspects
        )
        raise Mismatch(
            f"{subject} {extent}, on rank {self.rank} after {self.step} step(s)",
            Difference(what, name, self.rank, self.step, error, tolerance, detail, look, writers_of(got)),
        )


def _listed(names: list[str]) -> str:
    shown = ", ".join(map(repr, names[:4]))
    return shown if len(names) <= 4 else f"{shown} and {len(names) - 4} more"
