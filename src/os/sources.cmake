string(TOLOWER ${CMAKE_SYSTEM_NAME} system)
include(os/${system}/sources.cmake)
