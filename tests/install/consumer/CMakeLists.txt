# A user's project in one language: -DLANGUAGE=C -DSOURCE=app.c, or CXX and app.cpp.
cmake_minimum_required(VERSION 3.22)
project(consumer LANGUAGES ${LANGUAGE})
find_package(bevel 0.1 REQUIRED)

add_executable(shared ${SOURCE})
target_link_libraries(shared PRIVATE bevel::bevel)
if(TARGET bevel::bevel_static) # which a wheel lacks
  add_executable(static ${SOURCE})
  target_link_libraries(static PRIVATE bevel::bevel_static)
endif()
