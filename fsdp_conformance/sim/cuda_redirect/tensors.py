"""Puts tensors that are made for CUDA, moved to it or loaded from it on the device."""

import functools
import inspect
from typing import Any

import torch

from fsdp_conformance.sim.cuda_redirect.translation import (
    is_told_the_truth,
    replace,
    translate,
    translate_arguments_of,
    translating,
)
from fsdp_conformance.sim.names import DEVICE_TYPE

#: They take a device, but are not operators.
_CONSTRUCTORS = ("as_tensor", "asarray", "tensor", "sparse_coo_tensor", "from_dlpack", "set_default_device")
_TENSOR_METHODS = (
    "to",
    "new",
    "new_empty",
    "new_empty_strided",
    "new_full",
    "new_ones",
    "new_tensor",
    "new_zeros",
)
_LEGACY_DTYPES = {
    "ByteTensor": torch.uint8,
    "CharTensor": torch.int8,
    "ShortTensor": torch.int16,
    "IntTensor": torch.int32,
    "LongTensor": torch.int64,
    "HalfTensor": torch.float16,
    "FloatTensor": torch.float32,
    "DoubleTensor": torch.float64,
    "BoolTensor": torch.bool,
    "BFloat16Tensor": torch.bfloat16,
}
#: Lower goes first, and PyTorch's own entry for CUDA has 20.
_SERIALIZATION_PRIORITY = 19


def redirect() -> None:
    translate_arguments_of(torch, *_operators_with_a_device().union(_CONSTRUCTORS))
    translate_arguments_of(torch.fft, "fftfreq", "rfftfreq")
    translate_arguments_of(torch.Tensor, *_TENSOR_METHODS, "pin_memory", "is_pinned")
    for owner, name in ((torch.Tensor, "_make_wrapper_subclass"), (torch.UntypedStorage, "__new__")):
        setattr(owner, name, staticmethod(translating(getattr(owner, name))))
    translate_arguments_of(torch._C._nn, "_parse_to")
    translate_arguments_of(torch.utils._device.DeviceContext, "__init__")
    is_cuda = property(lambda self: self.device.type == DEVICE_TYPE)
    # Module.cuda calls this for each tensor.
    replace(torch.Tensor, cuda=_move_to_device, is_cuda=is_cuda)
    replace(torch.UntypedStorage, cuda=_move_storage, is_cuda=is_cuda)
    torch.serialization.register_package(_SERIALIZATION_PRIORITY, _location_of, _restore)
    _redirect_legacy_types()
    _redirect_custom_operators()


def _redirect_custom_operators() -> None:
    """Only where CUDA's kernel is the definition. One that is added to a plain default is native code."""
    define = torch.library.custom_op

    @functools.wraps(define)
    def custom_op(*args: Any, device_types: Any = None, **kwargs: Any) -> Any:
        names = [device_types] if isinstance(device_types, str) else list(device_types or ())
        if "cuda" in names and not is_told_the_truth():
            device_types = [*map(translate, names)]
        return define(*args, device_types=device_types, **kwargs)

    replace(torch.library, custom_op=custom_op)


def _operators_with_a_device() -> set[str]:
    schemas = (schema for schema in torch._C._jit_get_all_schemas() if schema.name.startswith("aten::"))
    names = {schema.name[len("aten::") :] for schema in schemas if "Device? device" in str(schema)}
    return {name for name in names if not name.startswith("_") and inspect.isbuiltin(vars(torch).get(name))}


def _move_to_device(
    tensor: torch.Tensor, device: Any = None, non_blocking: bool = False, **kwargs: Any
) -> Any:
    return tensor.to(DEVICE_TYPE if device is None else device, non_blocking=non_blocking, **kwargs)


def _move_storage(storage: Any, device: Any = None, non_blocking: bool = False) -> Any:
    device = torch.device(DEVICE_TYPE if device is None else translate(device))
    return storage.to(device=device, non_blocking=non_blocking)


def _location_of(storage: Any) -> str | None:
    """A GPU's tag, so that `map_location={"cuda:0": ...}` applies, and a GPU can read the file."""
    return f"cuda:{storage.device.index}" if storage.device.type == DEVICE_TYPE else None


def _restore(storage: Any, location: str) -> Any:
    if not location.startswith("cuda"):
        return None
    return torch.serialization.default_restore_location(storage, location.replace("cuda", DEVICE_TYPE))


class _LegacyType(type):
    """`torch.cuda.FloatTensor` and its kin."""

    dtype: torch.dtype
    is_cuda, is_sparse, layout = True, False, torch.strided

    def __call__(cls, *args: Any, device: Any = None) -> torch.Tensor:
        return torch.empty(0, dtype=cls.dtype, device=DEVICE_TYPE if device is None else device).new(*args)

    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, torch.Tensor) and instance.is_cuda and instance.dtype == cls.dtype


def _redirect_legacy_types() -> None:
    types = {
        f"torch.cuda.{name}": _LegacyType(name, (), {"dtype": dtype, "__module__": "torch.cuda"})
        for name, dtype in _LEGACY_DTYPES.items()
    }
    replace(torch.cuda, **{each.__name__: each for each in types.values()})
    convert, set_default = torch.Tensor.type, torch.set_default_tensor_type

    @functools.wraps(convert)
    def tensor_type(
        tensor: torch.Tensor, dtype: Any = None, non_blocking: bool = False, **kwargs: Any
    ) -> Any:
        if dtype is None:
            name = convert(tensor)
            return name if is_told_the_truth() else name.replace(f".{DEVICE_TYPE}.", ".cuda.")
        if isinstance(legacy := types.get(dtype, dtype), _LegacyType):
            device = tensor.device if tensor.is_cuda else DEVICE_TYPE
            return tensor.to(device, legacy.dtype, non_blocking, **kwargs)
        return convert(tensor, dtype, non_blocking, **kwargs)

    has_set_device = False

    @functools.wraps(set_default)
    def set_default_tensor_type(kind: Any, /) -> None:
        nonlocal has_set_device
        is_for_cuda = isinstance(legacy := types.get(kind, kind), _LegacyType)
        if is_for_cuda:
            torch.set_default_dtype(legacy.dtype)
        else:
            set_default(kind)
        if is_for_cuda or has_set_device:
            torch.set_default_device(DEVICE_TYPE if is_for_cuda else None)
        has_set_device = is_for_cuda

    replace(torch.Tensor, type=tensor_type)
    replace(torch, set_default_tensor_type=set_default_tensor_type)
