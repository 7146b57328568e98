// Algorithms are coroutines. They read like blocking code, yet one thread can advance many of
// them, stop at a deadline, or abandon one by destroying it.
#pragma once

#include <coroutine>
#include <cstddef>
#include <exception>
#include <utility>

#include "base/recycling.h"

namespace commlib {

// Starts when called, and runs until it first has to wait. Await it before starting another.
// An empty one has nothing left to do, which spares a quick function the cost of a frame.
class [[nodiscard]] Task {
 public:
  struct promise_type : Recycled {
    promise_type() {}  // or a coroutine's arguments would initialise its members

    std::coroutine_handle<> parent = std::noop_coroutine();
    std::exception_ptr exception;

    struct Return : std::suspend_always {
      std::coroutine_handle<> await_suspend(std::coroutine_handle<promise_type> self) noexcept {
        return self.promise().parent;
      }
    };
    Task get_return_object() { return Task(Handle::from_promise(*this)); }
    std::suspend_never initial_suspend() { return {}; }
    Return final_suspend() noexcept { return {}; }
    void return_void() {}
    void unhandled_exception() { exception = std::current_exception(); }
  };

  Task() = default;
  Task(Task&& other) noexcept : handle_(std::exchange(other.handle_, {})) {}
  Task& operator=(Task other) noexcept {
    std::swap(handle_, other.handle_);
    return *this;
  }
  ~Task() {
    if (handle_) handle_.destroy();
  }

  explicit operator bool() const { return static_cast<bool>(handle_); }

  bool await_ready() const { return !handle_ || handle_.done(); }
  void await_suspend(std::coroutine_handle<> parent) { handle_.promise().parent = parent; }
  void await_resume() const {
    if (handle_ && handle_.promise().exception) std::rethrow_exception(handle_.promise().exception);
  }

 private:
  using Handle = std::coroutine_handle<promise_type>;
  explicit Task(Handle handle) : handle_(handle) {}
  Handle handle_;
};

// Where a chain of tasks has stopped, and what it waits for.
class Fiber {
  template <class Condition>
  struct Until {
    Fiber& fiber;
    Condition condition;

    // A task that never has to wait still stops now and then, so that deadlines are checked.
    bool await_ready() { return ++fiber.waits_ % 16 != 0 && condition(); }
    void await_suspend(std::coroutine_handle<> task) {
      fiber.stopped_ = task;
      fiber.awaiter_ = this;
      fiber.ready_ = [](void* self) -> bool { return static_cast<Until*>(self)->condition(); };
    }
    void await_resume() {}
  };

 public:
  // Await the result. `condition` is not asked again once it has held.
  template <class Condition>
  Until<Condition> until(Condition condition) {
    return {*this, std::move(condition)};
  }

  // Resumes the chain if it can go on.
  bool poll() {
    if (!ready_(awaiter_)) return false;
    stopped_.resume();
    return true;
  }

 private:
  std::coroutine_handle<> stopped_;
  bool (*ready_)(void*) = nullptr;
  void* awaiter_ = nullptr;
  unsigned waits_ = 0;
};

}  // namespace commlib
