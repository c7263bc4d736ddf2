"""The types for all-gather extensions."""

from ..core.extensions import AllGatherInput as AllGatherInput
