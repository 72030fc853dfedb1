#!/bin/sh
# softhca 0.1.0 wrote output.txt and packets.pcapng with:
#   softhca run --private --config fabric.toml -- sh programs.sh TCP_PORT > output.txt
set -e
ibv_devices
ibnetdiscover | grep -v '^#'
exec >&2

ibv_rc_pingpong -d mthca0 -n 1 -s 61 -p "$1" &
until ibv_rc_pingpong -d mthca1 -n 1 -s 61 -p "$1" 127.0.0.1; do sleep 0.05; done
wait $!

rping -s -a 127.0.0.1 -C 1 &
until rdma resource show cm_id | grep -q LISTEN; do sleep 0.05; done
rping -c -a 127.0.0.1 -C 1
wait $!
