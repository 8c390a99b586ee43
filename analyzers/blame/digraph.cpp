#include "analyzers/blame/digraph.hpp"

#include <utility>

namespace gputrace {

Digraph::Node Digraph::add_node() {
  out_.emplace_back();
  in_.emplace_back();
  return out_.size() - 1;
}

void Digraph::add_edge(Node from, Node to) {
  out_[from].push_back(to);
  in_[to].push_back(from);
}

std::vector<bool> Digraph::flood(const std::vector<std::vector<Node>>& edges, std::vector<Node> pending) {
  std::vector<bool> seen(edges.size());
  while (!pending.empty()) {
    const Node node = pending.back();
    pending.pop_back();
    if (seen[node]) continue;
    seen[node] = true;
    pending.insert(pending.end(), edges[node].begin(), edges[node].end());
  }
  return seen;
}

std::vector<Digraph::Node> Digraph::finishing_order() const {
  std::vector<Node> order;
  std::vector<bool> seen(size());
  std::vector<std::pair<Node, size_t>> path;
  for (Node start = 0; start < size(); ++start) {
    if (!seen[start]) path.emplace_back(start, 0);
    while (!path.empty()) {
      auto& [node, next] = path.back();
      seen[node] = true;
      if (next == out_[node].size()) {
        order.push_back(node);
        path.pop_back();
      } else if (const Node target = out_[node][next++]; !seen[target]) {
        path.emplace_back(target, 0);
      }
    }
  }
  return order;
}

// Kosaraju's algorithm.
std::vector<std::vector<Digraph::Node>> Digraph::cycles() const {
  std::vector<std::vector<Node>> found;
  std::vector<bool> placed(size());
  const std::vector<Node> order = finishing_order();
  for (auto start = order.rbegin(); start != order.rend(); ++start) {
    if (placed[*start]) continue;
    placed[*start] = true;
    std::vector<Node> component{*start};
    for (size_t i = 0; i < component.size(); ++i) {
      for (const Node source : in_[component[i]]) {
        if (!placed[source]) component.push_back(source);
        placed[source] = true;
      }
    }
    if (component.size() > 1) found.push_back(std::move(component));
  }
  return found;
}

}  // namespace gputrace
