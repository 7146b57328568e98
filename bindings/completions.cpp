#include "completions.h"

#include <nanobind/stl/vector.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include <map>
#include <mutex>
#include <vector>

#include "request.h"

namespace commlib::python {
namespace {

// A list of keys, and a descriptor that is readable while it has any. The core's threads add to it
// without the GIL.
class Completions {
 public:
  Completions() : fd_(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)) {
    if (fd_ >= 0) return;
    PyErr_SetFromErrno(PyExc_OSError);
    throw nb::python_error();
  }
  Completions(const Completions&) = delete;
  ~Completions() {
    while (!watches_.empty()) unwatch(watches_.begin()->first);
    close(fd_);
  }

  int fileno() const { return fd_; }

  void post(int64_t key) {
    const std::lock_guard lock(mutex_);
    if (keys_.empty()) eventfd_write(fd_, 1);
    keys_.push_back(key);
  }

  std::vector<int64_t> take() {
    const std::lock_guard lock(mutex_);
    eventfd_t count;
    eventfd_read(fd_, &count);
    return std::exchange(keys_, {});
  }

  void watch(nb::object request, int64_t key) {
    commlib_request* const handle = handle_of(request);
    unwatch(key);
    Watch& watch = watches_.try_emplace(key, Watch{*this, key, std::move(request)}).first->second;
    const auto on_end = [](void* ended) {
      static_cast<Watch*>(ended)->owner.post(static_cast<Watch*>(ended)->key);
    };
    check(commlib_watch(handle, on_end, &watch));
  }

  void unwatch(int64_t key) {
    if (const auto watch = watches_.extract(key)) {
      commlib_unwatch(handle_of(watch.mapped().request), &watch.mapped());
    }
  }

 private:
  struct Watch {
    Completions& owner;
    int64_t key;
    nb::object request;
  };

  const int fd_;
  std::map<int64_t, Watch> watches_;  // the GIL guards these
  std::mutex mutex_;
  std::vector<int64_t> keys_;
};

}  // namespace

void bind_completions(nb::module_& module) {
  nb::class_<Completions>(module, "Completions")
      .def(nb::init<>())
      .def("fileno", &Completions::fileno)
      .def("post", &Completions::post)
      .def("take", &Completions::take)
      .def("watch", &Completions::watch)
      .def("unwatch", &Completions::unwatch);
}

}  // namespace commlib::python
