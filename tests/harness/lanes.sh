# shellcheck shell=bash disable=SC2154 # tests/run sets project, run, long and verbose
# The host's side of the guest tests. Sourced.
#
# A lane boots one guest after another until no test is left. A guest claims a test by making its folder
# under $run/results, so lanes share the work and a guest that dies costs only the test that it held.

boot_seconds=300
clean_up_seconds=120
lanes=()

report() { # KERNEL FILE NAME VERDICT DURATION
  local result=$run/results/$1-$2-$3
  [[ $4 != ok ]] || touch "$result/passed"
  {
    flock 8
    printf '%-4s %7s  %-9s  %s/%s\n' "$4" "$5" "$1" "$2" "$3"
    if [[ $4 != ok ]] || ((verbose)); then tail -n 300 "$result/log" | awk '{ print "    | " $0 }'; fi
  } 8>"$run/output.lock"
}

# Prints "FILE NAME" for each test of this kind of boot that no guest has claimed.
unclaimed() { # KERNEL BOOT
  local kernel boot file name
  while read -r kernel boot _ _ file name; do
    [[ $kernel != "$1" || $boot != "$2" || -d $run/results/$kernel-$file-$name ]] || echo "$file $name"
  done <"$run/tests"
}

# Fails when the guest never got as far as looking for tests.
run_guest() { # LANE KERNEL BOOT
  local console=$run/console-$1 options=() program events word rest ready=0 limit=$boot_seconds
  local file='' name='' seconds verdict duration began
  for program in "$run/bin$([[ $2 != arm64* ]] || echo -arm64)"/*; do options+=(--bin "$program"); done
  [[ $3 != systemd ]] || options+=(--systemd)
  [[ $3 != one-cpu ]] || options+=(--cpus 1)
  exec {events}< <(exec "$project/tests/vm" "${options[@]}" --kernel "$2" --dir "$run" --timeout 0 \
    --console "$console" -- env LONG="$long" /project/tests/harness/guest-runner "$2" "$3" 2>&1)
  vm=$!
  while read -r -t "$limit" -u "$events" word rest; do
    case $word in
      @ready) ready=1 ;;
      @begin)
        read -r file name seconds <<<"$rest"
        limit=$((seconds + clean_up_seconds)) began=$SECONDS
        ;;
      @end)
        read -r verdict duration <<<"$rest"
        report "$2" "$file" "$name" "$verdict" "$duration"
        name=''
        ;;
      *) [[ $name ]] || echo "guest: $word $rest" ;;
    esac
  done
  stop_guest
  exec {events}<&-
  local result=$run/results/$2-$file-$name
  # An emulated CPU can run a breakpoint that the kernel has already patched out. Giving up the claim works once.
  if [[ $name ]] && grep -qs 'int3: 0000' "$console" && mv -T "$result" "$result.int3" 2>/dev/null; then
    echo "run: the guest died of a stray int3, so $file/$name runs again on $2"
  elif [[ $name ]]; then
    { echo "The guest hung or died. The end of its console:" && tail -n 100 "$console"; } >>"$result/log"
    report "$2" "$file" "$name" FAIL "$((SECONDS - began))s"
  fi
  ((ready))
}

stop_guest() {
  [[ $vm ]] || return 0
  kill "$vm" 2>/dev/null || true
  wait "$vm" 2>/dev/null || true
  vm=''
}

run_lane() { # LANE
  local boot boots=({6.12,6.1,backports}' '{systemd,one-cpu} {backports,6.1,6.12}' plain') failed_boots=0 vm=''
  trap stop_guest EXIT
  # The other lanes take the small groups first, so that each of those is booted once.
  (($1 > 1)) || boots=({6.12,6.1,backports}' plain' {backports,6.1,6.12}' '{one-cpu,systemd})
  boots+=(arm64{,-16k}' '{one-cpu,plain})
  for boot in "${boots[@]}"; do
    while [[ $(unclaimed "${boot% *}" "${boot#* }") ]] && ((failed_boots < 2)); do
      run_guest "$1" "${boot% *}" "${boot#* }" && continue
      echo "run: a guest ($boot) did not start" >&2
      failed_boots=$((failed_boots + 1))
    done
  done
}

run_lanes() { # COUNT
  local lane
  for ((lane = 1; lane <= $1; lane++)); do
    run_lane "$lane" &
    lanes+=($!)
  done
  wait "${lanes[@]}" || true
  lanes=()
}

stop_lanes() {
  ((${#lanes[@]})) || return 0
  kill "${lanes[@]}" 2>/dev/null || true
  wait "${lanes[@]}" || true
}
