foreach(name build_network classify demo)
  add_executable(${name} ${name}.c)
  target_link_libraries(${name} PRIVATE bevel::bevel m)
endforeach()
