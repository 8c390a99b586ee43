#!/bin/sh
# Slurm's Epilog: has the job's traces on this node packed and reported. See docs/slurm.md.
# It runs as root, and so touches none of the user's files itself. It always succeeds, since a failure drains the node.

start_as_user() {
  PATH=/usr/sbin:/usr/bin:/sbin:/bin
  here=$(dirname "$(readlink -f "$0")")
  # shellcheck source=tools/slurm/common.sh
  . "$here/common.sh"
  cd / || return

  group=${SLURM_JOB_GID:-$(id -g "$SLURM_JOB_UID")}
  env -i PATH="$PATH" timeout --kill-after=1 "$epilog_seconds" \
    setpriv --reuid="$SLURM_JOB_UID" --regid="$group" --init-groups --no-new-privs \
    /bin/sh "$here/collect.sh" "$SLURM_JOB_ID" &

  # Not `wait`: a process that is stuck on a file server may be beyond killing.
  timeout "$((epilog_seconds + 2))" tail --pid=$! --sleep-interval=0.05 --follow /dev/null
}

(start_as_user) </dev/null >/dev/null 2>&1
exit 0
