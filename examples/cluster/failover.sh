#!/usr/bin/env bash
# Tests that a number which the store has accepted outlives its primary. The client is on host1, the
# primary on host2 and the backup on host3:
#
#   cc store.c -o store -lrdmacm -libverbs
#   softhca run --private --hosts 3 -- ./failover.sh
set -eu
# This switches the other hosts off, and so ends the servers.
trap 'softhca down' EXIT

# start HOST [BACKUP]: returns when the server says that it is ready.
start() {
  read -r < <(ssh -n "$1" ./store serve "${2:-}")
}

put() {
  if ./store put host2 "$1"; then accepted=$1; else echo "the primary refused $1"; fi
}

# fail_over CASE: cuts the primary's power, and asks the backup.
fail_over() {
  softhca host host2 crash
  local found
  found=$(./store get host3)
  if [[ $found != "$accepted" ]]; then
    echo "FAILED $1: the primary accepted $accepted, and the backup has $found"
    exit 1
  fi
  echo "ok $1"
}

start host3
start host2 host3
put 1
fail_over "a crash"

softhca host host2 boot
start host2 host3
put 2
softhca fault add partition,host=host2,peer=host3 >/dev/null
put 3
fail_over "a partition, and then a crash"
