# Most of a source file's build time goes to the standard library's headers and templates. So each folder is compiled
# as one unit, which is several times faster. Names in anonymous namespaces must therefore differ within a folder.
option(GPUTRACE_FOLDER_UNITS "Compile each folder's sources as one unit" ON)

function(compile_by_folder target)
  set_target_properties(${target} PROPERTIES UNITY_BUILD ${GPUTRACE_FOLDER_UNITS} UNITY_BUILD_MODE GROUP)
  get_target_property(sources ${target} SOURCES)
  foreach(source IN LISTS sources)
    cmake_path(ABSOLUTE_PATH source OUTPUT_VARIABLE path)
    cmake_path(GET path PARENT_PATH folder)
    cmake_path(GET folder FILENAME group)
    set_source_files_properties("${source}" PROPERTIES UNITY_GROUP ${group})
  endforeach()
endfunction()
