"""Launchers and containers that do not pass the preload on, and the recipes of docs/launchers.md."""

import json
import subprocess

import pytest
from harness import BUILD, CACHE, GPUTRACE, PYTHON, SHIM, SOURCES

FRAMEWORKS = CACHE / "torch_frameworks/bin"
ONLY_LOOPBACK = ["unshare", "-rn", "sh", "-c", 'ip link set lo up && exec "$@"', "-"]


@pytest.mark.parametrize("compiler", ["musl-gcc", pytest.param("i686-linux-gnu-gcc", marks=pytest.mark.matrix)])
def test_a_program_that_cannot_use_the_shim_runs_as_before(host, compiler):
    subprocess.run([compiler, SOURCES / "harm/other_libc.c", "-o", host.folder / "other"], check=True)
    result = host.run("./other", machine=None, status=3, RANK=1, WORLD_SIZE=2)
    assert (result.stdout, host.traces()) == ("1 1 0 9\n", [])
    assert result.stderr == "" if compiler == "musl-gcc" else "wrong ELF class" in result.stderr


@pytest.mark.parametrize(
    ("command", "recipe"),
    [
        ("docker run image", "mount gputrace's folder"),
        ("env -i ./deepspeed train.py", ".deepspeed_env"),
        ("./train ray.py", None),
    ],
)
def test_a_launcher_that_leaves_no_trace_gets_its_recipe(host, command, recipe):
    for name in ("docker", "deepspeed", "train"):
        host.script("#!/bin/sh", name=name).chmod(0o755)
    path = f"{host.folder}:{host.environment['PATH']}"
    errors = host.run(GPUTRACE, "run", *command.split(), preload=None, status=0, PATH=path).stderr
    assert recipe in errors if recipe else errors == ""


@pytest.mark.parametrize(
    ("package", "recipe"), [("deepspeed", ".deepspeed_env"), ("ray", "ray start"), ("other", None)]
)
def test_missing_ranks_get_the_recipe_of_the_launcher_that_the_others_ran_under(host, package, recipe):
    (host.folder / f"site-packages/{package}").mkdir(parents=True)
    host.script("import gpu\ngpu.allocate()", name=f"site-packages/{package}/__init__.py")
    script = host.script(f"import sys\nsys.path.append('site-packages')\nimport {package}")
    (gap,) = host.diagnose(PYTHON, script, RANK=0, WORLD_SIZE=2)["gaps"]
    assert gap["kind"] == "missing-ranks"
    assert recipe in gap["message"] if recipe else "If it was not" not in gap["message"]


# Stands in for a login on another host, which starts with none of the caller's variables.
SSH = f"""#!/bin/sh
while [ "$1" != first ] && [ "$1" != second ]; do shift; done
shift
exec env -i PATH="$PATH" HOME="$HOME" CUDA_HOME="$CUDA_HOME" {BUILD}/simulator/simulate -- sh -c "$*"
"""


@pytest.mark.matrix
@pytest.mark.parametrize("follows_recipe", [False, True])
def test_deepspeed_on_two_hosts(host, follows_recipe):
    host.script(SSH, name="ssh").chmod(0o755)
    host.script("first slots=1\nsecond slots=1\n", name="hosts")
    if follows_recipe:
        host.script(f"LD_PRELOAD={SHIM}\nGPUTRACE_OUTPUT={host.folder}/\n", name=".deepspeed_env")
    launch = [FRAMEWORKS / "deepspeed", "--hostfile=hosts", "--no_ssh_check", "--master_addr=127.0.0.1"]
    variables = {
        "PATH": f"{host.folder}:{host.environment['PATH']}",
        "HOME": host.folder,
        "CUDA_HOME": CACHE / "cuda13/packages/nvidia/cu13",
    }
    script = host.script("import gpu\ngpu.allocate()")
    result = host.run(*ONLY_LOOPBACK, GPUTRACE, "run", *launch, script, preload=None, status=0, **variables)
    assert (".deepspeed_env" in result.stderr) != follows_recipe
    if follows_recipe:
        report = host.report()
        report.assert_silent()
        assert [process["rank"] for process in report["processes"] if process["role"] == "worker"] == [0, 1]


RAY_DRIVER = """
import json, ray, sys
ray.init(address="auto", runtime_env={"env_vars": json.loads(sys.argv[1])})
@ray.remote
def work():
    import gpu
    gpu.allocate(1 << 40)
ray.get(work.remote())
"""


@pytest.mark.matrix
@pytest.mark.parametrize("recipe", ["none", "ray start", "runtime_env"])
def test_a_ray_cluster_that_was_started_earlier(host, recipe):
    variables = {"LD_PRELOAD": str(SHIM), "GPUTRACE_OUTPUT": f"{host.folder}/", "GPUTRACE_RUN_ID": "ray"}
    preload = " ".join(f"{name}={value}" for name, value in variables.items()) if recipe == "ray start" else ""
    steps = f"""
        mount -t tmpfs none /mnt
        export GPUTRACE_RUN_ID=ray RAY_TMPDIR=/mnt HOME={host.folder}
        {FRAMEWORKS}/ray get-auth-token --generate >/dev/null
        {preload} {FRAMEWORKS}/ray start --head --num-cpus=1 --include-dashboard=false --disable-usage-stats \
          --node-ip-address=127.0.0.1 --object-store-memory=100000000 &&
        {GPUTRACE} run {FRAMEWORKS}/python {host.script(RAY_DRIVER)} "$0"
    """
    for_tasks = json.dumps(variables if recipe == "runtime_env" else {})
    result = host.run(*ONLY_LOOPBACK, "unshare", "-m", "sh", "-c", steps, for_tasks, preload=None, status=1)
    assert "CUDA or NCCL error 2" in result.stderr
    if recipe == "none":
        assert "Ray's workers get their variables" in result.stderr
    else:
        (failure,) = host.events("--kind", "exception")[-1:]
        assert (failure["message"], failure["location"]["function"]) == ("CUDA or NCCL error 2", "work")
