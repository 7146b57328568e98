// The part of MPI that XLA's CPU collectives call, in the ABI of jaxlib's MPItrampoline.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <tuple>
#include <vector>

namespace commlib::xla_mpi {

// The name of one of MPItrampoline's variables, the value to give it, and its size. No function is
// exported, so none can take the place of a real MPI's in the same process.
using Symbol = std::tuple<std::string, uintptr_t, size_t>;

std::vector<Symbol> symbols();
// For all of MPI's other functions.
uintptr_t unsupported_function();

}  // namespace commlib::xla_mpi
