"""Chooses the run's device without opening it in this process, which must stay fit to fork."""

import multiprocessing
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

import torch

from fsdp_conformance import sim
from fsdp_conformance.devices.builtin import hooks_for
from fsdp_conformance.devices.hooks import DeviceHooks
from fsdp_conformance.imports.user_code import as_setup_error
from fsdp_conformance.spec.errors import SetupError, nearest

T = TypeVar("T")
_REMEDY = "Check the driver and the torch build, or use --fsdp-device sim."
_PATIENCE_SECONDS = 60


@dataclass(frozen=True)
class ChosenDevice:
    hooks: DeviceHooks
    reason: str
    count: int
    name: str
    #: A device takes one process at a time, as a GPU does in exclusive-process mode.
    is_exclusive: bool = False


class _UnusableDevice(SetupError):
    """A device is there, and does not work."""


def choose_device(requested: str, own: DeviceHooks | None, progress: Callable[[str], None]) -> ChosenDevice:
    """`auto` takes a real accelerator, else `sim`, else `cpu`. Any other request is met or is an error."""
    if requested == "cpu":
        return ChosenDevice(hooks_for("cpu", own), "as requested", 0, "cpu")
    if requested == "sim":
        return _choose_sim(own, "as requested", progress)
    if requested != "auto":
        try:
            choice = _choose_accelerator(hooks_for(requested, own), "as requested")
        except _UnusableDevice as error:
            raise SetupError(f"--fsdp-device {requested}: {error}. {_REMEDY}") from None
        if choice is None:
            raise SetupError(
                f"--fsdp-device {requested}: torch {torch.__version__} finds no such device on this machine. "
                + _REMEDY
            )
        return choice
    candidate, reason = _real_accelerator(own), "no real accelerator was found"
    try:
        if candidate and (choice := _choose_accelerator(candidate, "a real accelerator was found")):
            return choice
    except _UnusableDevice as error:
        reason = str(error)
    try:
        return _choose_sim(own, reason, progress)
    except SetupError as error:
        return ChosenDevice(hooks_for("cpu", own), f"{reason}, and {error}", 0, "cpu")


def share_of(count: int, share: tuple[int, int]) -> tuple[int, ...]:
    """The indices in one of several equal parts of `count` devices. Too few devices are shared."""
    index, parts = share
    if count < parts:
        return (index % count,) if count else ()
    each = count // parts
    return tuple(range(index * each, (index + 1) * each))


def works_after_fork(hooks: DeviceHooks, index: int) -> bool:
    """Whether a forked child can still train on the device, after all that this process has imported."""
    if hooks.type in ("cpu", "sim"):
        return True

    def probe() -> bool:
        torch.ones((), device=hooks.activate(index), requires_grad=True).exp().backward()
        return True

    return bool(_in_child(probe))


def _real_accelerator(own: DeviceHooks | None) -> DeviceHooks | None:
    if own is not None and own.type not in ("cpu", "sim"):
        return own
    built_for = torch.accelerator.current_accelerator()
    return None if built_for is None or built_for.type in ("mps", "sim") else hooks_for(built_for.type)


def _install(hooks: DeviceHooks) -> None:
    with as_setup_error(f"{type(hooks).__name__}.install"):
        hooks.install()


def _choose_sim(own: DeviceHooks | None, reason: str, progress: Callable[[str], None]) -> ChosenDevice:
    if (obstacle := sim.unavailable_reason()) is not None:
        raise SetupError(f"sim is not available: {obstacle}")
    try:
        sim.build(progress)
    except sim.SimBuildError as error:
        raise SetupError(f"sim did not build: {error}") from error
    hooks = hooks_for("sim", own)
    _install(hooks)
    return ChosenDevice(hooks, reason, hooks.count(), hooks.name())


def _choose_accelerator(hooks: DeviceHooks, reason: str) -> ChosenDevice | None:
    _install(hooks)
    try:
        torch.get_device_module(hooks.type)
    except RuntimeError:
        raise SetupError(
            f"PyTorch knows no device type {hooks.type!r}. "
            f"{nearest(hooks.type, ['auto', 'cpu', 'sim', 'cuda', 'xpu'])} "
            "For a vendor's device, import its package in the adapter or set `Adapter.device_hooks`."
        ) from None

    def survey() -> tuple[int, str]:
        """With no device, the text is the error, if there was one."""
        try:
            count = hooks.count()
            return count, hooks.name() if count else ""
        except Exception as error:
            return 0, _first_line(error)

    count, name = _in_child(survey) or (0, "the process that asked for it died or hung")
    failure: str | None
    if not count and "fork" in name:  # It is open here already, so asking here spoils nothing more.
        count, name = survey()
        failure = _failure_to_compute(hooks) if count else name
        is_exclusive = False
    else:
        failure = _in_child(partial(_failure_to_compute, hooks)) if count else name
        is_exclusive = bool(count) and failure == "" and not _takes_two_processes(hooks)
    if failure is None or (failure and "fork" not in failure):
        why = failure or "the process that opened it died or hung"
        raise _UnusableDevice(f"{hooks.type} is present but unusable ({why})")
    return ChosenDevice(hooks, reason, count, name, is_exclusive) if count else None


def _first_line(error: Exception) -> str:
    return f"{type(error).__name__}: {error}".partition("\n")[0]


def _failure_to_compute(hooks: DeviceHooks) -> str:
    """A driver can list a device for which the torch build has no kernels, or that is full or taken."""
    try:
        torch.ones((), device=hooks.activate(0)).exp().item()
    except Exception as error:
        return _first_line(error)
    return ""


def _takes_two_processes(hooks: DeviceHooks) -> bool:
    with _child(partial(_failure_to_compute, hooks)):
        return _in_child(partial(_failure_to_compute, hooks)) == ""


def _in_child(function: Callable[[], T]) -> T | None:
    with _child(function) as result:
        return result


@contextmanager
def _child(function: Callable[[], T]) -> Iterator[T | None]:
    """The result of `function` in a forked child that lives on in here; `None` if it raised, died or hung."""
    receiver, sender = multiprocessing.Pipe(duplex=False)

    def answer_and_stay() -> None:
        with suppress(Exception):
            sender.send(function())
            time.sleep(2 * _PATIENCE_SECONDS)

    child = multiprocessing.get_context("fork").Process(target=answer_and_stay, daemon=True)
    child.start()
    sender.close()
    try:
        result = None
        with suppress(EOFError):
            result = receiver.recv() if receiver.poll(_PATIENCE_SECONDS) else None
        yield result
    finally:
        child.kill()
        child.join()
