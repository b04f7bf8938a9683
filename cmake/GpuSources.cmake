# GPU kernels are compiled when a program first uses them, so the library carries their text.

# bevel_gpu_sources([TARGET <target>] <name>.cl...) defines `const char *const bv_<name>_source[]` for each of
# these files of the calling folder, which the generated gpu_sources/<name>.h declares.
function(bevel_gpu_sources)
  cmake_parse_arguments(arg "" TARGET "" ${ARGN})
  if(NOT arg_TARGET)
    set(arg_TARGET bevel_scalar)
  endif()
  foreach(file IN LISTS arg_UNPARSED_ARGUMENTS)
    get_filename_component(name ${file} NAME_WE)
    set(stem ${PROJECT_BINARY_DIR}/generated/gpu_sources/${name})
    file(CONFIGURE OUTPUT ${stem}.h CONTENT "#pragma once\nextern const char *const bv_@name@_source[];\n" @ONLY)
    add_custom_command(OUTPUT ${stem}.c DEPFILE ${stem}.d
      DEPENDS ${CMAKE_CURRENT_FUNCTION_LIST_DIR}/Embed.cmake
      COMMAND ${CMAKE_COMMAND} -DROOT=${PROJECT_SOURCE_DIR}/src -DSOURCE=${CMAKE_CURRENT_LIST_DIR}/${file}
        -DNAME=${name} -DSTEM=${stem} -P ${CMAKE_CURRENT_FUNCTION_LIST_DIR}/Embed.cmake
      VERBATIM)
    target_sources(${arg_TARGET} PRIVATE ${stem}.c)
  endforeach()
endfunction()
