// commlib._xla_ffi. Its stub, src/commlib/_xla_ffi.pyi, is not generated: keep the two in step.
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "handler.h"

namespace commlib::xla {
namespace {

using namespace nb::literals;

// The handler's threads may drop the last reference to a lease or a plan. So these hold pointers
// of our own, which need no GIL for that.
struct LeaseObject {
  std::shared_ptr<Lease> lease;
};

struct PlanObject {
  std::shared_ptr<const Plan> plan;
};

std::string text_of(const nb::bytes& bytes) { return {bytes.c_str(), bytes.size()}; }

void bind_lease(nb::module_& module) {
  nb::class_<LeaseObject>(module, "Lease")
      .def("__init__",
           [](LeaseObject* self, uintptr_t comm) {
             new (self) LeaseObject{std::make_shared<Lease>(reinterpret_cast<commlib_comm*>(comm))};
           })
      .def("grant", [](LeaseObject& self, int64_t unnamed) { self.lease->grant(unnamed); })
      .def("revoke", [](LeaseObject& self) { return self.lease->revoke(); })
      .def(
          "wait_until_unused",
          [](LeaseObject& self, double seconds) { return self.lease->wait_until_unused(seconds); },
          nb::call_guard<nb::gil_scoped_release>())
      .def("use", [](LeaseObject& self) -> nb::object {
        const auto use = self.lease->use();
        if (!use) return nb::none();
        return nb::make_tuple(use->site, use->number, use->since);
      });
}

void make_plan(PlanObject* self, const LeaseObject& lease, const nb::bytes& before_key,
               const nb::bytes& key, const nb::bytes& after_key, bool is_unnamed, bool has_fabric,
               Kind kind, int32_t argument,
               const std::vector<std::pair<int32_t, std::vector<size_t>>>& batches, int32_t device,
               uintptr_t steps_left) {
  Plan plan = {.lease = lease.lease,
               .before_key = text_of(before_key),
               .key = text_of(key),
               .after_key = text_of(after_key),
               .is_unnamed = is_unnamed,
               .has_fabric = has_fabric,
               .kind = kind,
               .argument = argument,
               .batches = {},
               .device = device,
               .steps_left = reinterpret_cast<int64_t*>(steps_left)};
  for (const auto& [dtype, leaves] : batches) plan.batches.push_back({dtype, leaves});
  new (self) PlanObject{std::make_shared<Plan>(std::move(plan))};
}

void bind_plan(nb::module_& module) {
  nb::enum_<Kind>(module, "Kind")
      .value("allreduce", Kind::kAllreduce)
      .value("reducescatter", Kind::kReduceScatter)
      .value("allgather", Kind::kAllgather)
      .value("broadcast", Kind::kBroadcast)
      .value("alltoall", Kind::kAlltoall);
  nb::class_<PlanObject>(module, "Plan")
      .def("__init__", make_plan, "lease"_a, "before_key"_a, "key"_a, "after_key"_a, "is_unnamed"_a,
           "has_fabric"_a, "kind"_a, "argument"_a, "batches"_a, "device"_a, "steps_left"_a)
      .def("install", [](const PlanObject& self, uint64_t site) {
        const std::lock_guard lock(registry().mutex);
        registry().plans[site] = self.plan;
      });
}

void bind_invocation(nb::module_& module) {
  nb::class_<Invocation>(module, "Invocation")
      .def_prop_ro("number", [](const Invocation& self) { return self.number; })
      .def_prop_ro("error", [](const Invocation& self) { return self.error; })
      .def_prop_ro("gathered",
                   [](const Invocation& self) -> nb::object {
                     if (!self.gathered) return nb::none();
                     return nb::bytes(self.gathered->data(), self.gathered->size());
                   })
      .def("release", &Invocation::release)
      .def("transfer", [](Invocation& self, const PlanObject& plan) { self.transfer(*plan.plan); })
      .def("set_is_due", [](Invocation& self, const PlanObject& plan, bool is_due) {
        self.set_is_due(*plan.plan, is_due);
      });
}

}  // namespace
}  // namespace commlib::xla

NB_MODULE(_xla_ffi, module) {
  using namespace commlib::xla;
  nb::set_leak_warnings(false);

  bind_lease(module);
  bind_plan(module);
  bind_invocation(module);
  module.def("handlers", [](nb::object negotiate) {
    registry().negotiate = negotiate.release();
    nb::dict handlers;
    handlers["cpu"] = nb::capsule(reinterpret_cast<void*>(handle_on_cpu));
    handlers["CUDA"] = nb::capsule(reinterpret_cast<void*>(handle_on_gpu));
    return handlers;
  });
  module.def("failure", [] {
    const std::lock_guard lock(registry().mutex);
    return registry().failure;
  });
  module.def(
      "set_failure",
      [](const std::optional<std::string>& message) {
        const std::lock_guard lock(registry().mutex);
        registry().failure = message;
      },
      "message"_a.none());
}
