#include "round.h"

namespace commlib::xla {
namespace {

void append_length(std::string& text, size_t length) {
  for (int shift = 0; shift < 32; shift += 8) text += static_cast<char>(length >> shift);
}

void* allocate_gathered(void* gathered, const commlib_tensor*, size_t bytes, uint32_t) try {
  auto& text = *static_cast<std::string*>(gathered);
  text.resize(bytes);
  return text.data();
} catch (const std::bad_alloc&) {
  return nullptr;
}

}  // namespace

// The format is that of `around_key` in training/signatures.py.
Round::Round(const Plan& plan, int64_t number) {
  const std::string digits = plan.is_unnamed ? std::to_string(number) : "";
  const size_t key_size = plan.key.size() + digits.size();
  const size_t size = plan.before_key.size() + 4 + key_size + plan.after_key.size();
  mine_.reserve(4 + size);
  append_length(mine_, size);
  mine_ += plan.before_key;
  append_length(mine_, key_size);
  mine_.append(plan.key).append(digits).append(plan.after_key);
}

commlib_status Round::run(commlib_comm* comm) {
  const int64_t size = std::ssize(mine_);
  const commlib_tensor in = {mine_.data(), COMMLIB_UINT8, 1, &size, nullptr, 0, 0, 0};
  commlib_options options = {};
  options.struct_size = sizeof options;
  options.allocate = allocate_gathered;
  options.allocate_context = &gathered_;
  if (const commlib_status status = commlib_allgather(comm, &in, nullptr, &options)) return status;

  is_unanimous_ = gathered_.size() == mine_.size() * commlib_size(comm);
  for (size_t start = 0; is_unanimous_ && start < gathered_.size(); start += size) {
    is_unanimous_ = gathered_.compare(start, size, mine_) == 0;
  }
  return COMMLIB_OK;
}

}  // namespace commlib::xla
