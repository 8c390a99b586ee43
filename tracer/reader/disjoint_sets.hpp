#pragma once

#include <cstddef>
#include <numeric>
#include <vector>

namespace gputrace {

class DisjointSets {
 public:
  explicit DisjointSets(size_t count) : parents_(count) { std::iota(parents_.begin(), parents_.end(), 0); }

  size_t root(size_t item) {
    for (; parents_[item] != item; item = parents_[item]) parents_[item] = parents_[parents_[item]];
    return item;
  }
  void join(size_t one, size_t other) { parents_[root(other)] = root(one); }

 private:
  std::vector<size_t> parents_;
};

}  // namespace gputrace
