#include "shim/cpython/cells.hpp"

#include <atomic>
#include <span>

#include "shim/base/storage.hpp"
#include "tracer/format/hash.hpp"
#include "tracer/format/text.hpp"

namespace gputrace::shim {
namespace {

struct Cell {
  std::atomic<uint64_t> file_hash;
  size_t size;
  char text[8176];
};

constexpr size_t kCells = 256;
Mapped<Cell, kCells> cells;
std::atomic<size_t> cell_count;

bool is_cell(std::string_view file) { return file.starts_with("<ipython-input-") || contains(file, "/ipykernel_"); }

}  // namespace

void remember_cell(std::string_view file, std::string_view text) {
  if (!is_cell(file) || !cell_text(file).empty() || cells.for_writing() == nullptr) return;
  Cell& cell = cells.for_writing()[cell_count++ % kCells];
  cell.file_hash = 0;
  cell.size = std::min(text.size(), sizeof cell.text);
  std::copy_n(text.data(), cell.size, cell.text);
  cell.file_hash = hash_text(file);
}

std::string_view cell_text(std::string_view file) {
  if (!is_cell(file)) return {};
  const uint64_t hash = hash_text(file);
  const Cell* known = cells.if_present();
  for (const Cell& cell : std::span(known, known != nullptr ? kCells : 0)) {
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
