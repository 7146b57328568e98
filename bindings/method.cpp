#include "method.h"

namespace commlib::python {

Method::Method(nb::handle type, std::string name, std::vector<Parameter> parameters,
               const std::string& doc, Function function)
    : name_(std::move(name)), parameters_(std::move(parameters)) {
  // inspect.signature() reads this first line.
  doc_ = name_ + "($self";
  for (const Parameter& parameter : parameters_) {
    if (parameter.keyword_only && most_positional_ == std::ssize(keywords_)) doc_ += ", *";
    doc_ += std::string(", ") + parameter.name;
    if (const nb::handle value = parameter.fallback) {
      // It takes only literals, which commlib.ANY is not.
      const bool is_literal =
          value.is_none() || PyLong_Check(value.ptr()) || PyUnicode_Check(value.ptr());
      doc_ += std::string("=") + (is_literal ? nb::repr(value).c_str() : "...");
    }
    most_positional_ += !parameter.keyword_only;
    keywords_.push_back(nb::steal(PyUnicode_InternFromString(parameter.name)));
  }
  doc_ += ")\n--\n\n" + doc;
  definition_ = {name_.c_str(), reinterpret_cast<PyCFunction>(reinterpret_cast<void*>(function)),
                 METH_FASTCALL | METH_KEYWORDS, doc_.c_str()};
  type.attr(name_.c_str()) =
      nb::steal(PyDescr_NewMethod(reinterpret_cast<PyTypeObject*>(type.ptr()), &definition_));
}

[[gnu::noinline]] size_t Method::find_equal(PyObject* keyword) const {
  for (size_t i = 0; i < keywords_.size(); ++i) {
    if (keywords_[i].equal(nb::handle(keyword))) return i;
  }
  raise(PyExc_TypeError, "%s() got an unexpected keyword argument %R", name_.c_str(), keyword);
}

void Method::match_keywords(PyObject* const* arguments, PyObject* keywords,
                            std::span<nb::handle> values) const {
  for (Py_ssize_t k = 0; k < Py_SIZE(keywords); ++k) {
    PyObject* keyword = PyTuple_GetItem(keywords, k);
    // A keyword that was written in the call is interned; one from a dictionary may not be.
    size_t i = 0;
    while (i < values.size() && !keywords_[i].is(keyword)) ++i;
    if (i == values.size()) i = find_equal(keyword);
    if (values[i].is_valid()) {
      raise(PyExc_TypeError, "%s() got two values for %s", name_.c_str(), parameters_[i].name);
    }
    values[i] = arguments[k];
  }
}

void Method::refuse_count(Py_ssize_t positional) const {
  raise(PyExc_TypeError, "%s() takes at most %zd positional arguments, but got %zd", name_.c_str(),
        most_positional_, positional);
}

void Method::refuse_missing(size_t index) const {
  raise(PyExc_TypeError, "%s() needs the argument %s", name_.c_str(), parameters_[index].name);
}

nb::object Method::Given::forward(const char* other) const {
  nb::list args;
  nb::dict kwargs;
  for (Py_ssize_t i = 0; i < positional; ++i) args.append(nb::handle(arguments[i]));
  for (Py_ssize_t i = 0; keywords && i < PyTuple_Size(keywords); ++i) {
    kwargs[nb::handle(PyTuple_GetItem(keywords, i))] = nb::handle(arguments[positional + i]);
  }
  return nb::handle(self).attr(other)(method.name_.c_str(), args, kwargs);
}

}  // namespace commlib::python
