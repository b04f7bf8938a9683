add_library(bevel_internal INTERFACE)
target_include_directories(bevel_internal INTERFACE
  ${PROJECT_SOURCE_DIR}/include ${CMAKE_CURRENT_SOURCE_DIR} ${PROJECT_BINARY_DIR}/generated)
target_compile_definitions(bevel_internal INTERFACE
  BV_BUILT_TIERS=${BEVEL_BUILT_TIER_BITS}
  $<$<BOOL:${WIN32}>:BEVEL_EXPORTS>
  $<$<BOOL:${BEVEL_ADDRESS_SANITIZER}>:BV_ADDRESS_SANITIZER>)

add_library(bevel_scalar OBJECT)
target_link_libraries(bevel_scalar PRIVATE bevel_internal)
target_compile_definitions(bevel_scalar PRIVATE BV_TIER=scalar)
set_property(GLOBAL APPEND PROPERTY BEVEL_OBJECTS $<TARGET_OBJECTS:bevel_scalar>)

foreach(part os core gemm image memory io gpu dense quantized deform jagged random embedding network onnx recommender)
  include(${part}/sources.cmake)
endforeach()

set(system_libraries Threads::Threads m ${CMAKE_DL_LIBS})
if(WIN32)
  set(system_libraries ucrt advapi32)
endif()

get_property(objects GLOBAL PROPERTY BEVEL_OBJECTS)
add_library(bevel SHARED ${objects})
add_library(bevel_static STATIC ${objects})
foreach(library bevel bevel_static)
  add_library(bevel::${library} ALIAS ${library})
  target_include_directories(${library} PUBLIC
    $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include> $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)
  target_link_libraries(${library} PRIVATE ${system_libraries})
  set_target_properties(${library} PROPERTIES OUTPUT_NAME bevel LINKER_LANGUAGE C
    LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR} ARCHIVE_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
endforeach()
# A wheel holds no symbolic links, so there the one file has the name that the loader asks for.
if(NOT SKBUILD)
  set_target_properties(bevel PROPERTIES VERSION ${PROJECT_VERSION} SOVERSION ${PROJECT_VERSION_MAJOR})
elseif(NOT APPLE)
  set_target_properties(bevel PROPERTIES SOVERSION ${PROJECT_VERSION_MAJOR})
endif()
