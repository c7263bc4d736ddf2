"""Where PyTorch's `fully_shard` has changed, the engine does as the installed release does."""

import torch

_RELEASE = tuple(int(part) for part in torch.__version__.split(".")[:2])

#: Without a `reduce_dtype`, gradients are summed in the parameter's own dtype, and not in `param_dtype`.
REDUCES_IN_OWN_DTYPE = _RELEASE >= (2, 15)
#: `reset_iter_state` drops the gradients of the shards too.
RESET_DROPS_GRADIENTS = _RELEASE >= (2, 15)
#: A dimension other than the first may be sharded unevenly.
SHARDS_ANY_DIMENSION_UNEVENLY = _RELEASE >= (2, 16)
#: What an all-gather extension gets for not padding a short shard.
UNPADDED_ERROR = ValueError if _RELEASE >= (2, 16) else AssertionError
