// Random numbers. The state is CUDA's 16-byte pair of seed and offset, which DTensor reads and writes.
#pragma once

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/EmptyTensor.h>

#include <cstring>

#include "device.h"

namespace sim {

class GeneratorImpl final : public c10::GeneratorImpl {
 public:
  explicit GeneratorImpl(DeviceIndex device)
      : c10::GeneratorImpl(Device(kSim, checked_index(device)), kSimKeys) {}

  static c10::DeviceType device_type() { return kSim; }

  void set_current_seed(uint64_t seed) override { state_ = {seed, 0}; }
  uint64_t current_seed() const override { return state_.seed; }
  void set_offset(uint64_t offset) override { state_.offset = offset; }
  uint64_t get_offset() const override { return state_.offset; }

  uint64_t seed() override {
    set_current_seed(c10::detail::getNonDeterministicRandom());
    return state_.seed;
  }

  void set_state(const c10::TensorImpl& state) override {
    at::detail::check_rng_state(state);
    TORCH_CHECK(state.numel() == sizeof(State), "RNG state is wrong size: sim needs 16 bytes, got ",
                state.numel());
    std::memcpy(&state_, state.data(), sizeof(State));
  }

  c10::intrusive_ptr<c10::TensorImpl> get_state() const override {
    at::TensorBase state = at::detail::empty_cpu({int64_t(sizeof(State))}, c10::kByte);
    std::memcpy(state.mutable_data_ptr(), &state_, sizeof(State));
    return state.getIntrusivePtr();
  }

  // A CPU generator for one kernel that draws `count` values. It depends on seed and offset alone.
  at::Generator draw(int64_t count) {
    std::lock_guard lock(mutex_);
    uint64_t seed = scramble(scramble(state_.seed) + state_.offset);
    state_.offset += (std::max<int64_t>(count, 1) + 3) / 4 * 4;  // CUDA's offsets are multiples of 4.
    return at::detail::createCPUGenerator(seed);
  }

 private:
  struct State {
    uint64_t seed, offset;
  };

  // The CPU generator uses only the low half of its seed, so every input bit must reach that half.
  static uint64_t scramble(uint64_t value) {
    for (int round = 0; round < 2; round++) value = (value ^ (value >> 31)) * 0x9E3779B97F4A7C15ull;
    return value ^ (value >> 32);
  }

  GeneratorImpl* clone_impl() const override {
    auto* copy = new GeneratorImpl(device().index());
    copy->state_ = state_;
    return copy;
  }

  State state_{c10::default_rng_seed_val, 0};
};

inline const at::Generator& default_generator(DeviceIndex device) {
  static const auto* generators = [] {
    auto* all = new at::Generator[kDeviceCount];
    for (DeviceIndex index = 0; index < kDeviceCount; index++)
      all[index] = at::make_generator<GeneratorImpl>(index);
    return all;
  }();
  return generators[checked_index(device)];
}

}  // namespace sim
