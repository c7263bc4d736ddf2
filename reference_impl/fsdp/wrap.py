"""The wrapping policies."""

from collections.abc import Callable
from typing import Any

from torch import nn

from ..wrapping import (
    ModuleWrapPolicy,
    always_wrap_policy,
    enable_wrap,
    lambda_auto_wrap_policy,
    size_based_auto_wrap_policy,
    transformer_auto_wrap_policy,
    wrap,
)

__all__ = [
    "CustomPolicy",
    "ModuleWrapPolicy",
    "always_wrap_policy",
    "enable_wrap",
    "lambda_auto_wrap_policy",
    "size_based_auto_wrap_policy",
    "transformer_auto_wrap_policy",
    "wrap",
]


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
