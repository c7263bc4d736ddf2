"""The ways in which programs pair the options of PyTorch's state-dict helpers, and of FSDP1's own."""

from typing import Any

from torch.distributed.checkpoint.state_dict import StateDictOptions

#: name -> the options for saving, and those for loading
_WAYS: dict[str, tuple[dict[str, Any], dict[str, Any]]] = {
    "sharded": ({}, {}),
    "offloaded": ({"cpu_offload": True}, {"cpu_offload": True}),
    "flat": ({"flatten_optimizer_state_dict": True}, {"flatten_optimizer_state_dict": True}),
    "full": ({"full_state_dict": True}, {"full_state_dict": True}),
    "broadcast": (
        {"full_state_dict": True, "cpu_offload": True},
        {"full_state_dict": True, "broadcast_from_rank0": True},
    ),
}


def helper_options(way: str, **loading: Any) -> tuple[StateDictOptions, StateDictOptions]:
    """The options for `get_state_dict`, and those with which `set_state_dict` takes its result.

    Args:
        way: "sharded", "offloaded", "flat", "full" or "broadcast".
        loading: More options for the load.
    """
    return StateDictOptions(**_WAYS[way][0]), StateDictOptions(**_WAYS[way][1] | loading)


def state_type(api: Any, kind: str, **options: bool) -> tuple[Any, ...]:
    """What FSDP1's `set_state_dict_type` takes after the module.

    Args:
        api: A case's `self.api`.
        kind: "Full", "Sharded" or "Local".
        options: For the model's configuration and the optimizer's alike.
    """
    configs = (getattr(api, f"{kind}{part}StateDictConfig")(**options) for part in ("", "Optim"))
    return api.StateDictType[f"{kind.upper()}_STATE_DICT"], *configs
