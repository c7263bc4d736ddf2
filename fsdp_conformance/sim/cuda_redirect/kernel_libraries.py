"""flash-attn and Liger are CUDA and Triton kernels, which cannot run on the device.

Their modules are replaced as they are imported. What has no stand-in says which setting to change.
"""

import functools
import os
import sys
import warnings
from collections.abc import Callable, Sequence
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

from fsdp_conformance.imports.patching import intercept, when_imported
from fsdp_conformance.sim.cuda_redirect import flash_attention
from fsdp_conformance.sim.cuda_redirect.refusals import refusing

_USE_SDPA = 'Select PyTorch\'s attention, for example with attn_implementation="sdpa".'
_REMEDIES = {
    "flash_attn": f"Only its attention and padding functions have stand-ins. {_USE_SDPA}",
    "flash_attn_interface": f"FlashAttention 3 has no stand-in. {_USE_SDPA}",
    "flash_attn_3": f"FlashAttention 3 has no stand-in. {_USE_SDPA}",
    "liger_kernel": "Turn Liger off, for example with use_liger_kernel=False, or leave out the call of "
    "apply_liger_kernel_to_*. The model's own layers compute the same.",
}


def redirect() -> None:
    # transformers would ask the model hub for compiled kernels.
    os.environ.setdefault("USE_HUB_KERNELS", "NO")
    sys.meta_path.insert(0, _StandIns())
    when_imported("transformers.modeling_utils", _use_own_attention)
    when_imported("transformers.training_args", _use_own_layers)


def _why_not(name: str) -> str:
    return f"{name} is not available on sim, which runs no CUDA kernels. {_REMEDIES[name.partition('.')[0]]}"


class _StandIns(MetaPathFinder, Loader):
    def find_spec(self, name: str, path: Sequence[str] | None, target: Any = None) -> ModuleSpec | None:
        package = name.partition(".")[0]
        if package not in _REMEDIES:
            return None
        is_installed = PathFinder.find_spec(package) is not None
        # A library that only asks whether the package is there goes on to read its metadata.
        if not is_installed and _is_only_asking():
            return None
        if not is_installed and name not in flash_attention.MODULES:
            raise ModuleNotFoundError(_why_not(name), name=name)
        return ModuleSpec(name, self, loader_state=is_installed, is_package=True)

    def exec_module(self, module: ModuleType) -> None:
        names = vars(module)
        names.update({each.__name__: each for each in flash_attention.MODULES.get(module.__name__, ())})
        if module.__name__ == "flash_attn":
            names.update(__version__=flash_attention.VERSION)
        if names["__spec__"].loader_state:
            # Libraries import from an installed package whatever their settings, so only a use may fail.
            names.update(__getattr__=functools.partial(_unusable, module.__name__))


def _is_only_asking() -> bool:
    frame: Any = sys._getframe(1)
    while frame is not None and frame.f_code.co_name in ("find_spec", "_find_spec"):
        if frame.f_globals.get("__name__") == "importlib.util":
            return True
        frame = frame.f_back
    return False


class _Unusable(type):
    """A class, so that it can be a base or an annotation. Attributes such as `apply` are unusable too."""

    def __getattr__(cls, name: str) -> Any:
        return _unusable(f"{cls.__module__}.{cls.__name__}", name)


def _unusable(owner: str, name: str) -> type:
    if name.startswith("__"):
        raise AttributeError(name)
    return _Unusable(name, (), {"__module__": owner, "__new__": refusing(_why_not(f"{owner}.{name}"))})


def _use_own_attention(modeling_utils: Any) -> None:
    """transformers would look for the package's metadata, and then for a kernel on the model hub."""
    choose = getattr(modeling_utils.PreTrainedModel, "_check_and_adjust_attn_implementation", None)
    if choose is None:
        return

    @functools.wraps(choose)
    def choose_attention(model: Any, attn_implementation: str | None, *args: Any, **kwargs: Any) -> Any:
        if "flash" in (attn_implementation or ""):
            warnings.warn(f"On sim, PyTorch's attention stands in for {attn_implementation}.", stacklevel=1)
            attn_implementation = None
        return choose(model, attn_implementation, *args, **kwargs)

    modeling_utils.PreTrainedModel._check_and_adjust_attn_implementation = choose_attention


def _use_own_layers(training_args: Any) -> None:
    def finish_without_liger(finish: Callable[[], None], arguments: Any) -> None:
        if getattr(arguments, "use_liger_kernel", False):
            warnings.warn("On sim, the model's own layers stand in for Liger's kernels.", stacklevel=1)
            arguments.use_liger_kernel = False
        finish()

    intercept(training_args.TrainingArguments, "__post_init__", finish_without_liger)
