#include <algorithm>

#include "analyzers/describe/ranks.hpp"
#include "analyzers/rule.hpp"

namespace gputrace {
namespace {

using Libraries = std::vector<Defined<wire::Library>>;

Libraries copies_of(const Process& process, std::string_view prefix) {
  Libraries copies = process.trace.all<wire::Library>();
  std::erase_if(copies, [&](const auto& library) {
    return !base_name(library.tail).starts_with(prefix) ||
           (library.version == 0 && (prefix == "libnccl" || prefix == "libcudart"));
  });
  return copies;
}

std::vector<std::string> describe_copies(const Libraries& copies) {
  std::vector<std::string> names;
  for (const auto& library : copies) {
    const auto version = static_cast<int>(library.version);
    names.push_back(version == 0 ? std::string(library.tail)
                                 : fmt::format("{} ({})", library.tail,
                                               base_name(library.tail).starts_with("libnccl") ? nccl_version(version)
                                                                                              : cuda_version(version)));
  }
  return names;
}

void check_ranks(Diagnosis& diagnosis) {
  for (const Communicator& communicator : diagnosis.job.communicators) {
    const auto failed = [](const Member* member) {
      return member->record.result != 0 || member->record.state == wire::CommunicatorState::kFailed;
    };
    if (std::none_of(communicator.members.begin(), communicator.members.end(), failed)) continue;
    std::map<uint32_t, Members> by_version;
    for (const Member* member : communicator.members) {
      if (const Libraries copies = copies_of(*member->process, "libnccl"); copies.size() == 1)
        by_version[copies.front().version].push_back(member);
    }
    if (by_version.size() < 2) continue;
    const auto by_size = [](const auto& a, const auto& b) { return a.second.size() < b.second.size(); };
    const auto [fewest, most] = std::minmax_element(by_version.begin(), by_version.end(), by_size);
    Finding finding{.category = Category::kConfig,
                    .summary = "the ranks run different versions of NCCL, which refuse to work together",
                    .fix = "give all ranks the same environment or container image",
                    .place = {fewest->second.front()->process, fewest->second.front()->record.site}};
    std::vector<std::string> libraries;
    for (const auto& [version, members] : by_version) {
      libraries.push_back(describe_copies(copies_of(*members.front()->process, "libnccl")).front());
      finding.evidence.push_back(fmt::format("{}: {}", names_of(members), libraries.back()));
    }
    for (const Member* member : fewest->second) {
      if (fewest->second.size() < most->second.size()) finding.culprits.push_back({member->process});
    }
    for (const Member* member : communicator.members) {
      if (const Incident* incident = diagnosis.open_incident(*member->process)) diagnosis.claim(*incident);
      diagnosis.account_for(*member->process);
    }
    finding.data = {{"libraries", libraries}};
    return diagnosis.report(finding);
  }
}

// Several runtimes in one process are common and legal, so copies count only beside a failure that they can cause.
void check_process(Diagnosis& diagnosis, const OpenIncident& open) {
  const auto& [process, incident] = open;
  constexpr std::string_view kUndefined = "undefined symbol: ";
  Finding finding{.confidence = Confidence::kProbable, .category = Category::kConfig};
  Libraries copies;
  if (const size_t at = incident.message().find(kUndefined); at != std::string_view::npos) {
    const std::string_view rest = slice(incident.message(), at + kUndefined.size());
    const std::string_view symbol = slice(rest, 0, rest.find_first_of(" ,\n"));
    const std::string_view prefix = symbol.starts_with("nccl")   ? "libnccl"
                                    : symbol.starts_with("cuda") ? "libcudart"
                                    : symbol.starts_with("__nv") ? "libnvJitLink"
                                                                 : "libcu";
    copies = copies_of(process, prefix);
    if (copies.empty() || (prefix == "libcu" && !symbol.starts_with("cu"))) return;
    finding.summary = fmt::format("{} lacks {}, so it is probably not the copy that the program was built for",
                                  base_name(copies.front().tail), symbol);
    finding.evidence.push_back(first_line(incident.message()));
  } else if (incident.call != nullptr) {
    const Event& call = *incident.call;
    const bool foreign_handle = call.is_nccl() ? call.result == nccl_result::kInvalidArgument
                                               : call.result == cuda_result::kInvalidDeviceFunction;
    copies = copies_of(process, call.is_nccl() ? "libnccl" : "libcudart");
    if (!foreign_handle || copies.size() < 2) return;
    finding.summary = fmt::format("{} copies of {} are loaded, and one was probably given a handle made by another",
                                  copies.size(), call.is_nccl() ? "NCCL" : "the CUDA runtime");
    finding.evidence.push_back(fmt::format("{} returned {}", describe(process.trace, call), result_name(call)));
  } else {
    return;
  }
  finding.evidence.push_back(fmt::format("loaded: {}", join(describe_copies(copies), ", ", 4)));
  finding.fix =
      "keep one copy, the one that came with the framework; take other CUDA and NCCL folders out of LD_LIBRARY_PATH "
      "and LD_PRELOAD";
  finding.data = {{"libraries", describe_copies(copies)}};
  diagnosis.report(open, finding);
}

void check(Diagnosis& diagnosis) {
  check_ranks(diagnosis);
  for (const OpenIncident& open : diagnosis.open_incidents()) check_process(diagnosis, open);
}

}  // namespace

extern const Rule kLibraryConflict{
    .name = "library-conflict",
    .meaning =
        "Copies or versions of NCCL or the CUDA runtime clash: ranks run different NCCL versions, a library lacks a "
        "symbol that the framework needs, or a handle from one copy reached another. Several runtimes that work side "
        "by side are not reported.",
    .example = "LD_LIBRARY_PATH puts an old libnccl.so.2 before PyTorch's own: \"undefined symbol: ncclCommRegister\".",
    .fix = "Keep the copy that came with the framework, on all ranks.",
    .data = "libraries",
    .check = check};

}  // namespace gputrace
