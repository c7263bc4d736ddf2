"""Changes classes that PyTorch defines in C.

A subclass or a look-alike would not do. Native code returns instances of the original, and TorchScript,
`torch.library` and pickle know it by identity.
"""

import ctypes
from typing import Any

from fsdp_conformance.sim.cuda_redirect.translation import never_traced, translating
from fsdp_conformance.spec.errors import SetupError

_IMMUTABLE = 1 << 8  # Py_TPFLAGS_IMMUTABLETYPE
_NEW_SLOT = 65  # Py_tp_new, in the stable ABI
#: `tp_flags` follows the object's header and 19 fields of a word each.
_FLAGS_OFFSET = object.__basicsize__ + 19 * ctypes.sizeof(ctypes.c_void_p)


def set_attributes(native: type, **attributes: Any) -> None:
    flags = ctypes.c_ulong.from_address(id(native) + _FLAGS_OFFSET)
    if flags.value != native.__flags__:
        raise SetupError(
            "CUDA cannot be redirected in this Python, whose types are not laid out as CPython's."
        )
    was_immutable = flags.value & _IMMUTABLE
    flags.value &= ~_IMMUTABLE
    try:
        for name, attribute in attributes.items():
            type.__setattr__(native, name, attribute)
    finally:
        flags.value |= was_immutable


def translate_constructor_of(native: type) -> None:
    """The old `__new__` would call the new one through the type's slot, so the C function is kept instead."""
    get_slot = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_int)(
        ("PyType_GetSlot", ctypes.pythonapi)
    )
    signature = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.py_object, ctypes.py_object, ctypes.py_object)
    construct = signature(get_slot(native, _NEW_SLOT))

    @never_traced
    def __new__(cls: type, /, *args: Any, **kwargs: Any) -> Any:
        # Left to itself, ctypes would look for `_as_parameter_` on each argument.
        return construct(ctypes.py_object(cls), args, kwargs)

    set_attributes(native, __new__=staticmethod(never_traced(translating(__new__))))
