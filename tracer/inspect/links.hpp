// The host's network interfaces and InfiniBand ports, read without allocation.
#pragma once

#include <span>

#include "tracer/values/host_facts.hpp"

namespace gputrace {

inline constexpr size_t kMostLinks = 48;

// Returns the part of `links` that it filled, without their times or history. Ports come first.
std::span<Link> list_links(std::span<Link, kMostLinks> links);

}  // namespace gputrace
