"""The packages of `./dev dist` in a bare Debian root: the README's commands, Apptainer, and the Kubernetes manifest."""

import json
import shlex
import shutil
import subprocess

import pytest
from harness import BUILD, CACHE, ROOT, SOURCES

pytestmark = pytest.mark.matrix

TRAIN = "import gpu\ngpu.allocate(1 << 40)\n"
# The simulated driver, and the module through which the job calls it.
GPU_FOLDERS = [BUILD / "simulator", SOURCES / "python/site-packages"]


@pytest.fixture
def image(host):
    root = host.folder / "image"
    (root / "job").mkdir(parents=True)
    subprocess.run(["tar", "-xf", CACHE / "debian.tar", "--no-same-owner", "-C", root], check=True)
    assert not list(root.glob("usr/bin/*cc")) and not list(root.rglob("libcuda*"))
    (root / "job/train.py").write_text(TRAIN)
    return root


def unpack_tarball(folder):
    folder.mkdir(parents=True, exist_ok=True)
    subprocess.run(["tar", "-xf", *BUILD.glob("dist/*.tar.gz"), "--strip-components=1", "-C", folder], check=True)
    return folder


def inside(host, image, script, mounts=(), status=0, variables=None):
    """Runs the script in /job. Each mount is a folder and its place in the image. Returns all that it printed."""
    steps = []
    for source, target in [*((folder, folder) for folder in ("/proc", "/dev", *GPU_FOLDERS)), *mounts]:
        steps.append(f"mkdir -p {image}{target} && mount --rbind {source} {image}{target}")
    simulated = ["--", "env", *(f"{name}={value}" for name, value in (variables or {}).items()), "sh", "-ec", script]
    enter = ["unshare", f"--root={image}", "--wd=/job", BUILD / "simulator/simulate", *simulated]
    command = ["unshare", "-rm", "sh", "-c", " && ".join(steps) + ' && exec "$@"', "-", *enter]
    settings = {"PATH": "/usr/local/bin:/usr/bin:/usr/sbin", "TMPDIR": "/tmp"}
    result = host.run(*command, machine=None, preload=None, status=status, **settings)
    return result.stdout + result.stderr


def assert_names_the_line(report):
    assert "error[out-of-memory]" in report and "train.py:2" in report, report


def test_the_readme_after_pip(host, image):
    commands = [line.partition(" #")[0] for line in (ROOT / "README.md").read_text().split("```")[1].splitlines()]
    _, run, preload, report = filter(None, commands)
    shutil.copy(*BUILD.glob("dist/*.whl"), image / "job")
    inside(host, image, "python3 -m venv /env && /env/bin/pip install --no-index gputrace-*.whl")
    assert_names_the_line(inside(host, image, f". /env/bin/activate\n{run}", status=1))
    two_commands = f". /env/bin/activate\nrm trace*.bin\n{preload} 2>/dev/null || true\n{report}"
    assert_names_the_line(inside(host, image, two_commands, status=1))


def test_a_bare_library_name_after_a_system_wide_install(host, image):
    unpack_tarball(image / "usr/local")
    script = "ldconfig\nLD_PRELOAD=libgputrace.so python3 train.py 2>/dev/null || gputrace-report trace.bin"
    assert_names_the_line(inside(host, image, script, status=1))


def test_apptainer(host, image):
    prefix = unpack_tarball(host.folder / "gputrace")
    binds = [f"--bind={folder}" for folder in (f"{prefix}:/opt/gputrace", *GPU_FOLDERS)]
    apptainer = [CACHE / "apptainer/bin/apptainer", "exec", "--userns", *binds, image, BUILD / "simulator/simulate"]
    job = ["--", "/opt/gputrace/bin/gputrace", "run", "python3", host.script(TRAIN, "train.py")]
    path = f"{CACHE}/apptainer/bin:{host.environment['PATH']}"
    assert_names_the_line(host.run(*apptainer, *job, machine=None, preload=None, status=1, PATH=path).stderr)
    host.report().first("out-of-memory", line=2)


def test_the_kubernetes_manifest(host, image):
    """No cluster is involved: this gives each container the mounts, variables and command that the manifest names."""
    to_json = "import json, sys, yaml; json.dump(yaml.safe_load(open(sys.argv[1])), sys.stdout)"
    manifest = ROOT / "tools/kubernetes/kubernetes.yaml"
    job = json.loads(subprocess.check_output([CACHE / "torch_frameworks/bin/python", "-c", to_json, manifest]))
    pod = job["spec"]["template"]["spec"]
    for volume in pod["volumes"]:
        (host.folder / volume["name"]).mkdir()
    (init,), (main,) = pod["initContainers"], pod["containers"]

    def mounts_of(container):
        return [(host.folder / mount["name"], mount["mountPath"]) for mount in container["volumeMounts"]]

    init_image = (unpack_tarball(host.folder / "tarball"), "/opt/gputrace")
    inside(host, image, shlex.join(init["command"]), [init_image, *mounts_of(init)])
    variables = {entry["name"]: entry.get("value", job["metadata"]["name"]) for entry in main["env"]}
    inside(host, image, "python3 train.py", mounts_of(main), status=1, variables=variables)
    report = host.report("traces/train")
    assert report["run"]["id"] == "train"
    report.first("out-of-memory", line=2)
