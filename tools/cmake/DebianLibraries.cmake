# Ships Debian's builds of the libraries, and their licences, with gputrace. `./dev dist aarch64` does this.
add_library(fmt_library STATIC "${CMAKE_CURRENT_LIST_DIR}/fmt_library.cpp")
set_target_properties(libraries::fmt PROPERTIES INTERFACE_LINK_LIBRARIES fmt_library)

foreach(name IN LISTS shipped_libraries)
  find_library(shipped_${name} ${name} REQUIRED)
  file(REAL_PATH "${shipped_${name}}" file)
  install(PROGRAMS "${file}" DESTINATION libexec/gputrace RENAME ${name})
endforeach()
foreach(package libfmt-dev libcli11-dev nlohmann-json3-dev libdw1 libunwind8 libzstd1 liblz4-1 zlib1g liblzma5 libbz2-1.0)
  install(FILES /usr/share/doc/${package}/copyright DESTINATION share/doc/gputrace/licenses/${package})
endforeach()
install(FILES /usr/share/common-licenses/GPL-3 /usr/share/common-licenses/LGPL-3 DESTINATION share/doc/gputrace/licenses/libdw1)
set(GPUTRACE_BUNDLES_LIBRARIES ON)
