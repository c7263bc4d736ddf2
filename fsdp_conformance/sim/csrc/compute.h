// The kernel behind nearly every operator: CUDA's argument rules, then the CPU kernel on aliases.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/core/DeviceGuard.h>

#include "alias.h"
#include "dataless.h"
#include "generator.h"
#include "launch.h"
#include "rules.h"
#include "streams.h"

namespace sim {

class Call {
 public:
  Call(const c10::OperatorHandle& op, Stack& stack)
      : op_(op), schema_(op.schema()), stack_(stack), base_(stack.size() - schema_.arguments().size()) {}

  void run() {
    JsonArray input_shapes = kernel_log.on() ? shapes_of(frame()) : JsonArray();
    check_dtypes(schema_, frame());
    Stack assignment = schema_.name() == "aten::_index_put_impl_" ? frame().vec() : Stack();
    for (size_t i = 0; i < schema_.arguments().size(); i++)
      move_to_cpu(schema_.arguments()[i], stack_[base_ + i]);
    if (!assignment.empty()) blocking_index_ = assignment_blocks_host(assignment, blocking_index_);
    c10::OptionalDeviceGuard guard(device_);
    if (op_.hasTag(at::Tag::nondeterministic_seeded)) supply_generator();
    bool blocks_host = blocking_index_ || reports_to_host();
    if (is_busy(current_lane())) {
      if (!blocks_host && defer_kernel()) return;
      wait_lane(kHost, current_lane());
    }
    run_cpu_kernel();

    Launch launch(schema_.name(), current_lane());
    for (const Operand& operand : operands_) launch.touches(operand.device, operand.written);
    for (size_t i = base_; i < stack_.size(); i++)
      replace_tensors(stack_[i], [&](const Tensor& result) { return move_to_device(result, launch); });
    launch.submit();
    if (blocks_host) wait_lane(kHost, current_lane());
    if (kernel_log.on()) kernel_log.add(schema_.name(), input_shapes, shapes_of(frame()));
  }

 private:
  struct Operand {
    Tensor device, cpu;
    bool written;
  };

  c10::ArrayRef<IValue> frame() const { return c10::ArrayRef<IValue>(stack_).slice(base_); }

  void move_to_cpu(const c10::Argument& argument, IValue& value) {
    if (value.isDevice()) {
      if (value.toDevice().type() == kSim) device_ = Device(kSim, checked_index(value.toDevice().index()));
      value = Device(c10::kCPU);
      return;
    }
    if (!value.isTensor() && !value.isList()) return;
    bool written = is_written(argument) || is_running_statistic(argument);
    bool is_index = value.isList() && argument.name() == "indices";
    replace_tensors(value, [&](const Tensor& tensor) {
      // CUDA copies CPU indices over, and counts a mask's elements, while the host waits.
      if (is_index && (tensor.is_cpu() || tensor.scalar_type() == c10::kBool)) blocking_index_ = true;
      if (is_sim(tensor)) return add_operand(tensor, written);
      TORCH_CHECK(tensor.is_cpu() && (is_index || (tensor.dim() == 0 && !written)),
                  "Expected all tensors to be on the same device, but found at least two devices, sim and ",
                  tensor.device(), "! (when checking argument ", argument.name(), " of ", schema_.name(),
                  ")");
      return tensor;
    });
  }

  // The one schema in common use that hides a write.
  bool is_running_statistic(const c10::Argument& argument) const {
    return argument.name().starts_with("running_") && schema_.name() == "aten::native_batch_norm" &&
           stack_[base_ + *schema_.argumentIndexWithName("training")].toBool();
  }

  Tensor add_operand(const Tensor& tensor, bool written) {
    TORCH_CHECK(!device_ || *device_ == tensor.device(),
                "Expected all tensors to be on the same device, but found at least two devices, ", *device_,
                " and ", tensor.device(), "! (in ", schema_.name(), ")");
    device_ = tensor.device();
    check_backed(tensor, schema_.name());
    // CPU kernels tell an in-place call from an overlap by the identity of the tensors.
    auto same = std::find_if(operands_.begin(), operands_.end(),
                             [&](const Operand& other) { return other.device.is_same(tensor); });
    if (same == operands_.end())
      return operands_.emplace_back(Operand{tensor, cpu_alias(tensor), written}).cpu;
    same->written |= written;
    return same->cpu;
  }

  void supply_generator() {
    auto index = schema_.argumentIndexWithName("generator");
    if (!index) return;
    IValue& value = stack_[base_ + *index];
    auto* generator =
        at::check_generator<GeneratorImpl>(value.isNone() ? default_generator(-1) : value.toGenerator());
    value = generator->draw(operands_.empty() ? 0 : operands_[0].device.numel());
  }

  // A value or a shape that depends on the data reaches the host only when the stream has drained.
  bool reports_to_host() const {
    if (op_.hasTag(at::Tag::data_dependent_output)) return true;
    if (!op_.hasTag(at::Tag::dynamic_output_shape) || schema_.name() == "aten::index") return false;
    auto given_size = schema_.argumentIndexWithName("output_size");
    return !given_size || stack_[base_ + *given_size].isNone();
  }

  // The results must exist before the kernel runs, so a rehearsal on zeros gives their shapes.
  // Returns false where that does not work.
  bool defer_kernel() {
    Stack arguments(frame().begin(), frame().end()), results = arguments;
    std::vector<Tensor> stand_ins;
    for (const Operand& operand : operands_) stand_ins.push_back(zeros_shaped_like(operand.cpu));
    for (size_t i = 0; i < arguments.size(); i++) {
      if (results[i].isGenerator()) results[i] = results[i].toGenerator().clone();
      replace_tensors(results[i], [&](const Tensor& tensor) {
        int64_t index = index_of(tensor);
        return index < 0 ? tensor : stand_ins[index];
      });
      // The host reads its own scalars as it launches.
      replace_tensors(arguments[i], [&](const Tensor& tensor) {
        bool keeps = index_of(tensor) >= 0 || tensor.unsafeGetTensorImpl()->is_wrapped_number();
        return keeps ? tensor : tensor.detach().clone();
      });
    }
    if (!rehearse(results, stand_ins)) return false;
    std::vector<Storage> outputs;
    for (IValue& value : results)
      replace_tensors(value, [&](const Tensor& result) {
        outputs.emplace_back();
        for (size_t i = 0; i < stand_ins.size(); i++)
          if (stand_ins[i].is_same(result)) return operands_[i].device;
        Tensor made = same_view_of(result, new_storage(result.storage().nbytes()), kSimKeys);
        if (const Block* block = block_of(made)) outputs.back() = block->bytes;
        return made;
      });
    defer(current_lane(), [op = op_, arguments = std::move(arguments), outputs]() mutable {
      op.redispatchBoxed(kCpuKeys, &arguments);
      auto output = outputs.begin();
      for (const IValue& value : arguments)
        for_each_tensor(value, [&](const Tensor& result) {
          if (const Storage& bytes = *output++) std::memcpy(bytes.mutable_data(), result.storage().data(), bytes.nbytes());
        });
    });
    stack_.resize(base_);
    stack_.insert(stack_.end(), results.begin(), results.end());
    return true;
  }

  bool rehearse(Stack& stack, const std::vector<Tensor>& stand_ins) const {
    try {
      op_.redispatchBoxed(kCpuKeys, &stack);
    } catch (const std::exception&) {
      return false;
    }
    bool usable = true;
    for (size_t i = 0; i < stand_ins.size(); i++) usable &= stand_ins[i].sizes() == operands_[i].cpu.sizes();
    for (const IValue& value : stack) {
      usable &= value.isTensor() || value.isTensorList();
      for_each_tensor(value, [&](const Tensor& result) {
        usable &= result.has_storage();
        for (const Tensor& stand_in : stand_ins) usable &= stand_in.is_same(result) || !stand_in.is_alias_of(result);
      });
    }
    return usable;
  }

  int64_t index_of(const Tensor& alias) const {
    for (size_t i = 0; i < operands_.size(); i++)
      if (operands_[i].cpu.is_same(alias)) return i;
    return -1;
  }

  static Tensor zeros_shaped_like(const Tensor& tensor) {
    Tensor zeros = at::detail::empty_strided_cpu(tensor.sizes(), tensor.strides(), tensor.scalar_type());
    if (size_t size = zeros.storage().nbytes()) std::memset(zeros.storage().mutable_data(), 0, size);
    return zeros;
  }

  static Storage new_storage(size_t size) {
    return Storage(Storage::use_byte_size_t(), size, device_allocator, /*resizable=*/true);
  }

  static Storage storage_holding(const Storage& bytes) {
    if (!defers())
      return Storage(Storage::use_byte_size_t(), bytes.nbytes(), adopt(bytes, current_device), device_allocator,
                     /*resizable=*/true);
    Storage pooled = new_storage(bytes.nbytes());
    if (bytes.nbytes()) std::memcpy(pooled.mutable_data(), bytes.data(), bytes.nbytes());
    return pooled;
  }

  void run_cpu_kernel() {
    try {
      if (is_dataless()) ledger.launches++;
      is_dataless() ? DatalessCall(op_, stack_, /*on_host=*/false).run() : op_.redispatchBoxed(kCpuKeys, &stack_);
    } catch (...) {
      follow_resizes();  // A kernel may resize its output before it raises.
      throw;
    }
    follow_resizes();
  }

  void follow_resizes() {
    for (const auto& [device, cpu, written] : operands_) {
      if (!written) continue;
      if (cpu.storage().data() != device.storage().data()) {
        device.storage().set_data_ptr_noswap(adopt(cpu.storage(), current_device));
        device.storage().set_nbytes(cpu.storage().nbytes());
      }
      if (device.sizes() != cpu.sizes() || device.strides() != cpu.strides())
        device.unsafeGetTensorImpl()->set_sizes_and_strides(cpu.sizes(), cpu.strides(), cpu.storage_offset());
    }
  }

  Tensor move_to_device(const Tensor& result, Launch& launch) {
    for (const Operand& operand : operands_)
      if (operand.cpu.is_same(result)) return operand.device;
    TORCH_CHECK_NOT_IMPLEMENTED(result.has_storage() && !result.is_quantized(),
                                "sim has only dense tensors, so it cannot run ", schema_.name());
    for (const Operand& operand : operands_)
      if (operand.cpu.is_alias_of(result)) return same_view_of(result, operand.device.storage(), kSimKeys);
    Tensor moved = same_view_of(result, storage_holding(result.storage()), kSimKeys);
    launch.writes(moved);
    return operands_.emplace_back(Operand{std::move(moved), result, true}).device;
  }

  const c10::OperatorHandle& op_;
  const c10::FunctionSchema& schema_;
  Stack& stack_;
  size_t base_;
  c10::SmallVector<Operand, 6> operands_;
  std::optional<Device> device_;
  bool blocking_index_ = false;
};

inline void compute(const c10::OperatorHandle& op, Stack* stack) { Call(op, *stack).run(); }

}  // namespace sim
