# shellcheck shell=bash
# The Debian package, under systemd, on a machine with neither tcmu-runner nor a checkout.

prepare_on_host() {
  local package
  package=$(dist/build-deb --binary "$PROGRAMS/tcmu-mem" --out "$PREPARED" | tail -n 1)
  mv "$package" "$PREPARED/package.deb"
}

main_pid() { systemctl show --property MainPID --value tcmu-mem; }
is_replaced() { [[ $(main_pid) != @(0|"$1") ]] && systemctl --quiet is-active tcmu-mem; } # PID

# marks: ci systemd 6.12 timeout=500
test_package_installs_restarts_and_reinstalls_under_load() {
  local disk pid
  rm /usr/local/bin/tcmu-mem
  # Its files, which is all that matters of it, and much quicker than dpkg.
  rm /usr/bin/tcmu-runner
  remove_runner_policy
  # Otherwise each installation indexes every manual page.
  rm -f /var/lib/man-db/auto-update
  # The README's command, with the package that the host has built.
  mkdir dist
  printf '#!/bin/sh\necho "%s"\n' "$PREPARED/package.deb" >dist/build-deb
  write_sudo
  chmod +x dist/build-deb
  run_doc_block README.md Install
  assert_eq "$(systemctl is-enabled tcmu-mem) $(systemctl is-active tcmu-mem)" 'enabled active'
  assert_contains "$(systemctl show --property After rtslib-fb-targetctl)" tcmu-mem.service
  assert_contains "$(targetcli /backstores ls)" user:mem
  assert_contains "$(MANPAGER='cat' man tcmu-mem-create)" --block-size
  assert_contains "$(bash -c 'source /usr/share/bash-completion/completions/tcmu-mem; complete -p tcmu-mem')" _tcmu

  disk=$(tcmu-mem create d --size 16M)
  start_load "$disk" "$disk"
  pid=$(main_pid)
  systemctl restart tcmu-mem
  is_replaced "$pid"
  await_load
  pid=$(main_pid)
  # The worst moment for a kill: systemd must not wait for a helper that waits for the next daemon.
  tcmu-mem create half --size 8M --timeout 100s &
  kill_daemon_under_its_helper
  wait_until 20 is_replaced "$pid"
  wait_until 20 has_disks d
  await_load
  pid=$(main_pid)
  dpkg --install "$PREPARED/package.deb"
  is_replaced "$pid"
  finish_load
  assert_lacks "$(dmesg)" "error, dev ${disk#/dev/},"

  tcmu-mem delete d
  dpkg --purge tcmu-mem
  assert_nothing_left
  assert_eq "$(find /etc/systemd -name 'tcmu-mem*')" ''
}
