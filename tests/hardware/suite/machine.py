"""The machine under test: its GPU, its tools, and the environment that a job gets there."""

import os
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Optional

from .processes import Command, Failed, run_together

PROGRAMS = Path(__file__).resolve().parents[1] / "programs"
# A scheduler's variables would make every check a rank of one job, and the others change what is measured.
NOT_INHERITED = ("GPUTRACE_", "NCCL_", "SLURM_", "OMPI_", "PMI", "TORCHELASTIC_", "CUDA_LAUNCH_BLOCKING")
RANK_VARIABLES = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE")
LOOPBACK_ONLY = {"NCCL_SOCKET_IFNAME": "lo", "NCCL_NET": "Socket", "NCCL_IB_DISABLE": "1", "NCCL_RAS_ENABLE": "0"}


@dataclass
class Setup:
    prefix: Path
    python: str
    nvcc: Path
    simulate: list[str]
    link: dict[str, Optional[list[str]]]

    @property
    def tool(self) -> Path:
        return self.prefix / "bin" / "gputrace"

    @property
    def shim(self) -> Path:
        return self.prefix / "lib" / "libgputrace.so"


class Machine:
    def __init__(self, setup: Setup, folder: Path) -> None:
        self.setup = setup
        self.folder = folder
        self.simulated = bool(setup.simulate)
        self.started = time.time()
        self.environment = self.job_environment()
        survey = self.job([setup.python, str(PROGRAMS / "driver_probe.py"), "survey"], folder / "survey")
        version = Command([str(setup.tool), "--version"], self.environment | self.tool_variables(), folder / "version")
        try:
            surveyed, tool = run_together([survey, version], time.monotonic() + 60)
            self.facts: dict[str, Any] = surveyed.answer()
        except Failed as error:
            raise RuntimeError(f"cannot survey this machine: {error}") from error
        if tool.status != 0:
            raise RuntimeError(f"gputrace does not start here; {tool.describe()}")
        self.version = tool.output.strip()
        self.gpu: dict[str, Any] = self.facts["gpu"] or {}

    def job_environment(self) -> dict[str, str]:
        kept = {
            name: value
            for name, value in os.environ.items()
            if not name.startswith(NOT_INHERITED) and name not in RANK_VARIABLES
        }
        # The runs without the shim must really be without it.
        preloads = kept.pop("LD_PRELOAD", "").replace(":", " ").split()
        if others := [path for path in preloads if "libgputrace" not in path]:
            kept["LD_PRELOAD"] = ":".join(others)
        caches = {name: str(self.folder / name.lower()) for name in ("TRITON_CACHE_DIR", "CUPY_CACHE_DIR")}
        return kept | caches | LOOPBACK_ONLY | {"NCCL_DEBUG": "WARN", "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}

    def tool_variables(self) -> dict[str, str]:
        paths = [str(self.setup.prefix / "lib" / "tool"), self.environment.get("LD_LIBRARY_PATH")]
        return {"LD_LIBRARY_PATH": ":".join(filter(None, paths))}

    def shim_variables(self) -> dict[str, str]:
        return {"LD_PRELOAD": ":".join(filter(None, [str(self.setup.shim), self.environment.get("LD_PRELOAD")]))}

    def job(
        self,
        arguments: Sequence[str],
        log: Path,
        variables: Optional[Mapping[str, str]] = None,
        simulate: Sequence[str] = (),
    ) -> Command:
        if not self.simulated:
            return Command(arguments, {**self.environment, **(variables or {})}, log)
        # `env` keeps the shim out of the launcher. Jobs that share a folder share a simulated host.
        state = log.parent / "host"
        state.mkdir(exist_ok=True)
        settings = [f"{name}={value}" for name, value in (variables or {}).items()]
        launcher = [*self.setup.simulate, "--state", str(state), *simulate, "--", "env", *settings]
        return Command([*launcher, *arguments], self.environment, log)

    def shared_runtime(self) -> Optional[Path]:
        toolkit = self.setup.nvcc.resolve().parents[1]
        found = (path for folder in ("lib64", "lib") for path in sorted(toolkit.glob(f"{folder}/libcudart.so.*")))
        return next(found, None)

    def link_flags(self, runtime: str) -> list[str]:
        shared = self.shared_runtime()
        # NVIDIA's PyPI toolkit has no libcudart.so, and its libraries are not where nvcc looks.
        search = [f"-L{shared.parent}", "-Xlinker", f"-rpath={shared.parent}"] if shared else []
        by_name = ["-cudart", "none", f"-l:{shared.name}"] if shared and runtime == "shared" else None
        return [*(self.setup.link[runtime] or by_name or ["-cudart", runtime]), *search]
