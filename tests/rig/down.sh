#!/bin/bash
# End the hosts that up.sh started; remove their cgroups, namespaces and state.
set -euo pipefail
. "$(dirname "$0")/env.sh"
for f in "$STATE"/*/cgroups; do
  [[ -e $f ]] || continue
  name=$(basename "$(dirname "$f")")
  "$RIG/node.sh" kill "$name"
  [[ ! -e /run/netns/$NS-$name ]] || ip netns del "$NS-$name"
done
! mountpoint -q "$STATE" || umount --lazy "$STATE"
rm -rf --one-file-system "$STATE"
