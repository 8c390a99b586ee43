# Installs the commands. A wheel has the same layout as a prefix, once pip has put it in place.
include(CheckLinkerFlag)

# pip's compiler often comes from a module or an environment that is gone by the time a job runs.
if(SKBUILD OR GPUTRACE_BUNDLES_LIBRARIES)
  check_linker_flag(CXX "-static-libstdc++;-static-libgcc" has_static_runtime)
  if(has_static_runtime)
    target_link_options(gputrace PRIVATE -static-libstdc++ -static-libgcc LINKER:--exclude-libs,ALL)
  endif()
endif()

if(GPUTRACE_BUNDLES_LIBRARIES)
  # RPATH, unlike RUNPATH, is searched before LD_LIBRARY_PATH. The second folder is the first one inside a wheel.
  target_link_options(gputrace PRIVATE LINKER:--disable-new-dtags)
  set_target_properties(gputrace PROPERTIES INSTALL_RPATH "$ORIGIN/../libexec/gputrace;$ORIGIN/../data/libexec/gputrace")
else()
  set_target_properties(gputrace PROPERTIES INSTALL_RPATH_USE_LINK_PATH ON)
endif()

if(SKBUILD)
  install(TARGETS gputrace RUNTIME DESTINATION "${SKBUILD_SCRIPTS_DIR}")
  # A wheel cannot hold links.
  install(CODE "file(COPY_FILE \"${SKBUILD_SCRIPTS_DIR}/gputrace\" \"${SKBUILD_SCRIPTS_DIR}/gputrace-report\")")
  # `pip install --target` drops lib/.
  install(TARGETS gputrace_shim LIBRARY DESTINATION libexec/gputrace)
  install(DIRECTORY python/gputrace DESTINATION "${SKBUILD_PLATLIB_DIR}" PATTERN __pycache__ EXCLUDE)
else()
  install(TARGETS gputrace RUNTIME DESTINATION bin)
  install(FILES "${CMAKE_BINARY_DIR}/bin/gputrace-report" DESTINATION bin)
endif()

install(DIRECTORY slurm DESTINATION share/gputrace USE_SOURCE_PERMISSIONS)
install(DIRECTORY kubernetes/ DESTINATION share/gputrace)

# A bare LD_PRELOAD=libgputrace.so is found through the loader's cache, so refresh that if it covers this folder.
if(NOT SKBUILD)
  install(CODE [[
    find_program(ldconfig ldconfig PATHS /sbin /usr/sbin)
    if(ldconfig AND NOT DEFINED ENV{DESTDIR})
      execute_process(COMMAND "${ldconfig}" -N -X -v OUTPUT_VARIABLE searched ERROR_QUIET)
      string(FIND "\n${searched}" "\n${CMAKE_INSTALL_PREFIX}/lib:" position)
      execute_process(COMMAND test -w /etc RESULT_VARIABLE is_read_only)
      if((position GREATER -1 OR CMAKE_INSTALL_PREFIX STREQUAL /usr) AND NOT is_read_only)
        message(STATUS "Running ldconfig")
        execute_process(COMMAND "${ldconfig}" -X)
      endif()
    endif()
  ]])
endif()
