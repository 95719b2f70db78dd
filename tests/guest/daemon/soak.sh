# shellcheck shell=bash
# Jobs that share a machine, while they and their daemons are killed.

INSTANCES=(/run/tcmu-mem /tmp/second /tmp/third)

# Starts one `run` after another, and notes in `errors` whatever it did not deserve.
job() { # NUMBER
  local round via status vias=(loop iscsi nbd "nbd --listen $PWD/$1.sock")
  [[ $KERNEL == 6.1 ]] || vias+=(ublk)
  export TCMU_MEM_DIR=${INSTANCES[$1 % 3]}
  for ((round = $1; ; round++)); do
    [[ ! -e stop ]] || return 0
    read -ra via <<<"${vias[round % ${#vias[@]}]}"
    setsid tcmu-mem run --size 2M --timeout 120s --via "${via[@]}" -- \
      "$PROJECT/tests/guest/lib/soak-job" $((RANDOM % 255 + 1)) 4 2>>"said.$1" &
    echo $! >"pid.$1"
    status=0
    wait $! 2>/dev/null || status=$?
    [[ $status == 0 || $status =~ ^(137|143)$ && -e killed.$! ]] || echo "job $1 via ${via[*]}: status $status" >>errors
  done
}

kill_a_job() {
  local pid keeper=''
  read -r pid <"pid.$((RANDOM % 8))" || return
  read -r keeper _ <"/proc/$pid/task/$pid/children" || [[ $keeper ]] || return
  : >"killed.$pid"
  case $((RANDOM % 4)) in
    0) kill -TERM "$pid" ;;
    1) kill -KILL "$pid" ;;
    2) kill -KILL -- "-$pid" ;;
    3) kill -KILL "$keeper" ;;
  esac
}

kill_a_daemon() {
  local pid
  read -r pid <"${INSTANCES[RANDOM % 3]}/lock" && kill -KILL "$pid"
}

soak_leftovers() {
  local instance
  leftovers
  compgen -G '/dev/ublk[bc]*'
  compgen -G '/sys/block/nbd*/pid'
  compgen -G '/dev/disk/by-id/tcmu-mem*'
  compgen -G '*.sock'
  for instance in "${INSTANCES[@]}"; do compgen -G "$instance/store/*"; done
  pgrep --full --list-full --runstates D,R,S,T 'tcmu-mem|perl|qemu-io|soak-job'
}

soak_has_left_nothing() { [[ -z $(soak_leftovers || true) ]]; }

# marks: long spoils timeout=150
test_eight_jobs_in_three_instances_meet_only_their_own_bytes() {
  local number before jobs=() job_kills=0 daemon_kills=0 end=$((SECONDS + 300)) kind
  before=$(shmem_kib)
  touch errors
  for number in {0..7}; do
    job "$number" &
    jobs+=($!)
  done
  while ((SECONDS < end)); do
    sleep "$((2 + RANDOM % 5)).$((RANDOM % 10))"
    if ((RANDOM % 2)); then
      if kill_a_job; then job_kills=$((job_kills + 1)); fi
    elif kill_a_daemon; then
      daemon_kills=$((daemon_kills + 1))
    fi 2>/dev/null
  done
  touch stop
  wait "${jobs[@]}"
  echo "$(wc -l <passes) passes, $job_kills kills of jobs, $daemon_kills of daemons"
  if [[ $(cat errors said.*) ]]; then
    tail -n 40 "${INSTANCES[@]/%//log}"
    fail "$(cat errors && grep . said.*)"
  fi
  assert_ge "$job_kills" 8
  assert_ge "$daemon_kills" 8
  for kind in /dev/sd iscsi: /dev/nbd nbd+unix:; do assert_contains "$(<passes)" "$kind"; done
  [[ $KERNEL == 6.1 ]] || assert_contains "$(<passes)" /dev/ublkb
  (wait_until 60 soak_has_left_nothing) || fail "left over: $(soak_leftovers || true)"
  assert_lacks "$(cat "${INSTANCES[@]/%//log}")" 'panicked at'
  # udev's database and the logs are in memory too. One disk's data would be twice as much as this allows.
  assert_le "$(shmem_kib)" $((before + 1024)) 'KiB of Shmem'
}
