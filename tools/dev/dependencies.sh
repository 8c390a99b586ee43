# shellcheck shell=bash
# Installs what ./dev needs. Downloads live in $cache, outside the checkout.

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/../.." && pwd)
cache=${GPUTRACE_CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}/gputrace}
# Packages are installed without bytecode, so it must be kept when they are first imported.
unset PYTHONDONTWRITEBYTECODE

say() { printf 'dev: %s\n' "$*" >&2; }
die() { say "$*"; exit 2; }

need_system_packages() {
  if ! command -v dpkg-query >/dev/null; then
    say "this is not Debian or Ubuntu; assuming that you have the equivalents of: $*"
    return
  fi
  local package states wanted native missing=() as_root=()
  native=$(dpkg --print-architecture)
  for package; do
    # A library may be there for another architecture too.
    states=$(dpkg-query -W -f '${Architecture}=${db:Status-Status} ' "$package" 2>/dev/null) || true
    wanted=$native
    [[ $package != *:* ]] || wanted=${package#*:}
    [[ $states == *"$wanted=installed"* || $states == *all=installed* ]] || missing+=("$package")
  done
  ((${#missing[@]})) || return 0
  if ((EUID != 0)); then
    command -v sudo >/dev/null || die "ask an administrator to run: apt-get install ${missing[*]}"
    as_root=(sudo)
  fi
  say "installing with apt-get: ${missing[*]}"
  "${as_root[@]}" apt-get update -qq
  # libunwind-dev, for one, displaces LLVM's package of that name, and libc++-dev with it.
  local displaced
  displaced=$(apt-get install --simulate --no-install-recommends "${missing[@]}" | awk '$1 == "Remv" { printf " %s", $2 }')
  [[ -z $displaced ]] || say "apt-get removes these packages, which conflict with them:$displaced"
  "${as_root[@]}" env DEBIAN_FRONTEND=noninteractive apt-get install -qq -y --no-install-recommends "${missing[@]}" >/dev/null
}

# need_python_packages NAME REQUIREMENTS DESCRIPTION [PIP OPTION...] makes the environment $cache/NAME.
need_python_packages() {
  local folder=$cache/$1 requirements=$root/$2 description=$3
  shift 3
  cmp -s "$requirements" "$folder/installed.txt" && "$folder/bin/python" -c '' 2>/dev/null && return
  say "installing $description into $folder"
  python3 -m venv "$folder"
  # Python compiles each module when it is first imported, and most never are.
  "$folder/bin/pip" install --quiet --no-cache-dir --no-compile "$@" -r "$requirements"
  # A name without the Python version in it, for CMake and the tests.
  ln -sfn "$("$folder/bin/python" -c 'import sysconfig; print(sysconfig.get_path("purelib"))')" "$folder/packages"
  cp "$requirements" "$folder/installed.txt"
}

# need_conda_packages NAME SPEC... makes the conda-forge environment $cache/NAME.
need_conda_packages() {
  local folder=$cache/$1
  shift
  [[ -f $folder/installed.txt && $(<"$folder/installed.txt") == "$*" ]] && return
  say "installing $1 from conda-forge into $folder"
  "$cache/checks/bin/python" "$root/tools/dev/conda_install.py" "$folder" "$@"
  echo "$*" >"$folder/installed.txt"
}

need_build_tools() {
  need_system_packages g++ cmake ninja-build ccache pkg-config binutils python3 python3-venv libfmt-dev libcli11-dev \
    nlohmann-json3-dev libdw-dev libelf-dev libzstd-dev liblz4-dev zlib1g-dev libgtest-dev libgmock-dev libbenchmark-dev \
    libunwind-dev libfuse3-dev
  need_python_packages cuda13 tools/dev/cuda13.txt "NVIDIA's CUDA 13 headers, nvcc and NCCL (400 MB)" --no-deps
  need_python_packages cuda12 tools/dev/cuda12.txt "NVIDIA's CUDA 12 headers and runtime (50 MB)" --no-deps
}

need_test_tools() {
  need_system_packages openmpi-bin git hostname python3-dev fuse3 zsh fish libjemalloc2 iproute2 musl-tools
  need_python_packages checks tests/requirements/checks.txt "pytest, ruff and mypy"
  need_python_packages cuda11 tools/dev/cuda11.txt "NVIDIA's CUDA 11 runtime (1 MB)" --no-deps
}

need_main_torch() {
  local folder=$cache/torch13 requirements=tests/requirements/torch13.txt
  need_conda_packages python3.12 "python 3.12.*" "python_abi 3.12.* *_cp312"
  # pip would keep the interpreter and the CUDA libraries of an earlier release.
  cmp -s "$root/$requirements" "$folder/installed.txt" || rm -rf "$folder"
  PATH=$cache/python3.12/bin:$PATH need_python_packages torch13 "$requirements" "PyTorch for CUDA 13 (3 GB)"
}

# An environment of its own, which borrows PyTorch from torch13.
need_deepspeed_and_ray() {
  need_main_torch
  PATH=$cache/python3.12/bin:$PATH PYTHONPATH=$cache/torch13/packages \
    need_python_packages torch_frameworks tests/requirements/torch_frameworks.txt "DeepSpeed and Ray (100 MB)"
  realpath "$cache/torch13/packages" >"$cache/torch_frameworks/packages/torch13.pth"
}

need_frameworks() {
  need_main_torch
  need_python_packages newest_nccl tests/requirements/newest_nccl.txt "the newest NCCL and NVTX (250 MB)" --no-deps
  need_system_packages chromium
  need_python_packages browser tests/requirements/browser.txt "Playwright and Perfetto (70 MB)"
}

need_matrix() {
  need_system_packages golang-go default-jdk-headless \
    "libpython$(/usr/bin/python3 -c 'import sys; print("%d.%d" % sys.version_info[:2])')-testsuite"
  need_python_packages torch12 tests/requirements/torch12.txt "PyTorch for CUDA 12 (4 GB)"
  local minor
  for minor in 9 10 11 12 13 14 15; do
    need_conda_packages "python3.$minor" "python 3.$minor.*" "python_abi 3.$minor.* *_cp3$minor"
  done
  for minor in 13 14; do
    need_conda_packages "python3.${minor}t" "python 3.$minor.*" "python_abi 3.$minor.* *_cp3${minor}t"
  done
  need_conda_packages driver575 "cuda-compat-impl 575.*"
  need_conda_packages driver595 "cuda-compat-impl 595.*"
  need_conda_packages glibc2.28 "sysroot_linux-64 2.28.*"
  need_python_packages cuobjdump tests/requirements/cuobjdump.txt "NVIDIA's cuobjdump (1 MB)" --no-deps
  need_conda_packages torch_cpu "pytorch 2.* cpu_generic_*" "python 3.11.*"
  need_deepspeed_and_ray
}

# Debian's cross compiler, and its arm64 libraries beside this machine's own.
need_aarch64_compiler() {
  [[ $(dpkg --print-foreign-architectures) == *arm64* ]] ||
    dpkg --add-architecture arm64 || die "ask an administrator to run: dpkg --add-architecture arm64"
  need_system_packages g++-aarch64-linux-gnu libcli11-dev nlohmann-json3-dev \
    {libfmt-dev,libdw-dev,libzstd-dev,liblz4-dev,zlib1g-dev,libunwind-dev,libgtest-dev,libstdc++6}:arm64
}

need_aarch64_tests() {
  need_aarch64_compiler
  need_system_packages qemu-user-static
  CONDA_SUBDIR=linux-aarch64 need_conda_packages aarch64/python "python 3.14.*" "python_abi 3.14.* *_cp314"
  [[ -d $cache/aarch64/cuda13 ]] || "$cache/checks/bin/pip" install --quiet --no-deps --target "$cache/aarch64/cuda13" \
    --platform manylinux2014_aarch64 "$(grep cuda-runtime "$root/tools/dev/cuda13.txt")"
}

need_clusters() {
  need_system_packages slurm-wlm munge pdsh debootstrap gcc-i686-linux-gnu libc6-dev-i386-cross libc6-i386
  need_conda_packages apptainer "apptainer 1.4.*"
  [[ ! -f $cache/debian.tar ]] || return 0
  say "making a bare Debian root in $cache/debian.tar"
  local as_root=()
  ((EUID == 0)) || as_root=(sudo)
  "${as_root[@]}" rm -rf "$cache/debian"
  "${as_root[@]}" debootstrap --variant=minbase --include=python3-venv bookworm "$cache/debian" >/dev/null
  "${as_root[@]}" tar -cC "$cache/debian" --exclude='./dev/*' --exclude='*.deb' . | cat >"$cache/debian.part"
  mv "$cache/debian.part" "$cache/debian.tar"
  "${as_root[@]}" rm -rf "$cache/debian"
}

need_dist_tools() {
  need_system_packages cmake ninja-build ccache git python3 python3-venv
  need_python_packages checks tests/requirements/checks.txt "pytest, ruff and mypy"
  need_python_packages dist tools/dev/dist.txt "auditwheel"
  local platform=linux-64
  [[ $(uname -m) != aarch64 ]] || platform=linux-aarch64
  need_conda_packages portable_compiler "gxx_$platform 14.*" "sysroot_$platform 2.28.*"
}

need_sanitizers() {
  need_system_packages clang
  # Older releases have the runtimes in clang's own package.
  [[ -f $(clang -print-file-name="libclang_rt.fuzzer-$(uname -m).a") ]] || need_system_packages libclang-rt-dev
}

need_benchmark_tools() {
  need_build_tools
  need_system_packages lttng-tools liblttng-ust-dev
  need_test_tools
  need_frameworks
  need_matrix
}
