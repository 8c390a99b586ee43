#include "tracer/inspect/mounts.hpp"

#include <sys/mman.h>

namespace gputrace {
namespace {

constexpr size_t kLargestTable = 4 << 20;
constexpr int kMostSymbolicLinks = 40;

// Network file systems are many and new ones keep coming, so whatever is not listed here counts as one.
bool is_local_type(std::string_view type) {
  for (std::string_view known =
           "ext2 ext3 ext4 xfs btrfs zfs bcachefs f2fs jfs reiserfs nilfs2 vfat exfat ntfs3 fuseblk tmpfs ramfs rootfs "
           "devtmpfs overlay aufs fuse.fuse-overlayfs squashfs erofs iso9660 proc sysfs";
       !known.empty();) {
    if (take_until(known, ' ') == type) return true;
  }
  return false;
}

// The length of the mount point if the path lies under it, otherwise -1. The table writes a space as \040.
int depth_under(std::string_view point, std::string_view path) {
  if (point == "/") return 0;
  size_t matched = 0;
  for (size_t i = 0; i < point.size(); ++i, ++matched) {
    char letter = point[i];
    if (letter == '\\') {
      letter = static_cast<char>(parse_integer(slice(point, i + 1, 3), 8).value_or(0));
      i += 3;
    }
    if (matched == path.size() || path[matched] != letter) return -1;
  }
  return matched != 0 && (matched == path.size() || path[matched] == '/') ? static_cast<int>(matched) : -1;
}

}  // namespace

Mounts::Mounts() {
  void* memory =
      mmap(nullptr, kLargestTable, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (memory == MAP_FAILED) return;
  memory_ = memory;
  char* text = static_cast<char*>(memory);
  const Descriptor file(open("/proc/self/mountinfo", O_RDONLY | O_CLOEXEC));
  size_t size = 0;
  for (ssize_t got = 0; file && (got = read(file.get(), text + size, kLargestTable - size)) > 0;) size += got;
  table_ = {text, size};
}

Mounts::~Mounts() {
  if (memory_ != nullptr) munmap(memory_, kLargestTable);
}

Mounts::Place Mounts::place_of(std::string_view resolved) const {
  Place place = Place::kLocal;
  int deepest = 0;
  for (std::string_view rest = table_; !rest.empty();) {
    std::string_view line = take_until(rest, '\n');
    for (int skipped = 0; skipped < 4; ++skipped) take_until(line, ' ');
    // Of several mounts on one point, the last is on top.
    const int depth = depth_under(take_until(line, ' '), resolved);
    if (depth < deepest) continue;
    deepest = depth;
    line = slice(line, line.find(" - ") + 3);
    place = is_local_type(take_until(line, ' ')) ? Place::kLocal : depth == 0 ? Place::kRemoteRoot : Place::kRemote;
  }
  return place;
}

// Resolves the path as the kernel would, but stops before the first step onto a network file system.
bool Mounts::is_local(std::string_view path) const {
  PathText resolved, remaining;
  std::string_view rest = (remaining << path).view();
  for (int links = 0; !rest.empty() && links < kMostSymbolicLinks;) {
    const std::string_view name = take_until(rest, '/');
    if (name == "..") resolved.shorten(resolved.view().rfind('/'));
    if (name.empty() || name == "." || name == "..") continue;
    const size_t parent = resolved.size();
    const Place place = place_of((resolved << '/' << name).view());
    if (place == Place::kRemote) return false;
    // A diskless node's /tmp may be a local mount under a remote root, so go on, but without calling readlink.
    if (place == Place::kRemoteRoot) continue;
    char buffer[sizeof(PathText)];
    const ssize_t size = readlink(resolved.c_str(), buffer, sizeof buffer);
    if (size <= 0) continue;
    ++links;
    resolved.shorten(buffer[0] == '/' ? 0 : parent);
    PathText spliced;
    remaining = spliced << std::string_view(buffer, size) << '/' << rest;
    rest = remaining.view();
  }
  return place_of(resolved.view()) == Place::kLocal;
}

}  // namespace gputrace
