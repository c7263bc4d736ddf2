"""Gets a process ready to be, or to fork, a rank: adapter, device, imports and numerics."""

import importlib
import os
import platform
from collections.abc import Callable, Iterable
from contextlib import suppress
from importlib import metadata

import torch
import torch.distributed as dist

from fsdp_conformance import sim
from fsdp_conformance.adapters.interface import Adapter
from fsdp_conformance.adapters.loading import load_adapter
from fsdp_conformance.devices.choice import ChosenDevice, choose_device, share_of, works_after_fork
from fsdp_conformance.devices.hooks import DeviceHooks
from fsdp_conformance.imports.footprint import mark_imports, take_footprint
from fsdp_conformance.imports.locations import SUITES
from fsdp_conformance.imports.user_code import as_setup_error
from fsdp_conformance.observe.collectives import install_trace
from fsdp_conformance.oracle.workload import load_model_factory
from fsdp_conformance.ranks.messages import Machine, Preload, Progress, StepDone
from fsdp_conformance.ranks.worker.case_import import compile_case_file, import_case_class
from fsdp_conformance.ranks.worker.changed_code import change_code
from fsdp_conformance.spec.errors import SetupError, nearest
from fsdp_conformance.trial.settings import Settings

#: Imported lazily by a first training step, which would cost every new rank seconds.
_WARM_MODULES = (
    "torch._dynamo",
    "torch.distributed.tensor",
    "torch.distributed.checkpoint",
    "torch.utils.checkpoint",
    "fsdp_conformance.authoring.bases",
    "fsdp_conformance.models",
    "fsdp_conformance.ranks.worker.main",
)
#: The same, but not in every version of torch.
_WARM_PRIVATE_MODULES = ("torch.profiler._cupti_monitor", "torch.utils._sympy.reference")


class Preparation:
    """A fork server's adapter and device, and all that it has imported for its workers."""

    def __init__(self, settings: Settings, say: Callable[[Progress | StepDone], None]) -> None:
        say(StepDone())
        mark_imports()
        _hide_unused_gpus(settings.device)
        self._adapter = load_adapter(settings.adapter)
        choice = choose_device(settings.device, self._adapter.device_hooks, lambda line: say(Progress(line)))
        self._hooks = choice.hooks
        _hide_unused_gpus(choice.hooks.type)
        say(StepDone())
        prepare_process(self._adapter, choice.hooks)
        for name in _WARM_MODULES:
            say(StepDone())
            importlib.import_module(name)
        _try_imports(_WARM_PRIVATE_MODULES)
        change_code(dict(settings.changed_files))
        if settings.model is not None:
            load_model_factory(settings.model)
        self.machine = _describe(settings, self._adapter, choice)
        self._can_fork: bool | None = None

    @property
    def can_fork(self) -> bool:
        if self._can_fork is None:
            index = self.machine.devices[0] if self.machine.devices else 0
            self._can_fork = not self._adapter.spawn and works_after_fork(self._hooks, index)
        return self._can_fork

    def preload(self, order: Preload) -> None:
        """What fails here fails again in a worker, which reports it for the case."""
        for file in order.files_to_compile:
            with suppress(Exception):
                compile_case_file(file)
        for address in order.suites:
            with suppress(Exception):
                import_case_class(address, order.import_path)
        _try_imports(order.modules)
        if self._can_fork and (order.suites or order.modules):
            self._can_fork = None


def import_lazy_modules() -> None:
    """For a process that forks ranks without a fork server."""
    _try_imports((*_WARM_MODULES, *_WARM_PRIVATE_MODULES))


def _hide_unused_gpus(device_type: str) -> None:
    if device_type in ("cpu", "sim"):
        os.environ["CUDA_VISIBLE_DEVICES"] = ""  # or a library would pick the GPU by itself


def _try_imports(names: Iterable[str]) -> None:
    for name in names:
        with suppress(Exception):
            importlib.import_module(name)


def _describe(settings: Settings, adapter: Adapter, choice: ChosenDevice) -> Machine:
    hooks, libraries = choice.hooks, _library_versions(adapter)
    versions = {
        "python": platform.python_version(),
        "torch": str(torch.__version__),
        "fsdp-conformance": metadata.version("fsdp-conformance"),
    }
    backend = _checked_backend(settings.backend, "--fsdp-backend") or hooks.backend()
    shared = _checked_backend(settings.shared_backend, "--fsdp-shared-backend") or hooks.shared_backend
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
        # Every process has simulated devices of its own.
        devices=share_of(choice.count, settings.device_share if hooks.type != "sim" else (0, 1)),
        backend=backend,
        shared_backend=None if choice.is_exclusive else shared,
        is_exclusive=choice.is_exclusive,
        has_race_checker=hooks.record_races() is not None,
        cuda_redirected=adapter.redirect_cuda and hooks.type == "sim",
        suites=str(SUITES),
        footprint=take_footprint(),
        limits=tuple(sorted(map(str, adapter.limits))),
    )


def prepare_process(adapter: Adapter, hooks: DeviceHooks) -> None:
    """What a forked rank inherits, and a spawned one does for itself."""
    hooks.install()
    if adapter.redirect_cuda and hooks.type == "sim":
        sim.redirect_cuda()
    with as_setup_error(f"{type(adapter).__name__}.preload"):
        adapter.preload()
    install_trace()
    torch.set_num_threads(1)
    hooks.make_deterministic()
    torch.backends.cuda.matmul.allow_tf32 = False
    torch.backends.cudnn.set_flags(_allow_tf32=False)  # PyTorch's test modules forbid assigning it


def _library_versions(adapter: Adapter) -> dict[str, str]:
    try:
        return adapter.versions()
    except metadata.PackageNotFoundError as error:
        raise SetupError(
            f"{type(adapter).__name__}.libraries names {error.name!r}, which is not installed. "
            "Use the name that `pip list` shows, or override `versions`."
        ) from None


def _checked_backend(backend: str | None, option: str) -> str | None:
    known = [name for name in dist.Backend.backend_list if name != "undefined"]
    for part in backend.split(",") if backend else ():
        name = part.rpartition(":")[2]
        if name not in known:
            raise SetupError(f"{option}: PyTorch knows no backend {name!r}. {nearest(name, known)}")
        if not dist.is_backend_available(name):
            raise SetupError(f"{option}: this build of torch has no {name}. Leave the option out.")
    return backend
