"""A plan, said in the keywords of Lightning's `FSDPStrategy`. Does not import Lightning."""

from functools import partial
from typing import Any

from fsdp_conformance.adapters.plan import Plan, Wrapping
from fsdp_conformance.oracle.policies import Precision


def strategy_options(plan: Plan) -> dict[str, Any]:
    from torch.distributed.fsdp import MixedPrecision, wrap

    options: dict[str, Any] = {
        "sharding_strategy": "FULL_SHARD" if plan.reshard_after_forward else "SHARD_GRAD_OP",
        "cpu_offload": plan.offload,
    }
    if plan.wrapping is not Wrapping.MANUAL:
        options["auto_wrap_policy"] = partial(wrap.lambda_auto_wrap_policy, lambda_fn=plan.units.__contains__)
    if (precision := plan.precision) != Precision():
        options["mixed_precision"] = MixedPrecision(precision.param, precision.reduce, precision.buffer)
    return options
