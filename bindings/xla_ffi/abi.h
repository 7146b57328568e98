// The parts of XLA's C FFI that the handler uses, so that the build needs no jaxlib. A test
// compares them with jaxlib's own header.
#pragma once

#include <cstddef>
#include <cstdint>

namespace commlib::xla {

// The oldest version of the FFI that has all of these. Later ones accept it.
inline constexpr int kMajorVersion = 0, kMinorVersion = 1;

inline constexpr int kMetadataExtension = 1;
inline constexpr int kUnknownError = 2;

struct Context;
struct Error;

struct Extension {
  size_t struct_size;
  int type;
  Extension* next;
};

// Most structures start with this.
struct Header {
  size_t struct_size;
  Extension* extensions;
};

struct Version {
  Header header;
  int major, minor;
};

struct Metadata {
  size_t struct_size;
  Version version;
  uint32_t traits;
};

// A call with this extension only asks the handler to describe itself.
struct MetadataExtension {
  Extension extension;
  Metadata* metadata;
};

// In C order, which the lowering asks for.
struct Buffer {
  Header header;
  int dtype;
  void* data;
  int64_t ndim;
  int64_t* shape;
};

// A call's operands, or its results.
struct Buffers {
  Header header;
  int64_t count;
  int* kinds;
  Buffer** items;
};

struct Scalar {
  int dtype;
  void* value;
};

struct Attributes {
  Header header;
  int64_t count;
  int* kinds;
  void** names;
  void** items;
};

struct CreateError {
  Header header;
  const char* message;
  int code;
};

struct DestroyError {
  Header header;
  Error* error;
};

struct GetStream {
  Header header;
  Context* context;
  void* stream;
};

struct Allocate {
  Header header;
  Context* context;
  size_t size, alignment;
  void* data;
};

struct Free {
  Header header;
  Context* context;
  size_t size;
  void* data;
};

struct Api {
  Header header;
  Version version;
  void* internal;
  Error* (*create_error)(CreateError*);
  void* describe_error;
  void (*destroy_error)(DestroyError*);
  void* register_handler;
  Error* (*get_stream)(GetStream*);
  void* types_and_state[4];
  Error* (*allocate)(Allocate*);
  Error* (*free)(Free*);
};

struct CallFrame {
  Header header;
  const Api* api;
  Context* context;
  int stage;
  Buffers operands, results;
  Attributes attributes;
};

// The header of a structure that we pass to XLA.
template <class Arguments>
inline constexpr Header kHeader = {sizeof(Arguments), nullptr};

}  // namespace commlib::xla
