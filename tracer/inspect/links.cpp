#include "tracer/inspect/links.hpp"

#include <net/if.h>
#include <netinet/in.h>
#include <sys/ioctl.h>

#include <bit>

#include "tracer/inspect/small_file.hpp"

namespace gputrace {
namespace {

class LinkList {
 public:
  explicit LinkList(std::span<Link> room) : room_(room) {}

  void add_ports() {
    for_each_name("/sys/class/infiniband", [&](const char* adapter) {
      PathText ports;
      ports << "/sys/class/infiniband/" << adapter << "/ports";
      for_each_name(ports.c_str(), [&](const char* number) { add_port(ports.view(), adapter, number); });
    });
  }

  void add_ipv4_addresses() {
    ifreq requests[kMostLinks]{};
    ifconf list{sizeof requests, {reinterpret_cast<char*>(requests)}};
    if (ioctl(socket_.get(), SIOCGIFCONF, &list) != 0) return;
    for (ifreq& request : std::span(requests, list.ifc_len / sizeof(ifreq))) {
      const auto ipv4_of = [&] { return std::bit_cast<sockaddr_in>(request.ifr_addr).sin_addr.s_addr; };
      Link link = interface(field_text(request.ifr_name));
      const in_addr_t address = ipv4_of();
      memcpy(link.address, &address, link.address_size = sizeof address);
      if (ioctl(socket_.get(), SIOCGIFNETMASK, &request) == 0) link.prefix_length = std::popcount(ipv4_of());
      add(link);
    }
  }

  // Each line has the address, the interface's index, the prefix length, the scope, flags and the name.
  void add_global_ipv6_addresses() {
    const Descriptor file(open("/proc/net/if_inet6", O_RDONLY | O_CLOEXEC));
    for_each_line(file.get(), [&](std::string_view line) {
      const std::string_view digits = take_until(line, ' ');
      take_until(line, ' ');
      const uint8_t prefix_length = parse_integer<uint8_t>(take_until(line, ' '), 16).value_or(0);
      if (take_until(line, ' ') != "00") return true;
      Link link = interface(slice(line, line.rfind(' ') + 1));
      link.address_size = sizeof link.address;
      link.prefix_length = prefix_length;
      for (size_t i = 0; i < sizeof link.address; ++i)
        link.address[i] = parse_integer<uint8_t>(slice(digits, 2 * i, 2), 16).value_or(0);
      add(link);
      return true;
    });
  }

  std::span<Link> filled() const { return room_.first(count_); }

 private:
  template <class Visit>
  static void for_each_name(const char* path, Visit visit) {
    const Descriptor folder(open(path, O_RDONLY | O_DIRECTORY | O_CLOEXEC));
    for_each_entry(folder.get(), [&](const char* name) {
      if (name[0] != '.') visit(name);
      return true;
    });
  }

  void add_port(std::string_view ports, const char* adapter, const char* number) {
    // An adapter may list many virtual functions, so limit the ports to leave room for the addresses.
    if (count_ >= room_.size() / 3 * 2) return;
    char buffer[64];
    const auto first_line_of = [&](std::string_view file) {
      PathText path;
      std::string_view text = read_small_file((path << ports << '/' << number << '/' << file).c_str(), buffer);
      return take_until(text, '\n');
    };
    Link link{.is_port = 1, .is_up = contains(first_line_of("state"), "ACTIVE")};
    link.times_downed = parse_integer(first_line_of("counters/link_downed")).value_or(kNotKnown);
    FixedText<sizeof link.name> name;
    set_field(link.name, (name << adapter << ':' << number).view());
    add(link);
  }

  Link interface(std::string_view name) const {
    ifreq request{};
    set_field(request.ifr_name, name);
    Link link{.is_up = ioctl(socket_.get(), SIOCGIFFLAGS, &request) == 0 && (request.ifr_flags & IFF_RUNNING) != 0};
    set_field(link.name, name);
    return link;
  }

  void add(const Link& link) {
    if (count_ < room_.size()) room_[count_++] = link;
  }

  std::span<Link> room_;
  size_t count_ = 0;
  Descriptor socket_{socket(AF_INET, SOCK_DGRAM | SOCK_CLOEXEC, 0)};  // Only for ioctls; it is never bound.
};

}  // namespace

std::span<Link> list_links(std::span<Link, kMostLinks> links) {
  LinkList list(links);
  list.add_ports();
  list.add_ipv4_addresses();
  list.add_global_ipv6_addresses();
  return list.filled();
}

}  // namespace gputrace
