"""Gets this process ready to fork the ranks of a script: device, engine, imports and numerics."""

import importlib
import os
import platform
from collections.abc import Callable
from datetime import datetime, timezone
from importlib import metadata

import torch

from fsdp_conformance import sim
from fsdp_conformance.adapters.interface import Adapter
from fsdp_conformance.adapters.loading import load_adapter
from fsdp_conformance.devices.choice import Choice, choose_device
from fsdp_conformance.errors import SetupError
from fsdp_conformance.ranks.worker.preparation import prepare_process
from fsdp_conformance.results import RunInfo
from fsdp_conformance.script.rank.entry_points import HOMES
from fsdp_conformance.sim.names import DEVICE_COUNT_VARIABLE
from fsdp_conformance.spec.features import SCRIPT
from fsdp_conformance.spec.versions import NEWEST


def prepare(
    engine: str | None, device: str, world_size: int, seed: int, say: Callable[[str], None]
) -> tuple[RunInfo, tuple[str, ...]]:
    """The description of the run, and the modules that hold the engine's API if it is not PyTorch's."""
    adapter = load_adapter(engine or "torch-fsdp2", NEWEST)
    if not adapter.api_modules:
        raise SetupError(
            f"--fsdp-impl {engine}: a script can run only on an engine with PyTorch's API. "
            "Set the adapter's `api_modules` to the modules that hold it."
        )
    choice = _choose(device, adapter, world_size, say)
    hooks = choice.hooks
    # Before the stand-ins exist, so that PyTorch's own modules go on using PyTorch's classes.
    for name in (*HOMES, "torch._dynamo", "torch.distributed.checkpoint.state_dict"):
        importlib.import_module(name)
    if hooks.type == "sim":
        sim.redirect_cuda()
    prepare_process(adapter, hooks)
    libraries = adapter.versions()
    run = RunInfo(
        implementation=adapter.name if engine else "torch.distributed.fsdp",
        implementation_version=next(iter(libraries.values()), ""),
        features=[SCRIPT],
        versions={
            "python": platform.python_version(),
            "torch": str(torch.__version__),
            "fsdp-conformance": metadata.version("fsdp-conformance"),
            **libraries,
        },
        spec_version=str(NEWEST),
        device=hooks.type,
        device_requested=device,
        device_reason=choice.reason,
        device_name=choice.name,
        device_count=world_size if choice.count else 0,
        backend=hooks.backend(),
        seed=seed,
        started=datetime.now(timezone.utc).isoformat(timespec="seconds"),
        cuda_redirected=hooks.type == "sim",
    )
    is_torch = adapter.api_modules[0] == "torch.distributed.fsdp"
    return run, () if is_torch else tuple(adapter.api_modules)


def _choose(device: str, adapter: Adapter, world_size: int, say: Callable[[str], None]) -> Choice:
    os.environ[DEVICE_COUNT_VARIABLE] = str(min(world_size, sim.DEVICE_COUNT))
    choice = choose_device(device, adapter.device_hooks, say)
    if device == "auto" and choice.hooks.type not in ("cpu", "sim") and choice.count < world_size:
        reason = f"{choice.count} x {choice.name} is too few for {world_size} ranks"
        simulated = choose_device("sim", adapter.device_hooks, say)
        choice = Choice(simulated.hooks, reason, simulated.count, simulated.name)
    if choice.hooks.type in ("cpu", "sim"):
        os.environ["CUDA_VISIBLE_DEVICES"] = ""  # or a library would pick the GPU by itself
    if choice.hooks.type != "cpu" and choice.count < world_size:
        raise SetupError(
            f"--nproc-per-node {world_size}: {choice.hooks.type} has {choice.count} devices here, and each "
            "rank needs its own. Ask for fewer ranks."
        )
    return choice
