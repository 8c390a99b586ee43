#include "shim/cuda/graph_kernels.hpp"

#include "shim/recording/session.hpp"
#include "tracer/format/hash.hpp"

namespace gputrace::shim {
namespace {

struct GraphKernels {
  WordMap<wire::Id, 1 << 15> last_by_graph;
  // A server captures the same kernels for each size of batch, and those graphs share their nodes.
  WordMap<wire::Id, 1 << 16> by_content;
};
PER_TRACE(GraphKernels, graphs);

// A model's layers repeat the same launches.
bool was_added_lately(wire::Id last, const wire::GraphNode& wanted) {
  constexpr int kMostSearched = 256;
  const auto* node = session.writer.find<wire::GraphNode>(last);
  for (int searched = 0; node != nullptr && searched < kMostSearched; ++searched) {
    if (node->kernel == wanted.kernel && wire::order_of(node->site) == wire::order_of(wanted.site)) return true;
    node = session.writer.find<wire::GraphNode>(node->previous);
  }
  return false;
}

}  // namespace

void add_captured_kernel(uint64_t graph, wire::Id kernel, wire::Site site) {
  const wire::GraphNode node{{}, captured_kernels(graph), kernel, site};
  if (was_added_lately(node.previous, node)) return;
  const uint64_t content = hash_text(bytes_of(&node));
  wire::Id id = graphs.by_content.find(content);
  if (id == 0) graphs.by_content.set(content, id = session.writer.try_define(node));
  // An incomplete list could blame the wrong kernel. So once the trace has no more room, the graph's list stays empty.
  graphs.last_by_graph.set(graph, id);
}

void copy_captured_kernels(uint64_t graph, uint64_t source) {
  if (graph != 0) graphs.last_by_graph.set(graph, source != 0 ? captured_kernels(source) : 0);
}

wire::Id captured_kernels(uint64_t graph) { return graphs.last_by_graph.find(graph); }

}  // namespace gputrace::shim
