#!/bin/sh
# collect.sh JOB: packs a job's traces on this node, and renews its report. The epilog runs this as the job's owner.

here=$(dirname "$(readlink -f "$0")")
# shellcheck source=tools/slurm/common.sh
. "$here/common.sh"
umask 077

has_traces() { [ -n "$(find "$1" -maxdepth 1 -name 'trace*.bin')" ]; }

# Sets $packs to a private folder beside the job's output, or else in the folder that it was submitted from.
find_destination() {
  { read -r name && read -r output && read -r submitted_from; } <"$1/destination" || return
  for place in "$(dirname "$output")" "$submitted_from"; do
    packs=$place/gputrace-$name
    [ "$place" = /dev ] || mkdir "$packs" 2>/dev/null
    is_private "$packs" && [ -w "$packs" ] && return
  done
  echo "no private folder gputrace-$name can be made beside $output or in $submitted_from"
  return 1
}

# All nodes come here at about the same time. One writes the report, and writes it again if packs came meanwhile. So
# none waits for another, or needs to know how many there are.
renew_report() {
  touch "$packs/.outdated"
  # The holder of a lock this old has been killed.
  find "$packs/.lock" -prune -mmin +$((epilog_seconds / 60 + 1)) -delete 2>/dev/null
  while [ -e "$packs/.outdated" ] && mkdir "$packs/.lock" 2>/dev/null; do
    trap 'rmdir "$packs/.lock"; exit' TERM
    rm -f "$packs/.outdated"
    "$gputrace" summary --reports --fail-on never --output "$packs/.report" "$packs" &&
      mv -fT "$packs/.report" "$packs.txt"
    trap - TERM
    rmdir "$packs/.lock"
  done
}

collect() {
  if has_traces "$1"; then
    find_destination "$1" || return
    # From here the pack may show the job's source lines. It deletes only the traces that it has safely stored.
    cd "$submitted_from" 2>/dev/null || cd / || return
    [ -f "$output" ] || output=/dev/null
    "$gputrace" pack --all --remove --slurm-output "$output" --output "$packs/%h.$(date +%s).$$.pack" "$1" || return
    renew_report
  fi
  has_traces "$1" || rm -rf "$1"
}

is_private "$own_folder" || exit 0
for folder in "$own_folder/$1".*; do
  [ ! -d "$folder" ] || touch "$folder/over"
done
# This job first, and then any whose packing failed before, as when the disk was full.
for folder in "$own_folder/$1".* "$own_folder"/*; do
  case " ${done_with:-} " in *" $folder "*) continue ;; esac
  done_with="${done_with:-} $folder"
  [ ! -e "$folder/over" ] || (collect "$folder") >"$folder/problems.txt" 2>&1
done
