// Findings and gaps.

function sourceLines(lines, firstNumber) {
  const line = (text, i) => element("div", element("span.number", String(firstNumber + i)), text);
  return element("pre.source", lines.map(line));
}

function findingDetails(finding) {
  const [heading, ...rows] = finding.table;
  return [
    finding.place &&
      element("div.excerpt", element("div.place", finding.place),
        finding.source && sourceLines([finding.source.trim()], finding.line)),
    finding.cell.length > 0 &&
      element("div.excerpt", element("div.place", "while running this cell"), sourceLines(finding.cell, 1)),
    finding.evidence.length > 0 && element("ul.evidence", finding.evidence.map((line) => element("li", prose(line)))),
    heading && table(heading, rows),
    finding.fix && element("p.fix", element("b", "Fix"), element("span", prose(finding.fix))),
    finding.action && element("p.fix", element("b", "Action"), element("span", finding.action)),
    finding.stack.length > 0 && fold("Stack", () => frameList(finding.stack)),
    finding.meaning && fold(`What ${finding.rule} means`, () => element("p.meaning", prose(finding.meaning))),
  ];
}

function findingCard(finding) {
  const labels = [
    element("span.badge", finding.severity),
    element("code.rule", finding.rule),
    finding.probable && element("span.muted", "probable, not proven"),
  ];
  if (finding.severity === "note") {
    const summary = [labels, element("span", prose(finding.summary))];
    return element("article.card.finding.note", fold(summary, () => findingDetails(finding)));
  }
  return element(`article.card.finding.${finding.severity}`,
    element("div.labels", labels), element("h3", prose(finding.summary)), findingDetails(finding));
}

function findingsSection({ findings, gaps, verdict, totals }) {
  const hidden = findings.total - findings.shown.length;
  const gapLine = (gap) => element("li", element("code.rule", gap.kind), " ", prose(gap.message));
  return element("section", { id: "findings" },
    findings.shown.map(findingCard),
    hidden > 0 && element("p.muted", `${counted(hidden, "more finding")} not shown; --format json has all.`),
    gaps.length > 0 &&
      element("div.card.gaps", element("b", "What the evidence cannot show"), element("ul", gaps.map(gapLine))),
    (verdict === "clean" || verdict === "inconclusive") &&
      element(`article.card.finding.${verdict}`, element("h3", totals[0].toUpperCase() + totals.slice(1))));
}
