#include "threads.h"

#include <set>
#include <system_error>

namespace commlib::net {
namespace {

// An alltoall has a connection for each peer and channel. The rest run on NCCL's own thread.
constexpr int kMaxWorkers = 64;
constexpr std::chrono::seconds kWorkerIdleLimit{1};
constexpr std::chrono::milliseconds kTickInterval{500};

std::atomic<int> worker_threads = 0;

struct Tickers {
  std::mutex mutex;
  std::set<Ticker*> all;
  bool has_thread = false;
};

Tickers& tickers() {
  static Tickers& tickers = *new Tickers;
  return tickers;
}

}  // namespace

std::thread start_thread(const char* name, std::function<void()> body) {
  return std::thread([name, body = std::move(body)] {
    sigset_t all;
    sigfillset(&all);
    pthread_sigmask(SIG_BLOCK, &all, nullptr);
    pthread_setname_np(pthread_self(), name);
    body();
  });
}

bool Worker::try_run() {
  std::unique_lock lock(mutex_);
  if (!has_thread_) {
    if (worker_threads >= kMaxWorkers) return false;
    if (thread_.joinable()) thread_.join();
    try {
      thread_ = start_thread("commlib-stream", [this] { serve(); });
    } catch (const std::system_error&) {
      return false;
    }
    has_thread_ = true;
    ++worker_threads;
  }
  is_busy_ = true;
  lock.unlock();
  changed_.notify_one();
  return true;
}

void Worker::serve() {
  std::unique_lock lock(mutex_);
  while (changed_.wait_for(lock, kWorkerIdleLimit, [&] { return is_busy_ || is_stopping_; }) &&
         !is_stopping_) {
    lock.unlock();
    task_();
    lock.lock();
    is_busy_ = false;
  }
  has_thread_ = false;
  --worker_threads;
}

void Worker::stop() {
  {
    const std::lock_guard lock(mutex_);
    is_stopping_ = true;
  }
  changed_.notify_one();
  if (thread_.joinable()) thread_.join();
}

Ticker::Ticker(std::function<void()> tick) : tick_(std::move(tick)) {
  const std::lock_guard lock(tickers().mutex);
  if (!tickers().has_thread) start_thread("commlib-idle", serve).detach();
  tickers().has_thread = true;
  tickers().all.insert(this);
}

Ticker::~Ticker() {
  const std::lock_guard lock(tickers().mutex);
  tickers().all.erase(this);
}

void Ticker::serve() {
  while (true) {
    std::this_thread::sleep_for(kTickInterval);
    const std::lock_guard lock(tickers().mutex);
    if (tickers().all.empty()) return void(tickers().has_thread = false);
    for (Ticker* ticker : tickers().all) ticker->tick_();
  }
}

}  // namespace commlib::net
