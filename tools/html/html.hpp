// The report as one self-contained page.
#pragma once

#include "tools/report/report.hpp"

namespace gputrace {

std::string render_html(const Report& report);

}  // namespace gputrace
