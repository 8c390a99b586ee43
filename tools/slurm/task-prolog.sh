#!/bin/sh
# Slurm's TaskProlog: preloads gputrace into every task. See docs/slurm.md.
# It runs as the user, and Slurm takes the variables that it prints. Whatever goes wrong, the task runs untraced.

prepare() {
  PATH=/usr/bin:/bin:$PATH
  here=$(dirname "$(readlink -f "$0")")
  # shellcheck source=tools/slurm/common.sh
  . "$here/common.sh"

  case $(printf %s "${GPUTRACE_DISABLE:-0}" | tr -d ' "\r' | tr '[:upper:]' '[:lower:]') in
    1 | true | yes | on) return ;;
  esac
  [ ! -e "${HOME:-}/.config/gputrace/disable" ] || return
  [ -r "$shim" ] || return

  # A value under $traces_root is this script's own, from the batch script or from the job that submitted this one.
  case ${GPUTRACE_OUTPUT:-} in
    "" | "$traces_root"/gputrace-slurm-*) make_folder || return ;;
  esac
  case ${LD_PRELOAD:-} in
    *libgputrace.so*) ;;
    *) echo "export LD_PRELOAD=${LD_PRELOAD:+$LD_PRELOAD:}$shim" ;;
  esac
  # Otherwise a program built with AddressSanitizer refuses to start behind a preload.
  case ${ASAN_OPTIONS:-} in
    *verify_asan_link_order*) ;;
    *) echo "export ASAN_OPTIONS=verify_asan_link_order=0${ASAN_OPTIONS:+:$ASAN_OPTIONS}" ;;
  esac
}

make_folder() {
  umask 077
  mkdir -p "$own_folder"
  if ! is_private "$own_folder"; then
    echo "print gputrace: not recording, because $own_folder cannot be made or is somebody else's"
    echo "export GPUTRACE_DISABLE=1"
    return 1
  fi
  job_folder=$own_folder/$SLURM_JOB_ID.${SLURM_RESTART_COUNT:-0}
  # Only the job's first task on each node gets past this.
  if mkdir "$job_folder"; then
    note_destination
  fi
  [ -d "$job_folder" ] || return
  echo "export GPUTRACE_OUTPUT=$job_folder/"
  # No run of the job may be removed before the epilog has packed it.
  echo "export GPUTRACE_KEEP=1000000"
}

# Tells the epilog, in three lines, the job's name, its output file and its working folder.
note_destination() {
  if [ "${GPUTRACE_SLURM_JOB:-}" = "$SLURM_JOB_ID" ]; then
    output=$GPUTRACE_SLURM_OUTPUT
  else
    # Steps inherit the answer, so that a job of any size asks the controller once.
    output=$(timeout 5 scontrol show job "$SLURM_JOB_ID" | awk -v id="JobId=$SLURM_JOB_ID" '
      /^JobId=/ { is_own = $1 == id }
      is_own && sub(/^ *StdOut=/, "") { print; exit }')
    echo "export GPUTRACE_SLURM_JOB=$SLURM_JOB_ID"
    echo "export GPUTRACE_SLURM_OUTPUT=${output:-/dev/null}"
  fi
  name=$SLURM_JOB_ID
  [ -z "${SLURM_ARRAY_TASK_ID:-}" ] || name=${SLURM_ARRAY_JOB_ID}_$SLURM_ARRAY_TASK_ID
  printf '%s\n' "$name" "${output:-/dev/null}" "${SLURM_SUBMIT_DIR:-$PWD}" >"$job_folder/destination"
}

(prepare) 2>/dev/null
exit 0
