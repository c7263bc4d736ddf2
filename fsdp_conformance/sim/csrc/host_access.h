// Sees CPU operators read and write pinned memory, through the profiler's hook on the dispatcher.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/record_function.h>

#include "launch.h"
#include "metadata.h"

namespace sim {

// Composite operators are left out: they come back here as the operators that they are made of.
inline bool touches_data(const c10::OperatorHandle& op, c10::ArrayRef<const IValue> inputs) {
  if (op.schema().name() == "aten::copy_")
    return inputs[0].toTensor().is_cpu() && inputs[1].toTensor().is_cpu();
  return op.hasKernelForDispatchKey(c10::DispatchKey::CPU) && !changes_only_metadata(op.schema());
}

// The schemas of collectives do not say what they write. It is their first argument.
inline bool is_collective_output(const c10::FunctionSchema& schema, size_t index) {
  return index == 0 && schema.name().starts_with("c10d::") && schema.name() != "c10d::send";
}

inline std::unique_ptr<at::ObserverContext> observe_host_access(const at::RecordFunction& call) {
  auto inputs = call.inputs();
  bool any_pinned = false;
  for (const IValue& input : inputs)
    for_each_tensor(input, [&](const Tensor& tensor) { any_pinned |= is_pinned(tensor); });
  if (!any_pinned) return nullptr;
  auto name = call.operator_name();
  auto op = name ? c10::Dispatcher::singleton().findSchema(*name) : std::nullopt;
  if (!op || inputs.size() != op->schema().arguments().size() || !touches_data(*op, inputs)) return nullptr;

  const c10::FunctionSchema& schema = op->schema();
  Launch launch(schema.name(), kHost);
  for (size_t i = 0; i < inputs.size(); i++) {
    bool written = is_written(schema.arguments()[i]) || is_collective_output(schema, i);
    for_each_tensor(inputs[i], [&](const Tensor& tensor) {
      if (is_pinned(tensor)) launch.touches(tensor, written);
    });
  }
  launch.submit();
  return nullptr;
}

inline at::CallbackHandle watch_host_accesses() {
  return at::addGlobalCallback(
      at::RecordFunctionCallback(observe_host_access).needsInputs(true).scopes({at::RecordScope::FUNCTION}));
}

// For reads that bypass the dispatcher, such as Tensor.tolist.
inline void trace_host_read(const Tensor& tensor, std::string op) {
  if (is_pinned(tensor)) Launch(op, kHost).reads(tensor).submit();
}

}  // namespace sim
