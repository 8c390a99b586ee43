#include "analyzers/knowledge/memory_messages.hpp"

#include <charconv>

#include "tracer/format/text.hpp"

namespace gputrace {
namespace {

using Figure = std::optional<uint64_t> MemoryAccount::*;

// A size stands right after `before`, or else right before `after`.
struct Marker {
  Figure figure;
  std::string_view before;
  std::string_view after = {};
};

constexpr Marker kMarkers[] = {
    // PyTorch from 2.1, in which "capacity" was at first misspelt.
    {&MemoryAccount::requested, "Tried to allocate "},
    {&MemoryAccount::capacity, "total capacity of "},
    {&MemoryAccount::capacity, "total capacty of "},
    {&MemoryAccount::free, "", " is free"},
    {&MemoryAccount::in_use, "this process has "},
    {&MemoryAccount::allowed, "", " allowed"},
    {&MemoryAccount::allocated, "", " is allocated by PyTorch"},
    {&MemoryAccount::in_pools, "", " allocated in private pools"},
    {&MemoryAccount::unallocated, "", " is reserved by PyTorch but unallocated"},
    // PyTorch before 2.1.
    {&MemoryAccount::capacity, "", " total capacity;"},
    {&MemoryAccount::allocated, "", " already allocated"},
    {&MemoryAccount::free, "", " free;"},
    // XLA and CuPy.
    {&MemoryAccount::requested, "trying to allocate "},
    {&MemoryAccount::requested, "Failed to allocate request for "},
    {&MemoryAccount::requested, "Out of memory allocating "},
    {&MemoryAccount::allocated, "allocated so far: "},
};
constexpr Marker kOldReserve{nullptr, "", " reserved in total by PyTorch"};

constexpr std::string_view kNumber = "0123456789.,";

// The number and its unit, such as "1.50 GiB".
std::string_view size_at(std::string_view message, const Marker& marker) {
  const size_t at = message.find(marker.before.empty() ? marker.after : marker.before);
  if (at == std::string_view::npos) return "";
  size_t start = at + marker.before.size();
  if (marker.before.empty()) {
    const std::string_view head = slice(message, 0, at);
    start = head.find_last_not_of(kNumber, head.find_last_of(kNumber)) + 1;
  }
  const std::string_view rest = slice(message, start, 32);
  const size_t unit = rest.find_first_not_of(' ', rest.find_first_not_of(kNumber));
  return slice(rest, 0, rest.find_first_not_of("KMGTPiBbytes", unit));
}

std::optional<uint64_t> bytes_in(std::string_view size) {
  const size_t unit = size.find_first_of("KMGTPBb");
  std::string digits(slice(size, 0, unit));
  std::erase(digits, ',');
  double number = 0;
  if (unit == std::string_view::npos ||
      std::from_chars(digits.data(), digits.data() + digits.size(), number).ec != std::errc())
    return std::nullopt;
  const size_t power = std::string_view("KMGTP").find(size[unit]) + 1;
  return static_cast<uint64_t>(std::min(number * static_cast<double>(uint64_t{1} << 10 * power), 0x1p62));
}

}  // namespace

MemoryAccount memory_account_in(std::string_view message) {
  MemoryAccount account;
  for (const Marker& marker : kMarkers) {
    if (!(account.*marker.figure)) account.*marker.figure = bytes_in(size_at(message, marker));
  }
  if (const auto reserved = bytes_in(size_at(message, kOldReserve)); reserved && account.allocated)
    account.unallocated = *reserved - std::min(*reserved, *account.allocated);
  return account;
}

std::string memory_figures_in(std::string_view message) {
  std::string figures;
  const auto add = [&](const Marker& marker) {
    if (const std::string_view size = size_at(message, marker); bytes_in(size))
      figures.append("|").append(marker.before).append(size).append(marker.after);
  };
  std::ranges::for_each(kMarkers, add);
  add(kOldReserve);
  return figures;
}

}  // namespace gputrace
