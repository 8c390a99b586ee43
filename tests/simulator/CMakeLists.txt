# The simulated GPU host: stand-ins for NVIDIA's libraries and the launcher that swaps them in. See docs/contributing/simulator.md.
find_package(Python3 REQUIRED COMPONENTS Interpreter)
find_package(Threads REQUIRED)
# Static and hidden, so that they cannot clash with a framework's own copies.
find_library(SIM_ZSTD libzstd.a REQUIRED)
find_library(SIM_LZ4 liblz4.a REQUIRED)
# The real libraries are only asked for the names that they export.
find_file(SIM_REAL_CUDART12 libcudart.so.12 HINTS "${cuda12_packages}/cuda_runtime/lib" NO_DEFAULT_PATH REQUIRED)
find_file(SIM_REAL_CUDART13 libcudart.so.13 HINTS "${CUDA13_ROOT}" PATH_SUFFIXES lib lib64 NO_DEFAULT_PATH REQUIRED)
find_library(SIM_REAL_NCCL libnccl.so.2 HINTS "${NCCL_INCLUDE}/../lib" REQUIRED)
find_program(SIM_PTXAS ptxas HINTS "${cuda12_packages}/cuda_nvcc/bin" NO_DEFAULT_PATH REQUIRED)

set(output "${CMAKE_BINARY_DIR}/simulator")
set(CMAKE_ARCHIVE_OUTPUT_DIRECTORY "${output}")
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY "${output}")
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY "${output}")
include_directories(.)
add_compile_options(-O1)  # Builds much faster than -O2, and runs about as fast here.
add_custom_target(simulator)

function(add_objects name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "" "HEADERS;SOURCES")
  add_library(${name} OBJECT ${arg_SOURCES})
  target_link_libraries(${name} PRIVATE ${arg_HEADERS})
  compile_by_folder(${name})
endfunction()

# Writes NAME.c, with bodies for the exports that OBJECTS lacks, and the linker script NAME.map.
function(generate_exports name kind objects)
  add_custom_command(
    OUTPUT ${name}.c ${name}.map
    COMMAND Python3::Interpreter "${CMAKE_CURRENT_SOURCE_DIR}/generate/exports.py" ${kind} ${name}
            $<TARGET_OBJECTS:${objects}> ${ARGN}
    DEPENDS generate/exports.py ${objects} $<TARGET_OBJECTS:${objects}>
    COMMAND_EXPAND_LISTS VERBATIM)
endfunction()

function(add_fat_binary name ptx)
  add_custom_command(
    OUTPUT ${name}.c
    COMMAND Python3::Interpreter "${CMAKE_CURRENT_SOURCE_DIR}/generate/fat_binary.py" "${SIM_PTXAS}"
            "${CMAKE_CURRENT_SOURCE_DIR}/${ptx}" ${name}.c
    DEPENDS generate/fat_binary.py ${ptx}
    VERBATIM)
  add_library(${name} OBJECT ${name}.c)
endfunction()

# Linking a stand-in also brings the headers that it implements. Calls within it bind locally, as in NVIDIA's
# libraries, unless it is INTERPOSABLE. Once loaded it stays, unless it is UNLOADABLE.
function(add_stand_in name file major)
  cmake_parse_arguments(PARSE_ARGV 3 arg "VERSIONED;INTERPOSABLE;UNLOADABLE" "KIND;OBJECTS;NAMES_FROM" "HEADERS;LINK")
  set(options "--names-from=${arg_NAMES_FROM}")
  if(arg_VERSIONED)
    list(APPEND options --symbol-version=lib${file}.so.${major})
  endif()
  generate_exports(${name} ${arg_KIND} ${arg_OBJECTS} ${options})
  add_library(${name} SHARED ${name}.c)
  set(script "${CMAKE_CURRENT_BINARY_DIR}/${name}.map")
  set_target_properties(${name} PROPERTIES OUTPUT_NAME ${file} SUFFIX .so.${major} LINKER_LANGUAGE CXX
                                           LINK_DEPENDS "${script}")
  target_compile_options(${name} PRIVATE -O0)
  target_link_libraries(${name} PRIVATE ${arg_OBJECTS} ${arg_LINK} Threads::Threads ${CMAKE_DL_LIBS}
                                INTERFACE ${arg_HEADERS})
  target_link_options(${name} PRIVATE "${script}" LINKER:-z,defs)
  if(NOT arg_UNLOADABLE)
    target_link_options(${name} PRIVATE LINKER:-z,nodelete)
  endif()
  if(NOT arg_INTERPOSABLE)
    target_link_options(${name} PRIVATE LINKER:-Bsymbolic)
  endif()
  add_dependencies(simulator ${name})
endfunction()

add_objects(sim_machine SOURCES common/machine.cpp)
add_objects(sim_ledger SOURCES common/ledger.cpp common/health.cpp)

file(GLOB driver_sources CONFIGURE_DEPENDS driver/*.cpp)
add_objects(sim_cuda_objects HEADERS cuda13_headers SOURCES ${driver_sources})
add_stand_in(sim_cuda cuda 1 UNLOADABLE KIND driver OBJECTS sim_cuda_objects
             NAMES_FROM "${CUDA13_ROOT}/include/cudaTypedefs.h"
             HEADERS cuda13_headers LINK sim_machine sim_ledger "${SIM_ZSTD}" "${SIM_LZ4}")
add_custom_command(TARGET sim_cuda POST_BUILD
                   COMMAND "${CMAKE_COMMAND}" -E create_symlink libcuda.so.1 "${output}/libcuda.so")

add_objects(sim_nvml_objects HEADERS cuda13_headers SOURCES libraries/nvml.cpp)
add_stand_in(sim_nvml nvidia-ml 1 KIND nvml OBJECTS sim_nvml_objects NAMES_FROM "${CUDA13_ROOT}/include/nvml.h"
             HEADERS cuda13_headers LINK sim_machine sim_ledger)

# In a folder of its own, so that a search of the library path does not find it.
add_objects(sim_cupti_objects HEADERS cuda13_headers SOURCES libraries/cupti.cpp)
add_stand_in(sim_cupti cupti 13 VERSIONED KIND cupti OBJECTS sim_cupti_objects HEADERS cuda13_headers)
set_target_properties(sim_cupti PROPERTIES LIBRARY_OUTPUT_DIRECTORY "${output}/cupti")

add_fat_binary(sim_cublas_kernels libraries/cublas.ptx)
file(GLOB runtime_sources CONFIGURE_DEPENDS runtime/*.cpp)
foreach(major 12 13)
  set(runtime sim_cudart${major})
  set(headers cuda${major}_headers)

  add_objects(${runtime}_objects HEADERS ${headers} SOURCES ${runtime_sources})
  target_compile_definitions(${runtime}_objects PRIVATE SIM_SHARED_RUNTIME)
  add_stand_in(${runtime} cudart ${major} VERSIONED KIND runtime OBJECTS ${runtime}_objects
               NAMES_FROM "${SIM_REAL_CUDART${major}}" HEADERS ${headers})

  generate_exports(${runtime}_static runtime ${runtime}_objects "--names-from=${SIM_REAL_CUDART${major}}")
  add_library(${runtime}_static STATIC ${runtime_sources} ${runtime}_static.c)
  set_target_properties(${runtime}_static PROPERTIES OUTPUT_NAME cudart${major}_static C_VISIBILITY_PRESET hidden
                                                     CXX_VISIBILITY_PRESET hidden VISIBILITY_INLINES_HIDDEN ON)
  target_link_libraries(${runtime}_static PUBLIC ${headers} Threads::Threads ${CMAKE_DL_LIBS})
  compile_by_folder(${runtime}_static)
  add_dependencies(simulator ${runtime}_static)

  add_objects(sim_cublas${major}_objects HEADERS ${headers} SOURCES libraries/cublas.cpp)
  add_stand_in(sim_cublas${major} cublas ${major} VERSIONED KIND cublas OBJECTS sim_cublas${major}_objects
               LINK sim_cublas_kernels ${runtime}_static)
  add_stand_in(sim_cublasLt${major} cublasLt ${major} VERSIONED KIND cublas_lt OBJECTS sim_cublas${major}_objects
               LINK sim_cublas_kernels ${runtime}_static)
endforeach()

# With runtime 12 inside, one NCCL serves CUDA 12 and CUDA 13 drivers alike.
add_fat_binary(sim_nccl_kernels nccl/kernels.ptx)
file(GLOB nccl_sources CONFIGURE_DEPENDS nccl/*.cpp)
add_objects(sim_nccl_objects HEADERS cuda12_headers nccl_headers SOURCES ${nccl_sources})
target_compile_options(sim_nccl_objects PRIVATE -fsemantic-interposition)
add_stand_in(sim_nccl nccl 2 INTERPOSABLE KIND nccl OBJECTS sim_nccl_objects NAMES_FROM "${SIM_REAL_NCCL}"
             HEADERS nccl_headers LINK sim_machine sim_nccl_kernels sim_cudart12_static)

add_library(sim_audit MODULE launcher/audit.c)
set_target_properties(sim_audit PROPERTIES OUTPUT_NAME simulate-audit)
target_compile_options(sim_audit PRIVATE -ffreestanding -fno-stack-protector -fno-sanitize=all)
target_link_options(sim_audit PRIVATE -nostdlib -fno-sanitize=all LINKER:-z,defs)

add_executable(simulate launcher/simulate.cpp launcher/host_files.cpp)
target_link_libraries(simulate PRIVATE sim_machine)
foreach(target sim_audit simulate)
  target_compile_definitions(${target} PRIVATE STAND_IN_FOLDER="${output}")
  add_dependencies(simulator ${target})
endforeach()
