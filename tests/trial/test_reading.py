"""What an adapter returns is checked before the harness reads it."""

import pytest
import torch

from fsdp_conformance.spec.errors import Mismatch
from fsdp_conformance.trial.drive import _on_host


def test_freed_storage_is_the_implementations_fault():
    freed = torch.ones(3)
    freed.untyped_storage().resize_(0)
    with pytest.raises(Mismatch, match="weight points to storage that has been freed"):
        _on_host("full_state", {"weight": freed})


def test_tensors_that_need_no_storage_are_read():
    found = {"empty": torch.ones(0, 3), "sparse": torch.ones(2).to_sparse()}
    assert _on_host("full_grads", found).keys() == found.keys()
