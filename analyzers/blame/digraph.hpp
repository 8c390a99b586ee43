// A directed graph of numbered nodes.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

namespace gputrace {

class Digraph {
 public:
  using Node = uint32_t;

  Node add_node();
  void add_edge(Node from, Node to);
  size_t size() const { return out_.size(); }
  const std::vector<Node>& successors(Node node) const { return out_[node]; }

  // For each node, whether it is one of `nodes` or can be reached from one.
  std::vector<bool> reached_from(const std::vector<Node>& nodes) const { return flood(out_, nodes); }
  // For each node, whether it is one of `nodes` or leads to one.
  std::vector<bool> leading_to(const std::vector<Node>& nodes) const { return flood(in_, nodes); }
  // The sets of two or more nodes that can all reach each other.
  std::vector<std::vector<Node>> cycles() const;

 private:
  static std::vector<bool> flood(const std::vector<std::vector<Node>>& edges, std::vector<Node> pending);
  std::vector<Node> finishing_order() const;

  std::vector<std::vector<Node>> out_;
  std::vector<std::vector<Node>> in_;
};

}  // namespace gputrace
