"""gputrace check, and the rule cpu-only-build."""

import collections
import hashlib
import json
import os
import random
import re
import shutil
import struct
import subprocess
import uuid
import zipfile

import pytest
from harness import CACHE, GPUTRACE, PROGRAMS, PYTHON, Report, marked_line

CUDA = CACHE / "cuda13/packages/nvidia/cu13"
CPU_PYTHON = CACHE / "torch_cpu/bin/python"


def module(targets, payload=b"kernels!"):
    """A fat binary with real headers and no real code. A target is 80, 90a, or ptx80 for PTX 8.8."""
    entries = b""
    for is_ptx, sm, suffix in re.findall(r"(ptx)?(\d+)([af]?)", targets):
        kind, major, minor = (1, 8, 8) if is_ptx else (2, 1, 7)
        flags = {"": 0x11, "a": 0x100011, "f": 0x200011}[suffix]
        entries += struct.pack("<HHIQ8xHHI8xQ16x", kind, 0x101, 64, len(payload), minor, major, int(sm), flags)
        entries += payload
    return struct.pack("<IHHQ", 0xBA55ED50, 1, 16, len(entries)) + entries


def library(path, *modules):
    path.parent.mkdir(parents=True, exist_ok=True)
    section = b"".join(one if isinstance(one, bytes) else module(one) for one in modules)
    command = ["objcopy", "--add-section", ".nv_fatbin=/dev/stdin", PROGRAMS / "libnext_user.so", path]
    (path.parent / "section").write_bytes(section)
    with open(path.parent / "section") as source:
        subprocess.run(command, stdin=source, check=True)
    (path.parent / "section").unlink()
    return path


def install(folder, release, **libraries):
    name = release.partition("-")[0]
    paths = [library(folder / name / f"{stem}.so", *modules) for stem, modules in libraries.items()]
    (folder / f"{release}.dist-info").mkdir()
    (folder / f"{release}.dist-info/RECORD").write_text("".join(f"{p.relative_to(folder)},,\n" for p in paths))


class Check(Report):
    @property
    def table(self):
        return {package["name"]: " ".join(package["support"].values()) for package in self["packages"]}


def check(host, *arguments, status=None, **variables):
    result = host.tool("check", "--format", "json", *arguments, **variables)
    assert result.returncode in ((0, 1, 3) if status is None else (status,)), result.stdout + result.stderr
    return Check(json.loads(result.stdout))


@pytest.mark.parametrize(
    ("modules", "gpus", "expected"),
    [
        (["80 86"], "75,80,89,90", "none native native none"),
        (["75 ptx75"], "70,75,120", "none native jit"),
        (["ptx80"], "80", "jit"),
        (["90a"], "90,100", "native none"),
        (["100f"], "100,103,120", "native native none"),
        (["80 90", "80"], "80,90,120", "native partly none"),
        (["80 90", "80 90", "90a", "100a"], "80,90", "native native"),
        (["80 90", "80 90", "90a ptx90 ptx90a"], "80,90", "native native"),
        (["80 90", "90a", "90a"], "80", "partly"),
        (["75 80 90"] * 452 + ["90", "90", "89", "100a"], "75,80,90,100", "native native native none"),
        (["75 80 90"] * 20 + ["90"], "80", "partly"),
    ],
)
def test_verdicts(host, modules, gpus, expected):
    path = library(host.folder / "libkernels.so", *modules)
    assert check(host, "--gpu", gpus, path).table == {"libkernels.so": expected}


def test_the_table_the_remedy_and_the_exit_statuses(host):
    install(host.folder / "env", "fast_attn-2.1", old=["80"], new=["80 90"])
    install(host.folder / "env", "solver-0.3", core=["75 ptx75"])
    result = host.tool("check", "env", "--gpu", "A100", "--gpu", "RTX 5090")
    assert result.returncode == 1
    assert [re.split(r"  +", line.strip()) for line in result.stdout.splitlines()[2:5]] == [
        ["package", "needs", "A100 (sm_80)", "RTX 5090 (sm_120)"],
        ["fast-attn 2.1", "?", "native", "none"],
        ["solver 0.3", "CUDA 12", "JIT only", "JIT only"],
    ]
    for words in ("the GPU is too new", "CUDA 12.8 or newer", "code=sm_120", 'TORCH_CUDA_ARCH_LIST="12.0"'):
        assert words in result.stdout
    assert len(host.tool("check", "env", "--gpu", "120,75", "--format", "brief").stdout.splitlines()) == 5
    assert "given driver 575 or later" in host.tool("check", "env", "--gpu", "A100").stdout

    partly = ["check", "env", "--gpu", "H100"]
    check(host, *partly[1:], status=0).first("no-kernel-image", "part of fast-attn", "old.so", severity="warning")
    assert host.tool(*partly, "--fail-on", "warning").returncode == 1
    assert host.tool(*partly, "--fail-on", "warning", "--ignore", "no-kernel-image", "-o", "out").returncode == 0
    assert "partly" in (host.folder / "out").read_text()
    assert check(host, "--gpu", "80", PROGRAMS / "libnext_user.so", status=3).gaps == ["no-device-code"]


def test_drivers(host):
    path = library(host.folder / "libptx.so", "80 ptx80")
    for driver in ("550", "550.54.15", "R550", "12.4", "CUDA 12.4"):
        report = check(host, path, "--gpu", "H100,A100", "--driver", driver, status=1)
        report.first("ptx-too-new", "PTX 8.8", "575 or later")
        assert (report.table, report["driver"]["cuda_version"]) == ({"libptx.so": "none native"}, "12.4")
    assert check(host, path, "--gpu", "H100", "--driver", "575.51", status=0).table == {"libptx.so": "jit"}
    check(host, path, "--gpu", "5090", "--driver", "535").first("driver-too-old", "570 or later", alone=False)
    for program in ("faults_real_shared", "faults_real_static"):
        report = check(host, PROGRAMS / program, "--gpu", "A100,A10", "--driver", "570")
        report.first("driver-too-old", "built for CUDA 13", "580 or later")


@pytest.mark.parametrize(
    ("typed", "release", "cuda"),
    [
        ("12080", None, "12.8"),
        ("The NVIDIA driver on your system is too old (found version 11040).", None, "11.4"),
        ("CUDA Version: 12.2", None, "12.2"),
        ("Driver Version: 535.104.05", "535.104.05", "12.2"),
        ("| NVIDIA-SMI 535.104.05   Driver Version: 535.104.05   CUDA Version: 12.4     |", "535.104.05", "12.4"),
        ("driver_version\r\n550.54.15\r\n550.54.15\r\n", "550.54.15", "12.4"),
        ("NVRM version: NVIDIA UNIX x86_64 Kernel Module  550.54.15  Tue Mar  5 22:23:56 2024", "550.54.15", "12.4"),
        ("nvidia-driver-570-server", "570", "12.8"),
        ("550.54.15 (CUDA 12.4)", "550.54.15", "12.4"),
    ],
)
def test_drivers_as_tools_print_them(host, typed, release, cuda):
    report = check(host, PROGRAMS / "libextension.so", "--gpu", "A100", "--driver", typed)
    assert report["driver"] == {"release": release, "cuda_version": cuda}


def test_a_driver_that_is_older_than_the_card_is_the_only_thing_to_change(host):
    command = [PROGRAMS / "libextension_ptx.so", "--driver", "550", "--gpu"]
    assert "or install a build for CUDA 12.4" in check(host, *command, "A100")["findings"][0]["fix"]
    for gpus in ("RTX 5090", "A100,RTX 5090"):
        fixes = [finding["fix"] for finding in check(host, *command, gpus)["findings"]]
        assert len(fixes) == 2 and all(fix.startswith("update the driver to 580 or later") for fix in fixes)
        assert "build" not in " ".join(fixes)
    row = host.tool("check", *command, "P100,RTX 5090").stdout.splitlines()[3]
    assert re.split(r"  +", row)[-2:] == ["none", "driver too old"]


@pytest.mark.parametrize("name", ["libtorch_cuda.so", "libcublas.so.13", "libmine.so"])
def test_check_and_the_report_give_the_same_remedy(host, name):
    path = shutil.copy(PROGRAMS / "libextension.so", host.folder / name)
    script = host.script(f"from gpu import *\ncheck(ctypes.CDLL('{path}').scale_into(None, None))")
    report = host.diagnose(PYTHON, script, machine="--gpu V100:70:16")
    remedy = check(host, path, "--gpu", "V100").first("no-kernel-image")["fix"]
    assert report.first("no-kernel-image")["fix"] == remedy
    assert ("CUDA 12.6 or older" in remedy) == name.startswith("libtorch")


def test_this_machine(host):
    def run(machine, *arguments, status):
        command = [GPUTRACE, "check", "--format", "json", PROGRAMS / "libextension.so", *arguments]
        return Check(json.loads(host.run(*command, preload=None, machine=machine, status=status).stdout))

    report = run("--gpu T4:75:16:2 --gpu A100:80:32", status=1)
    assert report["packages"][0]["support"] == {"sm_75": "none", "sm_80": "native"}
    report.first("no-kernel-image", "T4 (sm_75)", "too old")
    run("--driver 12040", status=1).first("driver-too-old")
    run("--driver 12040", "--gpu", "A100", status=0).assert_silent()
    assert "--gpu A100" in run("--driver none", status=2)["message"]


NAMES = {
    120: "sm_120|SM120|12.0|120|compute_120|sm_120a|RTX 5090|rtx5090|5090|NVIDIA GeForce RTX 5070 Ti|RTX PRO 6000"
    "|NVIDIA RTX PRO 6000 Blackwell Server Edition",
    121: "DGX Spark|GB10",
    103: "B300",
    100: "B200|gb200|10.0",
    90: "H100|h100-80gb|NVIDIA H100 80GB HBM3|GH200|H200 NVL|H20|hopper|9.0a|9.0+PTX|8xH100",
    89: "L4|L40S|RTX 4090|4060ti|NVIDIA RTX 6000 Ada Generation|RTX 4000 SFF Ada|8.9|ada",
    86: "A10G|A40|RTX A6000|rtxa6000|RTX 3090|3080Ti|cc 8.6|sm-86|NVIDIA RTX A2000 12GB",
    80: "A100|gpu:a100:2|NVIDIA A100-SXM4-80GB|nvidia_a100_80gb|a100_3g.20gb|A30|a10080gb|p4d.24xlarge",
    75: "T4|nvidia-tesla-t4|RTX 2080 Ti|Quadro RTX 6000|TITAN RTX|GTX 1660 SUPER",
    70: "V100|Tesla V100-PCIE-16GB|v100s|TITAN V|v10032gb",
    61: "GTX 1080 Ti|1080ti|P40|TITAN Xp|TITAN X (Pascal)",
    60: "P100",
    52: "GeForce GTX TITAN X|M60|GTX 970",
    37: "K80",
    35: "GeForce GTX TITAN|Tesla K40m",
    130: "sm_130",
}


@pytest.mark.parametrize("sm", NAMES)
def test_gpu_names(host, sm):
    for name in NAMES[sm].split("|"):
        gpus = check(host, "--gpu", name, PROGRAMS / "libextension.so")["gpus"]
        assert [gpu["architecture"] for gpu in gpus] == [f"sm_{sm}"], name


@pytest.mark.parametrize(
    ("typed", "expected"),
    [
        ("V100/A100", "70 80"),
        ("T4 or A100", "75 80"),
        ("T4, L4 and H100", "75 89 90"),
        ("v100|a100", "70 80"),
        ("V100 A100", "70 80"),
        ("V100 sm_90", "70 90"),
        ("RTX 3090/4090", "86 89"),
        ("RTX 3090 RTX 6000 Ada", "86 89"),
        ("8.0;8.6 9.0+PTX", "80 86 90"),
        ("Tesla V100-PCIE-16GB\r\nNVIDIA A100-SXM4-80GB\r\nNVIDIA A100-SXM4-80GB\r\n", "70 80"),
        ("name, memory.total [MiB]\nTesla T4, 15360 MiB\nNVIDIA L4, 23034 MiB", "75 89"),
        ("compute_cap\n7.0\n8.0", "70 80"),
        ("A100 40GB/80GB", "80"),
        ("A100 (sm_80)", "80"),
        ("gres/gpu:a100_80gb:10", "80"),
        ("gpu:k40m:4", "35"),
        ("nvidia.com/gpu.product=NVIDIA-H100-80GB-HBM3", "90"),
    ],
)
def test_every_gpu_that_is_named_is_checked(host, typed, expected):
    gpus = check(host, "--gpu", typed, PROGRAMS / "libextension.so")["gpus"]
    assert [gpu["architecture"] for gpu in gpus] == [f"sm_{sm}" for sm in expected.split()]


def test_the_uuids_in_a_listing_name_no_gpu(host):
    chance = random.Random(1)
    uuids = ["5e1cb200-a100-4090-b300-0123456789ab", *(uuid.UUID(int=chance.getrandbits(128)) for _ in range(300))]
    lines = [f"GPU {index}: Tesla T4 (UUID: GPU-{one})" for index, one in enumerate(uuids)]
    lines += [f"GPU 0: NVIDIA A30 (UUID: GPU-{uuids[0]})", f"  MIG 1g.6gb   Device  0: (UUID: MIG-GPU-{uuids[0]}/3/0)"]
    gpus = check(host, "--gpu", "\n".join(lines), PROGRAMS / "libextension.so")["gpus"]
    assert [(gpu["name"], gpu["architecture"]) for gpu in gpus] == [("Tesla T4", "sm_75"), ("NVIDIA A30", "sm_80")]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--gpu", "MI300X", "."], "no GPU that gputrace knows"),
        (["--gpu", "sm_81", "."], "no GPU that gputrace knows"),
        (["--gpu", "A100 or MI300X", "."], "`MI300X` is no GPU"),
        (["--gpu", "80GB", "."], "`80GB` is no GPU"),
        (["--gpu", "GPU-5e1cb200-a100-4090-b300-0123456789ab", "."], "no GPU that gputrace knows"),
        (["--gpu", "80", "--driver", "535.104.05\n550.54.15", "."], "several drivers"),
        (["--gpu", "80", "--driver", "1208", "."], "no driver version"),
        (["--gpu", "80", "--driver", "CUDA runtime version: 12.1", "."], "no driver version"),
        (["--gpu", "80", ".", "-o", "check.html"], "no HTML form"),
        (["--gpu", "RTX 6000", "."], '"RTX 6000 Ada"'),
        (["--gpu", "RTX", "5090"], '--gpu "RTX 5090"'),
        (["--gpu", "80", "--driver", "new", "."], "no driver version"),
        (["--gpu", "80", "absent.so"], "there is no absent.so"),
        (["--gpu", "80", "train.py"], "not a library"),
        (["--gpu", "80", "cut.so"], "cut off"),
        (["--gpu", "80", "cut.whl"], "download it again"),
        (["--gpu", "80", "pipe"], "not a regular file"),
        (["--gpu", "80", "cut.so", "-o", "cut.so"], "is being checked"),
    ],
)
def test_bad_input_names_the_cause(host, arguments, words):
    host.script("print(1)", name="train.py")
    (host.folder / "cut.so").write_bytes((PROGRAMS / "libextension.so").read_bytes()[:9000])
    (host.folder / "cut.whl").write_bytes(b"PK\3\4" + bytes(100))
    os.mkfifo(host.folder / "pipe")
    result = host.tool("check", *arguments)
    assert (result.returncode, words in result.stderr) == (2, True), result.stderr


def test_a_damaged_file_in_a_folder_is_a_gap(host):
    whole = library(host.folder / "lib/libgood.so", "80").read_bytes()
    (host.folder / "lib/libcut.so").write_bytes(whole[:-100])
    (host.folder / "lib/libalias.so").symlink_to("libgood.so")
    (host.folder / "lib/loop").symlink_to(".")
    report = check(host, "lib", "--gpu", "80", status=3)
    assert report.table == {"libgood.so": "native"}
    assert "libcut.so: it is cut off" in report["gaps"][0]["message"]


def test_damage_never_crashes_it(host):
    whole = (PROGRAMS / "libextension.so").read_bytes()
    with zipfile.ZipFile(host.folder / "whole.zip", "w", zipfile.ZIP_DEFLATED) as wheel:
        wheel.writestr("a/liba.so", whole)
    wheel, start = (host.folder / "whole.zip").read_bytes(), whole.index(struct.pack("<I", 0xBA55ED50))
    places = [
        ("so", whole, [*range(16, 64), *range(start, start + 96), *range(len(whole) - 2400, len(whole))]),
        ("whl", wheel, [*range(4, 64), *range(len(wheel) - 80, len(wheel))]),
    ]
    chance = random.Random(1)
    (host.folder / "damaged").mkdir()
    for number in range(600):
        suffix, content, offsets = places[number % 2]
        content = bytearray(content)
        for offset in chance.choices(offsets, k=3):
            content[offset] = chance.choice([0, 1, 0x7F, 0xFF])
        (host.folder / f"damaged/a{number}-1.{suffix}").write_bytes(content)
    assert "unreadable" in check(host, "damaged", "--gpu", "80").gaps


@pytest.mark.parametrize("method", [zipfile.ZIP_DEFLATED, zipfile.ZIP_STORED])
@pytest.mark.parametrize("zip64", [False, True])
def test_a_wheel_gives_what_its_files_give(host, monkeypatch, method, zip64):
    large = module("80 90", payload=b"code" * 750_000)  # These span several of the reader's checkpoints.
    path = library(host.folder / "libbig.so", large, "80", large, "80 90 ptx90")
    if zip64:
        monkeypatch.setattr(zipfile, "ZIP64_LIMIT", 10)
    with zipfile.ZipFile(host.folder / "my_ops-1.2+cu128-cp312-abi3-linux_x86_64.whl", "w", method, True, 1) as wheel:
        wheel.writestr("my_ops/__init__.py", "import os" * 9)
        wheel.write(path, "my_ops/libbig.so")
    (packed,), (plain,) = (check(host, one, "--gpu", "80,90")["packages"] for one in (wheel.filename, path))
    assert (packed["name"], packed["version"]) == ("my-ops", "1.2+cu128")
    assert packed["support"] == plain["support"] == {"sm_80": "native", "sm_90": "partly"}
    assert packed["libraries"][0]["architectures"] == {"sm_80": 4, "sm_90": 3, "compute_90": 1}


@pytest.mark.parametrize(
    "options",
    ["", "--compress-mode=size", "-rdc=true", "-Xfatbin -compress-all --compress-mode=speed", "-lib", "-fatbin"],
)
def test_what_nvcc_builds(host, options):
    """Linking adds a module with neither kernels nor PTX, and -rdc keeps the PTX in another section."""
    host.script("__global__ void set(int* x) { *x = 1; }\nint main() { set<<<1, 1>>>(nullptr); }", name="a.cu")
    command = [CUDA / "bin/nvcc", "-allow-unsupported-compiler", f"-L{CUDA}/lib", "-arch=sm_80", *options.split()]
    subprocess.run([*command, "a.cu", "-o", "built.a"], cwd=host.folder, check=True)
    assert check(host, "built.a", "--gpu", "75,86,90").table == {"built.a": "none native jit"}


def test_the_active_environment(host):
    subprocess.run([PYTHON, "-m", "venv", "--without-pip", host.folder / "env"], check=True)
    install(next(host.folder.glob("env/lib/*/site-packages")), "inside-1.0", core=["80"])
    install(host.folder / "more", "on_path-1.0", core=["90"])
    library(host.folder / "libstray.so", "70")
    host.environment = {"PATH": "/nowhere", "PYTHONPATH": str(host.folder / "more")}
    for variables in ({"VIRTUAL_ENV": "env"}, {"CONDA_PREFIX": "env"}, {"PATH": "env/bin"}):
        assert check(host, "--gpu", "80", **variables).table == {"inside": "native", "on-path": "none"}
    assert "no Python environment" in host.tool("check", "--gpu", "80").stderr


def test_a_conda_environment(host):
    for folder in ("lib", "envs/other/lib", "pkgs/old/lib"):
        library(host.folder / f"base/{folder}/libfaiss.so.1", "80")
    (host.folder / "base/conda-meta").mkdir()
    (host.folder / "base/conda-meta/faiss-gpu-1.9.0-h1_0.json").write_text('{"files": ["lib/libfaiss.so.1"]}')
    assert [(p["name"], p["version"]) for p in check(host, "base", "--gpu", "80")["packages"]] == [
        ("faiss-gpu", "1.9.0")
    ]


@pytest.mark.large
def test_real_pytorch(host):
    report = check(host, CACHE / "torch13", "--gpu", "T4,A100,L4,H100,B200,B300,RTX 5090", status=0)
    report.assert_silent()
    for name in ("torch", "nvidia-nccl-cu13", "nvidia-cublas", "nvidia-cudnn-cu13"):
        assert set(report.table[name].split()) == {"native"}
    assert report["driver_needed"] == 580
    assert report.of_rule("cpu-only-build")[0]["data"]["framework"] == "JAX"
    check(host, CACHE / "torch13", "--gpu", "V100", status=1).first(
        "no-kernel-image", "torch 2.16.0", "too old", "CUDA 12.6 or older", "likewise nvidia-cublas"
    )
    check(host, CACHE / "torch13", "--gpu", "A100", "--driver", "550").first("driver-too-old", "torch 2.16.0")


@pytest.mark.matrix
def test_real_pytorch_for_cuda_12(host):
    assert check(host, CACHE / "torch12", "--gpu", "P100,V100").table["torch"] == "none native"


CUOBJDUMP = CACHE / "cuobjdump/packages/nvidia/cu13/bin/cuobjdump"


def cuobjdump_counts(path):
    """How many images there are of each architecture. The listing is slow, so it is kept beside the downloads."""
    tool = CUOBJDUMP.resolve()
    key = repr([(str(file), file.stat().st_size, file.stat().st_mtime_ns) for file in (tool, path)])
    kept = CACHE / "cuobjdump/listings" / hashlib.sha256(key.encode()).hexdigest()
    if not kept.exists():
        kept.parent.mkdir(exist_ok=True)
        partial = kept.with_suffix(f".{os.getpid()}")
        partial.write_bytes(subprocess.check_output([tool, "-lelf", "-lptx", path]))
        partial.rename(kept)
    images = re.findall(r"\.sm_(\d+a?)f?\.(cubin|ptx)$", kept.read_text(), re.MULTILINE)
    return collections.Counter(f"{'sm' if kind == 'cubin' else 'compute'}_{sm}" for sm, kind in images)


@pytest.mark.matrix
@pytest.mark.parametrize("environment", ["torch13", "torch12"])
@pytest.mark.parametrize("pattern", ["libtorch_cuda*.so", "libnccl.so.2", "libcublas*.so.1?", "libcudnn_*.so.9"])
def test_agreement_with_cuobjdump(host, environment, pattern):
    paths = sorted((CACHE / environment / "packages").resolve().glob(f"[nt]*/**/lib/{pattern}"))
    found = {one["path"]: one for p in check(host, "--gpu", "80", *paths)["packages"] for one in p["libraries"]}
    assert found
    for path in paths:
        counts = collections.Counter()
        for name, count in found.get(str(path), {"architectures": {}})["architectures"].items():
            counts[name.removesuffix("f")] += count  # cuobjdump's listing does not mark family code.
        has_code = b".nv_fatbin" in subprocess.check_output(["readelf", "-SW", path])
        if has_code and not counts:
            # A library whose modules are all empty, such as libcudnn_ext, is rightly left out.
            assert b"Function" not in subprocess.check_output([CUOBJDUMP, "-res-usage", path]), path
        else:
            assert counts == (cuobjdump_counts(path) if has_code else {}), path


@pytest.mark.parametrize(
    ("files", "words"),
    [
        ({"torch/version.py": "cuda: Optional[str] = None\n"}, "PyTorch is a CPU-only build"),
        ({"torch/version.py": "cuda = None\n", "torch/lib/libtorch_hip.so": ""}, "built for AMD"),
        ({"torch/version.py": "cuda = '12.8'\n"}, None),
        ({"torch/lib/libtorch_cpu.so": "", "torch/lib/libtorch_cuda.so": ""}, None),
        ({"jaxlib/_jax.so": "", "jax/__init__.py": ""}, "jax[cuda12]"),
        ({"jaxlib/_jax.so": "", "jax/__init__.py": "", "jax_plugins/xla_cuda12/__init__.py": ""}, None),
        ({"jaxlib/_jax.so": ""}, None),
        (
            {
                "tensorflow/libtensorflow_framework.so.2": "",
                "tensorflow/python/platform/build_info.py": "build_info = OrderedDict([('is_cuda_build', False)])",
            },
            "tensorflow[and-cuda]",
        ),
    ],
)
def test_cpu_only_builds_in_folders_and_wheels(host, files, words):
    with zipfile.ZipFile(host.folder / "a-1-py3-none-any.whl", "w", zipfile.ZIP_DEFLATED) as wheel:
        for name, text in files.items():
            wheel.writestr(name, text)
        wheel.extractall(host.folder / "env")
    for path in ("env", wheel.filename):
        report = check(host, path, "--gpu", "A100")
        assert report.first("cpu-only-build", words) if words else report["findings"] == []


@pytest.mark.matrix
def test_check_finds_a_real_cpu_only_pytorch_even_without_a_gpu(host):
    options = {"preload": None, "machine": "--driver none", "VIRTUAL_ENV": "", "CONDA_PREFIX": CACHE / "torch_cpu"}
    assert "error[cpu-only-build]: the installed PyTorch" in host.run(GPUTRACE, "check", status=1, **options).stdout


@pytest.mark.matrix
@pytest.mark.parametrize("request_", ["torch.ones(2).cuda()", "torch.cuda.set_device(0)"])
def test_a_job_that_asks_a_cpu_only_pytorch_for_a_gpu(host, request_):
    script = host.script(f"import torch\n{request_}  # fault")
    assert "error[cpu-only-build]" in host.run(GPUTRACE, "run", CPU_PYTHON, script, preload=None, status=1).stderr
    finding = host.report().first("cpu-only-build", "pip uninstall torch", line=marked_line(script, "# fault"))
    assert finding["data"]["folder"].endswith("site-packages/torch")


@pytest.mark.matrix
def test_a_healthy_cpu_job_gets_at_most_a_note(host):
    script = host.script("""
        import torch
        try:
            torch.ones(2).cuda()
        except AssertionError:
            print(torch.ones(2).sum().item())
    """)

    def errors(*command, **options):
        return host.run(GPUTRACE, "run", *command, script, preload=None, status=0, **options).stderr

    assert re.fullmatch(r"note\[cpu-only-build\]: [^\n]*PyTorch.*\n", errors("sh", "-c", '"$0" "$1"; :', CPU_PYTHON))
    assert errors(CPU_PYTHON, machine="--driver none") == ""
    assert errors(CPU_PYTHON, CUDA_VISIBLE_DEVICES="") == ""
    assert errors(CPU_PYTHON, "-c", "import time; time.sleep(0.3)") == ""
    assert host.traces() == []
