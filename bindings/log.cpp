#include "log.h"

#include <pthread.h>
#include <unistd.h>

#include <chrono>
#include <condition_variable>
#include <deque>
#include <mutex>
#include <optional>
#include <string>
#include <thread>
#include <utility>

#include "imports.h"

namespace commlib::python {

namespace {

// How long records wait for the GIL, or for a handler, before they are printed on stderr.
constexpr std::chrono::seconds kLoggerTimeout{2};

// The logger and `for_rank` of commlib._util.log. Never released.
PyObject *logger = nullptr, *logger_for_rank = nullptr;

struct LogRecord {
  int32_t level, rank;
  std::string message;

  int python_level() const { return 30 - 10 * level; }

  void print() const {
    constexpr const char* kNames[] = {"error", "warning", "info", "debug"};
    const std::string line = std::string("commlib ") + kNames[level - COMMLIB_LOG_ERROR] +
                             " (rank " + std::to_string(rank) + "): " + message + "\n";
    [[maybe_unused]] const ssize_t written = write(STDERR_FILENO, line.data(), line.size());
  }

  // No nb::object here: an interpreter that is ending may unwind this thread without the GIL.
  void log() const {
    PyObject* adapter = PyObject_CallFunction(logger_for_rank, "i", rank);
    PyObject* result = adapter ? PyObject_CallMethod(adapter, "log", "iN", python_level(),
                                                     decode(message).release().ptr())
                               : nullptr;
    if (!result) {
      PyErr_WriteUnraisable(logger);
      print();
    }
    Py_XDECREF(result);
    Py_XDECREF(adapter);
  }
};

// Logger.getEffectiveLevel, but with no bytecode, which could run a signal handler.
int read_logger_level() {
  const nb::error_scope in_flight;
  nb::object each = nb::borrow(logger);
  for (; !each.is_none(); each = nb::getattr(each, "parent", nb::none())) {
    int level = 0;
    if (nb::try_cast(nb::getattr(each, "level", nb::none()), level) && level) return level;
  }
  return 0;
}

// No thread waits for the GIL while it holds the mutex.
class LogQueue {
 public:
  void push(LogRecord record) {
    Lock lock(mutex_);
    const bool is_enabled = record.python_level() >= level_;
    // The program may have lowered the logger's level since it was read, so a record below it is
    // kept for flush(). It starts no thread.
    records_.push_back(std::move(record));
    has_log_records = true;
    if (is_enabled) start_threads(lock);
  }

  // Drops the records below `level`, and returns whether any others have yet to be emitted.
  bool set_level(int level) {
    const Lock lock(mutex_);
    level_ = level;
    std::erase_if(records_, [&](const LogRecord& each) { return each.python_level() < level; });
    return !is_idle();
  }

  // Call it without the GIL.
  void flush() {
    Lock lock(mutex_);
    if (!records_.empty()) start_threads(lock);
    changed_.wait_for(lock, 2 * kLoggerTimeout, [&] { return is_idle(); });
  }

  void stop() {
    Lock lock(mutex_);
    is_stopped_ = true;
    print_all(lock);
  }

  // For a forked child, which has none of the threads, and must not repeat its parent's records.
  LogQueue* empty_copy() const {
    auto* copy = new LogQueue;
    copy->level_ = level_;
    copy->is_stopped_ = is_stopped_;
    return copy;
  }

 private:
  using Lock = std::unique_lock<std::mutex>;

  bool is_idle() const { return records_.empty() && !is_forwarding_ && !is_watching_; }

  void start_threads(Lock& lock) {
    if (is_stopped_ || !start(&LogQueue::watch, is_watching_) ||
        !start(&LogQueue::forward, is_forwarding_)) {
      print_all(lock);
    }
  }

  // Returns whether the thread runs.
  bool start(void (LogQueue::*body)(Lock&), bool& is_running) try {
    if (is_running) return true;
    std::thread([this, body, &is_running] {
      pthread_setname_np(pthread_self(), "commlib-log");
      Lock lock(mutex_);
      while (!records_.empty()) (this->*body)(lock);
      is_running = false;
      changed_.notify_all();
    }).detach();
    return is_running = true;
  } catch (const std::exception&) {
    return false;
  }

  void forward(Lock& lock) {
    if (is_stopped_) return print_all(lock);
    lock.unlock();
    const PyGILState_STATE gil = PyGILState_Ensure();
    while (const std::optional<LogRecord> record = pop()) record->log();
    PyGILState_Release(gil);
    lock.lock();
  }

  void watch(Lock& lock) {
    const uint64_t before = popped_;
    const auto has_moved = [&] { return records_.empty() || popped_ != before; };
    if (!changed_.wait_for(lock, kLoggerTimeout, has_moved)) print_all(lock);
  }

  std::optional<LogRecord> pop() {
    const Lock lock(mutex_);
    if (records_.empty()) return {};
    LogRecord record = std::move(records_.front());
    records_.pop_front();
    ++popped_;
    changed_.notify_all();
    return record;
  }

  void print_all(Lock& lock) {
    const std::deque<LogRecord> records = std::exchange(records_, {});
    const int level = level_;
    changed_.notify_all();
    lock.unlock();
    for (const LogRecord& record : records) {
      if (record.python_level() >= level) record.print();
    }
    lock.lock();
  }

  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<LogRecord> records_;
  uint64_t popped_ = 0;
  int level_ = 0;  // the logger's, when it was last read
  bool is_forwarding_ = false, is_watching_ = false, is_stopped_ = false;
};

// Never destroyed: its threads and the core's may outlive static destructors.
LogQueue* log_queue = new LogQueue;
[[maybe_unused]] const int fork_handler =
    pthread_atfork(nullptr, nullptr, [] { log_queue = log_queue->empty_copy(); });

}  // namespace

void queue_log_record(void*, int32_t level, int32_t rank, const char* message) {
  // Python's init logs a fuller report, which covers the paths that the core does not know.
  if (std::string(message).starts_with("protection: ")) return;
  log_queue->push({level, rank, message});
}

void start_log_forwarding() {
  logger_for_rank = Import{"commlib._util.log", "for_rank"}.get().ptr();
  logger = Import{"commlib._util.log", "logger"}.get().ptr();
  log_queue->set_level(read_logger_level());
}

void wait_for_log_records() {
  has_log_records = false;
  if (!log_queue->set_level(read_logger_level())) return;
  PyThreadState* thread = PyEval_SaveThread();
  log_queue->flush();
  PyEval_RestoreThread(thread);
}

void stop_log_forwarding() {
  if (logger) wait_for_log_records();
  log_queue->stop();
  // A thread that started in between must be out of the interpreter before that ends.
  if (logger) wait_for_log_records();
}

}  // namespace commlib::python
