"""Completes a stand-in library, given the objects that hold its written functions.

Writes OUTPUT.c, with a body for every other name that the real library exports, and OUTPUT.map, its version script.
"""

import argparse
import re
import subprocess
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import product
from pathlib import Path

CUDA_NOT_SUPPORTED = 801
NCCL_INVALID_USAGE = 5
NVML_NOT_SUPPORTED = 3
CUBLAS_SUCCESS = 0
CUPTI_NOT_SUPPORTED = 27

# Older names whose arguments are the same as those of a later version.
SAME_AS_LATER = """cuCtxDestroy cuCtxPopCurrent cuCtxPushCurrent cuDeviceGetUuid cuDevicePrimaryCtxRelease
    cuDevicePrimaryCtxReset cuDevicePrimaryCtxSetFlags cuEventDestroy cuEventElapsedTime cuIpcOpenMemHandle
    cuMemHostRegister cuStreamDestroy cuStreamWaitValue32 cuStreamWriteValue32 nvmlInit nvmlDeviceGetCount
    nvmlDeviceGetHandleByIndex nvmlDeviceGetHandleByPciBusId nvmlSystemGetCudaDriverVersion"""

BLAS_ROUTINES = """asum axpy casum cnrm2 copy dgmm dot dotc dotu drot dscal geam gelsBatched gemm gemmBatched gemmEx
    gemmStridedBatched gemv gemvStridedBatched geqrfBatched ger gerc geru getrfBatched getriBatched getrsBatched hemm
    hemv her her2 her2k herk nrm2 rot rotg rotm rotmg sbmv scal srot sscal swap symm symv syr syr2 syr2k syrk syrkx
    tpttr trmm trmv trsm trsmBatched trsv trttp zasum znrm2"""
BLAS_OTHERS = """Create Destroy DotEx GemmEx GemmBatchedEx GemmStridedBatchedEx GetMathMode GetMatrixAsync
    GetPointerMode GetStream GetVectorAsync Icamax Icamin Idamax Idamin Isamax Isamin Izamax Izamin SetAtomicsMode
    SetEmulationStrategy SetEnvironmentMode SetMathMode SetMatrixAsync SetPointerMode SetStream SetVectorAsync
    SetSmCountTarget SetWorkspace GetVersion"""
BLAS_EMULATION_SETTINGS = """EmulationSpecialValuesSupport FixedPointEmulationMantissaBitOffset
    FixedPointEmulationMantissaControl FixedPointEmulationMaxMantissaBitCount"""
BLAS_LT_OBJECTS = ["MatmulDesc", "MatmulPreference", "MatrixLayout"]

# What NCCL has gained from the release that the project builds with to 2.32, as far as PyTorch imports it.
NEWER_NCCL_CALLS = """AllGatherConfig AllReduceConfig AlltoAllConfig BroadcastConfig GatherConfig ReduceConfig
    ReduceScatterConfig ScatterConfig CommGetUniqueId CommGrow CommMemStats CommResume CommSuspend PutSignal Signal
    WaitSignal WinGetUserPtr GetLsaMultimemDevicePointer GetMultimemDeviceLeInfo GetPeerDeviceLeInfo
    GetPeerDevicePointer SetEncryption"""

# What the stand-in has, and what PyTorch imports.
CUPTI_CALLS = """ActivityDisable ActivityEnable ActivityEnableCudaEventDeviceTimestamps ActivityEnableDriverApi
    ActivityEnableRuntimeApi ActivityFlushAll ActivityGetNextRecord ActivityGetNumDroppedRecords
    ActivityPopExternalCorrelationId ActivityPushExternalCorrelationId ActivityRegisterCallbacks
    ActivityRegisterTimestampCallback ActivitySetAttribute EnableCallback EnableDomain Finalize GetCallbackName
    GetDeviceId GetResultString GetTimestamp GetVersion Subscribe Unsubscribe"""

# Sixteen words cover the arguments of every function that takes a stream, so one wrapper fits them all.
WORDS = ", ".join(f"long w{i}" for i in range(16))
PRELUDE = f"""#include <stddef.h>
__thread int sim_per_thread_default_stream;
#define PER_THREAD(name, plain) int name({WORDS}) {{ \\
  sim_per_thread_default_stream = 1; \\
  int result = plain({WORDS.replace("long ", "")}); \\
  sim_per_thread_default_stream = 0; \\
  return result; }}
"""


@dataclass
class Library:
    names: set[str]
    missing_result: int
    aliases: dict[str, str] = field(default_factory=dict)
    extra_source: str = ""


def defined_symbols(*arguments: str) -> set[str]:
    listing = subprocess.run(["nm", "--defined-only", *arguments], check=True, capture_output=True, text=True).stdout
    return set(re.findall(r"^\w+ [TWDR] (\w+)", listing, re.MULTILINE))


def later_versions(names: set[str]) -> dict[str, str]:
    return {name: f"{name}_v2" for name in SAME_AS_LATER.split() if name in names}


def driver(typedefs: str) -> Library:
    """A name's nth ABI is exported as name_vN. A per-thread form belongs to the ABI of its time."""
    header = Path(typedefs).read_text()
    forms = set(re.findall(r"\*\s*PFN_(cu\w+?)_v(\d+)(_pt..)?\)", header))
    forms |= {("cuProfilerStart", "4000", ""), ("cuProfilerStop", "4000", "")}
    # Newer than the header that the project builds with.
    forms |= {("cuFuncGetParamCount", "13020", ""), ("cuKernelGetParamCount", "13020", "")}
    versions = defaultdict(list)
    for name, version, suffix in forms:
        if not suffix:
            versions[name].append(int(version))
    names, rows = set(), []
    for name, suffix, number in sorted((name, suffix, int(version)) for name, version, suffix in forms):
        abi = sum(known <= number for known in versions[name])
        symbol = name + (f"_v{abi}" if abi > 1 else "") + suffix
        names.add(symbol)
        rows.append(f'{{"{name}", {number}, {int(bool(suffix))}, (void*){symbol}}},\n')
    table = (
        "const struct { const char* name; int version, per_thread; void* address; } sim_entry_points[] = {\n"
        f"{''.join(rows)}}};\nconst size_t sim_entry_point_count = {len(rows)};\n"
    )
    return Library(names | {"simulatedDriverBackDoor"}, CUDA_NOT_SUPPORTED, later_versions(names), table)


def runtime(real_library: str) -> Library:
    return Library(defined_symbols("-D", real_library), CUDA_NOT_SUPPORTED)


def nccl(real_library: str) -> Library:
    names = {name for name in defined_symbols("-D", real_library) if name.startswith(("nccl", "pnccl"))}
    names |= {prefix + call for prefix, call in product(["nccl", "pnccl"], NEWER_NCCL_CALLS.split())}
    return Library(
        names, NCCL_INVALID_USAGE, {name: name[1:] for name in names if name[0] == "p" and name[1:] in names}
    )


def nvml(header: str) -> Library:
    names = set(re.findall(r"DECLDIR\s+(nvml\w+)\s*\(", Path(header).read_text()))
    return Library(names, NVML_NOT_SUPPORTED, later_versions(names))


def cupti(_: str) -> Library:
    return Library({f"cupti{call}" for call in CUPTI_CALLS.split()}, CUPTI_NOT_SUPPORTED)


def cublas(_: str) -> Library:
    stems = [letter + routine for letter, routine in product("SDCZ", BLAS_ROUTINES.split())] + BLAS_OTHERS.split()
    stems += [verb + setting for verb, setting in product(["Get", "Set"], BLAS_EMULATION_SETTINGS.split())]
    endings = ["", "_v2", "_64", "_v2_64"]
    return Library({f"cublas{stem}{ending}" for stem, ending in product(stems, endings)}, CUBLAS_SUCCESS)


def cublas_lt(_: str) -> Library:
    stems = [thing + verb for thing, verb in product(BLAS_LT_OBJECTS, ["Create", "Destroy", "SetAttribute"])]
    stems += ["Create", "Destroy", "GetVersion", "Matmul", "MatmulAlgoGetHeuristic"]
    stems += ["MatmulAlgoCheck", "MatmulAlgoConfigGetAttribute", "MatmulAlgoConfigSetAttribute", "MatmulAlgoInit"]
    return Library({f"cublasLt{stem}" for stem in stems}, CUBLAS_SUCCESS)


def definitions(library: Library, written: set[str]) -> Iterable[str]:
    yield PRELUDE
    available = written | set(library.aliases)
    yield from (f"int {name}({WORDS});\n" for name in sorted(library.names & available))
    for name in sorted(library.names - available):
        plain = re.sub(r"_pt(sz|ds)$", "", name)
        if plain in available:
            yield f"PER_THREAD({name}, {plain})\n"
        else:
            yield f"int {name}(void) {{ return {library.missing_result}; }}\n"
    yield library.extra_source


def linker_script(library: Library, version: str) -> str:
    aliases = "".join(f"{name} = {target};\n" for name, target in sorted(library.aliases.items()))
    exported = "".join(f"  {name};\n" for name in sorted(library.names))
    return f"{aliases}VERSION {{ {version} {{\nglobal:\n{exported}local: *;\n}}; }}\n"


def main() -> None:
    kinds = {describe.__name__: describe for describe in (driver, runtime, nccl, nvml, cupti, cublas, cublas_lt)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kind", choices=kinds)
    parser.add_argument("output")
    parser.add_argument("objects", nargs="+")
    parser.add_argument("--names-from", default="", help="NVIDIA's header or library")
    parser.add_argument("--symbol-version", default="")
    options = parser.parse_args()
    library = kinds[options.kind](options.names_from)
    Path(f"{options.output}.c").write_text("".join(definitions(library, defined_symbols(*options.objects))))
    Path(f"{options.output}.map").write_text(linker_script(library, options.symbol_version))


if __name__ == "__main__":
    main()
