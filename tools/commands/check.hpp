// gputrace check: will this code run on that GPU?
#pragma once

#include <string>
#include <vector>

namespace gputrace {

struct CheckOptions {
  std::vector<std::string> paths;  // Empty means the active environment.
  std::vector<std::string> gpus;   // Empty means this machine's, with its driver.
  std::string driver;
  std::string format = "text";
  std::string output;
  std::string fail_on = "error";
  std::vector<std::string> ignore;
};
int check_command(const CheckOptions& options);

}  // namespace gputrace
