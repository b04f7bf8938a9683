find_library(CMOCKA_LIBRARY cmocka REQUIRED)

file(GLOB tests CONFIGURE_DEPENDS test_*.c)
if(BEVEL_SANITIZE MATCHES thread) # which would report the races that this test makes
  list(FILTER tests EXCLUDE REGEX "test_races\\.c$")
endif()
foreach(path IN LISTS tests)
  string(REGEX REPLACE ".*/test_(.*)\\.c$" "\\1" name ${path})
  add_executable(test_${name} test_${name}.c)
  target_link_libraries(test_${name} PRIVATE
    bevel_static bevel_internal ${CMOCKA_LIBRARY} Threads::Threads m)
  add_test(NAME ${name} COMMAND test_${name})
endforeach()

add_test(NAME check COMMAND bevel_cli check --device cpu --threads 3)
add_test(NAME demo COMMAND demo --small)
