"""What scripts and old files rely on. Add to these lists; never take from them, and never regenerate a fixture."""

import json
import re
from collections import Counter, defaultdict

import pytest
from crafted import PACK_V1, TRACE_V1, Crafted, pack_of, record
from harness import BUILD, GPUTRACE, PROGRAMS, ROOT, SHIM
from stored_jobs import COMMITTED, jobs_in

CHOICE = "--run --attempt"
OUTCOME = "--format text brief json -o --output --fail-on error warning never --ignore"
PRESENTATION = f"{OUTCOME} html --user-code --stack"
# Each command's flags and their values.
COMMANDS = {
    "": "--version --preload-path",
    "attach": f"{PRESENTATION} --save --inject --duration --cupti",
    "check": f"{OUTCOME} --gpu --driver",
    "completion": "bash zsh fish",
    "devices": "--format text json",
    "diff": "--format text json --user-code",
    "memory": f"{CHOICE} --format text json --rank --user-code",
    "steps": f"{CHOICE} --format text json --rank --user-code",
    "dump": f"{CHOICE} --format text json jsonl --rank --device --kind --kernel",
    "explain": "--markdown",
    "export": f"{CHOICE} -o --output --rank --last",
    "kernel install": "--python --name --display-name --prefix",
    "pack": f"{CHOICE} -o --output --redact --all --remove --slurm-output",
    "report": f"{CHOICE} {PRESENTATION} --list --all-calls",
    "run": "--hang-timeout --stall-timeout --cupti",
    "summary": "--format text json --reports -o --output --fail-on error warning never --ignore",
    "watch": f"{CHOICE} --interval",
}
VARIABLES = """GPUTRACE_BUFFER GPUTRACE_CUPTI GPUTRACE_DISABLE GPUTRACE_KEEP GPUTRACE_MODE GPUTRACE_OUTPUT
GPUTRACE_RUN_ID GPUTRACE_SPOOL GPUTRACE_LIMIT GPUTRACE_NVML"""
# Each rule, and the fields of its data.
RULES = {
    "capture-violation": "call result other_thread capture_began_at",
    "collective-mismatch": "sequence field sides ranks operation count type operator root location state "
    "reason name from",
    "cpu-only-build": "framework folder",
    "cuda-unavailable": "cause result host mask",
    "host-limit": "resource host limit",
    "dead-rank": "signal exit_code waiting_ranks",
    "deadlock": "ranks",
    "delayed-error": "result noticed_at suspects kernel location launches",
    "device-assert": "suspects kernel location launches",
    "driver-too-old": "driver_cuda_version runtime_version result",
    "duplicate-gpu": "gpu_uuid ranks",
    "fork-after-init": "parent_pid initialised_at",
    "gpu-fault": "host gpu_uuid pci_bus_id result xids",
    "group-mismatch": "sides ranks members location",
    "idle-gpu": "host ordinals",
    "invalid-ordinal": "ordinal device_count mask probably_meant",
    "jit-fallback": "library gpu ptx",
    "launch-limit": "kernel what requested limit",
    "library-conflict": "libraries",
    "mask-malformed": "mask device_count meant",
    "mask-set-too-late": "variable value value_read read_at set_at",
    "missing-rank": "last_seen_at busy waiting_ranks",
    "network-error": "host peer result settings waiting_ranks",
    "no-kernel-image": "library kernel gpu architectures direction",
    "ordinal-remap": "maps ranks nvidia_smi_indices",
    "out-of-memory": "ordinal nvidia_smi_index requested_bytes total_bytes own_bytes other_bytes idle_ordinals cause",
    "p2p-mismatch": "sequence sender receiver sent_bytes received_bytes",
    "ptx-too-new": "library ptx_version driver_cuda_version",
    "replica-shape-mismatch": "replicas batch_rows tensors name shape dtype device",
    "stalled-collective": "sequence kernel settings",
    "stalled-job": "idle_seconds places ranks location",
    "stalled-kernel": "kernel waited_seconds waiting_ranks suspects location",
    "slow-step": "cause lost_percent lost_ms step_ms steps since_step",
    "straggler": "median_delay_ms late_collectives in_turn cause lost_percent lost_ms step_ms steps since_step",
    "memory-growth": "ordinal bytes_per_step held_bytes total_bytes steps_left",
    "stray-context": "ordinal bytes",
    "unexplained-failure": "type message exit_code signal tensors",
    "unsynchronized-gradients": "parameters steps",
    "wrong-device-operand": "device operand_device kernel argument operand tensors",
    "wrong-device-stream": "device stream_device",
}
# The fields of each object, by its path through the JSON.
REPORT_FIELDS = {
    "": "schema tool_version verdict run processes findings stacks gaps",
    "run": "id attempt started world_size ending step versions previous_attempt",
    "processes": "id host pid traced role rank world state exit_code signal last_seen launches collectives "
    "devices snapshot",
    "processes.devices": "ordinal nvidia_smi_index uuid pci_bus_id name compute_capability",
    "processes.snapshot": "traced longest_pause_us environment libraries gpus",
    "processes.snapshot.gpus": "nvidia_smi_index uuid bytes",
    "findings": "rule severity confidence category action summary evidence fix data fingerprint suppressed "
    "culprit_ranks victim_ranks step culprits location stack sources",
    "findings.culprits": "process gpu_uuid rank world",
    "findings.data": RULES["out-of-memory"],
    "findings.location": "file line function language source",
    "findings.stack": "file line function language",
    "stacks": "ranks processes threads thread_name main frames",
    "stacks.frames": "file line function language",
    "gaps": "kind ranks message",
}
OTHER_FIELDS = {
    "report --list": {"runs": "id started program processes attempts"},
    "report absent": {"": f"{REPORT_FIELDS['']} message"},
    "devices": {"": "mask order problem devices", "devices": REPORT_FIELDS["processes.devices"]},
}
CHECK_FIELDS = {
    "": "schema tool_version verdict paths gpus driver driver_needed packages findings gaps",
    "gpus": "name architecture compute_capability",
    "driver": "release cuda_version",
    "packages": "name version cuda_major support libraries",
    "packages.libraries": "path modules architectures support",
    "findings": REPORT_FIELDS["findings"],
    "findings.data": "package",
}
CALL = "thread api device result"
# The fields of `dump --format jsonl`, by kind.
EVENT_FIELDS = {
    "allocate": f"{CALL} duration_ns address bytes memory owner",
    "collective": f"{CALL} stream operation count type root sequence communicator communicator_rank communicator_size",
    "exception": "thread how type message values",
    "fill": f"{CALL} stream bytes destination source",
    "launch": f"{CALL} stream kernel symbol library architectures grid block shared_bytes operands",
    "mask-change": "variable value",
    "module-load": f"{CALL} library architectures",
    "record-event": f"{CALL} stream object",
    "select-device": f"{CALL} ordinal peer",
    "start": "result device_count driver_version mask",
}
EVENT_KINDS = """other launch graph-launch kernel-query module-load allocate free copy fill select-device device-query
create-context reset-device enable-peer disable-peer create-stream destroy-stream create-event record-event stream-wait
event-interval sync-device sync-stream sync-event poll-stream poll-event begin-capture end-capture last-error
create-communicator end-communicator communicator-error collective group-start group-end initialise start mask-change
exception kernel-run open-range close-range await-communicator meet-members await-signal signal thread-stack
describe-error"""


def lacking(names, present):
    return set(names.split()) - set(present)


def words_of(text):
    return re.findall(r"[\w-]+", text)


def assert_fields(document, fields):
    for path, names in fields.items():
        value = document
        for step in filter(None, path.split(".")):
            value = value[step][0] if isinstance(value[step], list) else value[step]
        assert not lacking(names, value), path


@pytest.mark.parametrize("command", COMMANDS)
def test_commands_and_flags(host, command):
    usage = host.tool(*command.split(), "--help").stdout
    assert f"Usage: gputrace {command}" in usage
    assert not lacking(COMMANDS[command], words_of(usage))


def test_gputrace_report_takes_the_flags_of_report(host):
    usage = host.run(BUILD / "bin/gputrace-report", "--help", machine=None, preload=None, status=0).stdout
    assert not lacking(COMMANDS["report"], words_of(usage))


def test_variables():
    """test_files.py shows what each does."""
    assert not lacking(VARIABLES, words_of(SHIM.read_text(errors="replace")))
    assert not lacking(VARIABLES, words_of((ROOT / "docs/commands.md").read_text()))


def test_rules_are_documented_with_their_fields(host):
    sections = dict(part.split("\n", 1) for part in host.tool("explain", "--markdown").stdout.split("\n## ")[1:])
    for rule, fields in RULES.items():
        assert not lacking(fields, words_of(sections[rule].rpartition("Data:")[2])), rule
    assert host.tool("report", PACK_V1, "--ignore", ",".join(RULES)).returncode == 0


def keys_within(value):
    if isinstance(value, dict):
        return set(value) | keys_within(list(value.values()))
    return set().union(*map(keys_within, value)) if isinstance(value, list) else set()


def test_rules_emit_their_fields():
    """A field may be left out where it does not apply, so each must be in some finding of the stored jobs."""
    emitted = defaultdict(set)
    for job in jobs_in(COMMITTED):
        for finding in job.report(GPUTRACE)["findings"]:
            emitted[finding["rule"]] |= keys_within(finding["data"])
    missing = {rule: lacking(fields, emitted[rule]) for rule, fields in RULES.items()}
    assert not any(missing.values()), {rule: fields for rule, fields in missing.items() if fields}
    assert set(emitted) == set(RULES)


def test_report_fields(host):
    trace = Crafted()
    frame = (next(trace.bodies("python_frame")) - trace["definitions_offset"]) // 8 - 1
    trace.add(record("snapshot", bytes(8) + b"\1" + bytes(7)) + record("held_gpu", bytes(16)))
    trace.add(record("thread_stack", bytes(4) + frame.to_bytes(4, "little") + bytes(16)))
    report = host.report(trace.save(host.folder / "trace.bin"))
    assert report["schema"] == 1
    assert_fields(report, REPORT_FIELDS)


@pytest.mark.parametrize("command", OTHER_FIELDS)
def test_fields_of_other_commands(host, command):
    Crafted().save(host.folder / "trace.bin")
    output = host.run(GPUTRACE, *command.split(), "--format", "json", preload=None).stdout
    assert_fields(json.loads(output), OTHER_FIELDS[command])


def test_fields_of_check(host):
    output = host.tool("check", PROGRAMS / "demo", "--gpu", "sm_35", "--driver", "580", "--format", "json").stdout
    assert_fields(json.loads(output), CHECK_FIELDS)


def test_event_kinds_and_fields(host):
    events = {event["kind"]: event for event in host.events(TRACE_V1, "--kind", ",".join(EVENT_KINDS.split()))}
    for kind, names in EVENT_FIELDS.items():
        assert not lacking(f"time_ns host pid rank kind location {names}", events[kind]), kind


@pytest.mark.parametrize("packed", [False, True])
def test_a_trace_of_format_1_is_read_whole(host, packed):
    """Rank 1 of a Python job on simulated GPUs: three steps, and then a request for 1 TiB."""
    path = "trace.pack" if packed and host.tool("pack", TRACE_V1).returncode == 0 else TRACE_V1
    report, events = host.report(path), host.events(path)
    finding = report.first("out-of-memory", "cuda:1 (nvidia-smi GPU 3)", line=11, culprits=[1])
    assert (finding["data"]["requested_bytes"], finding["data"]["own_bytes"]) == (1 << 40, 320 << 20)
    assert (finding["fingerprint"], len(finding["stack"])) == ("a39cb88887803ddb", 4)
    run = {"id": "format-1", "attempt": 0, "started": "2026-12-25T10:39:08Z", "world_size": 2}
    assert run.items() <= report["run"].items()
    (process,) = report["processes"]
    assert (process["host"], process["state"], process["exit_code"]) == ("node0", "exited", 1)
    assert report.gaps == ["missing-ranks"]
    kinds = Counter(event["kind"] for event in events)
    assert (len(events), kinds["launch"], kinds["allocate"], kinds["exception"]) == (44, 6, 6, 2)
    assert [event["count"] for event in events if event["kind"] == "collective"] == [10, 11, 12]
    own = [event for event in events if event.get("kernel") == "scale"]
    assert [(event["location"]["line"], len(event["operands"])) for event in own] == [(6, 2)] * 3
    exception = [event for event in events if event["kind"] == "exception"][-1]
    assert {"name": "batch_shape", "value": "[8, 512]", "device": ""} in exception["values"]


def test_a_pack_of_format_1_is_read_whole(host):
    events = Counter((event["pid"], event["kind"]) for event in host.events(PACK_V1))
    pids = {pid for pid, _ in events}
    assert [(events[pid, "launch"], events[pid, "collective"]) for pid in pids] == [(18, 12)] * 4
    assert host.tool("dump", PACK_V1).stderr == ""


def test_unknown_records_and_events_are_skipped(host):
    trace = Crafted()
    trace.add(b"\x10\0\0\0\xff\0\0\0whatever")
    trace.bytes[trace["calls_offset"] + 24 + 2] = 250
    report = host.report(trace.save(host.folder / "trace.bin"))
    assert (report["findings"][0]["rule"], report.gaps) == ("out-of-memory", ["missing-ranks"])


@pytest.mark.parametrize("command", ["report", "dump", "pack"])
def test_a_newer_format_says_to_upgrade(host, command):
    newer = Crafted(version=2, packed_ns=1)
    for content in (newer.bytes, newer.bytes[:12], pack_of(newer.entry(), version=2), pack_of(version=2)[:12]):
        (host.folder / "trace.bin").write_bytes(content)
        result = host.tool(command)
        assert (result.returncode, "format 2" in result.stderr, "upgrade gputrace" in result.stderr) == (2, True, True)


def test_a_newer_trace_among_others_is_a_gap(host):
    Crafted().save(host.folder / "trace.bin")
    Crafted(version=2).save(host.folder / "trace.node1.7.bin")
    assert "upgrade gputrace" in host.report()["gaps"][-1]["message"]
