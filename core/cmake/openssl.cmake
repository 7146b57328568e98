# Defines OpenSSL::ssl and OpenSSL::crypto, or stops the build and says how to get them.

include(${CMAKE_CURRENT_LIST_DIR}/settings.cmake)
include(${CMAKE_CURRENT_LIST_DIR}/locate.cmake)

set(found "")
set(problems "")
set(named_libraries "")
commlib_setting(COMMLIB_STATIC_OPENSSL "Link a private copy of OpenSSL" static_openssl)
set(static "")
if(static_openssl)
  set(static STATIC)
endif()
commlib_locate(OpenSSL ${static}
  ROOT OPENSSL_ROOT HEADER openssl/ssl.h SYMBOL SSL_CTX_new_ex SOVERSION 3
  TARGETS OpenSSL::ssl OpenSSL::crypto PACKAGES "libssl-dev, openssl-devel or conda's openssl"
  MINIMUM 3.0 VERSION_HEADER openssl/opensslv.h
  VERSION_MACROS OPENSSL_VERSION_MAJOR OPENSSL_VERSION_MINOR OPENSSL_VERSION_PATCH)
if(problems)
  message(FATAL_ERROR "commlib needs OpenSSL 3 to encrypt its connections. ${problems}.")
endif()
message(STATUS "commlib uses ${found}")
