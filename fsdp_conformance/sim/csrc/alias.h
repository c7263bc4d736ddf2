// CPU tensors that share the memory of device tensors, so that CPU kernels can do the device's work.
#pragma once

#include <ATen/EmptyTensor.h>

#include "memory.h"

namespace sim {

inline Tensor same_view_of(const Tensor& view, Storage storage, c10::DispatchKeySet keys) {
  Tensor result = at::detail::make_tensor<c10::TensorImpl>(std::move(storage), keys, view.dtype());
  result.unsafeGetTensorImpl()->set_sizes_and_strides(view.sizes(), view.strides(), view.storage_offset());
  if (view.is_conj()) result._set_conj(true);
  if (view.is_neg()) result._set_neg(true);
  return result;
}

// FSDP frees parameters by resizing their storage to nothing. A GPU would fault or read garbage.
inline void check_backed(const Tensor& tensor, std::string_view op) {
  if (tensor.numel() == 0) return;
  size_t needed = at::detail::computeStorageNbytes(tensor.sizes(), tensor.strides(), tensor.itemsize(),
                                                   tensor.storage_offset());
  TORCH_CHECK(needed <= tensor.storage().nbytes(), "sim: ", op, " uses a tensor of shape ", tensor.sizes(),
              " whose storage was freed or is too small: it needs ", needed, " bytes and has ",
              tensor.storage().nbytes());
}

// The alias is not pinned, and it does not keep the device's allocation alive.
inline Tensor cpu_alias(const Tensor& tensor) {
  if (const Block* block = block_of(tensor)) return same_view_of(tensor, block->bytes, kCpuKeys);
  if (tensor.is_cpu()) return tensor;
  const Storage& storage = tensor.storage();
  c10::DataPtr borrowed(storage.mutable_data(), Device(c10::kCPU));
  Storage bytes(Storage::use_byte_size_t(), storage.nbytes(), std::move(borrowed), c10::GetCPUAllocator(),
                /*resizable=*/true);
  return same_view_of(tensor, std::move(bytes), kCpuKeys);
}

}  // namespace sim
