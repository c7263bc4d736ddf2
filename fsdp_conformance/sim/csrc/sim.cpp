// The only translation unit. It registers the parts, and the operators that Python calls.
#include <torch/library.h>

#include "autocast.h"
#include "compute.h"
#include "copy.h"
#include "hooks.h"
#include "host_access.h"
#include "metadata.h"
#include "streams.h"
#include "work.h"

namespace sim {
namespace {

using c10::DispatchKey;
using torch::CppFunction;

// Never destroyed, because destroying a Library takes its kernels away.
torch::Library& library(const char* name_space, DispatchKey key) {
  return *new torch::Library(torch::Library::IMPL, name_space, key, __FILE__, __LINE__);
}

// These have no CPU kernel of their own: they choose a backend by the device's type.
bool is_convolution(const std::string& name) {
  return name == "aten::convolution" || name == "aten::_convolution" || name == "aten::convolution_backward";
}

// A composite kernel outranks a fallback, so each operator that has a CPU kernel is claimed by name.
void claim_cpu_operators(torch::Library& aten) {
  auto& dispatcher = c10::Dispatcher::singleton();
  for (const c10::OperatorName& name : dispatcher.getAllOpNames()) {
    auto op = dispatcher.findSchema(name);
    if (!op || !name.name.starts_with("aten::") || op->hasKernelForDispatchKey(DispatchKey::PrivateUse1))
      continue;
    bool convolution = is_convolution(name.name) && name.overload_name.empty();
    if (!convolution && !op->hasKernelForDispatchKey(DispatchKey::CPU)) continue;
    aten.impl(c10::toString(name).c_str(), changes_only_metadata(op->schema())
                                               ? CppFunction::makeFromBoxedFunction<change_metadata>()
                                               : CppFunction::makeFromBoxedFunction<compute>());
  }
}

void install(bool deferred) {
  queues.on = deferred;
  c10::SetAllocator(kSim, device_allocator);
  c10::impl::registerDeviceGuard(kSim, new GuardImpl);
  at::RegisterPrivateUse1HooksInterface(new Hooks);

  torch::Library& aten = library("aten", DispatchKey::PrivateUse1);
  aten.impl("empty.memory_format", TORCH_FN(empty));
  aten.impl("empty_strided", TORCH_FN(empty_strided));
  aten.impl("scalar_tensor", TORCH_FN(scalar_tensor));
  aten.impl("set_", TORCH_FN(set_empty));
  aten.impl("record_stream", TORCH_FN(record_stream));
  aten.impl("_has_compatible_shallow_copy_type", TORCH_FN(can_share_implementation));
  aten.impl("_copy_from", TORCH_FN(copy_from));
  claim_cpu_operators(aten);
  library("_", DispatchKey::PrivateUse1).fallback(CppFunction::makeFromBoxedFunction<compute>());

  // `tensor.data = ...` asks this. Autograd's fallback would inspect both histories, and raise on a stale view.
  library("aten", DispatchKey::AutogradPrivateUse1)
      .impl("_has_compatible_shallow_copy_type", TORCH_FN(can_share_implementation));

  // copy_ reaches _copy_from without resolving lazy conjugation and negation; the aliases carry both.
  for (DispatchKey key : {DispatchKey::Conjugate, DispatchKey::Negative})
    library("aten", key).impl("_copy_from", CppFunction::makeFallthrough());

  library("_", DispatchKey::AutocastPrivateUse1).fallback(CppFunction::makeFallthrough());
  register_autocast(library("aten", DispatchKey::AutocastPrivateUse1));
}

// `fused` names operators that are one kernel on CUDA, and would otherwise be taken apart into several.
void drop_data(int64_t device_bytes, std::vector<std::string> fused) {
  TORCH_CHECK(!defers(), "sim cannot defer work in dataless mode. Unset FSDP_SIM_DEFERRED");
  memory.device_bytes = device_bytes;
  c10::SetCPUAllocator(new LazyAllocator, /*priority=*/1);
  dataless_mode = true;
  torch::Library& device = library("aten", DispatchKey::PrivateUse1);
  for (const std::string& name : fused) device.impl(name.c_str(), CppFunction::makeFromBoxedFunction<compute>());
  torch::Library& host = library("aten", DispatchKey::BackendSelect);
  auto& dispatcher = c10::Dispatcher::singleton();
  for (const c10::OperatorName& name : dispatcher.getAllOpNames()) {
    auto op = dispatcher.findSchema(name);
    if (!op || !name.name.starts_with("aten::") || op->hasKernelForDispatchKey(DispatchKey::BackendSelect))
      continue;
    bool computes = op->hasKernelForDispatchKey(DispatchKey::CPU) && !changes_only_metadata(op->schema());
    if (computes || (name.name == "aten::copy_" && name.overload_name.empty()))
      host.impl(c10::toString(name).c_str(), CppFunction::makeFromBoxedFunction<spare_host>());
  }
}

at::CallbackHandle host_watch;

void start_trace(int64_t locator_address) {
  trace.start("record_races()");
  locate_source = reinterpret_cast<int64_t (*)()>(locator_address);
  host_watch = watch_host_accesses();
}

std::string stop_trace() {
  at::removeCallback(host_watch);
  locate_source = nullptr;
  return trace.stop();
}

Tensor checked_cpu_alias(const Tensor& tensor, std::string op) {
  check_backed(tensor, op);
  return cpu_alias(tensor);
}

}  // namespace

TORCH_LIBRARY(sim, ops) {
  ops.def("install", install);
  ops.def("default_generator", [](int64_t device) -> at::Generator { return default_generator(device); });
  ops.def("cpu_alias", checked_cpu_alias);
  ops.def("launch_collective", launch_collective);
  ops.def("hold_stream", hold_stream);
  ops.def("await_start", await_start);
  ops.def("close_event", close_event);
  ops.def("sleep", sleep_on_current_stream);
  ops.def("track_origins", [](int64_t locator_address) { origins.start(locator_address); });
  ops.def("describe_origins", [](bool at_peak) { return origins.describe(at_peak); });
  ops.def("describe_reduction", describe_reduction);
  ops.def("start_trace", start_trace);
  ops.def("stop_trace", stop_trace);
  ops.def("trace_host_read", trace_host_read);
  ops.def("drop_data", drop_data);
  ops.def("is_known", [](const Tensor& tensor) { return is_known(tensor); });
  ops.def("is_readable", is_readable);
  ops.def("forget", forget);
  ops.def("pass_values", pass_values);
  ops.def("block_number", [](const Tensor& tensor) { return block_of(tensor) ? block_of(tensor)->id : int64_t(-1); });
  ops.def("start_ledger", [](int64_t locator_address) { ledger.start(locator_address); });
  ops.def("stop_ledger", [] { return ledger.stop(); });
  ops.def("launches", [] { return ledger.launches.load(); });
  ops.def("empty_cache", [] { ledger.add(Ledger::kEmptyCache); });
  ops.def("start_counting", [] { kernel_log.start("count_kernels()"); });
  ops.def("stop_counting", [] { return kernel_log.stop(); });
}

}  // namespace sim
