# Finds OpenSSL 3, or stops the build and says how to get it.

find_package(OpenSSL QUIET COMPONENTS SSL Crypto)
if(NOT OPENSSL_FOUND OR OPENSSL_VERSION VERSION_LESS 3)
  set(problem "its headers and libraries were not found")
  if(OPENSSL_FOUND)
    set(problem "the one in ${OPENSSL_INCLUDE_DIR} is ${OPENSSL_VERSION}")
  endif()
  message(FATAL_ERROR
    "commlib needs OpenSSL 3.0 or later to encrypt its connections, but ${problem}. Install it:\n"
    "  apt install libssl-dev\n  dnf install openssl-devel\n  conda install openssl\n"
    "If it is in a folder of its own, set OPENSSL_ROOT_DIR to that.")
endif()
