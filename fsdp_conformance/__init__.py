"""A conformance suite and harness for fully sharded data parallel (FSDP) implementations.

Names load on first use, because pytest imports this package in every run and torch is slow to import.

PYTEST_DONT_REWRITE: `fsdp-conformance run` imports this file before pytest starts, which would warn of that.
"""

import lazy_loader

from fsdp_conformance.imports import own_packages

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
own_packages.install()
