// Where CUDA's kernels take fewer dtypes than the CPU's, or treat a Python number in another way.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/empty.h>
#include <torch/headeronly/version.h>

#include "memory.h"

namespace sim {

inline void check_dtypes(const c10::FunctionSchema& schema, c10::ArrayRef<IValue> arguments) {
  const std::string& name = schema.name();
  if (name == "aten::native_layer_norm" || name == "aten::native_group_norm") {
    at::ScalarType due = arguments[0].toTensor().scalar_type();
    for (const IValue& value : arguments)
      if (value.isTensor() && value.toTensor().defined())
        TORCH_CHECK(value.toTensor().scalar_type() == due, "expected scalar type ", due, " but found ",
                    value.toTensor().scalar_type());
  } else if (name == "aten::mm" || name == "aten::addmm" || name == "aten::bmm" || name == "aten::baddbmm") {
    at::ScalarType given = arguments[0].toTensor().scalar_type();
    TORCH_CHECK_NOT_IMPLEMENTED(!at::isIntegralType(given, /*includeBool=*/true), '"', name,
                                "\" not implemented for '", given, "'");
  }
}

// `x[index] = 1.0` leaves its number on the host for CUDA, and first makes it a tensor for any other device.
inline thread_local c10::weak_intrusive_ptr<c10::StorageImpl> last_number{c10::intrusive_ptr<c10::StorageImpl>()};

inline Tensor scalar_tensor(const at::Scalar& number, std::optional<at::ScalarType> dtype,
                            std::optional<at::Layout> layout, std::optional<Device> device, std::optional<bool> pins) {
  Tensor result = at::empty({}, dtype, layout, device, pins, std::nullopt).fill_(number);
  last_number = result.storage().getWeakStorageImpl();
  return result;
}

inline bool is_assigned_number(const Tensor& tensor) {
  // From torch 2.15 on, CUDA too makes the tensor on the device.
  if (TORCH_VERSION_MAJOR * 100 + TORCH_VERSION_MINOR >= 215) return false;
  return tensor.has_storage() && tensor.storage().unsafeGetStorageImpl() == last_number._unsafe_get_target();
}

// CUDA uploads such a number while the host waits, except under one mask, where it fills and counts nothing.
inline bool assignment_blocks_host(c10::ArrayRef<IValue> arguments, bool has_blocking_index) {
  const Tensor& value = arguments[2].toTensor();
  if (!is_assigned_number(value) && !(value.is_cpu() && value.numel() == 1)) return has_blocking_index;
  int masks = 0, others = 0;
  for_each_tensor(arguments[1], [&](const Tensor& index) {
    ++(index.scalar_type() == c10::kBool && is_sim(index) ? masks : others);
  });
  return masks != 1 || others || /*accumulate=*/arguments[3].toBool();
}

}  // namespace sim
