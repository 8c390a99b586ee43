"""The JSON report as objects. docs/json.md says what each field means; one that is unknown is None."""

# Types are read at run time, also by Python 3.9.
# ruff: noqa: UP007, UP045
import dataclasses
import typing
from dataclasses import dataclass, field
from typing import Any, Optional


@dataclass(frozen=True)
class Frame:
    file: Optional[str]
    line: Optional[int]
    function: Optional[str]
    language: str
    source: Optional[str]


@dataclass(frozen=True)
class Culprit:
    process: str
    rank: Optional[int]
    world: Optional[int]
    gpu_uuid: Optional[str]


@dataclass(frozen=True)
class Source:
    file: str
    line: Optional[int]
    text: str


@dataclass(frozen=True)
class Finding:
    rule: str
    severity: str
    confidence: str
    category: str
    action: str
    summary: str
    evidence: list[str]
    sources: list[Source]
    fix: str
    data: dict[str, Any]
    fingerprint: str
    suppressed: bool
    culprit_ranks: list[int]
    victim_ranks: list[int]
    culprits: list[Culprit]
    step: Optional[int]
    location: Optional[Frame]
    stack: list[Frame]


@dataclass(frozen=True)
class Device:
    ordinal: Optional[int]
    nvidia_smi_index: Optional[int]
    uuid: Optional[str]
    pci_bus_id: Optional[str]
    name: Optional[str]
    compute_capability: Optional[str]


@dataclass(frozen=True)
class Process:
    id: str
    host: Optional[str]
    pid: Optional[int]
    traced: bool
    role: str
    rank: Optional[int]
    world: Optional[int]
    state: str
    exit_code: Optional[int]
    signal: Optional[int]
    last_seen: Optional[str]
    step: Optional[int]
    launches: int
    collectives: int
    devices: list[Device]


@dataclass(frozen=True)
class PreviousAttempt:
    attempt: int
    ending: str
    rule: Optional[str]
    summary: Optional[str]
    culprit_ranks: list[int]


@dataclass(frozen=True)
class Run:
    id: Optional[str]
    attempt: int
    started: Optional[str]
    world_size: Optional[int]
    ending: str
    step: Optional[int]
    versions: dict[str, Optional[str]]
    previous_attempt: Optional[PreviousAttempt]


@dataclass(frozen=True)
class Gap:
    kind: str
    ranks: list[int]
    message: str


@dataclass(frozen=True)
class Report:
    schema: int
    tool_version: str
    verdict: str
    run: Run
    processes: list[Process]
    findings: list[Finding]
    gaps: list[Gap]
    json: dict[str, Any] = field(repr=False)  # The whole document, with any fields that these classes lack.

    @classmethod
    def from_json(cls, document: dict[str, Any]) -> "Report":
        return typing.cast(Report, convert({**document, "json": document}, cls))

    @property
    def problems(self) -> list[Finding]:
        """The errors and warnings that were not ignored, the root cause first."""
        return [finding for finding in self.findings if finding.severity != "note" and not finding.suppressed]

    @property
    def cause(self) -> Optional[Finding]:
        return next(iter(self.problems), None)


def convert(value: Any, kind: Any) -> Any:
    if value is None:
        return None
    if typing.get_origin(kind) is typing.Union:
        return convert(value, typing.get_args(kind)[0])
    if typing.get_origin(kind) is list:
        return [convert(item, typing.get_args(kind)[0]) for item in value]
    if isinstance(kind, type) and dataclasses.is_dataclass(kind):
        return kind(**{part.name: convert(value.get(part.name), part.type) for part in dataclasses.fields(kind)})
    return value
