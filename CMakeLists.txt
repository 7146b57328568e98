cmake_minimum_required(VERSION 3.24)

file(STRINGS pyproject.toml version_line REGEX "^version = ")
string(REGEX MATCH "[0-9]+\\.[0-9]+\\.[0-9]+" version "${version_line}")
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS pyproject.toml)
project(commlib VERSION ${version} LANGUAGES NONE)

if(NOT CMAKE_SYSTEM_NAME STREQUAL "Linux")
  message(FATAL_ERROR "commlib runs only on Linux, and this build is for ${CMAKE_SYSTEM_NAME}. "
                      "It needs Linux's memfd, futex and abstract sockets. On Windows, use WSL 2.")
endif()
enable_language(CXX)

# With older ones, C++20 does not include coroutines.
set(oldest_GNU 11)
set(oldest_Clang 14)
set(oldest ${oldest_${CMAKE_CXX_COMPILER_ID}})
if(oldest AND CMAKE_CXX_COMPILER_VERSION VERSION_LESS oldest)
  message(FATAL_ERROR "commlib needs GCC ${oldest_GNU} or Clang ${oldest_Clang}, or later, but "
                      "${CMAKE_CXX_COMPILER} is ${CMAKE_CXX_COMPILER_VERSION}. Set CXX to a newer one.")
endif()

option(COMMLIB_USE_INSTALLED_CORE "Link the Python module to an installed libcommlib" OFF)
set(COMMLIB_SANITIZE "" CACHE STRING "Build with sanitizers: address (with undefined) or thread")

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
if(NOT DEFINED CMAKE_INSTALL_LIBDIR)
  set(CMAKE_INSTALL_LIBDIR lib)
endif()
include(GNUInstallDirs)

if(COMMLIB_SANITIZE STREQUAL "address")
  set(sanitize -fsanitize=address,undefined -fno-sanitize-recover=all)
elseif(COMMLIB_SANITIZE STREQUAL "thread")
  set(sanitize -fsanitize=thread)
elseif(COMMLIB_SANITIZE)
  message(FATAL_ERROR "COMMLIB_SANITIZE must be address or thread, not '${COMMLIB_SANITIZE}'")
endif()
if(sanitize)
  add_compile_options(${sanitize} -g -fno-omit-frame-pointer)
  add_link_options(${sanitize})
endif()

# A process gets the first C++ runtime that is loaded. The system's is often too old for the
# frameworks of a conda environment, and the environment's may be too old for the system's compiler.
if(SKBUILD AND NOT COMMLIB_USE_INSTALLED_CORE)
  # So a wheel has a hidden copy of its own, unless the distribution left out libstdc++.a.
  include(CheckLinkerFlag)
  check_linker_flag(CXX -static-libstdc++ has_static_runtime)
  if(has_static_runtime)
    add_link_options("$<HOST_LINK:-static-libstdc++;LINKER:--exclude-libs,ALL>")
  endif()
  # The rest, such as libgcc_s, is sought where Python's own libraries are. A RUNPATH would turn
  # that off, and an RPATH does not.
  add_link_options("$<HOST_LINK:LINKER:--disable-new-dtags>")
endif()

if(COMMLIB_USE_INSTALLED_CORE)
  find_package(commlib ${PROJECT_VERSION} EXACT CONFIG REQUIRED)
else()
  add_subdirectory(core)
endif()
if(SKBUILD)
  add_subdirectory(bindings)
endif()
