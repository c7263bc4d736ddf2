"""The training loop of a program. It runs beside the oracle, and without it under the monitors."""

import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch

from fsdp_conformance.observe.memory import local_piece
from fsdp_conformance.oracle.batch import PerRank
from fsdp_conformance.programs import drop_in
from fsdp_conformance.programs.model import ProgramModel
from fsdp_conformance.programs.program import Program
from fsdp_conformance.trial.drive import Drive
from fsdp_conformance.trial.phases import Phase, during

_SYNCS = {"": (True,), "synced": (True, True), "local": (False, True), "mixed": (True, False, True)}
#: value of `route` -> the route of each step in turn
_ROUTES = {
    "": ((0, 1, 2),),
    "chunked_head": ((0, 1, 2),),
    "twice": ((0, 1, 1, 2, 0),),
    "reordered": ((0, 1, 2), (2, 0, 1), (1, 2, 0)),
    "skipping": ((0, 1, 2), (0, 2), (1, 2)),
}
#: value of `passes` -> the number of forwards, and those that each backward goes through
PASSES = {
    "joint": (2, ((0, 1),)),
    "separate": (2, ((0,), (1,))),
    "reversed": (2, ((1,), (0,))),
    "staggered": (3, ((0,), (1,), (2,))),
    "retained": (1, ((0,), (0,))),
}


def batches_per_step(program: Program) -> int:
    forwards = PASSES[program["passes"]][0] if program["passes"] in PASSES else 1
    return len(_SYNCS[program["microbatches"]]) * forwards + bool(program["evaluate"])


def is_generated(drive: Drive) -> bool:
    """Otherwise the program runs on the user's own model."""
    return any(isinstance(module, ProgramModel) for module in drive.model.modules())


class ProgramLoop:
    """`watch` makes a context around each microbatch, given whether it syncs."""

    def __init__(
        self,
        program: Program,
        drive: Drive,
        watch: Callable[[bool], AbstractContextManager[object]] = nullcontext,
    ) -> None:
        self.program, self.drive, self._watch = program, drive, watch

    def begin(self) -> None:
        """The first step, and what the program changes after it."""
        self.add_schedule()
        if self.program["hooks"] == "parameter":
            for parameter in filter(lambda p: p.requires_grad, held_parameters(self.drive.sharded.optimizer)):
                parameter.register_post_accumulate_grad_hook(_read_gradient)
        if self.program["evaluate"] == "first":
            self.drive.evaluate()
        self.step(0)
        self.refreeze()
        self._edit_weights()

    def refreeze(self) -> None:
        if self.program["refreeze"]:
            self.drive.set_requires_grad("parts.1", self.program["refreeze"] == "unfreeze")

    def add_schedule(self) -> None:
        """What building one of PyTorch's schedulers does to an optimizer."""
        for group in self._scheduled_groups():
            group["initial_lr"] = group["lr"]

    def _scheduled_groups(self) -> list[dict[str, Any]]:
        optimizers = self.drive.optimizers if self.program["schedule"] else []
        return [group for optimizer in optimizers for group in optimizer.param_groups]

    def step(self, index: int) -> None:
        program, drive = self.program, self.drive
        drop_in.before_step(program, drive.model)
        if program["zero"] == "discard" and index == 1:
            self._microbatch(index, 0, (True,))
            drive.zero_grad()
        syncs = _SYNCS[program["microbatches"]]
        for position in range(len(syncs)):
            self._microbatch(index, position, syncs)
            if program["evaluate"] == "between_microbatches" and position == 0 < len(syncs) - 1:
                drive.evaluate()
        self._before_update()
        drive.step(zero=False)
        for group in self._scheduled_groups():
            group["lr"] *= 0.75
        if program["zero"] == "module":
            drive.sharded.module.zero_grad()
            drive.observer.after_zero_grad(True)
        elif program["zero"] != "after_forward":
            drive.zero_grad(set_to_none=program["zero"] != "in_place")
        if program["read"] == "weights":
            with during(Phase.READING):
                drive.observer.look_at_weights()
        if program["evaluate"] in ("after_step", "with_graph"):
            drive.evaluate(grad=program["evaluate"] == "with_graph")

    def _microbatch(self, index: int, position: int, syncs: tuple[bool, ...]) -> None:
        program, drive = self.program, self.drive
        last, sync = position == len(syncs) - 1, syncs[position]
        arguments = self._arguments(index, position, last)
        zeroes = program["zero"] == "after_forward" and position == 0
        with self._watch(sync):
            drop_in.before_microbatch(program, drive.model, last)
            finalizes = sync and program["defer"] == "finalize"
            sync = sync and not finalizes  # As in a pipeline, no backward reduces.
            if program["passes"] in PASSES and (last if index else position == 0):
                count, backwards = PASSES[program["passes"]]
                forwards = [drive.forward(**arguments) for _ in range(min(count, 2))]
                if zeroes:
                    drive.zero_grad()
                for number, chosen in enumerate(backwards, start=1):
                    is_final = number == len(backwards)
                    with drive.microbatch(last=last and is_final, sync=sync):
                        drive.backward(
                            *(forwards[each] for each in chosen), retain_graph=count == 1 and not is_final
                        )
                    if len(forwards) < count:  # as a pipeline's stage does: one backward, one forward
                        forwards.append(drive.forward(**arguments))
            else:
                with drive.microbatch(last=last, sync=sync):
                    forwards = [drive.forward(**arguments)]
                    if zeroes:
                        drive.zero_grad()
                    drive.backward(*forwards)
            if finalizes:
                drive.model.finalize_backward(async_op=True).wait()
        if program["inputs"] == "gradient":
            drive.observer.look_at_input_gradients(forwards[0])
        for tensor in (tensor for forward in forwards for tensor in forward.batch.tensors().values()):
            tensor.grad = None  # The monitors keep the batches.

    def _arguments(self, index: int, position: int, last: bool) -> dict[str, Any]:
        program, routes = self.program, _ROUTES[self.program["route"]]
        uses_spare = {
            "first_microbatch": position == 0,
            "last_microbatch": last,
            "on_some_ranks": PerRank(lambda place: place % 2 == index % 2),
        }
        overflows = program["scaling"] == "overflow" and index == 0 and position == 0
        path = {"route": routes[index % len(routes)], "uses_spare": uses_spare.get(program["unused"], False)}

        def share(place: int) -> float:
            """Of the step's tokens. The second rank has none."""
            return (place != 1) * (1 + place + position) / 2 if program["loss"] else 1.0

        return (path if is_generated(self.drive) else {}) | {
            "method": "other_method" if program["passes"] == "method" else None,
            "input_grad": program["inputs"] == "gradient",
            "weight": PerRank(lambda place: math.inf if overflows and place == 0 else share(place)),
        }

    def _before_update(self) -> None:
        program, drive = self.program, self.drive
        if program["read"] == "gradients":
            with during(Phase.READING):
                drive.observer.look_at_gradients()
        if program["evaluate"] == "before_step":
            drive.evaluate()
        if program["edit"] == "gradients":
            for optimizer in drive.optimizers:
                for gradient in [p.grad for p in held_parameters(optimizer) if p.grad is not None]:
                    gradient.mul_(0.5)

    def _edit_weights(self) -> None:
        """A way that changes the weights halves them all, which is exact."""
        drive, way = self.drive, self.program["edit"]
        if way == "move":  # as trainers do that lend the device to generation between steps
            drive.sharded.module.cpu().to(drive.rank.device)
        if way not in ("load", "in_place", "data", "summon"):
            return
        state = drive.observer.look_at_weights() or (drive.state() if way == "load" else {})
        halved = {
            name: tensor / 2 if name in drive.parameter_names else tensor for name, tensor in state.items()
        }
        module: Any = drive.sharded.module
        with drive.observer.loading(halved), torch.no_grad():
            if way == "load":
                drive.sharded.load_full_state({name: tensor.clone() for name, tensor in halved.items()})
                return
            with module.summon_full_params(module) if way == "summon" else nullcontext():
                for parameter in (
                    module.parameters() if way == "summon" else held_parameters(drive.sharded.optimizer)
                ):
                    (parameter.data if way == "data" else parameter).mul_(0.5)


def _read_gradient(parameter: torch.Tensor) -> None:
    if parameter.grad is not None:
        local_piece(parameter.grad).clone()


def held_parameters(optimizer: torch.optim.Optimizer) -> list[torch.Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


@contextmanager
def on_its_stream(program: Program, device: torch.device) -> Iterator[None]:
    if not program["stream"]:
        yield
        return
    default, side = torch.accelerator.current_stream(), torch.Stream(device)
    side.wait_stream(default)
    torch.accelerator.set_stream(side)
    try:
        yield
    finally:
        torch.accelerator.set_stream(default)
        default.wait_stream(side)
