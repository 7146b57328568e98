#include "collectives/envelope.h"

#include "base/error.h"

namespace commlib::envelope {
namespace {

size_t extents_size(size_t ndim) { return ndim > 1 ? ndim * sizeof(int64_t) : 0; }

void require_intact(bool condition) {
  if (!condition) throw Error{COMMLIB_FAILED, "a peer sent a damaged envelope"};
}

}  // namespace

std::byte* write(Transfer::Buffer& envelope, const View& in, uint64_t serial, bool follows) {
  const Shape& shape = in.shape();
  const DtypeInfo* opaque = shape.is_opaque() ? find_opaque_dtype(shape.dtype) : nullptr;
  const Header header = {in.bytes(), serial, uint8_t(opaque ? Header::kOpaque : shape.dtype),
                         uint8_t(shape.ndim), follows};
  const size_t extents = extents_size(shape.ndim), name = opaque ? std::strlen(opaque->name) : 0;
  void* at = envelope.reset(sizeof header + extents + (opaque ? sizeof(uint64_t) + name : 0) +
                            header.tail_size());
  at = mempcpy(at, &header, sizeof header);
  if (extents) at = mempcpy(at, shape.dims.data(), extents);
  if (opaque) at = mempcpy(mempcpy(at, &opaque->size, sizeof(uint64_t)), opaque->name, name);
  return static_cast<std::byte*>(at);
}

void read(const Transfer::Buffer& envelope, Shape& shape) {
  require_intact(envelope.size() >= sizeof(Header));
  const Header header = header_of(envelope);
  const size_t extents = extents_size(header.ndim);
  const size_t fixed = sizeof header + extents + header.tail_size();
  require_intact(header.ndim <= COMMLIB_MAX_DIMS && envelope.size() >= fixed);
  const std::byte* const after_header = envelope.data() + sizeof header;

  uint64_t item = 0;
  if (header.dtype == Header::kOpaque) {
    require_intact(envelope.size() > fixed + sizeof item);
    std::memcpy(&item, after_header + extents, sizeof item);
    const auto* name = reinterpret_cast<const char*>(after_header + extents + sizeof item);
    shape.dtype = opaque_dtype({name, envelope.size() - fixed - sizeof item}, item);
  } else {
    require_intact(is_numeric(header.dtype) && envelope.size() == fixed);
    item = kDtypes[shape.dtype = header.dtype].size;
  }

  int64_t* dims = shape.reset_dims(header.ndim);
  if (extents) {
    std::memcpy(dims, after_header, extents);
  } else if (header.ndim) {
    *dims = static_cast<int64_t>(header.bytes / item);
  }
  auto bytes = static_cast<int64_t>(item);
  for (const int64_t extent : shape.dims) {
    require_intact(extent >= 0 && !__builtin_mul_overflow(bytes, extent, &bytes));
  }
  require_intact(static_cast<uint64_t>(bytes) == header.bytes);
}

}  // namespace commlib::envelope
