"""Gets a process ready to be, or to fork, a rank: adapter, device, imports and numerics."""

import importlib
import os
import platform
from collections.abc import Callable
from importlib import metadata

import torch
import torch.distributed as dist

from fsdp_conformance import sim
from fsdp_conformance.adapters.interface import Adapter
from fsdp_conformance.adapters.loading import load_adapter
from fsdp_conformance.devices.choice import choose_device, works_after_fork
from fsdp_conformance.devices.hooks import DeviceHooks
from fsdp_conformance.errors import SetupError, nearest
from fsdp_conformance.importing import describe_failure
from fsdp_conformance.observe.collectives import install_trace
from fsdp_conformance.oracle.workload import load_model_factory
from fsdp_conformance.ranks.messages import Machine, Progress
from fsdp_conformance.settings import Settings

#: Imported lazily by a first training step, which would cost every new rank seconds.
_WARM_MODULES = (
    "torch._dynamo",
    "torch.distributed.tensor",
    "torch.distributed.checkpoint",
    "torch.utils.checkpoint",
    "fsdp_conformance.case",
    "fsdp_conformance.models",
    "fsdp_conformance.ranks.worker",
)


def prepare_node(settings: Settings, say: Callable[[Progress], None]) -> Machine:
    adapter = load_adapter(settings.adapter)
    choice = choose_device(settings.device, adapter.device_hooks, lambda line: say(Progress(line)))
    hooks = choice.hooks
    if hooks.type in ("cpu", "sim"):
        os.environ["CUDA_VISIBLE_DEVICES"] = ""  # or a library would pick the GPU by itself
    prepare_process(adapter, hooks)
    for name in _WARM_MODULES:
        importlib.import_module(name)
    if settings.model is not None:
        load_model_factory(settings.model)
    libraries = _library_versions(adapter)
    versions = {
        "python": platform.python_version(),
        "torch": str(torch.__version__),
        "fsdp-conformance": metadata.version("fsdp-conformance"),
    }
    return Machine(
        adapter_name=adapter.name,
        features=frozenset(map(str, adapter.features)),
        world_sizes=None if adapter.world_sizes is None else frozenset(adapter.world_sizes),
        log_switch=dict(adapter.log_switch),
        libraries=libraries,
        versions=versions | libraries,
        device=hooks.type,
        device_reason=choice.reason,
        device_name=choice.name,
        devices=_share_of(choice.count, settings.device_share if hooks.type != "sim" else (0, 1)),
        backend=_checked_backend(settings.backend) if settings.backend else hooks.backend(),
        shared_backend=hooks.shared_backend,
        cuda_redirected=adapter.redirect_cuda and hooks.type == "sim",
        can_fork=not adapter.spawn and works_after_fork(hooks),
    )


def prepare_process(adapter: Adapter, hooks: DeviceHooks) -> None:
    """What a forked rank inherits, and a spawned one does for itself."""
    hooks.install()
    if adapter.redirect_cuda and hooks.type == "sim":
        sim.redirect_cuda()
    try:
        adapter.preload()
    except SetupError:
        raise
    except Exception as error:
        raise SetupError(f"{type(adapter).__name__}.preload failed: {describe_failure(error)}") from error
    install_trace()
    torch.set_num_threads(1)
    torch.use_deterministic_algorithms(True, warn_only=True)
    torch.backends.cuda.matmul.allow_tf32 = False
    torch.backends.cudnn.allow_tf32 = False


def _library_versions(adapter: Adapter) -> dict[str, str]:
    try:
        return adapter.versions()
    except metadata.PackageNotFoundError as error:
        raise SetupError(
            f"{type(adapter).__name__}.libraries names {error.name!r}, which is not installed. "
            "Use the name that `pip list` shows, or override `versions`."
        ) from None


def _share_of(count: int, share: tuple[int, int]) -> tuple[int, ...]:
    index, parts = share
    if count < parts:
        return (index % count,) if count else ()
    each = count // parts
    return tuple(range(index * each, (index + 1) * each))


def _checked_backend(backend: str) -> str:
    known = [name for name in dist.Backend.backend_list if name != "undefined"]
    for part in backend.split(","):
        name = part.rpartition(":")[2]
        if name not in known:
            raise SetupError(f"--fsdp-backend: PyTorch knows no backend {name!r}. {nearest(name, known)}")
        if not dist.is_backend_available(name):
            raise SetupError(f"--fsdp-backend: this build of torch has no {name}. Leave the option out.")
    return backend
