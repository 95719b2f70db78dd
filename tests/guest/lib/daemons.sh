# shellcheck shell=bash
# Starting and stopping tcmu-mem and tcmu-runner, and the system bus's view of them.

RUNNER_POLICY=/etc/dbus-1/system.d/tcmu-runner.conf
RUNNER_SERVICE=org.kernel.TCMUService1.service
BUS_POLICY=org.kernel.TCMUService1.tcmu-mem.conf

# A process has let go of its files when every thread has ended, even if nobody has reaped it.
process_is_gone() { # PID
  local stat threads=("/proc/$1/task"/*)
  { read -r stat <"/proc/$1/stat"; } 2>/dev/null || return 0
  [[ $stat == *') Z '* && ${#threads[@]} == 1 ]]
}

daemon_pid() {
  local pid='' lock=${TCMU_MEM_DIR:-/run/tcmu-mem}/lock
  [[ ! -r $lock ]] || read -r pid <"$lock" || true
  [[ $pid ]] && echo "$pid"
}

daemon_runs() {
  local pid
  pid=$(daemon_pid) && ! process_is_gone "$pid"
}

daemon_is_ready() { tcmu-mem list &>/dev/null; }

# Logs to /tmp/daemon.log, and returns when the daemon is ready.
# shellcheck disable=SC2120 # most callers want the defaults
start_daemon() { # [SERVE-OPTION...]
  local pid deadline=$((SECONDS + 30))
  tcmu-mem serve "$@" >>/tmp/daemon.log 2>&1 &
  pid=$!
  disown "$pid"
  until daemon_is_ready; do
    ! process_is_gone "$pid" || fail "tcmu-mem serve ended: $(tail -n 3 /tmp/daemon.log)"
    ((SECONDS < deadline)) || fail "tcmu-mem serve is not ready after 30 s"
    sleep 0.05
  done
}

# Returns when the daemon is gone.
stop_daemon() { # [SIGNAL]
  local pid
  pid=$(daemon_pid) || fail "no daemon to stop"
  kill "-${1:-TERM}" "$pid"
  wait_until 30 process_is_gone "$pid"
}

kill_daemon() { stop_daemon KILL; }

bus_call() { # METHOD [ARGUMENT...]
  dbus-send --system --print-reply=literal --dest=org.freedesktop.DBus / "org.freedesktop.DBus.$1" "${@:2}"
}

bus_name_is_owned() { [[ $(bus_call NameHasOwner "string:${1:-org.kernel.TCMUService1}") == *true* ]]; } # [NAME]

reload_bus() {
  : >/run/bus-changed
  bus_call ReloadConfig >/dev/null
}

# The guest starts with tcmu-runner's policy, which lets root own the name, and without ours.
remove_runner_policy() { mv "$RUNNER_POLICY" /root/ && reload_bus; }
install_bus_policy() { cp "$PROJECT/dist/$BUS_POLICY" /etc/dbus-1/system.d/ && reload_bus; }

# As Debian ships it: the bus starts tcmu-runner for whoever asks for the name.
make_runner_activatable() {
  : >/run/runner-used
  cp "/root/$RUNNER_SERVICE" /usr/share/dbus-1/system-services/ && reload_bus
}

restore_bus() {
  [[ -e $RUNNER_POLICY ]] || mv "/root/${RUNNER_POLICY##*/}" "$RUNNER_POLICY"
  rm -f "/usr/share/dbus-1/system-services/$RUNNER_SERVICE" {/etc,/usr/share}/dbus-1/system.d/"$BUS_POLICY"
  reload_bus
}

# Returns when tcmu-runner has opened its bus connection, whether or not it got the name.
start_runner() {
  : >/run/runner-used
  modprobe target_core_user
  tcmu-runner >>/tmp/runner.log 2>&1 &
  disown $!
  wait_until 30 is_on_the_bus $!
  wait_until 10 bus_name_is_owned
}

is_on_the_bus() { [[ $(busctl list --unique --no-legend) =~ \ $1\  ]]; } # PID

# shellcheck disable=SC2120 # most callers want the default
stop_runner() { # [SIGNAL]
  local pid
  for pid in $(pidof tcmu-runner); do
    kill "-${1:-KILL}" "$pid"
    wait_until 30 process_is_gone "$pid"
  done
}
