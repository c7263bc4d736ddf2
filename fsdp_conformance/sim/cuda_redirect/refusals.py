"""The names of CUDA's API that cannot work on the device, each with its reason."""

import functools
import importlib
import importlib.util
from collections.abc import Callable
from typing import Any, NoReturn

from fsdp_conformance.sim.cuda_redirect.translation import replace_in_cuda

_GRAPHS = "kernels run as they are launched, so there is nothing to capture. Turn CUDA graphs off"
_SENSORS = "there is no hardware to measure. Turn the monitoring of GPUs off"
_POINTERS = "it takes or gives a handle of the CUDA driver, and there is none"
_ALLOCATOR = "the device's allocator has no pools and cannot be replaced. Use the default allocator"
_PINNED = "the device keeps no statistics of pinned memory"
_ONE_PROCESS = "it drives several GPUs from one process. Use torch.distributed"
_COMPILED = "it tunes or compiles CUDA kernels, and the device runs none. Turn it off"
_FILES = "there is no GPUDirect Storage. Use torch.save or torch.distributed.checkpoint"
_LEGACY = "typed storages and sparse tensors do not exist on the device. Use dense tensors"
_LIBRARIES = "it configures cuBLAS, cuFFT or ROCm, which the device does not use"

_STORAGES = "Byte Char Short Int Long Half Float Double Bool BFloat16 ComplexFloat ComplexDouble"
_SPARSE = "Byte Char Short Int Long Half Float Double BFloat16"
_TUNABLE = (
    "enable is_enabled tuning_enable tuning_is_enabled record_untuned_enable record_untuned_is_enabled "
    "set_max_tuning_duration get_max_tuning_duration set_max_tuning_iterations get_max_tuning_iterations "
    "set_filename get_filename get_results get_validators read_file set_rotating_buffer_size "
    "get_rotating_buffer_size set_numerical_check_tolerances tune_gemm_in_file mgpu_tune_gemm_in_file "
    "get_cublaslt_requested_algo_count set_cublaslt_requested_algo_count "
    "wildcard_fallback_enable wildcard_fallback_is_enabled dynamic_dims_mask"
)

#: The module, its names, and why.
_TABLE = (
    ("cuda.graphs", "CUDAGraph graph graph_pool_handle make_graphed_callables", _GRAPHS),
    ("accelerator.graphs", "Graph", _GRAPHS),
    ("cuda", "utilization memory_usage temperature power_draw clock_rate", _SENSORS),
    ("cuda", "current_blas_handle current_solver_handle get_stream_from_external CudaError", _POINTERS),
    ("cuda.streams", "ExternalStream", _POINTERS),
    ("cuda.green_contexts", "GreenContext SMPartition", _POINTERS),
    ("cuda.memory", "caching_allocator_alloc caching_allocator_delete", _POINTERS),
    ("cuda.memory", "CUDAPluggableAllocator change_current_allocator MemPool use_mem_pool", _ALLOCATOR),
    ("cuda.memory", "HostMemPool LocalizedAllocator", _ALLOCATOR),
    ("cuda.memory", "host_memory_stats host_memory_stats_as_nested_dict", _PINNED),
    ("cuda.memory", "reset_accumulated_host_memory_stats reset_peak_host_memory_stats", _PINNED),
    ("cuda.nccl", "unique_id init_rank all_reduce reduce broadcast all_gather reduce_scatter", _ONE_PROCESS),
    (
        "cuda.comm",
        "broadcast broadcast_coalesced gather reduce_add reduce_add_coalesced scatter",
        _ONE_PROCESS,
    ),
    ("cuda.tunable", _TUNABLE, _COMPILED),
    ("cuda.jiterator", "_create_jit_fn _create_multi_output_jit_fn", _COMPILED),
    ("cuda.gds", "GdsFile gds_register_buffer gds_deregister_buffer", _FILES),
    ("cuda", " ".join(f"{name}Storage" for name in _STORAGES.split()), _LEGACY),
    ("cuda.sparse", " ".join(f"{name}Tensor" for name in _SPARSE.split()), _LEGACY),
    ("backends.cuda", "cublas_workspace_size cublaslt_workspace_size blas_workspace_size", _LIBRARIES),
    ("distributed", "shrink_group", "a group cannot lose ranks. Make a new one with new_group"),
)
#: By full name. Some releases of PyTorch lack some of them.
REASONS = {f"torch.{module}.{name}": reason for module, names, reason in _TABLE for name in names.split()}


def redirect() -> None:
    gds = importlib.import_module("torch.cuda.gds")
    if is_available := vars(gds).get("is_available"):
        vars(gds).update(is_available=functools.wraps(is_available)(lambda: False))
    for full_name, reason in REASONS.items():
        module_name, _, name = full_name.rpartition(".")
        if importlib.util.find_spec(module_name) is None:
            continue
        module = importlib.import_module(module_name)
        refuse = refusing(f"{full_name} is not available on sim: {reason}.")
        original = vars(module).get(name)
        if isinstance(original, type) and "__module__" in vars(original) and "Tensor" not in name:
            # It stays a class, for annotations, subclasses and `isinstance`.
            original.__new__ = staticmethod(refuse)  # type: ignore[assignment,method-assign]
        elif original is not None:
            replace_in_cuda(module, **{name: functools.wraps(original, updated=())(refuse)})


def refusing(message: str) -> Callable[..., NoReturn]:
    def refuse(*args: Any, **kwargs: Any) -> NoReturn:
        raise NotImplementedError(message)

    return refuse
