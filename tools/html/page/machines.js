// Hosts, their physical GPUs, and the ranks and ordinals on each.

const ROLES = ["culprit", "waiting", "failed", "fine"];
const ROLE_LEGEND = {
  culprit: "named by a finding",
  waiting: "waiting in a collective",
  failed: "ended badly",
  fine: "in use",
  idle: "not used",
};
const MOST_HOSTS_IN_FULL = 4;

const gpuRole = (gpu) => ROLES.find((role) => gpu.users.some((user) => user.role === role)) ?? "idle";
const gpuTitle = (gpu) => `GPU ${gpu.index ?? "?"}`;
const userText = (host, user) =>
  host.processes[user.process].name + (user.ordinal === null ? "" : ` as cuda:${user.ordinal}`);

function gpuLines(host, gpu) {
  return [
    `${host.name}: nvidia-smi ${gpuTitle(gpu)}`,
    [gpu.name, gpu.sm > 0 && `sm_${gpu.sm}`, gpu.memory].filter(Boolean).join(", "),
    gpu.uuid,
    gpu.pci,
    ...gpu.users.slice(0, 8).map((user) => `${userText(host, user)} ${host.processes[user.process].ending}`),
  ];
}

function gpuTile(host, gpu) {
  const user = ({ process, ordinal, role }) =>
    element(`div.user.${role}`, element("b", host.processes[process].name),
      ordinal !== null && element("code", `cuda:${ordinal}`));
  const unused = gpu.ordinals.length
    ? [element("span", "not used"), element("code", `cuda:${ranges(gpu.ordinals)}`)]
    : "hidden";
  const tile = element(`div.gpu.${gpuRole(gpu)}${gpu.ordinals.length || gpu.users.length ? "" : ".masked"}`,
    element("div.model", element("b", gpuTitle(gpu)), element("span", gpu.name)),
    gpu.users.length ? gpu.users.map(user) : element("div.user.idle", unused));
  return explainOnHover(tile, () => gpuLines(host, gpu));
}

function hostCard(host) {
  const placed = new Set(host.gpus.flatMap((gpu) => gpu.users.map((user) => user.process)));
  const unplaced = host.processes.filter((process, index) => !process.launcher && !placed.has(index));
  return element("div.card.host",
    element("h3", host.name,
      host.gpus.some((gpu) => gpu.name) && element("span.muted", counted(host.gpus.length, "GPU"))),
    element("div.gpus", host.gpus.map((gpu) => gpuTile(host, gpu))),
    unplaced.length > 0 &&
      element("p.unplaced", "Not seen on a GPU: ",
        unplaced.map((process) => element(`span.chip.${process.role}`, process.name))));
}

// Every GPU of a large job as one dot. A click shows that host in full.
function clusterMap(hosts, show) {
  const dot = (host, gpu) => explainOnHover(element(`i.${gpuRole(gpu)}`), () => gpuLines(host, gpu));
  const button = (host) =>
    element("button.node", { click: () => show(host) }, element("span", host.name),
      element("span.dots", host.gpus.map((gpu) => dot(host, gpu))));
  return element("div.card.cluster", hosts.map(button));
}

function processTable(hosts) {
  const rows = hosts.flatMap((host) =>
    host.processes.map((process) => [process.name, host.name, String(process.pid), process.ending,
      grouped(process.launches), grouped(process.collectives)]));
  const makeContent = () => {
    const listing = table(["process", "host", "pid", "state", "launches", "collectives"], rows);
    const filter = ({ target }) => {
      const lines = [...listing.querySelectorAll("tr")].slice(1);
      lines.forEach((line, i) => (line.hidden = !rows[i].join(" ").includes(target.value)));
    };
    return [rows.length > 16 && element("input", { type: "search", placeholder: "Filter", input: filter }), listing];
  };
  return element("div.card.listing", fold(counted(rows.length, "process", "processes"), makeContent));
}

function machinesSection({ hosts }) {
  if (!hosts.length) return null;
  const blamed = hosts.filter((host) => host.processes.some((process) => process.role === "culprit"));
  const large = hosts.length > MOST_HOSTS_IN_FULL;
  const first = !large ? hosts : blamed.length ? blamed.slice(0, MOST_HOSTS_IN_FULL) : hosts.slice(0, 1);
  const cards = element("div", first.map(hostCard));
  const show = (host) => {
    cards.replaceChildren(hostCard(host));
    cards.scrollIntoView({ block: "nearest" });
  };
  const present = new Set(hosts.flatMap((host) => host.gpus.map(gpuRole)));
  return section("machines", "Hosts and GPUs",
    "Each box is a physical GPU, numbered as nvidia-smi does. cuda:N is what the job calls it." +
      (large ? " Click a host to see it in full." : ""),
    cards, large && clusterMap(hosts, show),
    legend(Object.entries(ROLE_LEGEND).filter(([role]) => present.has(role))), processTable(hosts));
}
