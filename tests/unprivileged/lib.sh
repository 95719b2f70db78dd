# shellcheck shell=bash
# What the tests without root share. Their instance is the folder tcmu-mem.

io() { # URL COMMAND...
  local command arguments=()
  for command in "${@:2}"; do arguments+=(-c "$command"); done
  qemu-io -f raw "${arguments[@]}" "$1"
}

start_daemon() { # [SERVE-OPTION...]
  tcmu-mem serve "$@" 2>>daemon.log &
  wait_until 30 tcmu-mem list
}

daemon_is_not() { [[ $(<tcmu-mem/lock) != "$1" ]] && tcmu-mem list; } # PID

# Returns when its monitor has started the next.
crash_daemon() {
  local pid
  pid=$(<tcmu-mem/lock)
  kill -KILL "$pid"
  wait_until 30 daemon_is_not "$pid"
}

# A daemon that a command has started leaves with its last disk, and one of start_daemon on SIGTERM.
clean_up() {
  local socket name job
  for socket in */control.sock; do
    export TCMU_MEM_DIR=$PWD/${socket%/*}
    for name in $(tcmu-mem list --json | jq -r '.[].name'); do tcmu-mem delete --force "$name"; done
  done
  for job in $(jobs -p); do kill "$job"; done
}
