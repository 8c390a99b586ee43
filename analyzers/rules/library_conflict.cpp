#include <algorithm>

#include "analyzers/rules/rule.hpp"

namespace gputrace::rules::library_conflict {
namespace {

using Libraries = std::vector<Library>;

constexpr const char* kKeepOneCopy =
    "keep one copy, the one that came with the framework; take other CUDA and NCCL folders out of LD_LIBRARY_PATH "
    "and LD_PRELOAD";

Libraries copies_of(const Process& process, std::string_view prefix) {
  Libraries copies;
  for (const auto& [id, library] : process.stacks.libraries) {
    const bool was_never_called = library.version == 0 && (prefix == "libnccl" || prefix == "libcudart");
    if (base_name(library.path).starts_with(prefix) && !was_never_called) copies.push_back(library);
  }
  return copies;
}

// The prefix of the file name of the library that should define the symbol.
std::string_view library_that_defines(std::string_view symbol) {
  constexpr std::pair<std::string_view, std::string_view> kPrefixes[] = {{"nccl", "libnccl"},
                                                                         {"cuda", "libcudart"},
                                                                         {"__cuda", "libcudart"},
                                                                         {"__nv", "libnvJitLink"},
                                                                         {"cublasLt", "libcublasLt."},
                                                                         {"cublas", "libcublas."},
                                                                         {"cudnn", "libcudnn"},
                                                                         {"cufft", "libcufft"},
                                                                         {"cuFile", "libcufile"},
                                                                         {"cupti", "libcupti"},
                                                                         {"curand", "libcurand"},
                                                                         {"cusolver", "libcusolver"},
                                                                         {"cusparseLt", "libcusparseLt."},
                                                                         {"cusparse", "libcusparse."},
                                                                         {"cutensor", "libcutensor"},
                                                                         {"cu", "libcuda."}};
  for (const auto& [start, library] : kPrefixes) {
    if (symbol.starts_with(start)) return library;
  }
  return "";
}

void add_origin(const Libraries& copies, Finding& finding) {
  const Library& library = copies.front();
  std::vector<std::string> reasons;
  if (library.was_preloaded) reasons.emplace_back("LD_PRELOAD names it");
  if (library.is_on_library_path) reasons.emplace_back("its folder is in LD_LIBRARY_PATH");
  if (!library.first_user.empty()) reasons.push_back(fmt::format("it was first loaded for {}", library.first_user));
  if (reasons.empty() && copies.size() > 1)
    reasons.emplace_back("something opened it by its path before the other copy");
  if (!reasons.empty()) finding.evidence.push_back(fmt::format("how that copy came in: {}", join(reasons, ", and ")));
  if (!library.was_preloaded && !library.is_on_library_path && !reasons.empty())
    finding.fix += "; if another package brought it in, import the framework first, or upgrade that package";
}

std::vector<std::string> describe_copies(const Libraries& copies) {
  std::vector<std::string> names;
  for (const auto& library : copies) {
    const int version = library.version;
    names.push_back(version == 0 ? library.path
                                 : fmt::format("{} ({})", library.path,
                                               base_name(library.path).starts_with("libnccl") ? nccl_version(version)
                                                                                              : cuda_version(version)));
  }
  return names;
}

void check_ranks(const Analysis& analysis, Findings& found) {
  for (const Communicator& communicator : analysis.job.communicators) {
    const auto failed = [](const Member* member) {
      return member->error != 0 || member->state == MemberState::kFailed;
    };
    if (std::none_of(communicator.members.begin(), communicator.members.end(), failed)) continue;
    std::map<int, Members> by_version;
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
                    .place = {fewest->second.front()->process, fewest->second.front()->site}};
    std::vector<std::string> libraries;
    for (const auto& [version, members] : by_version) {
      libraries.push_back(describe_copies(copies_of(*members.front()->process, "libnccl")).front());
      finding.evidence.push_back(fmt::format("{}: {}", names_of(members), libraries.back()));
    }
    for (const Member* member : fewest->second) {
      if (fewest->second.size() < most->second.size()) finding.culprits.push_back({member->process});
    }
    finding.explains = everything_on(communicator);
    finding.data = {{"libraries", libraries}};
    return found.push_back(finding);
  }
}

// Several runtimes in one process are common and legal, so copies count only beside a failure that they can cause.
void check_process(const Failing& failing, Findings& found) {
  const auto& [process, incident] = failing;
  Finding finding{.confidence = Confidence::kProbable, .category = Category::kConfig};
  Libraries copies;
  if (incident.failure() != nullptr && !incident.failure()->missing_symbol.empty()) {
    const std::string& symbol = incident.failure()->missing_symbol;
    const std::string_view prefix = library_that_defines(symbol);
    copies = copies_of(process, prefix);
    if (prefix.empty() || copies.empty()) return;
    finding.summary = fmt::format("{} lacks {}, so it is probably not the copy that the program was built for",
                                  base_name(copies.front().path), symbol);
    finding.evidence.push_back(first_line(incident.message()));
  } else if (incident.nccl_cause == Meaning::kMixedVersions) {
    copies = copies_of(process, "libnccl");
    return found.push_back(
        about(failing, {.category = Category::kConfig,
                        .summary = "the ranks run different versions of NCCL, which refuse to work together",
                        .evidence = {fmt::format("NCCL's last error: {}", first_line(incident.nccl_said->message))},
                        .fix = "give all ranks the same environment or container image",
                        .data = {{"libraries", describe_copies(copies)}}}));
  } else if (incident.call != nullptr) {
    const Call& call = *incident.call;
    const bool foreign_handle = call.is_nccl() ? call.result == nccl_result::kInvalidArgument
                                               : call.result == cuda_result::kInvalidDeviceFunction;
    copies = copies_of(process, call.is_nccl() ? "libnccl" : "libcudart");
    if (!foreign_handle || copies.size() < 2) return;
    finding.summary = fmt::format("{} copies of {} are loaded, and one was probably given a handle made by another",
                                  copies.size(), call.is_nccl() ? "NCCL" : "the CUDA runtime");
    finding.evidence.push_back(outcome_of(process, call));
  } else {
    return;
  }
  finding.evidence.push_back(fmt::format("loaded: {}", join(describe_copies(copies), ", ", 4)));
  finding.fix = kKeepOneCopy;
  add_origin(copies, finding);
  finding.data = {{"libraries", describe_copies(copies)}};
  found.push_back(about(failing, finding));
}

// The program loaded only because the shim exports the missing symbol, so any later failure follows from that.
void check_imports(const Analysis& analysis, const Process& process, Findings& found) {
  if (process.missing_imports.empty()) return;
  const MissingImport& missing = process.missing_imports.front();
  const Libraries copies = copies_of(process, library_that_defines(missing.symbol));
  Finding finding{.category = Category::kConfig,
                  .summary = fmt::format("{} needs {}, which {}", base_name(missing.importer), missing.symbol,
                                         copies.empty() ? "no loaded library has"
                                                        : fmt::format("{} lacks", base_name(copies.front().path))),
                  .fix = kKeepOneCopy,
                  .place = {&process, missing.site}};
  finding.evidence.push_back(fmt::format("without gputrace, {} would have failed with \"undefined symbol: {}\"",
                                         missing.was_called ? "this call" : "loading it", missing.symbol));
  if (!copies.empty()) finding.evidence.push_back(fmt::format("loaded: {}", join(describe_copies(copies), ", ", 4)));
  if (!copies.empty()) add_origin(copies, finding);
  finding.culprits.push_back({&process});
  finding.data = {{"libraries", describe_copies(copies)}};
  finding.merge_key = missing.symbol;
  if (process.ended()) finding.explains.standstills.push_back(&process);
  for (const Failing& failing : analysis.own_incidents()) {
    if (&failing.process == &process) finding.explains.incidents.push_back(&failing.incident);
  }
  found.push_back(finding);
}

Findings check(const Analysis& analysis) {
  Findings found;
  for (const auto& process : analysis.job.processes) check_imports(analysis, *process, found);
  check_ranks(analysis, found);
  for (const Failing& failing : analysis.own_incidents()) check_process(failing, found);
  return found;
}

}  // namespace

extern const Rule kRule{
    .name = "library-conflict",
    .meaning =
        "Copies or versions of NCCL or the CUDA runtime clash: ranks run different NCCL versions, a library lacks a "
        "symbol that the framework needs, or a handle from one copy reached another. Several runtimes that work side "
        "by side are not reported.",
    .example = "LD_LIBRARY_PATH puts an old libnccl.so.2 before PyTorch's own: \"undefined symbol: ncclCommRegister\".",
    .fix = "Keep the copy that came with the framework, on all ranks.",
    .data = "libraries",
    .depth = Depth::kSetUp,
    .check = check};

}  // namespace gputrace::rules::library_conflict
