"""Finds races on a device that has no checker: holds back one kind of work at a time, and compares results.

A delay cannot change what a correct program computes. It shows a race only if the host does not wait
for the device in between, so nothing here does.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager
from enum import Enum
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import _disable_current_modes

from fsdp_conformance.adapters.interface import Adapter
from fsdp_conformance.devices.hooks import DeviceHooks
from fsdp_conformance.oracle.comparison import Comparison
from fsdp_conformance.oracle.workload import ModelFactory, Workload, named_tensors
from fsdp_conformance.spec.errors import Mismatch
from fsdp_conformance.trial.drive import Drive
from fsdp_conformance.trial.observer import Forward, Observer
from fsdp_conformance.trial.rank import Rank
from fsdp_conformance.trial.setup import Setup

#: So many delays outlast the issuing of what comes next, up to the first operation that could race.
_FOR_A_COLLECTIVE, _FOR_THE_OPTIMIZER = 3, 8
#: What a rank put into each all-gather, and how many steps it had made.
_Sent = list[tuple[int, Tensor]]


class Slowed(Enum):
    NOTHING = "nothing"
    COMPUTE = "compute"
    GATHERS = "gathers"
    REDUCTIONS = "reductions"
    #: What their streams do next, such as the copy of an offloaded gradient, or the next gather's input.
    AFTER_COLLECTIVES = "work after collectives"


def check_with_delays(
    rank: Rank,
    model: ModelFactory,
    setup: Setup,
    scenario: Callable[[Drive], object],
    adapter: Adapter | None,
) -> None:
    def play(slowed: Slowed) -> tuple[dict[str, Tensor], _Sent]:
        rank.seed_generators()  # An engine that fills a model on the meta device draws from them.
        delays = _Delays(rank, slowed)
        with closing(Drive(rank, model, setup, adapter, delays)) as drive:
            with delays.delaying_collectives():
                scenario(drive)
            results = drive.state() | {"sum of all outputs": delays.output_sum.cpu()}
            return results, [(steps, data.cpu()) for steps, data in delays.sent]

    rank.require_device_collectives("a race")
    (undisturbed, usually_sent), compare = play(Slowed.NOTHING), Comparison(rank.index, rank.notes)
    for slowed in list(Slowed)[1:]:
        results, sent = play(slowed)
        compare.identical(f"with delayed {slowed.value}, the", results, undisturbed)
        if (step := _overtaken_gather(sent, usually_sent)) is not None:
            raise Mismatch(
                f"with delayed {slowed.value}, an all-gather that rank {rank.index} issued before step "
                f"{step} sent the weights from after it: the optimizer does not wait for that all-gather"
            )


def _overtaken_gather(sent: _Sent, usually_sent: _Sent) -> int | None:
    """A prefetch that nobody uses leaves no trace in the results. Padding may differ for no reason."""
    for (steps, data), (_, usual) in zip(sent, usually_sent, strict=False):
        mostly_differs = data.shape == usual.shape and 2 * data.ne(usual).sum() > data.numel()
        if mostly_differs and any(later > steps and torch.equal(data, each) for later, each in usually_sent):
            return steps + 1
    return None


class _Delays(Observer):
    def __init__(self, rank: Rank, slowed: Slowed) -> None:
        self.rank, self._slowed, self._updates = rank, slowed, 0
        self.sent: _Sent = []
        #: Those that have carried a collective since the last layer began.
        self._used_streams: set[torch.Stream] = set()
        #: An evaluation leaves no trace in the weights.
        self.output_sum = torch.zeros((), dtype=torch.float32, device=rank.device)

    @contextmanager
    def delaying_collectives(self) -> Iterator[None]:
        self.rank.trace.around = self._around_collective
        try:
            yield
        finally:
            self.rank.trace.around = None

    @contextmanager
    def _around_collective(self, kind: str, is_async: bool, sent: list[Tensor]) -> Iterator[None]:
        plain = [each.detach() for each in sent if each.is_floating_point()]
        self.sent += [(self._updates, each.float().nan_to_num()) for each in plain]
        is_gather = kind in ("all_gather", "broadcast")
        with ExitStack() as stack:
            if self._slowed is (Slowed.GATHERS if is_gather else Slowed.REDUCTIONS):
                if is_async:
                    stack.enter_context(_on_a_branch(self.rank.device))
                _delay(self.rank.hooks, _FOR_A_COLLECTIVE)
            yield
        if self._slowed is Slowed.AFTER_COLLECTIVES and not is_async:
            _delay(self.rank.hooks, _FOR_A_COLLECTIVE)
            self._used_streams.add(torch.accelerator.current_stream())

    def before_sharding(self, workload: Workload) -> None:
        if self._slowed not in (Slowed.COMPUTE, Slowed.AFTER_COLLECTIVES):
            return
        delay = partial(_delay, self.rank.hooks)  # The hooks must not keep this object alive.
        if self._slowed is Slowed.AFTER_COLLECTIVES:
            delay = partial(_hold_back, self.rank.hooks, self._used_streams)

        def delay_backward(module: nn.Module, args: object, output: object) -> None:
            if isinstance(output, Tensor) and output.requires_grad:
                output.register_hook(lambda _: delay())

        for leaf in workload.model.modules():
            if next(leaf.children(), None) is None:
                leaf.register_forward_pre_hook(lambda *_: delay())
                leaf.register_forward_hook(delay_backward)

    def after_forward(self, result: Forward, *_: Any) -> None:  # type: ignore[override]
        for _path, tensor in named_tensors(result.output):
            if type(tensor) is Tensor and tensor.device == self.output_sum.device:
                self.output_sum += tensor.detach().float().nan_to_num(1.0, 2.0, 3.0).sum()

    def step(self, update: Callable[[], Any]) -> Any:
        if self._slowed is Slowed.COMPUTE:
            _delay(self.rank.hooks, _FOR_THE_OPTIMIZER)
        self._updates += 1
        return update()


def _delay(hooks: DeviceHooks, times: int = 1) -> None:
    """Unseen by dispatch modes: selective checkpointing would take it for one of the model's operators."""
    with _disable_current_modes():
        for _ in range(times):
            hooks.delay()


def _hold_back(hooks: DeviceHooks, streams: set[torch.Stream]) -> None:
    """Compute waits for a delay that directly follows a collective, since the engine's event comes later.

    This one comes after that event, so compute can overtake what the stream does next.
    """
    while streams:
        with _on(streams.pop()):
            _delay(hooks, _FOR_THE_OPTIMIZER)


def _on_a_branch(device: torch.device) -> AbstractContextManager[None]:
    """An asynchronous collective runs on the backend's own stream, which waits for the current one.

    Issued from a branch of the caller's stream, it can be held back while the caller's goes on.
    """
    branch = torch.Stream(device)
    branch.wait_stream(torch.accelerator.current_stream())
    return _on(branch)


@contextmanager
def _on(stream: torch.Stream) -> Iterator[None]:
    caller = torch.accelerator.current_stream()
    torch.accelerator.set_stream(stream)
    try:
        yield
    finally:
        torch.accelerator.set_stream(caller)
