# Finds the open-source libraries: on this system, or else on conda-forge, which needs no root.
# Defines libraries::NAME for fmt, CLI11, nlohmann_json, elfutils, unwind, zstd, lz4 and zlib.
include_guard(GLOBAL)
include(CheckCXXSourceCompiles)

if(SKBUILD)
  set(default_source auto)
else()
  set(default_source system)
endif()
set(GPUTRACE_LIBRARIES ${default_source} CACHE STRING "Where libraries come from: system, conda-forge, auto for either, or debian to ship copies of the system's")
if(NOT GPUTRACE_LIBRARIES MATCHES "^(system|conda-forge|auto|debian)$")
  message(FATAL_ERROR "GPUTRACE_LIBRARIES is '${GPUTRACE_LIBRARIES}'; it must be system, conda-forge, auto or debian.")
endif()

string(CONCAT how_to_install
  "Install them in one of these ways, and try again:\n"
  "  apt-get install libfmt-dev libcli11-dev nlohmann-json3-dev libdw-dev libunwind-dev libzstd-dev liblz4-dev zlib1g-dev\n"
  "  dnf install fmt-devel cli11-devel json-devel elfutils-devel libunwind-devel libzstd-devel lz4-devel zlib-devel\n"
  "  conda install -c conda-forge fmt=9 cli11 nlohmann_json elfutils libunwind zstd lz4-c zlib   (then set CMAKE_PREFIX_PATH=$CONDA_PREFIX)\n")

# Asks the compiler, since one with its own sysroot does not see all that CMake does.
function(require_usable name header expression)
  set(CMAKE_REQUIRED_LIBRARIES libraries::${name})
  set(CMAKE_REQUIRED_QUIET ON)
  check_cxx_source_compiles("#include <${header}>\nint main() { return ${expression}; }" has_${name})
  if(NOT has_${name})
    unset(has_${name} CACHE)
    set(missing ${missing} ${name} PARENT_SCOPE)
  endif()
endfunction()

macro(find_c_library name header expression)
  find_path(${name}_INCLUDE ${header})
  set(files "")
  foreach(library ${ARGN})
    find_library(${library}_LIBRARY ${library})
    list(APPEND files ${${library}_LIBRARY})
  endforeach()
  if(${name}_INCLUDE AND NOT files MATCHES NOTFOUND)
    target_include_directories(libraries::${name} INTERFACE "${${name}_INCLUDE}")
    target_link_libraries(libraries::${name} INTERFACE ${files})
    require_usable(${name} ${header} "${expression}")
  else()
    list(APPEND missing ${name})
  endif()
endmacro()

macro(find_cxx_library name target header expression)
  find_package(${name} QUIET)
  if(${name}_FOUND)
    target_link_libraries(libraries::${name} INTERFACE ${target})
    require_usable(${name} ${header} "${expression}")
  else()
    list(APPEND missing ${name})
  endif()
endmacro()

foreach(name fmt CLI11 nlohmann_json elfutils unwind zstd lz4 zlib)
  add_library(libraries::${name} INTERFACE IMPORTED)
endforeach()

# Only the part of libunwind for other processes is linked. Some builds of the other part define the functions that
# C++ exceptions use, and must come after libgcc. LLVM's library of the same name has no such part.
set(remote_unwind unwind-${CMAKE_SYSTEM_PROCESSOR})

set(shipped_libraries libdw.so.1 libelf.so.1 lib${remote_unwind}.so.8 libunwind.so.8 libzstd.so.1 liblz4.so.1 libz.so.1
                      liblzma.so.5 libbz2.so.1.0)

set(missing "")
if(NOT GPUTRACE_LIBRARIES STREQUAL conda-forge)
  find_cxx_library(fmt fmt::fmt fmt/core.h "fmt::format(\"{}\", 1).empty()")
  find_cxx_library(CLI11 CLI11::CLI11 CLI/Version.hpp "sizeof(char[CLI11_VERSION_MAJOR - 1])")
  find_cxx_library(nlohmann_json nlohmann_json::nlohmann_json nlohmann/json_fwd.hpp "sizeof(nlohmann::ordered_json*)")
  find_c_library(elfutils elfutils/libdwfl.h "dwfl_errno() + elf_errno()" dw elf)
  find_c_library(unwind libunwind-ptrace.h "unw_create_addr_space(nullptr, 0) == nullptr" ${remote_unwind})
  find_c_library(zstd zstd.h "ZSTD_versionNumber()" zstd)
  find_c_library(lz4 lz4.h "LZ4_versionNumber()" lz4)
  find_c_library(zlib zlib.h "*zlibVersion()" z)
  if(NOT missing)
    if(GPUTRACE_LIBRARIES STREQUAL debian)
      include("${CMAKE_CURRENT_LIST_DIR}/DebianLibraries.cmake")
    endif()
    return()
  endif()
  list(JOIN missing ", " missing)
  set(missing "These libraries are missing or unusable: ${missing}. ")
  if(NOT GPUTRACE_LIBRARIES STREQUAL auto)
    message(FATAL_ERROR "${missing}${how_to_install}")
  endif()
endif()

set(fetched "${GPUTRACE_CACHE}/libraries")
message(STATUS "${missing}Taking all libraries from conda-forge, into ${fetched}")
find_package(Python REQUIRED COMPONENTS Interpreter)
execute_process(COMMAND "${Python_EXECUTABLE}" "${CMAKE_CURRENT_LIST_DIR}/fetch_libraries.py" "${fetched}"
                RESULT_VARIABLE failed ERROR_VARIABLE reason)
if(failed)
  message(FATAL_ERROR "${missing}They could not be fetched from conda-forge:\n  ${reason}"
                      "GPUTRACE_CONDA_CHANNEL can name a mirror. ${how_to_install}")
endif()

# Replaces whatever was found on the system: the two must not be mixed.
function(use_fetched name)
  set_target_properties(libraries::${name} PROPERTIES INTERFACE_INCLUDE_DIRECTORIES "${fetched}/include"
                        INTERFACE_LINK_LIBRARIES "${ARGN}")
endfunction()

add_library(fmt_library STATIC "${CMAKE_CURRENT_LIST_DIR}/fmt_library.cpp")
target_include_directories(fmt_library SYSTEM PRIVATE "${fetched}/include")
use_fetched(fmt fmt_library)
use_fetched(CLI11)
use_fetched(nlohmann_json)
use_fetched(elfutils "${fetched}/lib/libdw.so" "${fetched}/lib/libelf.so")
use_fetched(unwind "${fetched}/lib/lib${remote_unwind}.so")
use_fetched(zstd "${fetched}/lib/libzstd.so")
use_fetched(lz4 "${fetched}/lib/liblz4.so")
use_fetched(zlib "${fetched}/lib/libz.so")

# elfutils is under the LGPL, so it ships unchanged and replaceable. The libraries find each other through $ORIGIN,
# and have a folder of their own, so that no job picks them up.
foreach(name IN LISTS shipped_libraries)
  file(REAL_PATH "${fetched}/lib/${name}" file)
  install(PROGRAMS "${file}" DESTINATION libexec/gputrace RENAME ${name})
endforeach()
install(DIRECTORY "${fetched}/licenses" DESTINATION share/doc/gputrace)
# The LGPL builds on this text, which the package leaves out.
install(FILES /usr/share/common-licenses/GPL-3 DESTINATION share/doc/gputrace/licenses/elfutils OPTIONAL)
set(GPUTRACE_BUNDLES_LIBRARIES ON)
