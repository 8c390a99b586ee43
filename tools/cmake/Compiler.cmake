# An old compiler gets one message here, not pages of errors later.
include_guard(GLOBAL)

if((CMAKE_CXX_COMPILER_ID STREQUAL GNU AND CMAKE_CXX_COMPILER_VERSION VERSION_LESS 11)
   OR NOT cxx_std_20 IN_LIST CMAKE_CXX_COMPILE_FEATURES)
  message(FATAL_ERROR
    "gputrace needs a C++20 compiler, and ${CMAKE_CXX_COMPILER} is version ${CMAKE_CXX_COMPILER_VERSION}. "
    "Get GCC 12 or later in one of these ways, and name it in CC and CXX:\n"
    "  module load gcc\n"
    "  conda install -c conda-forge gxx_linux-64=14\n")
endif()
