file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cpp)
add_library(analyzers STATIC ${sources})
target_link_libraries(analyzers PUBLIC trace_reader PRIVATE libraries::nlohmann_json libraries::zlib)
target_include_directories(analyzers PRIVATE "${CMAKE_CURRENT_BINARY_DIR}")

compile_by_folder(analyzers)
check_layers(analyzers analyzers)

# Writes {number, "name"} for each result code that a header's enumeration defines.
function(list_results header prefix output)
  file(READ "${CUDA13_ROOT}/include/${header}" text)
  string(REGEX MATCHALL "${prefix}[A-Za-z0-9_]* +=  *[0-9]+" results "${text}")
  list(TRANSFORM results REPLACE "([A-Za-z0-9_]+) += +([0-9]+)" "{\\2, \"\\1\"},\n")
  string(CONCAT content ${results})
  file(CONFIGURE OUTPUT ${output} CONTENT "${content}")
endfunction()
list_results(driver_types.h "cuda(Error|Success)" runtime_results.inc)
list_results(cuda.h "CUDA_(ERROR|SUCCESS)" driver_results.inc)
