"""CUDA that cannot start or gives no context, against jobs that are meant to run without a GPU."""

import pytest
from harness import PYTHON
from machine_jobs import fault_line, kind_of, preloaded, under_run

FALLS_BACK = """
    if cudart.cudaGetDeviceCount(byref(ctypes.c_int())) == 0: allocate()  # fault
"""
INSISTS = """
    check(cudart.cudaSetDevice(0))  # fault
"""


@pytest.mark.parametrize(
    ("result", "cause", "words", "action"),
    [
        (802, "fabric-manager", "nvidia-fabricmanager", "restart"),
        (999, "unknown", "nvidia_uvm", "restart"),
        (805, "mps", "MPS daemon", "restart"),
        (100, "hidden-gpus", "NVML lists 4", "restart"),
        (2, "address-space", "WSL", "fix-job"),
    ],
)
@pytest.mark.parametrize(("text", "severity"), [(FALLS_BACK, "warning"), (INSISTS, "error")], ids=["cpu", "fails"])
def test_every_failed_start_is_reported(host, result, cause, words, action, text, severity):
    report = under_run(host, text, f"--fail cuInit:{result}")
    finding = report.first("cuda-unavailable", words, line=fault_line(host), severity=severity)
    assert (finding["data"]["cause"], finding["data"]["result"], finding["action"]) == (cause, result, action)
    assert len(report.problems) == 1


NO_GPU = [("", {"CUDA_VISIBLE_DEVICES": ""}), ("", {"CUDA_VISIBLE_DEVICES": "-1"}), ("--gpu A100:80:32:0", {})]


@pytest.mark.parametrize(("machine", "variables"), NO_GPU)
def test_a_job_that_has_no_gpu_on_purpose_gets_a_note(host, machine, variables):
    report = under_run(host, FALLS_BACK, machine, status=0, **variables)
    report.assert_silent()
    assert report.first("cuda-unavailable", severity="note")["action"] == "none"


@pytest.mark.parametrize(("machine", "variables"), NO_GPU)
def test_it_is_an_error_once_the_job_fails_on_it(host, machine, variables):
    finding = under_run(host, INSISTS, machine, **variables).first("cuda-unavailable", line=fault_line(host))
    assert kind_of(finding) == ("config", "fix-job", "proven")


def test_a_later_failure_on_the_cpu_has_its_own_cause(host):
    report = under_run(host, FALLS_BACK + "    open('gpu_data.csv')", CUDA_VISIBLE_DEVICES="")
    report.first("unexplained-failure", "FileNotFoundError")


@pytest.mark.parametrize(("granted", "cause"), [({}, "no-gpu"), ({"SLURM_GPUS_ON_NODE": 2}, "hidden-gpus")])
def test_what_slurm_granted_counts(host, granted, cause):
    report = under_run(host, INSISTS, "--gpu A100:80:32:0", SLURM_JOB_ID=7, **granted)
    assert report.first("cuda-unavailable", "Slurm")["data"]["cause"] == cause


def test_exclusive_mode_names_the_rank_that_has_the_gpu(host):
    text = "time.sleep(RANK), check(cudart.cudaSetDevice(0)), allocate(), time.sleep(3)"
    report = under_run(host, text, "--compute-mode exclusive", ranks=2)
    finding = report.first("cuda-unavailable", "exclusive mode", "rank 0 of this job", culprits=[1])
    assert finding["action"] == "fix-job"


@pytest.mark.parametrize(
    ("machine", "words"),
    [("--compute-mode exclusive --held 0:1", "process 4190000"), ("--compute-mode prohibited", "allows no")],
)
def test_a_gpu_that_is_not_to_be_had(host, machine, words):
    assert preloaded(host, INSISTS, machine).first("cuda-unavailable", words)["action"] == "restart"


def test_looking_for_a_free_exclusive_gpu_is_healthy(host):
    text = "next(gpu for gpu in range(4) if cudart.cudaSetDevice(gpu) == 0), allocate()"
    under_run(host, text, "--compute-mode exclusive --held 0:1", status=0).assert_silent()


def test_asking_for_new_entry_points_is_no_refusal_of_the_driver(host):
    text = """
        driver.cuGetProcAddress_v2(b"cuInit", byref(c_void_p()), 13000, ctypes.c_uint64(0), None)
        assert driver.cuInit(0) == 100
    """
    preloaded(host, text, "--driver 12080", CUDA_VISIBLE_DEVICES="").first("cuda-unavailable", severity="note")


@pytest.mark.large
def test_a_worker_forwards_its_error(host, torch_python):
    script = host.script("""
        import multiprocessing, os
        from concurrent.futures import ProcessPoolExecutor

        def task():
            os.environ["CUDA_VISIBLE_DEVICES"] = ""
            import torch
            return torch.cuda.get_device_name(0)  # fault

        if __name__ == "__main__":
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                pool.submit(task).result()
    """)
    host.diagnose(torch_python, script, status=1).first(
        "cuda-unavailable", "is empty", "job.py:6", line=fault_line(host)
    )


SLURM = {"SLURM_JOB_ID": 7, "SLURM_PROCID": 0, "SLURM_LOCALID": 0, "SLURM_NTASKS": 2}
WAITS_FOR_A_PEER = """
    class DistStoreError(Exception): pass
    check(cudart.cudaSetDevice(0))
    raise DistStoreError("Timed out after 5 seconds waiting for clients. 1/2 clients joined.")  # fault
"""


@pytest.mark.parametrize(
    ("variables", "words"),
    [
        ({}, "without srun"),
        ({"SLURM_STEP_ID": 0, "SLURM_STEP_NUM_TASKS": 1, "RANK": 0, "WORLD_SIZE": 2}, "srun started 1 task"),
    ],
)
def test_ranks_that_the_scheduler_never_started(host, variables, words):
    report = preloaded(host, WAITS_FOR_A_PEER, **SLURM, **variables)
    assert report.first("missing-rank", words, line=fault_line(host), culprits=[])["action"] == "fix-job"


def test_srun_is_not_advised_where_it_started_all_tasks(host):
    report = preloaded(host, WAITS_FOR_A_PEER, **SLURM, SLURM_STEP_ID=0, SLURM_STEP_NUM_TASKS=2)
    assert "srun" not in report.first("missing-rank")["fix"]


def test_a_late_mask_that_changes_nothing_needs_no_nvml(host):
    script = host.script(
        "from gpu import *\nallocate()\nos.environ['CUDA_VISIBLE_DEVICES'] = '0'\n"
        "allocate(), cudart.cudaMemset(allocate(), 0, 4)"
    )
    host.diagnose(PYTHON, script, status=0, GPUTRACE_NVML=0).assert_silent()
