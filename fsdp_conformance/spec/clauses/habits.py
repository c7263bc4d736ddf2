"""What real models and training loops do beyond the textbook's."""

from fsdp_conformance.spec.clause import Clause, Level
from fsdp_conformance.spec.features import Feature

CLAUSES = (
    Clause(
        "calls.signatures",
        "A unit, the root too, may have no parameters, take no tensor or one without rows, and return its "
        "input, integers or nothing. It may use its parameters in any operator.",
        "An engine hooks a unit's backward onto its inputs and outputs, and packs gradients by their memory.",
        feature=Feature.AUTOGRAD,
    ),
    Clause(
        "calls.container-classes",
        "A subclass of a dict or tuple, and a dataclass that is frozen or has derived fields, keeps its "
        "class "
        "and contents on its way into and out of a unit.",
        "An engine that casts or hooks their tensors builds them anew.",
        feature=Feature.AUTOGRAD,
    ),
    Clause(
        "calls.objects",
        "A unit may take and return its tensors as attributes of any object.",
        "Attention caches and distributions hold them so, where an engine's hooks may not look.",
        Level.CORRECT_OR_REFUSED,
        feature=Feature.AUTOGRAD,
    ),
    Clause(
        "calls.returned-parameters",
        "A unit may return one of its parameters, or a view of it.",
        "Learned position embeddings do, and resharding frees that memory.",
        Level.CORRECT_OR_REFUSED,
        feature=Feature.AUTOGRAD,
    ),
    Clause(
        "calls.nested",
        "A unit may call itself or a unit that it does not contain, and a registered method may call the "
        "model.",
        "The inner call's end must not reshard what the outer one still needs.",
        Level.CORRECT_OR_REFUSED,
        feature=Feature.AUTOGRAD,
    ),
    Clause(
        "calls.without-the-root",
        "A unit may be called by itself, and its result passed to the model.",
        "Multimodal models and prompt tuning embed their inputs that way.",
        Level.CORRECT_OR_REFUSED,
        feature=Feature.FSDP2_API,
    ),
    Clause(
        "structures.train",
        "Models train correctly with parameter lists and dicts, absent parameters, empty containers, buffers "
        "that are assigned in forward, names that begin alike, and attributes of any ordinary name.",
        "An engine walks the modules, matches names by their beginnings, and adds attributes of its own.",
        feature=Feature.AUTOGRAD,
    ),
    Clause(
        "structures.saved",
        "Such models, and those with units or a root without parameters, resume from a checkpoint.",
        "Saving walks the modules again, by other code than training.",
        feature=Feature.LOAD_STATE,
    ),
    Clause(
        "structures.state-types",
        "Under each of FSDP1's state-dict types, such a model is saved and loaded as a part of a plain "
        "module. Optimizer state comes back as each rank held it.",
        "Trainers hold the model so, and every key then has a prefix.",
        feature=Feature.FSDP1_API,
    ),
    Clause(
        "structures.dtypes",
        "Parameters of different dtypes in one unit train correctly, and keep their dtypes.",
        "One buffer for the unit has one dtype.",
        Level.CORRECT_OR_REFUSED,
        feature=Feature.AUTOGRAD,
    ),
    Clause(
        "structures.classes",
        "A unit's class may have further bases, slots, a metaclass, or its own `__new__` or `__getattr__`.",
        "An engine that swaps a module's class or wraps it meets all of Python's rules for classes.",
        feature=Feature.AUTOGRAD,
    ),
    Clause(
        "own_dtypes.train",
        "A model whose parameters are bfloat16, float16 or float64 trains, accumulates and is saved in that "
        "dtype, also under a policy that computes or sums in a wider one.",
        "An engine's own buffers default to float32, and its casts expect to narrow.",
        feature=Feature.MIXED_PRECISION,
    ),
    Clause(
        "own_dtypes.norm",
        "The norm of float16 gradients is right whenever it fits float16, even if its square does not.",
        "An infinite norm clips every gradient to zero.",
        feature=Feature.CLIPPING,
    ),
    Clause(
        "own_dtypes.late-cast",
        "A model that is cast after its first forward computes in its new dtype.",
        "Engines note the dtypes once, and keep their unsharded parameters.",
        Level.CORRECT_OR_REFUSED,
        feature=Feature.LATE_CHANGES,
    ),
    Clause(
        "resuming.helpers",
        "After PyTorch's `get_state_dict` and `set_state_dict`, a run continues bit for bit, with any "
        "optimizers and groups, with buffers and extra state, and with frozen parameters saved or left out.",
        "Each of these takes its own path through the helpers and the engine's hooks.",
        feature=Feature.FSDP2_API,
    ),
    Clause(
        "switches.same-result",
        "Deterministic algorithms, anomaly detection, a dispatch mode, and another default dtype or device "
        "change no bit of the result. Nor does sharding under `torch.no_grad`, or an environment variable "
        "that speeds up FSDP1.",
        "They also apply to the buffers that an engine allocates without saying how.",
        feature=Feature.AUTOGRAD,
    ),
    Clause(
        "loops.step-in-backward",
        "Updating each parameter in its post-accumulate hook gives the same weights as updating it "
        "afterwards.",
        "Fine-tuning saves the gradients' memory that way, while the engine still gathers other units.",
        feature=Feature.PARAMETER_HOOKS,
    ),
    Clause(
        "loops.autocast",
        "Several forwards and their backward may run in one autocast region.",
        "Autocast then also sees the engine's own operators, and keeps copies of weights that it frees.",
        feature=Feature.AUTOGRAD,
    ),
    Clause(
        "loops.adversarial",
        "A model that is frozen whole in every other pass gives its input a gradient then, and trains in the "
        "others.",
        "A discriminator is used so.",
        feature=Feature.REFREEZE,
    ),
    Clause(
        "placed_gradients.mean",
        "A tensor-parallel parameter gets the mean of its gradients, whichever placement they arrive in.",
        "DTensor chooses that for each operator, and a gradient that is taken for a shard is wrong.",
        feature=Feature.FSDP2_API,
    ),
    Clause(
        "placed_gradients.description",
        "At every point of a step, each DTensor among the parameters and gradients records its true shape "
        "and dtype.",
        "Operators are planned by that record, and a few, such as `bmm`, raise if it is wrong.",
        feature=Feature.FSDP2_API,
    ),
    Clause(
        "aftermath.schedule",
        "From the second step after an evaluation, a save, a load or an unusual pass, collectives come at "
        "their usual points. Prefetching adds no gather under activation checkpointing.",
        "An engine records the order of its units, and one stale entry slows every later step.",
        Level.SHOULD,
        feature=Feature.FSDP2_API,
    ),
    Clause(
        "aftermath.memory",
        "After any of these, the device holds what it holds after an ordinary step, and deleting the model "
        "frees as much. Repeating them adds no hooks to the model.",
        "A buffer or a cache that only the ordinary step clears stays for the rest of the run.",
        Level.SHOULD,
        feature=Feature.FSDP2_API,
    ),
    Clause(
        "aftermath.wrapper-schedule",
        "The rule of `aftermath.schedule` holds for FSDP1, with `forward_prefetch`.",
        "It prefetches by the order of the first pass, whatever that pass was.",
        Level.SHOULD,
        feature=Feature.FSDP1_API,
    ),
    Clause(
        "aftermath.wrapper-memory",
        "The rule of `aftermath.memory` holds for FSDP1.",
        "Its state-dict hooks gather units outside any pass.",
        Level.SHOULD,
        feature=Feature.FSDP1_API,
    ),
    Clause(
        "construction.piecewise",
        "Units may be sharded as they are built, also while the default device is the meta device, and a "
        "model may gain or lose layers before its first forward.",
        "A large model never exists unsharded, and fine-tuning replaces its head.",
        feature=Feature.FSDP2_API,
    ),
    Clause(
        "unit_settings.lean",
        "A divide factor and a reduction by sums raise no peak of memory.",
        "They change a number, and one more buffer is as large as a unit.",
        Level.SHOULD,
        feature=Feature.FSDP2_API,
    ),
    Clause(
        "unit_settings.own",
        "Each unit may have its own mesh and offload policy. In PyTorch's own engine, any may be made by "
        "`replicate`.",
        "Large models offload or replicate only some of their parts.",
        feature=Feature.FSDP2_API,
    ),
    Clause(
        "unit_settings.method",
        "A registered method of an inner unit, or of a member of a list, trains like its forward.",
        "Models call `encode` or `project` on their parts.",
        feature=Feature.FSDP2_API,
    ),
    Clause(
        "unit_settings.empty",
        "A unit or root without parameters takes every setter, may be unsharded, and may be in prefetch "
        "lists.",
        "Programs call these on every unit alike.",
        feature=Feature.FSDP2_API,
    ),
    Clause(
        "unit_settings.first-unshard",
        "A model trains correctly if its first `unshard` comes under `torch.no_grad` or "
        "`torch.inference_mode`.",
        "The unsharded parameters are made then, and outlive the mode.",
        feature=Feature.FSDP2_API,
    ),
)
