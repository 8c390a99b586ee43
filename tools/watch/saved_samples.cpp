#include "tools/watch/saved_samples.hpp"

#include <algorithm>

#include "tools/attach/additions.hpp"
#include "tracer/writer/trace_writer.hpp"

namespace gputrace {
namespace {

constexpr uint64_t kSamplesMagic = 0x31504d4153555047;  // GPUSAMP1
constexpr size_t kMostSavedStacks = 128;

// The file is a SamplesHead, and then for each stack a StackHead and its frames.
struct SamplesHead {
  uint64_t magic;
  uint64_t nonce;
  wire::CpuShortage shortage;
};

struct StackHead {
  wire::Id total;
  uint32_t count;
  uint32_t frame_count;
};

}  // namespace

void save_samples(const SideFile& file, const wire::CpuShortage& shortage, std::vector<const SampledStack*> stacks) {
  std::ranges::sort(stacks, std::greater(), &SampledStack::count);
  stacks.resize(std::min(stacks.size(), kMostSavedStacks));
  const SamplesHead head{kSamplesMagic, file.nonce(), shortage};
  std::string bytes(bytes_of(&head));
  for (const SampledStack* stack : stacks) {
    const StackHead stack_head{stack->total, stack->count, static_cast<uint32_t>(stack->frames.size())};
    std::string entry(bytes_of(&stack_head));
    append_frames(entry, stack->frames);
    if (bytes.size() + entry.size() <= SideFile::kLargest) bytes += entry;
  }
  file.save(bytes);
}

void add_samples(Trace& trace, const SideFile& file) {
  const std::string bytes = file.load();
  Decoder decoder(bytes);
  const auto head = decoder.value<SamplesHead>();
  if (head.magic != kSamplesMagic || head.nonce != file.nonce()) return;
  Additions additions(trace);
  additions.define(head.shortage);
  for (size_t count = 0; decoder.has_more() && count < kMostSavedStacks; ++count) {
    const auto stack = decoder.value<StackHead>();
    const std::vector<Frame> frames = decoder.frames(stack.frame_count);
    if (!decoder.ran_out())
      additions.define(wire::PauseSamples{{}, stack.total, additions.python_stack(frames), stack.count});
  }
  trace.add_definitions(additions.bytes);
}

}  // namespace gputrace
