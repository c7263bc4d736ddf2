"""Choose the modules that FSDP1 makes units of: by policy, or by hand."""

from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from torch import Tensor, nn

# Called with `module`, `recurse` and `nonwrapped_numel`. With `recurse=True` it says whether to look at
# the module at all; with `recurse=False`, after the module's children, whether to wrap it.
Policy = Callable[..., bool]

_wrap_settings: ContextVar[dict[str, Any] | None] = ContextVar("wrap_settings", default=None)


def always_wrap_policy(*args: Any, **kwargs: Any) -> bool:
    return True


def size_based_auto_wrap_policy(
    module: nn.Module,
    recurse: bool,
    nonwrapped_numel: int,
    min_num_params: int = 100_000_000,
    force_leaf_modules: Iterable[type[nn.Module]] | None = None,
    exclude_wrap_modules: Iterable[type[nn.Module]] | None = None,
) -> bool:
    """Wrap a module that has at least `min_num_params` elements outside the units within it."""
    # Attention reads its output projection's weight without calling it, and containers are never called.
    leaves = (nn.MultiheadAttention,) if force_leaf_modules is None else tuple(force_leaf_modules)
    excluded = (nn.ModuleList, nn.ModuleDict) if exclude_wrap_modules is None else tuple(exclude_wrap_modules)
    return nonwrapped_numel >= min_num_params and not isinstance(module, leaves if recurse else excluded)


def lambda_auto_wrap_policy(
    module: nn.Module, recurse: bool, nonwrapped_numel: int, lambda_fn: Callable[[nn.Module], bool]
) -> bool:
    return recurse or lambda_fn(module)


def transformer_auto_wrap_policy(
    module: nn.Module, recurse: bool, nonwrapped_numel: int, transformer_layer_cls: Iterable[type[nn.Module]]
) -> bool:
    return recurse or isinstance(module, tuple(transformer_layer_cls))


class ModuleWrapPolicy:
    """Wrap every instance of the given classes."""

    def __init__(self, module_classes: Iterable[type[nn.Module]]) -> None:
        self._classes = tuple(module_classes)

    def __call__(self, module: nn.Module, recurse: bool, nonwrapped_numel: int = 0) -> bool:
        return transformer_auto_wrap_policy(module, recurse, nonwrapped_numel, self._classes)


class CustomPolicy:
    """`lambda_fn` returns whether to wrap a module, or the arguments in which its wrapper is to differ."""

    def __init__(self, lambda_fn: Callable[[nn.Module], bool | dict[str, Any]]) -> None:
        self._choose = lambda_fn

    def __call__(self, module: nn.Module, recurse: bool, nonwrapped_numel: int = 0) -> bool:
        return recurse or bool(self._choice(module))

    def overrides(self, module: nn.Module) -> dict[str, Any]:
        choice = self._choice(module)
        return choice if isinstance(choice, dict) else {}

    def _choice(self, module: nn.Module) -> bool | dict[str, Any]:
        choice = self._choose(module)
        if not isinstance(choice, (bool, dict)):
            raise ValueError(
                f"The lambda_fn passed to CustomPolicy should return a bool or a dict, not {choice}"
            )
        return choice


def wrap_children(
    root: nn.Module,
    policy: Policy,
    wrapper: Callable[[nn.Module], nn.Module],
    ignored_modules: Collection[nn.Module],
    ignored_params: Collection[Tensor],
) -> None:
    """Replace the modules below `root` that `policy` picks by their wrappers, innermost first."""
    # Counted first, because wrapping shrinks parameters.
    numels = {
        module: sum(param.numel() for param in module.parameters() if param not in ignored_params)
        for module in root.modules()
    }
    results: dict[nn.Module, tuple[nn.Module, int]] = {}  # A module with two parents is visited once.

    def visit(module: nn.Module) -> tuple[nn.Module, int]:
        """What takes the module's place, and how many of its elements are now inside wrappers."""
        numel = numels[module]
        if module in ignored_modules or not policy(module=module, recurse=True, nonwrapped_numel=numel):
            return module, 0
        for child in module.children():
            if child not in results:
                results[child] = visit(child)
        wrapped_numel = sum(results[child][1] for child in module.children())
        for name, old in module._modules.items():
            module._modules[name] = None if old is None else results[old][0]
        if module is not root and policy(
            module=module, recurse=False, nonwrapped_numel=numel - wrapped_numel
        ):
            return wrapper(module), numel
        return module, wrapped_numel

    visit(root)


@contextmanager
def enable_wrap(*, wrapper_cls: Callable[..., nn.Module], **settings: Any) -> Iterator[None]:
    """Within this context, `wrap(module)` is `wrapper_cls(module, **settings)`."""
    if _wrap_settings.get() is not None:
        raise NotImplementedError("You are already within an autowrap context, and they cannot be nested.")
    token = _wrap_settings.set({"wrapper_cls": wrapper_cls, **settings})
    try:
        yield
    finally:
        _wrap_settings.reset(token)


def wrap(module: nn.Module, **overrides: Any) -> nn.Module:
    """Wrap `module` inside `enable_wrap`; outside it, return `module` as it is."""
    settings = _wrap_settings.get()
    if settings is None:
        return module
    settings = {**settings, **overrides}
    return settings.pop("wrapper_cls")(module, **settings)
