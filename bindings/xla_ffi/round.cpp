#include "round.h"

#include "digest.h"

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
Round::Round(const Plan& plan, int64_t number) : has_fabric_(plan.has_fabric) {
  const std::string digits = plan.is_unnamed ? std::to_string(number) : "";
  const size_t key_size = plan.key.size() + digits.size();
  const size_t size = plan.before_key.size() + 4 + key_size + plan.after_key.size();
  mine_.reserve(4 + size);
  append_length(mine_, size);
  mine_ += plan.before_key;
  append_length(mine_, key_size);
  mine_.append(plan.key).append(digits).append(plan.after_key);
}

// The calls are those of `PrivateGather` in communicator/privacy.py.
commlib_status Round::run(commlib_comm* comm) {
  if (has_fabric_) {
    if (const commlib_status status = gather(comm, digest_of(mine_), false)) return status;
    if (is_unanimous_) return COMMLIB_OK;
  }
  return gather(comm, mine_, has_fabric_);
}

std::string Round::gathered(commlib_comm* comm) const {
  if (!is_unanimous_) return gathered_;
  std::string all;
  for (int rank = 0; rank < commlib_size(comm); ++rank) all += mine_;
  return all;
}

commlib_status Round::gather(commlib_comm* comm, const std::string& part, bool is_private) {
  const int64_t size = std::ssize(part);
  auto* data = const_cast<char*>(part.data());
  const commlib_tensor in = {data, COMMLIB_UINT8, 1, &size, nullptr, 0, 0, 0};
  commlib_options options = {};
  options.struct_size = sizeof options;
  options.allocate = allocate_gathered;
  options.allocate_context = &gathered_;
  options.is_private = is_private;
  if (const commlib_status status = commlib_allgather(comm, &in, nullptr, &options)) return status;

  is_unanimous_ = gathered_.size() == part.size() * commlib_size(comm);
  for (size_t start = 0; is_unanimous_ && start < gathered_.size(); start += size) {
    is_unanimous_ = gathered_.compare(start, size, part) == 0;
  }
  return COMMLIB_OK;
}

}  // namespace commlib::xla
