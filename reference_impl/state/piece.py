"""A shard, described to torch.distributed.checkpoint as one chunk of a whole tensor."""

from typing import Any

import torch
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, MetadataIndex, TensorProperties
from torch.distributed.checkpoint.planner import TensorWriteData, WriteItem, WriteItemType

from ..core.layout import Layout


class Piece(torch.Tensor):
    """Has the whole tensor's shape but no memory of its own. The three methods are the library's protocol."""

    shard: torch.Tensor
    _layout: Layout

    @staticmethod
    def __new__(cls, shard: torch.Tensor, layout: Layout) -> "Piece":  # type: ignore[no-untyped-def]
        piece = shard.new_empty(()).expand(layout.whole_shape).as_subclass(cls)
        piece.shard, piece._layout = shard, layout
        return piece

    def __init__(self, shard: torch.Tensor, layout: Layout) -> None:
        super().__init__()

    def __create_chunk_list__(self) -> list[ChunkStorageMetadata]:
        if self.shard.numel() == 0 and self.numel() > 0:
            return []
        dims = self.dim()  # The shard of a scalar has one dimension too many.
        return [ChunkStorageMetadata(torch.Size(self._layout.offset[:dims]), self.shard.shape[:dims])]

    def __create_write_items__(self, name: str, _: Any) -> list[WriteItem]:
        properties = TensorProperties.create_from_tensor(self.shard)
        return [
            WriteItem(
                MetadataIndex(name, chunk.offsets),
                WriteItemType.SHARD,
                tensor_data=TensorWriteData(chunk, properties, self.shape),
            )
            for chunk in self.__create_chunk_list__()
        ]

    def __get_tensor_shard__(self, _: MetadataIndex) -> torch.Tensor:
        return self.shard if self.dim() else self.shard.view(())
