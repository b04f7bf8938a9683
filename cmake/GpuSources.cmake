# GPU kernels are compiled when a program first uses them, so the library carries their text.

# bevel_gpu_sources(<name>.cl...) defines `const char bv_<name>_source[]` for each of these files of
# the calling folder, which the generated gpu_sources/<name>.h declares.
function(bevel_gpu_sources)
  foreach(file IN LISTS ARGN)
    get_filename_component(name ${file} NAME_WE)
    set(stem ${PROJECT_BINARY_DIR}/generated/gpu_sources/${name})
    file(CONFIGURE OUTPUT ${stem}.h CONTENT "#pragma once\nextern const char bv_@name@_source[];\n" @ONLY)
    add_custom_command(OUTPUT ${stem}.c DEPFILE ${stem}.d
      DEPENDS ${CMAKE_CURRENT_FUNCTION_LIST_DIR}/Embed.cmake
      COMMAND ${CMAKE_COMMAND} -DROOT=${PROJECT_SOURCE_DIR}/src -DSOURCE=${CMAKE_CURRENT_LIST_DIR}/${file}
        -DNAME=${name} -DSTEM=${stem} -P ${CMAKE_CURRENT_FUNCTION_LIST_DIR}/Embed.cmake
      VERBATIM)
    target_sources(bevel_scalar PRIVATE ${stem}.c)
  endforeach()
endfunction()
