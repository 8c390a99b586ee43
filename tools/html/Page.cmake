# Adds the HTML report to the commands, with the files of page/ joined into C++ string literals.
set(page "${CMAKE_CURRENT_LIST_DIR}/page")
set(literals "")

function(embed name)
  list(TRANSFORM ARGN PREPEND "${page}/")
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${ARGN})
  string(APPEND literals "constexpr char ${name}[] = R\"gputrace_page(")
  foreach(path ${ARGN})
    file(READ "${path}" text)
    string(APPEND literals "${text}")
  endforeach()
  set(literals "${literals})gputrace_page\";\n" PARENT_SCOPE)
endfunction()

embed(kStyle style.css)
embed(kScript elements.js findings.js machines.js charts.js steps.js memory.js grids.js timeline.js stacks.js main.js)
file(CONFIGURE OUTPUT page.inc CONTENT "@literals@" @ONLY)

file(GLOB html_sources CONFIGURE_DEPENDS "${CMAKE_CURRENT_LIST_DIR}/*.cpp")
target_sources(commands PRIVATE ${html_sources})
target_include_directories(commands PRIVATE "${CMAKE_CURRENT_BINARY_DIR}")
