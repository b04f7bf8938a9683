# For builds that are for another system than this one.

# The extension's part that depends on the system needs no Python to be compiled and linked.
add_library(python_host SHARED ${PROJECT_SOURCE_DIR}/python/extension/host.c)
target_link_libraries(python_host PRIVATE Threads::Threads ${CMAKE_DL_LIBS})

set(BEVEL_TEST_SOURCES "" CACHE PATH "The folder that fetch.sh has filled")
if(NOT BEVEL_TESTS)
  return()
endif()
add_library(cmocka STATIC ${BEVEL_TEST_SOURCES}/cmocka/src/cmocka.c)
target_include_directories(cmocka SYSTEM PUBLIC ${BEVEL_TEST_SOURCES}/cmocka/include ${BEVEL_TEST_SOURCES}/include)
target_compile_definitions(cmocka PRIVATE
  HAVE_INTTYPES_H HAVE_SIGNAL_H HAVE_STRINGS_H HAVE_STRUCT_TIMESPEC HAVE_GCC_THREAD_LOCAL_STORAGE)
target_compile_options(cmocka PRIVATE -w)
set(CMOCKA_LIBRARY cmocka PARENT_SCOPE)
