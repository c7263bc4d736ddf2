"""Chooses the run's device without opening it in this process, which must stay fit to fork."""

import multiprocessing
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

import torch

from fsdp_conformance import sim
from fsdp_conformance.devices.builtin import hooks_for
from fsdp_conformance.devices.hooks import DeviceHooks
from fsdp_conformance.errors import SetupError, nearest
from fsdp_conformance.importing import as_setup_error

T = TypeVar("T")


@dataclass(frozen=True)
class Choice:
    hooks: DeviceHooks
    reason: str
    count: int
    name: str


def choose_device(requested: str, own: DeviceHooks | None, progress: Callable[[str], None]) -> Choice:
    """`auto` takes a real accelerator, else `sim`, else `cpu`. Any other request is met or is an error."""
    if requested == "cpu":
        return Choice(hooks_for("cpu", own), "as requested", 0, "cpu")
    if requested == "sim":
        return _choose_sim(own, "as requested", progress)
    if requested != "auto":
        choice = _choose_accelerator(hooks_for(requested, own), "as requested")
        if choice is None:
            raise SetupError(
                f"--fsdp-device {requested}: torch {torch.__version__} finds no such device on this machine. "
                "Check the driver and the torch build, or use --fsdp-device sim."
            )
        return choice
    candidate = _real_accelerator(own)
    if candidate is not None and (choice := _choose_accelerator(candidate, "a real accelerator was found")):
        return choice
    try:
        return _choose_sim(own, "no real accelerator was found", progress)
    except SetupError as error:
        return Choice(hooks_for("cpu", own), f"no real accelerator was found, and {error}", 0, "cpu")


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


def _choose_sim(own: DeviceHooks | None, reason: str, progress: Callable[[str], None]) -> Choice:
    if (obstacle := sim.unavailable_reason()) is not None:
        raise SetupError(f"sim is not available: {obstacle}")
    try:
        sim.build(progress)
    except sim.SimBuildError as error:
        raise SetupError(f"sim did not build: {error}") from error
    hooks = hooks_for("sim", own)
    _install(hooks)
    return Choice(hooks, reason, hooks.count(), hooks.name())


def _choose_accelerator(hooks: DeviceHooks, reason: str) -> Choice | None:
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
        count = hooks.count()
        return count, hooks.name() if count else ""

    # If the child cannot, the device is open here already, and asking here spoils nothing more.
    count, name = _in_child(survey) or survey()
    return Choice(hooks, reason, count, name) if count else None


def _in_child(function: Callable[[], T]) -> T | None:
    """The result of `function` in a forked child, or `None` if it raised, died or hung there."""
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)
    child = context.Process(target=lambda: sender.send(function()), daemon=True)
    child.start()
    sender.close()
    try:
        return receiver.recv() if receiver.poll(30) else None
    except EOFError:
        return None
    finally:
        child.kill()
        child.join()
