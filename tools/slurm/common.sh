# shellcheck shell=sh disable=SC2034,SC2154
# What the task prolog and the epilog share. $here is this file's folder, PREFIX/share/gputrace/slurm.

prefix=${here%/share/gputrace/slurm}
shim=$prefix/lib/libgputrace.so
gputrace=$prefix/bin/gputrace

# Local to each node, writable by all, and not discarded with the job.
traces_root=/var/tmp
# How long the epilog may hold a node.
epilog_seconds=60
# shellcheck source=/dev/null
[ ! -r /etc/gputrace/slurm.conf ] || . /etc/gputrace/slurm.conf

own_folder=$traces_root/gputrace-slurm-$(id -u)

# Whether it is a folder of this user's, no link, and closed to all others.
is_private() {
  [ ! -L "$1" ] && [ -d "$1" ] && [ -n "$(find "$1" -prune -user "$(id -u)" ! -perm /077)" ]
}
