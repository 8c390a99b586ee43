"""The wheel and the tarball of `./dev dist`, and a build by pip, each installed outside the checkout."""

import json
import platform
import re
import runpy
import shutil
import subprocess
import tarfile
import zipfile

import pytest
from harness import BUILD, CACHE, PROGRAMS, PYTHON, ROOT, SOURCES, marked_line

COMPILER = CACHE / f"portable_compiler/bin/{platform.machine()}-conda-linux-gnu"
PIP = [PYTHON, "-m", "pip"]


def only(pattern):
    (path,) = (BUILD / "dist").glob(pattern)
    return path


def run(*command, **options):
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout[-4000:] + result.stderr[-4000:]
    return result.stdout


def assert_diagnoses(host, commands):
    """In both ways: with `run`, and with the shim's path and gputrace-report."""
    fault = [PROGRAMS / "faults_shared", "other-gpu"]
    place = f"faults.cu:{marked_line(SOURCES / 'faults.cu', 'at: other-gpu')} in other_gpu"
    report = host.run(commands / "gputrace", "run", *fault, preload=None, status=1).stderr
    assert "error[wrong-device-operand]" in report and place in report
    shim = run(commands / "gputrace", "--preload-path").strip()
    assert shim.startswith(str(host.folder))
    host.traces()[0].unlink()
    host.run(*fault, preload=shim, status=1)
    assert place in host.run(commands / "gputrace-report", "trace.bin", preload=None, status=1).stdout


@pytest.mark.matrix
@pytest.mark.parametrize("version", ["3.9", "3.14"])
def test_the_wheel_in_a_virtual_environment(host, version):
    python = host.folder / "env/bin/python"
    run(CACHE / f"python{version}/bin/python", "-m", "venv", "--without-pip", host.folder / "env")
    before = set((host.folder / "env").rglob("*"))
    run(*PIP, "--python", python, "install", "--no-index", only("gputrace-*-py3-none-manylinux_2_28_*.whl"))
    assert_diagnoses(host, python.parent)
    assert run(python, "-m", "gputrace", "--version") == f"gputrace {only('*.whl').name.split('-')[1]}\n"
    run(*PIP, "--python", python, "uninstall", "--yes", "gputrace")
    assert [path for path in set((host.folder / "env").rglob("*")) - before if path.is_file()] == []


@pytest.mark.matrix
@pytest.mark.parametrize("layout", ["--user", "--prefix", "--target", "linked"])
def test_the_wheel_in_other_layouts(host, layout):
    where = host.folder / "place"
    options = {"--user": ["--user"], "linked": ["--prefix", where]}.get(layout, [layout, where])
    pip = [*PIP, "--python", CACHE / "python3.12/bin/python"]
    run(*pip, "install", "--no-index", *options, only("*.whl"), env=host.environment | {"PYTHONUSERBASE": str(where)})
    if layout == "linked":  # As pipx and uv do.
        for name in ("gputrace", "gputrace-report"):
            (host.folder / name).symlink_to(where / "bin" / name)
    assert_diagnoses(host, host.folder if layout == "linked" else where / "bin")


def unpack(folder):
    folder.mkdir(parents=True)
    run("tar", "-xf", only("*.tar.gz"), "--strip-components=1", "-C", folder)
    return folder


@pytest.mark.matrix
def test_the_tarball(host):
    prefix = unpack(host.folder / "first").rename(host.folder / "moved")
    assert_diagnoses(host, prefix / "bin")
    for binary in ("bin/gputrace", "lib/libgputrace.so"):
        for paths in re.findall(r"R(?:UN)?PATH +(\S+)", run("objdump", "-p", prefix / binary)):
            assert all(path.startswith("$ORIGIN") for path in paths.split(":"))


@pytest.mark.matrix
def test_all_that_is_shipped_has_its_notice():
    notices = (ROOT / "THIRD_PARTY_NOTICES.md").read_text()
    versions = re.findall(r'^    "(\S+)": "(\S+)",', (ROOT / "tools/cmake/fetch_libraries.py").read_text(), re.M)
    with zipfile.ZipFile(only("*.whl")) as wheel, tarfile.open(only("*.tar.gz")) as tarball:
        for names in (wheel.namelist(), tarball.getnames()):
            listing = "\n".join(names)
            bundled = re.findall(r"libexec/gputrace/(lib(?!gputrace).+)", listing)
            assert bundled and all(f"`{name}`" in notices for name in bundled)
            assert versions and all(f"licenses/{n}/" in listing and f"| {v} |" in notices for n, v in versions)
            assert "share/doc/gputrace/LICENSE" in listing and "licenses/elfutils/GPL-3" in listing


ENTER_ROOT = """
import json, os, sys
os.chroot(sys.argv[1])
os.chdir("/job")
os.execve(sys.argv[3], sys.argv[3:], json.loads(sys.argv[2]))
"""


@pytest.mark.matrix
@pytest.mark.parametrize("kind", ["wheel", "tarball"])
def test_a_system_that_has_only_glibc_2_28(host, kind):
    root = host.folder / "root"
    for name in ("lib64", "proc", "job", "etc"):
        (root / name).mkdir(parents=True)
    glibc = CACHE / "glibc2.28/x86_64-conda-linux-gnu/sysroot/lib64"
    for name in ("ld-linux-x86-64.so.2", "libc.so.6", "libm.so.6", "libdl.so.2", "libpthread.so.0", "librt.so.1"):
        shutil.copy(glibc / name, root / "lib64")
    if kind == "wheel":
        run(*PIP, "install", "--no-index", "--prefix", root / "usr/local", only("*.whl"))
    else:
        unpack(root / "usr/local")
    (root / "etc/ld.so.conf").write_text("/usr/local/lib\n")
    run("/sbin/ldconfig", "-X", "-r", root)
    runtime = shutil.copy(CACHE / "cuda12/packages/nvidia/cuda_runtime/lib/libcudart.so.12", root / "lib64")
    source = host.script("int cudaSetDevice(int);\nint main() { return cudaSetDevice(0) != 0; }", name="job.c")
    run(f"{COMPILER}-gcc", source, runtime, "-o", root / "job/job")
    shutil.copy(PROGRAMS / "libextension.so", root / "job")

    def inside(*command, **variables):
        enter = ["unshare", "-rm", "sh", "-c", 'mount --rbind /proc "$0/proc" && exec "$@"', root]
        enter += [PYTHON, "-c", ENTER_ROOT, root, json.dumps(variables)]
        result = host.run(*enter, *command, machine=None, preload=None, status=1)
        return result.stdout + result.stderr

    assert inside("./job", LD_PRELOAD="libgputrace.so") == ""
    assert "error[driver-too-old]" in inside("/usr/local/bin/gputrace-report", "trace.bin")
    assert "error[driver-too-old]" in inside("/usr/local/bin/gputrace", "run", "./job")
    assert "error[no-kernel-image]" in inside("/usr/local/bin/gputrace", "check", "--gpu", "T4", ".")


def test_a_system_wide_install_needs_no_path(host):
    """With an /etc of its own, so that this machine's loader cache stays as it is."""
    for name in ("etc", "cache"):
        (host.folder / name).mkdir()
    (host.folder / "etc/ld.so.conf").write_text(f"{host.folder}/system/lib\n")
    steps = f"""
        mount --bind etc /etc && mount --bind cache /var/cache &&
        cmake --install {BUILD} --prefix {host.folder}/system >/dev/null &&
        {BUILD}/simulator/simulate -- env LD_PRELOAD=libgputrace.so {PROGRAMS}/faults_shared other-gpu
    """
    host.run("unshare", "-rm", "sh", "-c", steps, machine=None, preload=None, status=1)
    host.report().first("wrong-device-operand")


@pytest.mark.matrix
@pytest.mark.timeout(3600)
def test_pip_builds_from_a_git_url(host):
    """This compiler has its own sysroot, so it can use none of the system's libraries."""
    source = host.folder / "source"
    for name in run("git", "ls-files", "--cached", "--others", "--exclude-standard", cwd=ROOT).splitlines():
        if (ROOT / name).exists():
            (source / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, source / name)
    for step in ("init", "add --all", "-c user.name=test -c user.email=test@localhost commit --message test"):
        run("git", *step.split(), cwd=source)
    variables = runpy.run_path(ROOT / "tools/dev/dist.py")["build_variables"](CACHE, host.folder)
    del variables["GPUTRACE_LIBRARIES"]
    variables |= {"TMPDIR": str(host.folder), "CCACHE_BASEDIR": str(host.folder)}
    run(PYTHON, "-m", "venv", "--without-pip", host.folder / "env")
    pip = [*PIP, "--python", host.folder / "env/bin/python"]
    run(*pip, "install", "--no-cache-dir", f"git+file://{source}", env=host.environment | variables)
    shutil.rmtree(source)
    assert_diagnoses(host, host.folder / "env/bin")


def test_missing_libraries_are_named_with_their_remedy(host):
    (host.folder / "empty").mkdir()
    options = [
        "-DGPUTRACE_LIBRARIES=auto",
        "-DCMAKE_DISABLE_FIND_PACKAGE_CLI11=ON",
        f"-DPython_EXECUTABLE={PYTHON}",
        f"-DGPUTRACE_CACHE={host.folder}/cache",
        f"-DCUDA13_ROOT={CACHE}/cuda13/packages/nvidia/cu13",
        f"-DNCCL_INCLUDE={CACHE}/cuda13/packages/nvidia/nccl/include",
    ]
    settings = {"machine": None, "preload": None, "GPUTRACE_CONDA_CHANNEL": (host.folder / "empty").as_uri()}
    errors = host.run("cmake", "-S", ROOT, "-B", "build", "-G", "Ninja", *options, status=1, **settings).stderr
    for words in ("missing or unusable: CLI11.", "could not be fetched", "apt-get install", "conda install"):
        assert words in " ".join(errors.split())


def test_pip_builds_with_the_headers_and_the_version_that_are_tested():
    project = (ROOT / "pyproject.toml").read_text()
    headers = re.findall(r'"(nvidia-\S+)",', project)
    assert headers and set(headers) <= set((ROOT / "tools/dev/cuda13.txt").read_text().split())
    assert f'version = "{run(BUILD / "bin/gputrace", "--version").split()[1]}"' in project
