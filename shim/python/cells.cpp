#include "shim/python/cells.hpp"

#include <atomic>

#include "tracer/format/hash.hpp"
#include "tracer/format/text.hpp"

namespace gputrace::shim {
namespace {

struct Cell {
  std::atomic<uint64_t> file_hash;
  size_t size;
  char text[8176];
};

constinit Cell cells[256]{};
size_t cell_count;  // Changed only with the GIL.

bool is_cell(std::string_view file) { return file.starts_with("<ipython-input-") || contains(file, "/ipykernel_"); }

}  // namespace

void remember_cell(std::string_view file, std::string_view text) {
  if (!is_cell(file) || !cell_text(file).empty()) return;
  Cell& cell = cells[cell_count++ % std::size(cells)];
  cell.file_hash = 0;
  cell.size = std::min(text.size(), sizeof cell.text);
  std::copy_n(text.data(), cell.size, cell.text);
  cell.file_hash = hash_text(file);
}

std::string_view cell_text(std::string_view file) {
  if (!is_cell(file)) return {};
  const uint64_t hash = hash_text(file);
  for (const Cell& cell : cells) {
    if (cell.file_hash == hash) return {cell.text, cell.size};
  }
  return {};
}

std::string_view cell_line(std::string_view file, int line) {
  std::string_view text = cell_text(file);
  for (int skipped = 1; skipped < line && !text.empty(); ++skipped) take_until(text, '\n');
  return slice(take_until(text, '\n'), 0, 400);
}

}  // namespace gputrace::shim
