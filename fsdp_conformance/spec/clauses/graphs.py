"""Tied and frozen parameters, control flow, autograd, PyTorch's layers and recomputation."""

from fsdp_conformance.spec.clause import Clause, Level
from fsdp_conformance.spec.features import Feature

CLAUSES = (
    Clause(
        "tied.within-unit",
        "A parameter that has several names in one unit gets the sum of its gradients, and stays one "
        "parameter.",
        "Embeddings are commonly tied to the output layer.",
        feature=Feature.TIED,
    ),
    Clause(
        "tied.across-units",
        "A parameter that several units share stays one parameter.",
        "Each unit makes its own shard, and the copies then drift apart.",
        Level.CORRECT_OR_REFUSED,
        feature=Feature.TIED,
    ),
    Clause(
        "tied.reused-module",
        "A unit that is called several times in one forward gets the sum of its gradients.",
        "Its backward hooks fire more than once.",
        feature=Feature.TIED,
    ),
    Clause(
        "tied.checkpoint",
        "A full state has every name of a tied parameter, and the tie survives loading it.",
        "A missing alias breaks strict loading, and a load can untie.",
        feature=Feature.TIED,
    ),
    Clause(
        "tied.meta-init",
        "A tie survives initialisation from the meta device.",
        "Materialising module by module makes a new tensor for each name.",
        Level.CORRECT_OR_REFUSED,
        feature=Feature.TIED,
    ),
    Clause(
        "frozen.whole-units",
        "Frozen units stay bit-identical, and gradients flow through them to the rest.",
        "Their backward has no gradient hook to drive gathering and freeing.",
        feature=Feature.FROZEN,
    ),
    Clause(
        "frozen.partial-units",
        "In a partly frozen unit, only the trainable parameters change.",
        "A flat parameter has one `requires_grad`, and weight decay moves the frozen part.",
        Level.CORRECT_OR_REFUSED,
        feature=Feature.FROZEN,
    ),
    Clause(
        "frozen.changes",
        "Freezing or unfreezing a unit takes effect in the next step, whenever it is done.",
        "Engines cache `requires_grad` at wrap time or at the first forward.",
        feature=Feature.REFREEZE,
    ),
    Clause(
        "frozen.partial-changes",
        "Freezing or unfreezing part of a unit takes effect in the next step.",
        "The layout of the gradient buffer changes with it.",
        Level.CORRECT_OR_REFUSED,
        feature=Feature.REFREEZE,
    ),
    Clause(
        "control_flow.unused",
        "Parameters and units that no rank uses in a step get no update from it, and the rest train "
        "correctly.",
        "Their hooks never fire, and stale gradients or prefetched copies stay behind.",
        feature=Feature.CONTROL_FLOW,
    ),
    Clause(
        "control_flow.unused-none",
        "An unused parameter has no gradient rather than a zero one, so momentum and decay leave it alone.",
        "That is what plain PyTorch does.",
        Level.SHOULD,
        feature=Feature.CONTROL_FLOW,
    ),
    Clause(
        "control_flow.order",
        "Units may run in another order in every step.",
        "Prefetching follows the recorded order, and a prefetched copy that is not used goes stale.",
        feature=Feature.CONTROL_FLOW,
    ),
    Clause(
        "control_flow.divergent-parameters",
        "Parameters of one unit that only some ranks use get the average, with zeros from the others.",
        "Ranks that pack different gradients into one buffer mix unrelated parameters.",
        Level.CORRECT_OR_REFUSED,
        feature=Feature.CONTROL_FLOW,
    ),
    Clause(
        "control_flow.divergent-units",
        "Ranks that call different units get the right result.",
        "Gathers of equal size pair up silently, and others hang or abort.",
        Level.CORRECT_OR_REFUSED,
        feature=Feature.CONTROL_FLOW,
    ),
    Clause(
        "control_flow.evaluation",
        "Forwards without a backward, with or without gradients enabled, may come at any point.",
        "They leave units gathered, and hooks waiting for a backward that never comes.",
        feature=Feature.CONTROL_FLOW,
    ),
    Clause(
        "control_flow.exceptions",
        "After an exception on every rank in forward or backward, training continues correctly.",
        "Training loops commonly skip a batch that ran out of memory.",
        Level.SHOULD,
        feature=Feature.CONTROL_FLOW,
    ),
    Clause(
        "control_flow.after-exception",
        "A step that follows an exception in forward or backward is correct.",
        "Half-finished state must not leak into the next step's gradients.",
        Level.CORRECT_OR_REFUSED,
        feature=Feature.CONTROL_FLOW,
    ),
    Clause(
        "autograd.containers",
        "Inputs and outputs may be tuples, lists, dicts, named tuples and dataclasses, with other values "
        "among the tensors.",
        "A tensor that the engine does not find gets no backward hook.",
        feature=Feature.AUTOGRAD,
    ),
    Clause(
        "autograd.partial-outputs",
        "The loss may use any subset of a unit's outputs.",
        "An engine that waits for all their gradients waits forever.",
        feature=Feature.AUTOGRAD,
    ),
    Clause(
        "autograd.side-outputs",
        "The loss may use a tensor that a unit has stored and not returned.",
        "Routers keep their auxiliary losses so, and no hook on the outputs sees them.",
        Level.CORRECT_OR_REFUSED,
        feature=Feature.AUTOGRAD,
    ),
    Clause(
        "autograd.input-gradients",
        "Gradients reach the model's inputs.",
        "Prompt tuning and pipeline stages depend on them.",
        feature=Feature.AUTOGRAD,
    ),
    Clause(
        "autograd.joint-backward",
        "Several forwards may share one backward.",
        "Contrastive and preference losses do this.",
        feature=Feature.AUTOGRAD,
    ),
    Clause(
        "autograd.separate-backwards",
        "Several forwards may be followed by their backwards, in either order.",
        "The first backward frees what the second needs.",
        feature=Feature.AUTOGRAD,
    ),
    Clause(
        "autograd.retained-graph",
        "A retained graph may be run backward again.",
        "Hooks that fire only once would not gather the parameters for the second backward.",
        feature=Feature.AUTOGRAD,
    ),
    Clause(
        "autograd.grad",
        "`torch.autograd.grad` for the inputs adds nothing to the parameters' gradients, and with "
        "`create_graph=True` a loss on its result trains correctly.",
        "Adversarial training and gradient penalties do this, and an engine takes it for the step's "
        "backward.",
        Level.CORRECT_OR_REFUSED,
        feature=Feature.AUTOGRAD,
    ),
    Clause(
        "autograd.in-place",
        "A unit's output may be changed in place, even if it is a view.",
        "An in-place change rewrites the graph and drops hooks on the output.",
        feature=Feature.AUTOGRAD,
    ),
    Clause(
        "autograd.hooks",
        "Users' hooks on modules and tensors run once each, and what they return is used.",
        "Activation edits and gradient surgery share the engine's hook points.",
        feature=Feature.AUTOGRAD,
    ),
    Clause(
        "autograd.parameter-hooks",
        "A post-accumulate hook on a parameter that the optimizer holds runs after each reduction, and sees "
        "the reduced gradient.",
        "Optimizers that step during backward rely on it.",
        feature=Feature.PARAMETER_HOOKS,
    ),
    Clause(
        "autograd.methods",
        "A registered method other than `forward` sees unsharded parameters and trains them.",
        "`generate` and `encode` bypass forward hooks.",
        feature=Feature.FORWARD_METHODS,
    ),
    Clause(
        "layers.standard",
        "PyTorch's encoder and recurrent layers, embeddings with padding, parametrizations, layers under "
        "autocast and layers with complex buffers train and evaluate correctly as units.",
        "They reach their parameters in other ways than a linear layer, and some keep what they compute "
        "from them.",
        feature=Feature.AUTOGRAD,
    ),
    Clause(
        "layers.layouts",
        "Parameters that are not contiguous, such as transposed or channels-last ones, train correctly.",
        "An engine that takes a tensor's memory for its rows permutes the elements.",
        Level.CORRECT_OR_REFUSED,
        feature=Feature.AUTOGRAD,
    ),
    Clause(
        "layers.complex",
        "Complex parameters train correctly.",
        "A cast to a real dtype drops their imaginary parts, with only a warning.",
        Level.CORRECT_OR_REFUSED,
        feature=Feature.AUTOGRAD,
    ),
    Clause(
        "recompute.inside",
        "Activation checkpointing inside a unit, reentrant or not, changes no result.",
        "The recomputation needs the unit's parameters in the middle of backward.",
        feature=Feature.RECOMPUTE,
    ),
    Clause(
        "recompute.around",
        "Activation checkpointing around one or several units, reentrant or not, changes no result.",
        "Forward hooks then fire during backward, and must neither free nor reduce too early.",
        feature=Feature.RECOMPUTE,
    ),
    Clause(
        "recompute.by-class",
        "Activation checkpointing that is applied by layer class changes no result.",
        "This is how trainers turn it on.",
        feature=Feature.RECOMPUTE,
    ),
    Clause(
        "recompute.combined",
        "Activation checkpointing also changes no result with frozen units, units called twice, mixed "
        "precision and accumulation.",
        "Each of them changes when the engine believes that a unit is done.",
        feature=Feature.RECOMPUTE,
    ),
)
