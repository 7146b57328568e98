// Methods in CPython's own calling convention. At 8 bytes, nanobind's dispatch of keyword arguments
// would take as long as the collective.
#pragma once

#include <array>
#include <span>
#include <string>
#include <vector>

#include "errors.h"

namespace commlib::python {

struct Parameter {
  const char* name;
  nb::object fallback = {};  // none: it is required
  bool keyword_only = false;
};

// One method's signature. It must live as long as the process.
class Method {
 public:
  using Function = PyObject* (*)(PyObject * self, PyObject* const* arguments, Py_ssize_t positional,
                                 PyObject* keywords);

  Method(nb::handle type, std::string name, std::vector<Parameter> parameters,
         const std::string& doc, Function function);

  // Fills in a value for each parameter, or raises TypeError.
  template <size_t Count>
  std::array<nb::handle, Count> match(PyObject* const* arguments, Py_ssize_t positional,
                                      PyObject* keywords) const {
    if (positional > most_positional_) refuse_count(positional);
    std::array<nb::handle, Count> values;
    for (size_t i = 0; i < Count; ++i) {
      if (Py_ssize_t(i) < positional) values[i] = arguments[i];
    }
    if (keywords) match_keywords(arguments + positional, keywords, values);
    for (size_t i = 0; i < Count; ++i) {
      if (!values[i] && !(values[i] = parameters_[i].fallback)) refuse_missing(i);
    }
    return values;
  }

  // The arguments of one call.
  struct Given {
    const Method& method;
    PyObject* self;
    PyObject* const* arguments;
    Py_ssize_t positional;
    PyObject* keywords;

    template <size_t Count>
    std::array<nb::handle, Count> match() const {
      return method.match<Count>(arguments, positional, keywords);
    }
    // Returns `self.other(name, args, kwargs)`.
    nb::object forward(const char* other) const;
  };

 private:
  void match_keywords(PyObject* const* arguments, PyObject* keywords,
                      std::span<nb::handle> values) const;
  size_t find_equal(PyObject* keyword) const;
  [[noreturn]] void refuse_count(Py_ssize_t positional) const;
  [[noreturn]] void refuse_missing(size_t index) const;

  const std::string name_;
  const std::vector<Parameter> parameters_;
  std::vector<nb::object> keywords_;
  Py_ssize_t most_positional_ = 0;
  std::string doc_;
  PyMethodDef definition_;
};

}  // namespace commlib::python
