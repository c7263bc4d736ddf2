"""The bases of conformance cases: ranks, plus the implementation under test and the means to watch it."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any, TypeVar

import torch
from torch import nn

from fsdp_conformance.adapters.interface import Adapter
from fsdp_conformance.adapters.namespace import Namespace
from fsdp_conformance.authoring.testcase import RankTestCase
from fsdp_conformance.judging.blame import blame
from fsdp_conformance.models import Stack
from fsdp_conformance.observe.memory import MemoryMeter
from fsdp_conformance.observe.records import Collective
from fsdp_conformance.oracle.comparison import Comparison
from fsdp_conformance.oracle.randomness import without_randomness
from fsdp_conformance.oracle.workload import ModelFactory, load_model_factory
from fsdp_conformance.programs.monitors import run_program
from fsdp_conformance.programs.overlay import overlaid
from fsdp_conformance.programs.program import Program
from fsdp_conformance.report.text import name_ranks
from fsdp_conformance.spec.errors import HarnessError, Mismatch, NotRun
from fsdp_conformance.spec.features import Feature
from fsdp_conformance.trial.drive import Drive
from fsdp_conformance.trial.job import Mode
from fsdp_conformance.trial.layout import destroy_layout
from fsdp_conformance.trial.setup import OPTIONAL_FIELDS, Setup
from fsdp_conformance.trial.sharding import Direct
from fsdp_conformance.trial.timing import Mark, check_timing_independence, may_overtake, race_checker
from fsdp_conformance.trial.trial import Trial

D = TypeVar("D", bound=Drive)


class FSDPTest(RankTestCase):
    """Each test method runs in `world_size` processes, with the default process group ready.

    Attributes:
        world_size: The number of ranks. Set it on the class, or for one method with `grid`. The default is 2.
        rank: This process's rank. Like the attributes below, it is known in `setUp` and in test methods.
        device: This rank's device.
        process_group: The default process group.
        adapter: The adapter that `--fsdp-impl` names.
    """

    _watching: ExitStack | None = None

    @property
    def adapter(self) -> Adapter:
        return self.context.ready_adapter()

    @property
    def api(self) -> Any:
        """The implementation's own names, such as `self.api.fully_shard`."""
        return Namespace(self.adapter.api_modules)

    @property
    def compare(self) -> Comparison:
        return Comparison(self.rank, self.context.notes)

    @property
    def user_model(self) -> ModelFactory | None:
        """The factory that `--fsdp-model` names."""
        target = self.context.config.settings.model
        return None if target is None else load_model_factory(target)

    def require(self, *features: Feature) -> None:
        """End the case as `unsupported` unless the adapter claims these features."""
        self.context.require(*features)

    def start(self, model: ModelFactory, **setup: Any) -> Trial:
        """Shard a new model, and return a trial that trains it beside the oracle.

        Args:
            model: A function that returns a `Model` or a `Workload`.
            setup: The fields of `Setup`. One whose feature is not claimed makes the case `unsupported`.
        """
        return self._closing(Trial(self.context, model, self._setup(model, setup)))

    def start_wrapped(
        self, model: ModelFactory, wrap: Callable[[nn.Module], nn.Module], **setup: Any
    ) -> Trial:
        """Like `start`, but `wrap` shards the model, with the implementation's own API."""
        return self._closing(Trial(self.context, model, Setup(**setup), Direct(wrap)))

    def drive(self, model: ModelFactory, **setup: Any) -> Drive:
        """Like `start` without the oracle, whose memory and copies would disturb a measurement."""
        return self._closing(Drive(self.context, model, self._setup(model, setup)))

    def drive_unsharded(self, model: ModelFactory, **setup: Any) -> Drive:
        """Like `drive` in plain PyTorch, for a baseline."""
        return self._closing(Drive(self.context, model, Setup(**setup), Direct(lambda module: module)))

    def run_program(self, program: Program | str) -> None:
        """Run a generated program, such as "recompute=around route=twice", under all the monitors."""
        text = str(program) if self.context.job.program is None else self.context.job.program
        chosen = Program.parse(text)
        if chosen.world_size != self.world_size:
            raise HarnessError(f"this program needs world_size = {chosen.world_size}")
        self.addCleanup((closing := ExitStack()).close)
        own = self.user_model if self.context.job.program is not None else None
        run_program(self.context, chosen, closing, own and without_randomness(own))

    def memory_meter(self) -> MemoryMeter:
        """A meter whose baseline includes what the device's libraries allocate on first use."""
        # Autograd's device thread lets go of a finished graph a moment late, which would look like a leak.
        self.addCleanup(torch.autograd.set_multithreading_enabled, torch._C._is_multithreading_enabled())
        torch.autograd.set_multithreading_enabled(False)
        warm_up = self.drive_unsharded(Stack)
        warm_up.train(1)
        warm_up.close()
        self.addCleanup((tracking := ExitStack()).close)
        allocations = tracking.enter_context(self.context.hooks.track_allocations() or nullcontext())
        return MemoryMeter(self.rank, self.context.hooks, self.context.notes, allocations)

    def check_timing_independence(
        self,
        model: ModelFactory,
        scenario: Callable[[Drive], object],
        *,
        wrap: Callable[[nn.Module], nn.Module] | None = None,
        **setup: Any,
    ) -> None:
        """Fail if the results of `scenario` could depend on how fast the device's streams run.

        `wrap` shards the model in the adapter's place, as in `start_wrapped`.
        """
        adapter = None if wrap is None else Direct(wrap)
        own = Setup(**setup) if wrap else self._trimmed(setup)
        check_timing_independence(self.context, model, own, scenario, adapter)

    def overlaps(self, scenario: Callable[[Mark, Mark], object]) -> bool:
        """`scenario` calls its two arguments in turn, each on some stream. May the second run first?"""
        return may_overtake(self.context, scenario)

    def collectives_so_far(self) -> list[Collective]:
        """Those of this case. For a hook that wants to know what has been issued by its time."""
        return [collective for collective in self.context.trace.collectives if collective.kind != "exchange"]

    def destroy_groups(self, drive: Drive) -> None:
        """Drop the model, and destroy the process group that `groups=` made for it."""
        drive.close()
        destroy_layout(self.context, drive.layout)
        self.context.spent = True

    @contextmanager
    def must_raise(self, what: str) -> Iterator[None]:
        """The implementation has to raise in here, on every rank. Any type and wording will do."""
        raised = False
        try:
            yield
        except Exception as error:
            if not blame(self.context, error).by_implementation:
                raise
            raised = self.context.spent = True
        if silent := [rank for rank, did in enumerate(self.exchange(raised)) if not did]:
            raise Mismatch(f"{what} raised no error on {name_ranks(silent)}")

    @contextmanager
    def collectives(self, *, may_be_empty: bool = False) -> Iterator[list[Collective]]:
        """Yields a list that, once the context ends, holds the collectives issued inside it."""
        with self.context.trace.window() as seen:
            yield seen
        if not may_be_empty and not any(self.exchange(bool(seen))):
            raise NotRun("no collective passed through torch.distributed, so there is no trace to judge")

    def _setup(self, model: ModelFactory, fields: dict[str, Any]) -> Setup:
        """The `combinations` suite may have asked for this case in another set-up, under the race checker."""
        if (text := self.context.job.program) is None:
            return self._trimmed(fields)
        setup = Setup(**overlaid(fields, Program.parse(text), model))
        if self._watching is None:
            self._watching = ExitStack()
            self.addCleanup(self._watching.close)
            self._watching.enter_context(race_checker(self.context) or nullcontext())
        return setup

    def _trimmed(self, fields: dict[str, Any]) -> Setup:
        """After a failure, the runner asks for the case without some of its settings."""
        dropped = {name for feature in self.context.job.without for name in OPTIONAL_FIELDS[feature]}
        return Setup(**{name: value for name, value in fields.items() if name not in dropped})

    def _closing(self, drive: D) -> D:
        self.addCleanup(drive.close)
        return drive


class FSDPTestMultiThread(FSDPTest):
    """Each test method runs in `world_size` threads of one process, on a threaded process group."""

    _mode = Mode.THREAD
