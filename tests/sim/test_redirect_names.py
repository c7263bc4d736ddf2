"""Every name of CUDA's API, found by introspection, either is shown to work or is refused with a reason."""

import importlib
import inspect
import pickle
import pkgutil
import re
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from sim_process import on_cuda
from torch import accelerator, cuda
from torch.backends import cudnn

LIVE, PEAK = 4096, 12288
#: Names that do not depend on the device, and why.
UNTOUCHED = {
    "an error or a code": "AcceleratorError OutOfMemoryError DeferredCudaCallError cudaStatus OptState",
    "it only stores a setting, which a build without CUDA does too": (
        "preferred_linalg_library preferred_blas_library preferred_rocm_fa_library sdp_kernel cuBLASModule "
        "flash_sdp_enabled enable_flash_sdp mem_efficient_sdp_enabled enable_mem_efficient_sdp "
        "math_sdp_enabled enable_math_sdp cudnn_sdp_enabled enable_cudnn_sdp flags set_flags CudnnModule "
        "allow_fp16_bf16_reduction_math_sdp fp16_bf16_reduction_math_sdp_allowed"
    ),
    "it makes or keeps a hook for graphs, which never runs": (
        "export_dot export_graph_data register_graph_capture_start_hook register_graph_capture_end_hook "
        "register_graph_instantiate_hook register_graph_destroy_hook register_graph_replay_start_hook "
        "register_graph_replay_end_hook"
    ),
    "it labels the kernels of a graph that is being captured, and none ever is": (
        "mark_kernels get_kernel_annotations clear_kernel_annotations get_kernel_py_stacks "
        "dump_kernel_py_stacks"
    ),
    "it is about ROCm, and says no on CUDA too": "is_ck_sdpa_available",
    "plumbing of PyTorch's": (
        "classproperty Tensor Storage ContextProp PropModule SDPBackend cuFFTPlanCacheAttrContextProp "
        "cuFFTPlanCache cuFFTPlanCacheManager BackendBase"
    ),
    "it is about another backend": "is_gloo_available is_mpi_available is_ucc_available is_xccl_available",
    "it parses names": "Backend BackendConfig DistBackendError",
}


def public_names():
    """Each function and class by its full name, so that every module's copy is listed."""
    modules = [torch.backends.cuda, cudnn.m]
    for package in (cuda, accelerator):
        found = pkgutil.walk_packages(package.__path__, f"{package.__name__}.")
        modules += [package, *(importlib.import_module(each.name) for each in found if "._" not in each.name)]
    members = {f"{each.__name__}.{name}": member for each in modules for name, member in vars(each).items()}
    for name in filter(
        re.compile("backend|nccl|(split|shrink|new)_(sub)?group|_available", re.I).search, dir(dist)
    ):
        members[f"torch.distributed.{name}"] = getattr(dist, name)
    return {
        name: member
        for name, member in members.items()
        if "._" not in name
        and callable(member)
        and str(getattr(member, "__module__", "torch")).startswith(("torch", "fsdp_conformance"))
    }


def refused(name, member):
    from fsdp_conformance.sim.cuda_redirect.refusals import REASONS

    members = public_names() if name not in REASONS else {}
    homes = [name] if name in REASONS else [home for home in REASONS if members.get(home) is member]
    return REASONS[homes[0]] if homes else None


def entered(context, observe):
    with context:
        return observe()


def after(action, observe):
    action()
    return observe()


def memory_proofs():
    def peak_after(reset):
        torch.empty(PEAK - LIVE, dtype=torch.uint8, device="cuda")
        return after(reset, cuda.max_memory_allocated) == LIVE

    def peak(read):
        torch.empty(PEAK - LIVE, dtype=torch.uint8, device="cuda")
        return read("cuda:0") == PEAK

    return {
        "memory_allocated memory_reserved memory_cached device_memory_used": lambda f: f("cuda") == LIVE,
        "max_memory_allocated max_memory_reserved max_memory_cached": peak,
        "reset_peak_memory_stats reset_max_memory_allocated reset_max_memory_cached": peak_after,
        "memory_stats": lambda f: f("cuda")["active_bytes.all.current"] == LIVE,
        "memory_stats_as_nested_dict": lambda f: f()["allocated_bytes"]["all"]["current"] == LIVE,
        "reset_accumulated_memory_stats": lambda f: (
            after(f, cuda.memory_stats)["allocation.all.allocated"] == 0
        ),
        "mem_get_info get_memory_info": lambda f: f("cuda")[1] - f()[0] == LIVE,
        "memory_summary": lambda f: str(LIVE) in f(),
        "memory_snapshot": lambda f: f()[0]["allocated_size"] == LIVE,
        "list_gpu_processes": lambda f: "0.004 MB" in f(),
        "empty_cache empty_host_cache ipc_collect caching_allocator_enable": lambda f: (
            after(f, cuda.memory_allocated) == LIVE
        ),
        "caching_allocator_disabled": lambda f: entered(f(), cuda.memory_allocated) == LIVE,
        "get_allocator_backend": lambda f: f() == "native",
        "set_per_process_memory_fraction": lambda f: (
            after(lambda: f(0.5), cuda.get_per_process_memory_fraction) == 0.5
        ),
        "get_per_process_memory_fraction": lambda f: f("cuda:1") == 1,
    }


def device_proofs():
    on_two = torch.ones(1, device="cuda:2")
    absent = ("torch.cuda.gds", "torch.cuda.graph_annotations")
    return {
        "is_initialized is_bf16_supported is_tf32_supported is_built is_nccl_available": lambda f: (
            f() is True
        ),
        "is_available": lambda f: (
            f([on_two]) if f is cuda.nccl.is_available else f() is (f.__module__ not in absent)
        ),
        "init": lambda f: after(f, cuda.is_initialized),
        "device_count": lambda f: f() == 8,
        "current_accelerator": lambda f: f() == torch.device("cuda") and f().type in {"cuda"},
        "current_device current_device_index current_device_idx": lambda f: entered(cuda.device(3), f) == 3,
        "set_device set_device_index set_device_idx": lambda f: (
            after(lambda: f("cuda:1"), cuda.current_device) == 1
        ),
        "device device_index": lambda f: entered(f(2), cuda.current_device) == 2,
        "device_of": lambda f: entered(f(on_two), cuda.current_device) == 2,
        "get_device_name": lambda f: f("cuda:1") == cuda.get_device_properties(1).name,
        "get_device_capability": lambda f: (
            f() == (8, 0) if f is cuda.get_device_capability else torch.bfloat16 in f()["supported_dtypes"]
        ),
        "get_device_properties": lambda f: f("cuda").major == 8 and f(0).uuid != f(1).uuid,
        "can_device_access_peer": lambda f: f(0, 1) and not f(1, 1),
        "get_num_locality_domains": lambda f: f(1) == 1,
        "is_localization_supported": lambda f: f(1) is False,
        "get_arch_list": lambda f: f() == ["sm_80"],
        "get_gencode_flags": lambda f: "code=sm_80" in f(),
        "version": lambda f: f() >= ((2, 10) if f is cuda.nccl.version else 90000),
        "is_acceptable": lambda f: f(on_two) and not f(on_two.cpu()),
        "ByteTensor CharTensor ShortTensor IntTensor LongTensor HalfTensor FloatTensor DoubleTensor "
        "BoolTensor BFloat16Tensor": lambda f: (
            f([1]).is_cuda and f(2, 3).type() == f"torch.cuda.{f.__name__}"
        ),
    }


def stream_proofs():
    side = cuda.Stream()
    return {
        "Stream": lambda f: f("cuda:1", -1).priority == -1 and isinstance(cuda.current_stream(), f),
        "Event": lambda f: side.record_event(f(enable_timing=True)).query(),
        "stream StreamContext": lambda f: entered(f(side), cuda.current_stream) == side,
        "set_stream": lambda f: after(lambda: f(side), cuda.current_stream) == side,
        "current_stream": lambda f: entered(cuda.stream(side), lambda: f("cuda")) == side,
        "default_stream": lambda f: entered(cuda.stream(side), f).cuda_stream == 0 != side.cuda_stream,
        "execute_on_streams": lambda f: f([side], lambda x: (x, cuda.current_stream()), [7]) == [(7, side)],
        "synchronize": lambda f: after(lambda: f("cuda:0"), side.query),
        "is_current_stream_capturing": lambda f: f() is False,
        "set_sync_debug_mode": lambda f: after(lambda: f("warn"), cuda.get_sync_debug_mode) == 1,
        "get_sync_debug_mode": lambda f: after(lambda: cuda.set_sync_debug_mode(2), f) == 2,
        "range_push": lambda f: f("name") == cuda.nvtx.range_pop(),
        "range_pop": lambda f: cuda.nvtx.range_push("name") == f(),
        "range_start": lambda f: isinstance(f("name"), int),
        "range_end mark check_error": lambda f: f(0) is None,
        "start stop": lambda f: f() is None,
        "range": lambda f: entered(f("name"), lambda: True),
        "profile": lambda f: entered(f(), lambda: True),
        "cudart": lambda f: f().cudaProfilerStart() == f().cudaProfilerStop() == 0,
    }


def random_proofs():
    def draw():
        return torch.rand(1, device="cuda:0").item()

    def restores(read, write):
        state, first = read(), draw()
        return after(lambda: write(state), draw) == first != draw()

    return {
        "manual_seed manual_seed_all": lambda f: (
            after(lambda: f(5), draw) == after(lambda: f(5), draw) != draw()
        ),
        "seed seed_all": lambda f: cuda.initial_seed() != after(f, cuda.initial_seed),
        "initial_seed": lambda f: after(lambda: cuda.manual_seed(9), f) == 9,
        "get_rng_state": lambda f: restores(f, cuda.set_rng_state),
        "set_rng_state": lambda f: restores(cuda.get_rng_state, f),
        "get_rng_state_all": lambda f: restores(f, cuda.set_rng_state_all),
        "set_rng_state_all": lambda f: restores(cuda.get_rng_state_all, f),
    }


def precision_proofs():
    def product():
        return torch.ones(2, 2, device="cuda") @ torch.ones(2, 2, device="cuda")

    def parameters(dtype):
        each = torch.ones(1, 1, 4, 8, device="cuda:2", dtype=dtype)
        return torch.backends.cuda.SDPAParams(each, each, each, None, 0.0, False, False)

    def in_function(decorate, **state):
        context = type("Context", (), state)()
        return decorate(lambda context: product().dtype)(context)

    return {
        "autocast": lambda f: entered(f(), product).dtype == torch.float16,
        "custom_fwd": lambda f: (
            entered(torch.autocast("cuda"), lambda: in_function(f(cast_inputs=torch.float32)))
            == torch.float32
        ),
        "custom_bwd": lambda f: (
            in_function(f, _fwd_used_autocast=True, _dtype=torch.bfloat16) == torch.bfloat16
        ),
        "GradScaler": lambda f: f(init_scale=4).scale(product()).sum() == 32,
        "amp_definitely_not_available": lambda f: f() is False,
        "is_flash_attention_available": lambda f: f() is True,
        "SDPAParams": lambda f: parameters(torch.float16).query.is_cuda,
        "can_use_flash_attention can_use_efficient_attention can_use_cudnn_attention": lambda f: (
            f(parameters(torch.bfloat16)) and not f(parameters(torch.float64))
        ),
    }


def backend_proofs():
    def is_nccl(group):
        return dist.get_backend(group) == "nccl"

    return {
        "get_backend": lambda f: f() == "nccl",
        "get_backend_impl": lambda f: f().name() == "nccl",
        "get_backend_config": lambda f: f() == "cuda:nccl",
        "get_default_backend_for_device": lambda f: f("cuda") == f(torch.device("cuda:1")) == "nccl",
        "is_backend_available": lambda f: f("nccl") and f("cpu:gloo,cuda:nccl") and not f("ucc"),
        "ProcessGroupNCCL ProcessGroupNCCL2 ProcessGroupNCCLLazy": lambda f: isinstance(
            dist.group.WORLD._get_backend(torch.device("cuda")), f
        ),
        "new_group": lambda f: is_nccl(f(backend="NCCL")),
        "new_subgroups": lambda f: is_nccl(f(1, backend="nccl")[0]),
        "new_subgroups_by_enumeration": lambda f: is_nccl(f([[0]], backend="nccl")[0]),
        "split_group": lambda f: is_nccl(f(split_ranks=[[0]])),
    }


def all_proofs():
    groups = (memory_proofs, device_proofs, stream_proofs, random_proofs, precision_proofs, backend_proofs)
    return {name: proof for group in groups for names, proof in group().items() for name in names.split()}


@on_cuda
def test_each_name_works_or_is_refused_with_a_reason():
    dist.init_process_group(
        "nccl", store=dist.HashStore(), rank=0, world_size=1, device_id=torch.device("cuda:0")
    )
    proofs, untouched = all_proofs(), " ".join(UNTOUCHED.values()).split()
    live = torch.empty(LIVE, dtype=torch.uint8, device="cuda")
    names, wrong = public_names(), {}
    for full_name, member in names.items():
        name = full_name.rpartition(".")[2]
        cuda.set_stream(cuda.default_stream(live.device))
        try:
            if reason := refused(full_name, member):
                with pytest.raises(
                    NotImplementedError, match=f"{name} is not available on sim: {re.escape(reason)}"
                ):
                    member()
            elif name not in untouched and not proofs[name](member):
                wrong[full_name] = "gives a wrong answer"
        except (Exception, pytest.fail.Exception) as error:
            wrong[full_name] = repr(error)
    assert not wrong, "\n".join(f"{name}: {why}" for name, why in wrong.items())
    assert len(names) > 250


@on_cuda
def test_refused_classes_can_still_be_bases_and_annotations():
    class Recorded(cuda.CUDAGraph):
        pass

    assert inspect.isclass(cuda.MemPool) and not isinstance(1, cuda.CUDAGraph | None)
    with pytest.raises(NotImplementedError, match="Turn CUDA graphs off"):
        Recorded()


@on_cuda
def test_memory_history_is_accepted_and_a_snapshot_has_the_live_bytes():
    with pytest.warns(UserWarning, match="no memory history"):
        cuda.memory._record_memory_history(max_entries=10)
    live = torch.empty(LIVE, dtype=torch.uint8, device="cuda:1")
    cuda.memory._dump_snapshot("snapshot.pickle")
    cuda.memory._record_memory_history(enabled=None)
    (segment,) = pickle.loads(Path("snapshot.pickle").read_bytes())["segments"]
    assert (segment["device"], segment["total_size"]) == (1, live.nbytes)
