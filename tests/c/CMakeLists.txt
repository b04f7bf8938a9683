if(NOT CMOCKA_LIBRARY)
  find_library(CMOCKA_LIBRARY cmocka REQUIRED)
endif()

file(GLOB tests CONFIGURE_DEPENDS test_*.c)
if(BEVEL_SANITIZE MATCHES thread) # which would report the races that this test makes
  list(FILTER tests EXCLUDE REGEX "test_races\\.c$")
endif()
if(NOT CMAKE_SYSTEM_NAME STREQUAL "Linux") # seccomp, and signals from a timer
  list(FILTER tests EXCLUDE REGEX "test_(memory|races)\\.c$")
endif()
if(APPLE) # whose linker has no --wrap
  list(FILTER tests EXCLUDE REGEX "test_survival\\.c$")
endif()
foreach(path IN LISTS tests)
  string(REGEX REPLACE ".*/test_(.*)\\.c$" "\\1" name ${path})
  add_executable(test_${name} test_${name}.c)
  target_link_libraries(test_${name} PRIVATE
    bevel_static bevel_internal bevel_system ${CMOCKA_LIBRARY} Threads::Threads m)
  add_test(NAME ${name} COMMAND test_${name})
endforeach()

add_test(NAME check COMMAND bevel_cli check --device cpu --threads 3)
add_test(NAME demo COMMAND demo --small)
add_test(NAME build_network COMMAND build_network network.safetensors)

# All internal headers in one translation unit, so that a name with two meanings fails the build.
# Those of the vector layer, the GPU dialect and per-element templates need a build of their own,
# and so does any header that includes one.
set(not_host "(simd/|gpu/dialect/|core/element\\.h)")
file(GLOB_RECURSE headers RELATIVE ${PROJECT_SOURCE_DIR}/src CONFIGURE_DEPENDS
  ${PROJECT_SOURCE_DIR}/src/*.h)
list(FILTER headers EXCLUDE REGEX "^(${not_host}|os/(posix|windows)/)")
set(before "")
while(NOT headers STREQUAL before)
  set(before "${headers}")
  foreach(header IN LISTS before)
    file(STRINGS ${PROJECT_SOURCE_DIR}/src/${header} needs REGEX "^#include \"(${not_host})")
    if(needs)
      list(REMOVE_ITEM headers ${header})
      string(APPEND not_host "|${header}")
    endif()
  endforeach()
endwhile()
list(TRANSFORM headers REPLACE ".+" "#include \"\\0\"\n")
list(JOIN headers "" includes)
file(CONFIGURE OUTPUT all_headers.c CONTENT "@includes@" @ONLY)
add_library(all_headers OBJECT ${CMAKE_CURRENT_BINARY_DIR}/all_headers.c)
target_link_libraries(all_headers PRIVATE bevel_internal)
target_compile_options(all_headers PRIVATE -Werror)
set_target_properties(all_headers PROPERTIES EXPORT_COMPILE_COMMANDS OFF)
