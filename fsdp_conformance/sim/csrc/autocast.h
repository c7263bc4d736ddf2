// Autocast with the lists that CUDA uses. Boxed kernels compile much faster than a template per operator.
#pragma once

#include <ATen/autocast_mode.h>
#include <torch/library.h>

#include <span>

#include "device.h"

namespace sim {

using Arguments = std::span<IValue>;
using CastPolicy = void (*)(const c10::FunctionSchema&, Arguments);

inline void cast_all(Arguments arguments, c10::ScalarType dtype) {
  for (IValue& argument : arguments)
    replace_tensors(argument,
                    [&](const Tensor& tensor) { return at::autocast::cached_cast(dtype, tensor, kSim); });
}

inline void to_lower_precision(const c10::FunctionSchema&, Arguments arguments) {
  cast_all(arguments, at::autocast::get_autocast_dtype(kSim));
}

inline void to_float(const c10::FunctionSchema&, Arguments arguments) { cast_all(arguments, c10::kFloat); }

inline void to_widest(const c10::FunctionSchema&, Arguments arguments) {
  c10::ScalarType widest = at::autocast::get_autocast_dtype(kSim);
  for (const IValue& argument : arguments)
    for_each_tensor(argument,
                    [&](const Tensor& tensor) { widest = at::autocast::prioritize(widest, tensor, kSim); });
  cast_all(arguments, widest);
}

inline void ask_for_float_result(const c10::FunctionSchema& schema, Arguments arguments) {
  IValue& dtype = arguments[schema.argumentIndexWithName("dtype").value()];
  if (dtype.isNone() && at::autocast::is_eligible(arguments[0].toTensor(), kSim)) dtype = c10::kFloat;
}

inline void refuse(const c10::FunctionSchema& schema, Arguments) {
  TORCH_CHECK(false, schema.name(),
              " is unsafe to autocast. Use binary_cross_entropy_with_logits or BCEWithLogitsLoss");
}

template <CastPolicy policy>
void autocast(const c10::OperatorHandle& op, Stack* stack) {
  c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::DispatchKey::AutocastPrivateUse1);
  policy(op.schema(), Arguments(*stack).last(op.schema().arguments().size()));
  op.callBoxed(stack);
}

template <CastPolicy policy>
void register_policy(torch::Library& aten, std::initializer_list<const char*> ops) {
  for (const char* op : ops) aten.impl(op, torch::CppFunction::makeFromBoxedFunction<autocast<policy>>());
}

inline void register_autocast(torch::Library& aten) {
#define SIM_OP_NAME(op, ...) #op __VA_OPT__("." #__VA_ARGS__),
  register_policy<to_lower_precision>(aten, {AT_FORALL_LOWER_PRECISION_FP(SIM_OP_NAME)});
  register_policy<to_float>(aten, {AT_FORALL_FP32(SIM_OP_NAME) "norm.Scalar", "norm.ScalarOpt_dim"});
  register_policy<ask_for_float_result>(aten, {AT_FORALL_FP32_SET_OPT_DTYPE(SIM_OP_NAME)});
  register_policy<to_widest>(aten, {AT_FORALL_PROMOTE(SIM_OP_NAME)});
  register_policy<refuse>(aten, {"binary_cross_entropy"});
#undef SIM_OP_NAME
}

}  // namespace sim
