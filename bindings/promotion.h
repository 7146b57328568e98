// Registers the memory of NumPy arrays with the core, which promotes those that are used often.
#pragma once

#include "errors.h"
#include "numpy_layout.h"

namespace commlib::python {

// No smaller array is registered.
inline size_t least_registered_bytes = SIZE_MAX;

// From now on. It needs learn_numpy_layout(), and does nothing if NumPy is not as we expect.
void start_registering_arrays();

// For an array that a call is about to use. It registers the memory if that is large and belongs to
// NumPy's default allocator or to a Result, and sees to it that the core hears of its end.
void register_array(const ArrayFields& array);

}  // namespace commlib::python
