"""unittest-style bases whose test methods run on every rank."""

import itertools
import os
import unittest
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from functools import wraps
from typing import TYPE_CHECKING, Any, ClassVar, TypeVar

import expecttest

from fsdp_conformance.spec.errors import HarnessError
from fsdp_conformance.trial.job import Mode

if TYPE_CHECKING:
    import torch

    from fsdp_conformance.trial.rank import Rank

T = TypeVar("T")


class RankTestCase(expecttest.TestCase):
    """In the runner's process it hands each test method to the ranks; on a rank it is a plain test."""

    world_size: int = 2
    _mode: ClassVar[Mode] = Mode.PROCESS
    _rank: "Rank | None" = None
    #: Set by the pytest plugin, which has its own runner and its own way to show a result.
    _dispatch: Callable[[], None] | None = None

    @property
    def context(self) -> "Rank":
        if self._rank is None:
            raise HarnessError("this is only known on a rank: use it in `setUp` or in a test method")
        return self._rank

    @property
    def rank(self) -> int:
        return self.context.index

    @property
    def device(self) -> "torch.device":
        return self.context.device

    @property
    def process_group(self) -> Any:
        import torch.distributed as dist

        return vars(self).get("process_group", dist.group.WORLD)

    @process_group.setter
    def process_group(self, group: Any) -> None:
        vars(self)["process_group"] = group

    def perThreadSetUp(self) -> None:
        """Runs on each rank after `setUp`."""

    def _callSetUp(self) -> None:
        self.setUp()
        if self._rank is not None:
            self.perThreadSetUp()

    def assertEqual(
        self,
        first: Any,
        second: Any,
        msg: Any = None,
        *,
        atol: float | None = None,
        rtol: float | None = None,
        exact_dtype: bool = True,
        exact_device: bool = False,
    ) -> None:
        """Tensors, also inside containers, are compared as `torch.testing.assert_close` does."""
        __tracebackhide__ = True
        from fsdp_conformance.authoring.equality import assert_close, holds_tensors

        if atol is None and rtol is None and not (holds_tensors(first) or holds_tensors(second)):
            return super().assertEqual(first, second, msg)
        with suppress(RuntimeError, ValueError):  # whatever unittest takes for equal stays so
            if not exact_device and _is_scalar(first) and _is_scalar(second) and first == second:
                return None
        try:
            assert_close(
                first, second, exact_dtype=exact_dtype, exact_device=exact_device, atol=atol, rtol=rtol
            )
        except AssertionError as error:
            self.fail(msg(str(error)) if callable(msg) else self._formatMessage(msg, str(error)))
        return None

    def assertNotEqual(self, first: Any, second: Any, msg: Any = None, **tolerance: Any) -> None:
        __tracebackhide__ = True
        from fsdp_conformance.authoring.equality import holds_tensors

        if not (tolerance or holds_tensors(first) or holds_tensors(second)):
            return super().assertNotEqual(first, second, msg)
        with self.assertRaises(AssertionError, msg=msg or f"{first!r} == {second!r}"):
            self.assertEqual(first, second, **tolerance)
        return None

    def exchange(self, value: T) -> list[T]:
        """Every rank's picklable `value`, by rank. All ranks must call it."""
        return self.context.exchange(value)

    def run_subtests(
        self, grid: Mapping[str, Iterable[Any]], test: Callable[..., object], *args: Any, **kwargs: Any
    ) -> None:
        """Call `test` once for each combination of the grid's values, each as a subtest."""
        combinations = [dict(zip(grid, values, strict=True)) for values in itertools.product(*grid.values())]
        if not combinations:
            raise HarnessError("run_subtests was given an axis with no values, so it would check nothing")
        for combination in combinations:
            with self.subTest(**combination):
                test(*args, **kwargs, **combination)
            self.exchange(None)  # a rank that failed early must not start on the next one's collectives

    def assertExpectedInline(self, actual: str, expect: str, skip: int = 0) -> None:
        # When expectations are being accepted, one rank rewrites the file.
        if os.getenv("EXPECTTEST_ACCEPT") and self.rank != 0:
            return
        super().assertExpectedInline(actual, expect, skip=skip + 1)

    def run(self, result: unittest.TestResult | None = None) -> unittest.TestResult | None:
        if self._rank is not None:
            if not isinstance(getattr(type(self), "world_size", None), property):
                self.world_size = self._rank.world_size
            return super().run(result)

        @wraps(getattr(self, self._testMethodName))
        def on_ranks() -> None:
            __tracebackhide__ = True
            (self._dispatch or self._dispatch_without_pytest)()

        stand_ins = {self._testMethodName: on_ranks, "setUp": lambda: None, "tearDown": lambda: None}
        own = dict(vars(self))
        vars(self).update(stand_ins)
        try:
            return super().run(result)
        finally:
            for name in stand_ins:
                del vars(self)[name]
            vars(self).update({name: own[name] for name in stand_ins if name in own})

    def _dispatch_without_pytest(self) -> None:
        # The one import against the layers: unittest has no hook by which a runner could be handed in.
        from fsdp_conformance.ranks.standalone import run_on_ranks

        run_on_ranks(self)


def _is_scalar(value: Any) -> bool:
    return value.numel() == 1 if hasattr(value, "numel") else isinstance(value, (int, float))
