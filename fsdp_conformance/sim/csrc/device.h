// What every other part shares: the device type, and each thread's current device and streams.
#pragma once

#include <ATen/core/Tensor.h>
#include <c10/core/Stream.h>

namespace sim {

using at::Tensor;
using c10::Device;
using c10::DeviceIndex;
using c10::IValue;
using c10::Storage;
using c10::Stream;
using torch::jit::Stack;

constexpr auto kSim = c10::DeviceType::PrivateUse1;
constexpr DeviceIndex kDeviceCount = 8;
constexpr c10::DispatchKeySet kSimKeys(c10::DispatchKey::PrivateUse1);
constexpr c10::DispatchKeySet kCpuKeys(c10::DispatchKey::CPU);

// A lane is a sequence of operations that run in order: one stream of one device, or the host.
using Lane = int64_t;
constexpr Lane kHost = -1;

inline thread_local DeviceIndex current_device = 0;
inline thread_local c10::StreamId current_stream_ids[kDeviceCount] = {};

inline DeviceIndex checked_index(DeviceIndex index) {
  TORCH_CHECK(index < kDeviceCount, "invalid device ordinal ", int(index), ": sim has ", int(kDeviceCount),
              " devices");
  return index < 0 ? current_device : index;
}

inline Stream make_stream(DeviceIndex index, c10::StreamId id) {
  return Stream(Stream::UNSAFE, Device(kSim, checked_index(index)), id);
}

inline Stream current_stream(DeviceIndex index = -1) {
  return make_stream(index, current_stream_ids[checked_index(index)]);
}

inline Lane lane_of(const Stream& stream) { return stream.id() * kDeviceCount + stream.device_index(); }

inline Lane current_lane(DeviceIndex index = -1) { return lane_of(current_stream(index)); }

inline bool is_sim(const Tensor& tensor) { return tensor.defined() && tensor.device().type() == kSim; }

inline bool is_written(const c10::Argument& argument) {
  return argument.alias_info() && argument.alias_info()->isWrite();
}

// Calls `visit` on every defined tensor in an operator's argument or result.
template <class Visit>
void for_each_tensor(const IValue& value, Visit&& visit) {
  if (value.isTensor()) {
    if (value.toTensor().defined()) visit(value.toTensor());
  } else if (value.isList()) {
    for (const IValue& item : value.toListRef()) for_each_tensor(item, visit);
  }
}

// Replaces every defined tensor in an operator's argument or result. The caller's list is not changed.
template <class Replace>
void replace_tensors(IValue& value, Replace&& replace) {
  if (value.isTensor()) {
    if (value.toTensor().defined()) value = replace(value.toTensor());
  } else if (value.isTensorList() || value.isOptionalTensorList()) {
    auto items = value.toList().copy();
    for (size_t i = 0; i < items.size(); i++) {
      IValue item = items.get(i);
      replace_tensors(item, replace);
      items.set(i, std::move(item));
    }
    value = std::move(items);
  }
}

}  // namespace sim
