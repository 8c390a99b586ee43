// Which CUDA releases go with which drivers, PTX versions and GPUs.
#pragma once

#include <optional>

namespace gputrace {

struct Toolkit {
  int version;  // 1000 * major + 10 * minor
  int ptx_version;
  int driver_branch;
};

inline constexpr Toolkit kToolkits[] = {
    {11000, 70, 450}, {11010, 71, 455}, {11020, 72, 460}, {11030, 73, 465}, {11040, 74, 470}, {11050, 75, 495},
    {11060, 76, 510}, {11070, 77, 515}, {11080, 78, 520}, {12000, 80, 525}, {12010, 81, 530}, {12020, 82, 535},
    {12030, 83, 545}, {12040, 84, 550}, {12050, 85, 555}, {12060, 85, 560}, {12070, 86, 565}, {12080, 87, 570},
    {12090, 88, 575}, {13000, 90, 580}, {13010, 91, 590}, {13020, 92, 595}, {13030, 93, 610}, {13040, 94, 615}};

// The first release whose `field` is at least `value`.
constexpr std::optional<Toolkit> first_toolkit_with(int Toolkit::*field, int value) {
  for (const Toolkit& toolkit : kToolkits) {
    if (toolkit.*field >= value) return toolkit;
  }
  return std::nullopt;
}

// The first release that compiles for this GPU.
constexpr int first_toolkit_for(int sm) {
  if (sm == 107) return 13040;
  if (sm == 110 || sm == 88) return 13000;
  if (sm == 103 || sm == 121) return 12090;
  return sm >= 100 ? 12080 : sm >= 89 ? 11080 : sm == 87 ? 11040 : sm == 86 ? 11010 : 11000;
}

// The last major release that compiles for this GPU; zero while it is still supported.
constexpr int last_major_for(int sm) { return sm < 35 ? 10 : sm < 50 ? 11 : sm < 75 ? 12 : 0; }

}  // namespace gputrace
