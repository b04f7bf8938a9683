# run.sh runs this, since it needs the doubles.
add_executable(test_drivers
  drivers/drivers.c drivers/startup.c drivers/launches.c drivers/streams.c drivers/graphs.c drivers/memory.c)
bevel_gpu_sources(TARGET test_drivers probe.cl)
target_link_libraries(test_drivers PRIVATE bevel_static bevel_internal bevel_system ${CMOCKA_LIBRARY} Threads::Threads)
