"""The parts of `fully_shard` that only some releases of PyTorch have. On the others they have no case."""

from functools import partial

from fsdp_conformance.spec.clause import Clause, Level
from fsdp_conformance.spec.features import Feature

_clause = partial(Clause, feature=Feature.FSDP2_API)

CLAUSES = (
    _clause(
        "dtypes.default-reduction",
        "Without a `reduce_dtype`, gradients are reduced in the parameter's own dtype since torch 2.15, and "
        "in `param_dtype` before.",
        "The default decides both the precision of the gradients and half of the traffic.",
    ),
    _clause(
        "dtypes.override",
        "A parameter for which `param_dtype_override_fn` returns its own dtype is gathered and used in that "
        "dtype, and the rest of its unit in `param_dtype`. Any third dtype raises ValueError.",
        "Norms and routers need their precision, and are too small for units of their own.",
    ),
    _clause(
        "dtypes.gradients",
        "Each sharded gradient has its parameter's `grad_dtype`, also if the unit mixes several, and after "
        "the model has been cast or loaded with `assign=True`.",
        "Casts and loads make new parameters, which would silently fall back to sums in 16 bits.",
    ),
    _clause(
        "finalization.deferred",
        "With manual backward finalization, `finalize_backward` reduces each unit's pending gradients once "
        "and reshards. The gradients are complete when it returns, or when its handle's `wait` does.",
        "Pipeline schedules reduce this way, after their last microbatch.",
    ),
    _clause(
        "finalization.overlap",
        "With manual backward finalization, computation does not wait for the last reduction until "
        "`finalize_backward`, or with `async_op=True` until `wait`.",
        "A pipeline hides one stage's reduction behind another stage's backward.",
        Level.SHOULD,
    ),
    _clause(
        "finalization.misuse",
        "RuntimeError is raised for finalizing an inner unit, finalizing outside manual mode, changing the "
        "mode in mid-backward, going on before `wait`, and waiting after `reset_iter_state`.",
        "Each would otherwise leave gradients incomplete.",
    ),
    _clause(
        "uneven.any-dimension",
        "Since torch 2.16, any dimension may be sharded unevenly, as `torch.chunk` splits it, and the model "
        "trains correctly.",
        "The padding then lies inside every row, and not after the last.",
    ),
    _clause(
        "arguments.uneven-columns",
        "Before torch 2.16, uneven sharding along another dimension than the first raises "
        "NotImplementedError.",
        "A program that relies on it would not run on that release of PyTorch.",
    ),
    _clause(
        "controls.keep-storage",
        "After `set_keep_unsharded_storage(True)`, unsharded parameters keep their memory and addresses "
        "while the module is resharded, and are still gathered anew.",
        "A captured graph reads them at fixed addresses.",
    ),
    _clause(
        "modes.reset-gradients",
        "Since torch 2.15, `reset_iter_state` drops all gradients, reduced or not.",
        "A step that starts again would otherwise count some microbatches twice.",
    ),
    _clause(
        "transport.custom-all-reduce",
        "Under HSDP, a unit's custom all-reduce takes the place of the one between replicas, until it is set "
        "to `None`. Without replicas, setting one raises ValueError.",
        "The link between replicas is the one that vendors compress.",
    ),
    _clause(
        "transport.reduce-input",
        "What the function from `set_reduce_scatter_input_fn` writes, with a row of padded shards for each "
        "rank, is what is reduced.",
        "Vendors pack gradients with a kernel of their own.",
    ),
    _clause(
        "transport.gather-stream",
        "All-gather buffers are allocated on the stream that `get_all_gather_copy_in_stream` returns, or "
        "after `set_unshard_in_current_stream(True)` on the current one. Neither depends on timing.",
        "Memory that one stream has freed is not reused by another.",
    ),
    _clause(
        "spmd_types.placements",
        "With `dp_mesh_dims`, a plain parameter that `spmd_types` annotates becomes a DTensor of those "
        "types. Its gradient is summed over another dimension of the mesh exactly if its type there is `R`.",
        "A sum that is missing, or one too many, scales the gradient by the size of tensor parallelism.",
    ),
    _clause(
        "spmd_types.in-forward",
        "Under the type checker, a module finds such a parameter as a plain tensor with its types, and with "
        "`R` on the data-parallel axes that they left out.",
        "The checker rejects a tensor without types.",
    ),
    _clause(
        "extensions.records",
        "Each `AllGatherInput` from `fsdp_pre_all_gather` is concatenated along its own dimension.",
        "Quantized weights travel transposed, and with scales of another shape.",
    ),
    _clause(
        "extensions.early-release",
        "If a subclass asks for it, its gathered inputs are freed as soon as `fsdp_post_all_gather` returns.",
        "Otherwise a unit is held twice, as it was sent and as it is used.",
    ),
)
