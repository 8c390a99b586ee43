// Seeded choices. The standard's distributions differ between libraries, so a seed would not name one job.
#pragma once

#include <cstdint>
#include <random>
#include <vector>

namespace accuracy {

class Dice {
 public:
  explicit Dice(uint64_t seed) : engine_(seed) {}

  // Both ends are included.
  int between(int low, int high) { return low + static_cast<int>(engine_() % (high - low + 1)); }
  int below(size_t count) { return static_cast<int>(engine_() % count); }
  bool percent(int chance) { return below(100) < chance; }

  template <class Item>
  Item one_of(const std::vector<Item>& items) {
    return items[below(items.size())];
  }

 private:
  std::mt19937_64 engine_;
};

}  // namespace accuracy
