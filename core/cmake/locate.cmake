# Finds one library, and makes sure that this compiler can use it.
#
# A search adds to one of two lists of its caller: `found`, or `problems`. A library whose
# location the user gave also goes into `named_libraries`.

# Ends the calling function with the problem in its variable `why`. Where the user has named what
# to use, in the setting `named_by`, a problem stops the build.
macro(commlib_give_up)
  if(named_by)
    message(FATAL_ERROR "${named_by} cannot be used: ${why}.")
  endif()
  string(REPLACE ";" "," why "${why}")
  set(problems ${problems} "${why}" PARENT_SCOPE)
  return()
endmacro()

# The line of a compiler's output that says the most.
function(commlib_first_error output out)
  string(REGEX MATCH "[^\n]*(error ?:|fatal|cannot find|undefined reference|format|not found)[^\n]*"
    line "${output}")
  if(NOT line)
    set(line "${output}")
  endif()
  string(STRIP "${line}" line)
  string(REGEX REPLACE "\\.$" "" line "${line}")
  set(${out} "${line}" PARENT_SCOPE)
endfunction()

function(commlib_header_version header macros out)
  set(parts "")
  if(EXISTS "${header}")
    foreach(macro IN LISTS macros)
      file(STRINGS "${header}" line REGEX "^# *define +${macro}[ \t]+[0-9]+")
      string(REGEX MATCH "[ \t]([0-9]+)" line "${line}")
      list(APPEND parts ${CMAKE_MATCH_1})
    endforeach()
  endif()
  list(JOIN parts . version)
  set(${out} "${version}" PARENT_SCOPE)
endfunction()

# Gives the error, or nothing. This fails for a library of another processor, and for one in /usr
# where the compiler has a system root of its own, as conda's do.
function(commlib_try_link header symbol targets out)
  set(folder ${CMAKE_CURRENT_BINARY_DIR}/probes/${symbol})
  file(WRITE ${folder}/probe.cpp "#if !__has_include(<${header}>)
#error it does not see ${header}
#endif
extern \"C\" char ${symbol}();
int main() { return ${symbol}(); }
")
  try_compile(COMMLIB_LINKS ${folder} ${folder}/probe.cpp OUTPUT_VARIABLE output
    LINK_LIBRARIES ${targets} LINK_OPTIONS LINKER:--allow-shlib-undefined)
  set(error "")
  if(NOT COMMLIB_LINKS)
    commlib_first_error("${output}" error)
  endif()
  set(${out} "${error}" PARENT_SCOPE)
endfunction()

# Defines each of TARGETS. UCX::ucp is libucp.so, or libucp.a with STATIC, and so on.
function(commlib_locate label)
  cmake_parse_arguments(PARSE_ARGV 1 arg STATIC
    "ROOT;HEADER;SYMBOL;PACKAGES;MINIMUM;VERSION_HEADER;SOVERSION" "TARGETS;VERSION_MACROS;HINTS")
  commlib_location(${arg_ROOT} "Where ${label} is installed" root)
  set(named_by "")
  if(root)
    set(named_by ${arg_ROOT})
    find_path(headers ${arg_HEADER} PATHS "${root}" PATH_SUFFIXES include
      NO_DEFAULT_PATH NO_CMAKE_FIND_ROOT_PATH NO_CACHE)
    set(why "${root} has no include/${arg_HEADER}")
  else()
    find_path(headers ${arg_HEADER} HINTS ${arg_HINTS} ENV CONDA_PREFIX ENV CPATH
      PATH_SUFFIXES include NO_CACHE)
    set(why "${label} was not found: install ${arg_PACKAGES}, or set ${arg_ROOT}")
  endif()
  if(NOT headers)
    commlib_give_up()
  endif()
  string(REGEX REPLACE "/include/?$" "" prefix "${headers}")

  if(arg_MINIMUM)
    commlib_header_version("${headers}/${arg_VERSION_HEADER}" "${arg_VERSION_MACROS}" version)
    if(NOT version)
      set(why "${headers}/${arg_VERSION_HEADER} does not give ${label}'s version")
      string(APPEND why ": ${arg_MINIMUM} or later is needed")
      commlib_give_up()
    elseif(version VERSION_LESS arg_MINIMUM)
      set(why "${label} ${version} in ${prefix} is too old: ${arg_MINIMUM} or later is needed")
      commlib_give_up()
    endif()
    string(APPEND label " ${version}")
  endif()

  foreach(target IN LISTS arg_TARGETS)
    string(REGEX REPLACE ".*::" "" name ${target})
    unset(library)
    # A wheel has no link without the version.
    set(files lib${name}.so lib${name}.so.${arg_SOVERSION})
    set(kind SHARED)
    if(arg_STATIC)
      set(files lib${name}.a)
      set(kind STATIC)
    endif()
    # Only beside the header, so that the two cannot come from different installations.
    find_library(library NAMES ${files} PATHS "${prefix}"
      PATH_SUFFIXES lib/${CMAKE_LIBRARY_ARCHITECTURE} lib64 lib
      NO_DEFAULT_PATH NO_CMAKE_FIND_ROOT_PATH NO_CACHE)
    if(NOT library)
      list(GET files 0 file)
      set(why "${prefix} has the headers of ${label}, but no ${file}")
      commlib_give_up()
    endif()
    add_library(${target} ${kind} IMPORTED)
    if(arg_STATIC)
      # Part of libc only from glibc 2.34 on.
      target_link_libraries(${target} INTERFACE -pthread ${CMAKE_DL_LIBS})
    endif()
    set_target_properties(${target} PROPERTIES
      IMPORTED_LOCATION "${library}" INTERFACE_INCLUDE_DIRECTORIES "${headers}")
  endforeach()

  commlib_try_link(${arg_HEADER} ${arg_SYMBOL} "${arg_TARGETS}" error)
  if(error)
    set(why "${CMAKE_CXX_COMPILER} cannot build with ${label} in ${prefix}: ${error}")
    commlib_give_up()
  endif()
  set(found ${found} "${label} in ${prefix}" PARENT_SCOPE)
  if(root)
    set(named_libraries ${named_libraries} "${library}" PARENT_SCOPE)
  endif()
endfunction()
