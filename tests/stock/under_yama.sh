#!/bin/sh
# For a throwaway guest, as root: two unrelated processes of one user reach each other's memory
# though Yama forbids them to trace each other. Usage: under_yama.sh BUILD_DIRECTORY
set -eu

if [ "$1" = --ping ]; then
  # Large enough for process_vm_writev, and rping checks the bytes.
  set -- -a 127.0.0.1 -C 3 -S 60000 -V
  rping -s "$@" &
  until bin/softhca status --json | grep -q port_space; do sleep 0.2; done
  rping -c -v "$@" | grep -c '^ping data' | grep -qx 3
  wait $!
  exit
fi

place=$(mktemp -d)
mkdir "$place/bin"
cp -r "$1/lib" "$0" "$place"
cp "$1/bin/softhca" "$place/bin"
chown -R nobody "$place"
cd "$place"
for scope in 1 3; do
  echo "$scope" >/proc/sys/kernel/yama/ptrace_scope
  SOFTHCA_RUNTIME_DIR=$place/runtime setpriv --reuid nobody --regid nogroup --clear-groups \
    bin/softhca run --private -- ./under_yama.sh --ping
  echo "ptrace_scope=$scope: passed"
done
