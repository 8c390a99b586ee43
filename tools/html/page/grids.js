// Ranks against collectives.

const NOT_CALLED = -1;
const OVERWRITTEN = -2;
const PROGRESS = ["called, not yet enqueued", "enqueued, not seen to finish", "seen to finish"];
const INITIALS = { all_reduce: "AR", reduce: "R", reduce_scatter: "RS", broadcast: "B", all_gather: "AG",
  all_to_all: "AA", gather: "G", scatter: "S" };
const MOST_UNFOLDED_ROWS = 8;

function callOf(grid, cell) {
  if (cell < 0) return null;
  const [text, place, operation, signature] = grid.calls[cell >> 2];
  return { text, place, operation, signature, progress: cell & 3 };
}

const markedCell = (grid, row) => row.cells[grid.marked - grid.first];

function rowNames(grid, rows, most) {
  const numbers = ranges(rows.map((row) => row.number), most);
  return grid.by_device ? `cuda:${numbers}` : `${rows.length === 1 ? "rank" : "ranks"} ${numbers}`;
}

// Who did what in the marked column, the smallest side first. As in the findings, a tie accuses nobody.
function sidesOf(grid) {
  if (grid.mark !== "differs" && grid.mark !== "missing") return [];
  const keyOf = (row) => callOf(grid, markedCell(grid, row))?.signature ?? markedCell(grid, row);
  const sides = groupBy(grid.rows, keyOf).map((rows) => ({ rows, cell: markedCell(grid, rows[0]) }));
  sides.sort((a, b) => a.rows.length - b.rows.length);
  const [largest, second] = sides.filter((side) => side.cell >= 0).reverse();
  for (const side of sides) {
    if (grid.mark === "missing") side.style = side.cell === NOT_CALLED ? "odd" : "";
    else if (side.cell < 0) side.style = "";
    else if (largest.rows.length === second?.rows.length) side.style = "tied";
    else side.style = side === largest ? "" : "odd";
  }
  return sides;
}

function cellText(grid, cell) {
  return callOf(grid, cell)?.text ?? (cell === OVERWRITTEN ? "no longer in the trace" : "has not made this call");
}

function gridTable(grid, groups, sides) {
  const styles = new Map(sides.flatMap((side) => side.rows.map((row) => [row, side.style])));
  const isMarked = (column) => grid.mark !== "none" && grid.first + column === grid.marked;
  const cellNode = (row, cell, column) => {
    const call = callOf(grid, cell);
    const look = call ? (call.progress === 2 ? "finished" : "enqueued") : cell === OVERWRITTEN ? "lost" : "absent";
    const style = isMarked(column) && styles.get(row);
    return element(isMarked(column) ? "td.marked" : "td",
      element(`i.cell.${look}${style ? `.${style}` : ""}`, call && (INITIALS[call.operation] ?? "?")));
  };
  const headingNode = (_, column) => {
    const sequence = grid.first + column;
    const step = grid.total < 100 ? 1 : 5;
    const crowds = step > 1 && grid.mark !== "none" && Math.abs(sequence - grid.marked) < 3;
    const shown = isMarked(column) || (sequence % step === 0 && !crowds);
    return element(isMarked(column) ? "th.marked" : "th", shown && element("span", String(sequence)));
  };
  const rowNode = (rows) =>
    element(`tr.${rows[0].role}`, element("th", rowNames(grid, rows, 3)),
      rows[0].cells.map((cell, column) => cellNode(rows[0], cell, column)));
  const heading = element("tr", element("th"), grid.rows[0].cells.map(headingNode));
  const node = element("table.grid", heading, groups.map(rowNode));
  return explainOnHover(node, ({ target }) => {
    const box = target.closest("td");
    if (!box) return null;
    const rows = groups[box.parentNode.rowIndex - 1];
    const cell = rows[0].cells[box.cellIndex - 1];
    const call = callOf(grid, cell);
    return [cellText(grid, cell), `${rowNames(grid, rows)}, collective ${grid.first + box.cellIndex - 1}`,
      call?.place, call && PROGRESS[call.progress]];
  });
}

function gridCaption(grid) {
  if (grid.mark === "differs") return `First divergence: collective ${grid.marked}`;
  if (grid.mark === "missing") return `Not every rank joined collective ${grid.marked}`;
  if (grid.mark === "differs-earlier") return `Diverged before collective ${grid.marked}; those calls were overwritten`;
  return "";
}

function gridContent(grid) {
  const sides = sidesOf(grid);
  const frame = element("div.scroll");
  const draw = (folded) => {
    const groups = folded ? groupBy(grid.rows, (row) => row.role + row.cells) : grid.rows.map((row) => [row]);
    const rarity = (rows) => (rows[0].role === "culprit" ? 0 : rows.length);
    if (folded) groups.sort((a, b) => rarity(a) - rarity(b));
    frame.replaceChildren(gridTable(grid, groups, sides));
  };
  const many = grid.rows.length > MOST_UNFOLDED_ROWS;
  draw(many);
  const sideLine = ({ rows, cell, style }) =>
    element(`li.${style || "usual"}`, element("b", rowNames(grid, rows)), element("span", cellText(grid, cell)),
      element("code", callOf(grid, cell)?.place));
  const lacking = grid.size - grid.rows.length;
  return [
    many && option("Fold ranks that did the same", draw),
    frame,
    sides.length > 0 && element("ul.sides", sides.slice(0, 12).map(sideLine)),
    lacking > 0 && element("p.muted", `There is no trace of ${counted(lacking, "other member")}.`),
  ];
}

function gridCard(grid, index) {
  const unnamed = grid.size > 0 ? `${grouped(grid.size)}-rank communicator` : "Communicator";
  const created = grid.created_at && `created at ${grid.created_at}, `;
  const summary = [
    element("b", grid.name ? `Group ${grid.name}` : unnamed),
    element("span.muted", `${grid.members}, `, created, counted(grid.total, "collective")),
    grid.mark !== "none" && element("span.chip.culprit", gridCaption(grid)),
  ];
  const open = index === 0 || (index < 3 && grid.mark !== "none");
  return element("div.card", fold(summary, () => gridContent(grid), open));
}

function gridsSection({ grids }) {
  if (!grids.total) return null;
  const hidden = grids.total - grids.shown.length;
  const operations = new Set(grids.shown.flatMap((grid) => grid.calls.map((call) => call[2])));
  const initials = [...operations].map((name) => `${INITIALS[name] ?? "?"} is ${name}`).join(", ");
  return section("collectives", "Collectives",
    `Every rank must make the same call in each column. ${initials}${initials && "."}`,
    grids.shown.map(gridCard),
    hidden > 0 && element("p.muted", `${counted(hidden, "more communicator")} not shown.`),
    legend([["cell.finished", "seen to finish"], ["cell.enqueued", "not seen to finish"], ["cell.absent", "not called"],
      ["cell.lost", "overwritten"], ["cell.odd", "out of step"]]));
}
