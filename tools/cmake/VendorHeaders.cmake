# Finds NVIDIA's headers: in the packages that pip or ./dev installs, or else in a CUDA 13 toolkit.
# Defines the interface targets cuda13_headers (with NVML), cuda12_headers and nccl_headers.
include_guard(GLOBAL)

if(DEFINED ENV{GPUTRACE_CACHE})
  set(default_cache "$ENV{GPUTRACE_CACHE}")
elseif(DEFINED ENV{XDG_CACHE_HOME})
  set(default_cache "$ENV{XDG_CACHE_HOME}/gputrace")
else()
  set(default_cache "$ENV{HOME}/.cache/gputrace")
endif()
set(GPUTRACE_CACHE "${default_cache}" CACHE PATH "Where ./dev keeps its downloads")
set(cuda13_packages "${GPUTRACE_CACHE}/cuda13/packages/nvidia")
set(cuda12_packages "${GPUTRACE_CACHE}/cuda12/packages/nvidia")

# pip's build environment has a new name each time. The link gives it a constant one, for a compiler cache.
if(SKBUILD)
  find_package(Python REQUIRED COMPONENTS Interpreter)
  execute_process(COMMAND "${Python_EXECUTABLE}" -c "import nvidia.cu13 as p; print(p.__path__[0] + '/..', end='')"
                  OUTPUT_VARIABLE from_pip ERROR_QUIET)
  if(from_pip)
    set(cuda13_packages "${CMAKE_BINARY_DIR}/nvidia")
    file(CREATE_LINK "${from_pip}" "${cuda13_packages}" SYMBOLIC)
  endif()
endif()

find_path(CUDA13_ROOT include/cuda_runtime_api.h HINTS "${cuda13_packages}/cu13" NO_DEFAULT_PATH NO_CMAKE_FIND_ROOT_PATH)
find_path(CUDA13_ROOT include/cuda_runtime_api.h HINTS ENV CUDA_HOME PATHS /usr/local/cuda)
find_path(NCCL_INCLUDE nccl.h HINTS "${cuda13_packages}/nccl/include" NO_DEFAULT_PATH NO_CMAKE_FIND_ROOT_PATH)
find_path(NCCL_INCLUDE nccl.h HINTS "${CUDA13_ROOT}/include")
if(NOT CUDA13_ROOT OR NOT NCCL_INCLUDE)
  message(FATAL_ERROR "The CUDA 13 and NCCL headers were not found. Run './dev build', which installs them, "
                      "or set CUDA13_ROOT and NCCL_INCLUDE.")
endif()
file(STRINGS "${CUDA13_ROOT}/include/cuda_runtime_api.h" version REGEX "^#define +CUDART_VERSION +[0-9]+")
string(REGEX MATCH "[0-9]+" version "${version}")
if(version LESS 13000)
  message(FATAL_ERROR "${CUDA13_ROOT} is older than CUDA 13, whose headers the build needs to trace any version. "
                      "Run './dev build' or 'pip install .', which fetch them, or set CUDA13_ROOT.")
endif()

function(add_header_target name)
  add_library(${name} INTERFACE)
  target_include_directories(${name} SYSTEM INTERFACE ${ARGN})
endfunction()

add_header_target(cuda13_headers "${CUDA13_ROOT}/include")
add_header_target(nccl_headers "${NCCL_INCLUDE}")
# Only the tests need these.
add_header_target(cuda12_headers "${cuda12_packages}/cuda_runtime/include" "${cuda12_packages}/cuda_nvcc/include"
                  "${cuda12_packages}/cuda_cccl/include")
