# Programs built by nvcc, linked against the simulated host's libraries.
find_program(NVCC nvcc HINTS "${CUDA13_ROOT}/bin" NO_DEFAULT_PATH REQUIRED)
set(output "${CMAKE_BINARY_DIR}/programs")
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY "${output}")
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY "${output}")
set(for_a100 -gencode arch=compute_80,code=sm_80)

function(nvcc_object name source)
  add_custom_command(
    OUTPUT ${name}.o
    COMMAND "${NVCC}" -ccbin "${CMAKE_CXX_COMPILER}" -allow-unsupported-compiler -std=c++17 -g -Xcompiler -fPIC
            "-I${NCCL_INCLUDE}" ${ARGN} -c "${CMAKE_CURRENT_SOURCE_DIR}/${source}" -o ${name}.o
    DEPENDS ${source} support.cuh
    VERBATIM)
  add_custom_target(${name}_object DEPENDS ${name}.o)
endfunction()

function(program name kind object)
  if(kind STREQUAL "library")
    add_library(${name} MODULE ${object}.o)
  else()
    add_executable(${name} ${object}.o)
  endif()
  set_target_properties(${name} PROPERTIES LINKER_LANGUAGE CXX)
  target_link_libraries(${name} PRIVATE ${ARGN})
  add_dependencies(${name} ${object}_object)
endfunction()

nvcc_object(demo demo.cu ${for_a100})
program(demo executable demo sim_cudart13 sim_nccl)
add_custom_target(demo_programs DEPENDS demo simulate sim_audit sim_cuda sim_nvml)

nvcc_object(faults faults.cu ${for_a100})
program(faults_shared executable faults sim_cudart13)
program(faults_static executable faults sim_cudart13_static)

nvcc_object(launches launches.cu ${for_a100})
program(launches executable launches sim_cudart13)

nvcc_object(forms forms.cu ${for_a100})
nvcc_object(forms_per_thread forms.cu ${for_a100} --default-stream per-thread)
program(forms_shared executable forms sim_cudart13 sim_cuda)
program(forms_static executable forms sim_cudart13_static sim_cuda)
program(forms_per_thread executable forms_per_thread sim_cudart13 sim_cuda)

nvcc_object(extension extension.cu ${for_a100})
nvcc_object(extension_ptx extension.cu -gencode arch=compute_75,code=compute_75)
program(extension library extension sim_cudart13)
program(extension_ptx library extension_ptx sim_cudart13)
program(extension_private library extension sim_cudart13_static)

# Against NVIDIA's own libraries, which get as far as they can without a GPU.
set(REAL_RUNTIME_FOLDER "${CUDA13_ROOT}/lib" CACHE PATH "Has NVIDIA's runtime for the processor that is built for")
program(faults_real_shared executable faults "${REAL_RUNTIME_FOLDER}/libcudart.so.13")
program(faults_real_static executable faults "${REAL_RUNTIME_FOLDER}/libcudart_static.a" ${CMAKE_DL_LIBS} pthread rt)

# The same client against each major version of the runtime, loadable side by side.
foreach(major 12 13)
  add_library(client${major} MODULE client.c)
  target_link_libraries(client${major} PRIVATE sim_cudart${major})
endforeach()
add_library(python_layout MODULE python_layout.cpp)
target_link_libraries(python_layout PRIVATE inspect)

add_library(next_user MODULE next_user.c)
target_link_libraries(next_user PRIVATE ${CMAKE_DL_LIBS})

# For the tests that the job is unharmed and that the evidence survives.
nvcc_object(numbered harm/numbered.cu ${for_a100})
program(awkward executable numbered sim_cudart13 ${CMAKE_DL_LIBS})
target_sources(awkward PRIVATE harm/awkward.cpp)
# Lazy binding takes kilobytes of stack, which would hide what the shim takes.
target_link_options(awkward PRIVATE LINKER:-z,now)
program(kill_storm executable numbered sim_cudart13 trace_reader)
target_sources(kill_storm PRIVATE harm/kill_storm.cpp)
add_library(early MODULE harm/early.c)
target_link_libraries(early PRIVATE sim_cudart13)
add_library(no_shared_mappings MODULE harm/no_shared_mappings.c)
add_executable(signal_log harm/signal_log.c)
add_library(instant_splits MODULE harm/instant_splits.c)
add_executable(helper harm/helper.c)
target_link_libraries(helper PRIVATE sim_cudart13)
add_library(thrower MODULE thrower.cpp)

if(NOT CMAKE_CROSSCOMPILING)
  find_package(PkgConfig REQUIRED)
  pkg_check_modules(fuse REQUIRED IMPORTED_TARGET fuse3)
  add_executable(slow_fs harm/slow_fs.c)
  target_compile_options(slow_fs PRIVATE -Wno-unused-parameter)
  target_link_libraries(slow_fs PRIVATE PkgConfig::fuse)
endif()
