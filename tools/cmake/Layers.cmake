# Makes a target's build fail if the includes under a top-level folder break that folder's Layers.cmake.
function(check_layers target folder)
  set(top "${PROJECT_SOURCE_DIR}/${folder}")
  file(GLOB_RECURSE files CONFIGURE_DEPENDS "${top}/*.cpp" "${top}/*.hpp")
  add_custom_command(OUTPUT layers.checked
                     COMMAND "${CMAKE_COMMAND}" "-DROOT=${PROJECT_SOURCE_DIR}" -DFOLDER=${folder} "-DLAYERS=${top}/Layers.cmake"
                             -P "${PROJECT_SOURCE_DIR}/tools/cmake/CheckLayers.cmake"
                     COMMAND "${CMAKE_COMMAND}" -E touch layers.checked
                     DEPENDS ${files} "${top}/Layers.cmake" COMMENT "Checking the layers of ${folder}/" VERBATIM)
  target_sources(${target} PRIVATE layers.checked)
endfunction()
