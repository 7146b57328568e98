#include "arguments.h"

#include <array>
#include <string>

namespace commlib::python {
namespace {

// commlib.ANY is no number, so that a rank which was computed wrongly is never taken for it.
enum class Wildcard { kAny };
nb::handle wildcard;

// By commlib_op. They are interned, as the same words are in a caller's source.
const std::array<nb::handle, 8>& op_names() {
  const auto intern = PyUnicode_InternFromString;
  static const std::array<nb::handle, 8> names = {intern("sum"), intern("mean"), intern("min"),
                                                  intern("max"), intern("prod"), intern("band"),
                                                  intern("bor"), intern("bxor")};
  return names;
}

}  // namespace

int64_t to_integer(nb::handle value, const char* name, int64_t limit) {
  const bool is_int = PyLong_CheckExact(value.ptr());
  if (!is_int && !PyIndex_Check(value.ptr())) {
    raise(PyExc_TypeError, "%s must be an integer, not %R", name, value.ptr());
  }
  int overflow = 0;
  int64_t number = is_int ? PyLong_AsLongAndOverflow(value.ptr(), &overflow) : 0;
  if (!is_int || overflow) number = PyNumber_AsSsize_t(value.ptr(), nullptr);
  if (number == -1 && PyErr_Occurred()) throw nb::python_error();
  if (number > limit || number < -limit) {
    raise(PyExc_ValueError, "%s is out of range: %R", name, value.ptr());
  }
  return number;
}

double to_limit(nb::handle timeout) {
  const double limit = timeout.is_none() ? -1 : PyFloat_AsDouble(timeout.ptr());
  if (!timeout.is_none() && !(limit >= 0)) {
    raise(PyErr_Occurred() ? PyExc_TypeError : PyExc_ValueError,
          "timeout must be None or a number of seconds that is not negative");
  }
  return limit;
}

nb::handle op_name(int op) { return op_names()[op]; }

int to_op(nb::handle value) {
  const auto& names = op_names();
  for (int op = 0; op < std::ssize(names); ++op) {
    if (value.is(names[op])) return op;
  }
  const bool is_text = PyUnicode_Check(value.ptr());
  for (int op = 0; is_text && op < std::ssize(names); ++op) {
    if (value.equal(names[op])) return op;
  }
  raise(is_text ? PyExc_ValueError : PyExc_TypeError,
        "op must be 'sum', 'mean', 'min', 'max', 'prod', 'band', 'bor' or 'bxor', not %R",
        value.ptr());
}

const int64_t* to_splits(nb::handle given, int ranks, const char* name,
                         std::vector<int64_t>& rows) {
  if (given.is_none()) return nullptr;
  const Py_ssize_t length = PyObject_Size(given.ptr());
  if (length != ranks) {
    raise(length < 0 ? PyExc_TypeError : PyExc_ValueError,
          "%s must have a number of rows for each of the %d ranks", name, ranks);
  }
  const std::string each = std::string("each of ") + name;
  for (int r = 0; r < ranks; ++r) {
    rows.push_back(to_integer(nb::object(given[nb::int_(r)]), each.c_str(), INT64_MAX));
  }
  return rows.data();
}

nb::handle bind_wildcard(nb::module_& module) {
  return wildcard = nb::enum_<Wildcard>(module, "Wildcard")
                        .value("ANY", Wildcard::kAny)
                        .export_values()
                        .attr("ANY");
}

int to_pattern(nb::handle value, const char* name) {
  return value.is(wildcard) ? COMMLIB_ANY : to_int(value, name);
}

}  // namespace commlib::python
