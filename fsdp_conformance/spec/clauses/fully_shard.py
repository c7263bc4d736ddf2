"""The effect of each argument and method of `fully_shard`."""

from functools import partial

from fsdp_conformance.spec.clause import Clause, Level
from fsdp_conformance.spec.features import Feature

_clause = partial(Clause, feature=Feature.FSDP2_API)

CLAUSES = (
    _clause(
        "dtensors.placements",
        "Parameters, gradients and the entries of `state_dict()` are DTensors of the full shape on the "
        "given mesh: replicated over its first dimension if it has two, sharded by rows over its last, and "
        "over the tensor-parallel mesh as before.",
        "Optimizers, clipping and checkpoints rely on these placements to know where a shard belongs.",
    ),
    _clause(
        "dtensors.live-state",
        "The entries of `state_dict()` keep sharing memory with the shards, however early it was called.",
        "Trainers take the state dict once and save it again and again. A stale one saves the first weights.",
    ),
    _clause(
        "dtensors.other-dimension",
        "`shard_placement_fn` shards each parameter along the dimension that it returns, and the model "
        "trains correctly.",
        "Experts and float8 recipes are sharded by columns.",
    ),
    _clause(
        "dtensors.own-mesh",
        "A parameter for which `shard_placement_fn` returns a mesh is sharded, gathered and averaged over "
        "that mesh.",
        "Experts live on another mesh than the rest of their block.",
    ),
    _clause(
        "dtensors.mesh-dims",
        "With `dp_mesh_dims`, parameters are sharded and averaged over exactly the named dimensions of "
        "their mesh.",
        "A wrong dimension averages over ranks that hold other parts of the model.",
    ),
    _clause(
        "dtensors.assign",
        "`load_state_dict(assign=True)` makes the given DTensors the parameters that are gathered and "
        "trained, also in a model on the meta device. So does setting or swapping them before the first "
        "forward.",
        "It is how large models are loaded without a second copy.",
    ),
    _clause(
        "dtensors.moves",
        "A model that is moved to the host between steps leaves the device, and continues to train once it "
        "is back.",
        "Reinforcement learning frees the device this way while it generates.",
    ),
    _clause(
        "dtensors.recipes",
        "`torch.distributed.checkpoint`, `torch.amp.GradScaler`, `torch.nn.utils.clip_grad_norm_`, and "
        "foreach and fused optimizers give plain PyTorch's results.",
        "If shards are plain tensors, each of these runs without an error and gives a wrong result.",
    ),
    _clause(
        "own_meshes.methods",
        "In a unit whose parameters lie on several meshes, each setting and method has the effect on every "
        "mesh that it has in a unit with one.",
        "A setter that reaches only the first mesh leaves the experts with another divisor or schedule.",
    ),
    _clause(
        "state_helpers.names",
        "PyTorch's `get_model_state_dict` gives the keys of the plain model, and `set_model_state_dict` "
        "takes them, also under `torch.compile`, activation checkpointing and hooks that rename keys.",
        "A checkpoint has to load into a model that is wrapped in another way.",
    ),
    _clause(
        "state_helpers.meta",
        "A model on the meta device has all its keys. `set_model_state_dict` makes a full state its shards, "
        "which then train.",
        "Pretrained weights are loaded this way, without allocating the model first.",
    ),
    _clause(
        "state_helpers.values",
        "`set_model_state_dict` copies the given values into the model's own memory and dtypes.",
        "Pretrained weights come in 16 bits, and a run keeps a state to roll back to.",
    ),
    _clause(
        "state_helpers.optimizer",
        "Saving an optimizer with PyTorch's helpers changes no step, even while gradients exist. A load "
        "brings back all its state, nested too. With `strict=False`, what was not saved starts anew.",
        "A run that resumes with part of its optimizer's state goes on without an error.",
    ),
    _clause(
        "helper_results.returned",
        "PyTorch's helpers return the plain model's keys, tensors of the kind and on the device that were "
        "asked for, and the keys that a load lacked or did not know.",
        "Programs save these, and check them to see that a checkpoint fits.",
    ),
    _clause(
        "helper_results.arguments",
        "A load by PyTorch's helpers leaves the given state as it was, and that of an optimizer moves "
        "no weight.",
        "One state may go into a model and into its running average.",
        Level.SHOULD,
    ),
    _clause(
        "state_memory.helpers",
        "With the state on the host, PyTorch's helpers hold only a few full tensors on the device at a time, "
        "and leave only shards there.",
        "The full state is often larger than the device.",
        Level.SHOULD,
    ),
    _clause(
        "unit_lists.one-unit",
        "The modules of a list are gathered by one collective and reduced by one.",
        "Small layers are grouped to save collectives.",
    ),
    _clause(
        "unit_lists.any-calls",
        "A list trains correctly when only some of its modules run, when one runs twice or out of order, "
        "when they share a parameter, and when one is called by itself with a backward of its own.",
        "A chunked loss calls the output layer apart from the model.",
    ),
    _clause(
        "extensions.protocol",
        "For a tensor subclass with `fsdp_pre_all_gather` and `fsdp_post_all_gather`, every step gathers "
        "the result of the first method and computes with the result of the second. Both get the documented "
        "arguments, and the tensors that they made are freed with the unit.",
        "Float8 training sends quantized weights this way.",
    ),
    _clause(
        "extensions.misuse",
        "A subclass with only one of the two methods, or that does not pad an uneven shard, raises "
        "AssertionError. Since torch 2.16 the latter raises ValueError.",
        "The ranks would gather different sizes.",
    ),
    _clause(
        "extensions.mixed-dtypes",
        "Frozen integer and float8 parameters reach their module bit for bit, beside trainable ones in "
        "the same unit.",
        "Quantized fine-tuning keeps them there.",
    ),
    _clause(
        "controls.reshard-group",
        "With a number as `reshard_after_forward`, backward gathers among that many neighbouring ranks.",
        "It keeps the second gather inside a node.",
    ),
    _clause(
        "controls.stay-whole",
        "After `set_reshard_after_backward(False)` the next microbatch gathers nothing, and after "
        "`set_reshard_after_forward(False)` the backward does not. `recurse=False` confines a setter to "
        "one unit.",
        "These settings use more memory to save traffic.",
    ),
    _clause(
        "controls.deferred-all-reduce",
        "With `set_requires_all_reduce(False)` a backward sends nothing between replicas, and a later one "
        "sends the sum of all.",
        "The link between replicas is the slow one.",
    ),
    _clause(
        "controls.divide-factor",
        "A gradient divide factor takes the place of the number of ranks, at every size of the shard and "
        "replica groups, in every dtype.",
        "Each group size takes a different code path.",
    ),
    _clause(
        "controls.unused",
        "With `set_reduce_scatter_unused_params`, ranks may use different parameters, and a parameter that "
        "no rank used gets a zero gradient.",
        "Mixture-of-experts models depend on it.",
    ),
    _clause(
        "controls.unshard",
        "`unshard(async_op=True)` starts the gather, `wait()` shows the unsharded parameters, and the next "
        "forward does not gather them again.",
        "It hides the first gather of a step.",
    ),
    _clause(
        "controls.prefetch-lists",
        "The modules in a unit's prefetch lists are gathered before that unit computes, and not again.",
        "Users overlap more than one gather this way.",
    ),
    _clause(
        "controls.unshard-in-backward",
        "After `set_unshard_in_backward(False)` a unit is not gathered in backward.",
        "An embedding's backward does not read its weight.",
    ),
    _clause(
        "modes.input-cast",
        "The root's inputs are moved to its device, and floating-point inputs are cast unless "
        "`cast_forward_inputs=False`. Shards are pinned as `CPUOffloadPolicy` says.",
        "Some inputs, such as positions and timestamps, must keep their precision.",
    ),
    _clause(
        "modes.autograd",
        "A model gives the right results under `torch.inference_mode`, with forward-mode autograd, and "
        "after `reset_iter_state`, and continues to train afterwards.",
        "Each leaves the engine in a different state than a training step does.",
    ),
    _clause(
        "modes.hooks",
        "Forward hooks that a module had before it was sharded see its unsharded parameters.",
        "Weight normalisation, pruning and quantization compute with them there.",
    ),
    _clause(
        "modes.gradient-dtype",
        "A parameter's own `grad_dtype` is the dtype in which its gradient is accumulated.",
        "It is how a model in 16 bits asks for 32-bit sums. Ignoring it makes training worse and raises no "
        "error.",
        Level.CORRECT_OR_REFUSED,
    ),
    _clause(
        "modes.ignored",
        "A model trains correctly with an entire layer in `ignored_params`, and with modules that define "
        "`__setattr__`.",
        "Both take a different path when the engine finds and swaps parameters.",
    ),
    _clause(
        "arguments.refused",
        "Arguments that PyTorch refuses raise the same type of exception.",
        "A program that works only here is not portable, and one that ignores them is wrong.",
    ),
    _clause(
        "schedule.root",
        "By default the root stays unsharded from forward to backward and the other units do not. "
        "`reshard_after_forward`, as an argument or set later, decides for the root too.",
        "The root's parameters are the first that backward needs, and often the largest.",
    ),
    _clause(
        "schedule.once",
        "A pass gathers a unit once for each time that it runs, also under activation checkpointing, and a "
        "forward leaves every list of modules sharded.",
        "An extra gather changes no result, but costs time and traffic.",
        Level.SHOULD,
    ),
    _clause(
        "schedule.in-turn",
        "A unit or list that reshards is sharded again before the next one computes, in forward and in "
        "backward, with or without gradient sync.",
        "Otherwise the unsharded model is in memory at the end of a pass.",
        Level.SHOULD,
    ),
    _clause(
        "schedule.next-unit",
        "When a unit computes its gradients, the gathers of exactly the next unit have been issued.",
        "Prefetching less leaves the device idle, and prefetching more holds memory.",
        Level.SHOULD,
    ),
    _clause(
        "schedule.overlap",
        "The next unit's gather and the last unit's reduction wait neither for this unit's computation nor "
        "for each other, and the computation does not wait for them.",
        "One wait too many, or the wrong stream, adds all communication to the step's time.",
        Level.SHOULD,
    ),
    _clause(
        "schedule.freed",
        "After a forward, a last backward or `reset_iter_state`, the device holds only shards, their "
        "gradients, activations, and what the settings ask to keep.",
        "One forgotten buffer is as large as a unit.",
        Level.SHOULD,
    ),
    _clause(
        "transport.custom",
        "Custom all-gathers and reduce-scatters allocate the buffers and move the data. `share_comm_ctx` "
        "puts those of several roots on the same streams.",
        "Vendors plug in their own transport here.",
    ),
    _clause(
        "transport.all-reduce-hook",
        "The all-reduce hook gets each unit's reduced gradients, on the given stream if any, and its "
        "changes to them take effect.",
        "Users build their own HSDP with it.",
    ),
    _clause(
        "transport.reductions",
        "`set_reduce_scatter_max_input_buffers` is the number of reductions that may be in flight, and "
        "`set_separate_reduce_scatter_group` moves them to one other process group.",
        "Both keep backward from waiting for a reduction.",
    ),
    _clause(
        "transport.overlap",
        "After `set_post_optim_event` the first gather does not wait for work issued after the event, and "
        "after `set_is_last_backward(False)` computation does not wait for the last reduction.",
        "These two settings exist only to allow that overlap.",
        Level.SHOULD,
    ),
    _clause(
        "transport.sums",
        "With `set_force_sum_reduction_for_comms` every reduce-scatter is a plain sum.",
        "Some transports support no other reduction.",
    ),
    _clause(
        "transport.event",
        "Gathers wait for the event of `set_post_optim_event`, and wait for the computation again in a step "
        "that has no such event.",
        "The event replaces the wait that protects the weights.",
    ),
)
