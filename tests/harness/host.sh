# shellcheck shell=bash
# Finds or installs the tools that the host needs. Sourced.

die() {
  echo "${0##*/}: $*" >&2
  exit 1
}

misuse() {
  echo "${0##*/}: $*; see $0 --help" >&2
  exit 2
}

# A script's help is the comment at its top.
print_help() {
  sed -n '2,/^[^#]/s/^# \?//p' "$0"
}

# The guest's kernels, oldest first. The last is the newest of Debian's backports.
kernels=(6.1 6.12 backports)
# Those of the emulated arm64 guest, with pages of 4 and 16 KiB.
kernels+=(arm64 arm64-16k)

check_kernel() { # NAME
  [[ " ${kernels[*]} " == *" $1 "* && $1 != *' '* ]] || misuse "the kernels are ${kernels[*]}, not '$1'"
}

# A /dev/kvm without hardware virtualisation cannot run a stock kernel.
have_kvm() {
  [[ -w /dev/kvm ]] && grep -qwE 'vmx|svm' /proc/cpuinfo
}

# Loads the modules if the host's kernel has them.
host_has_tcmu() {
  local module
  for module in target_core_user tcm_loop iscsi_target_mod; do
    [[ -d /sys/module/$module ]] && continue
    PATH=$PATH:/usr/sbin:/sbin modinfo "$module" &>/dev/null && as_root modprobe "$module" || return
  done
  # A container sees the modules and not the devices that they make.
  ! systemd-detect-virt --quiet --container 2>/dev/null && [[ ! -e /.dockerenv && ! -e /run/.containerenv ]]
}

as_root() { # COMMAND...
  if ((EUID == 0)); then
    "$@"
  elif command -v sudo >/dev/null; then
    sudo --preserve-env=http_proxy,https_proxy,no_proxy "$@"
  else
    echo "${0##*/}: '$1' needs root and there is no sudo; run it once as root" >&2
    return 1
  fi
}

# A tool is a command, or a file when it starts with a slash.
have_tool() { # TOOL
  if [[ $1 == /* ]]; then [[ -e $1 ]]; else PATH=$PATH:/usr/sbin:/sbin command -v "$1" >/dev/null; fi
}

package_of() { # MANAGER TOOL
  case $1:$2 in
    zypper:qemu-system-x86_64) echo qemu-x86 ;;
    *:qemu-system-x86_64) echo qemu-system-x86 ;;
    apt-get:qemu-system-aarch64) echo qemu-system-arm ;;
    apt-get:aarch64-linux-gnu-gcc) echo gcc-aarch64-linux-gnu libc6-dev-arm64-cross ;;
    apt-get:go) echo golang-go ;;
    dnf:go) echo golang ;;
    apt-get:udevadm) echo udev ;;
    dnf:*/debian-archive-keyring.gpg) echo debian-keyring ;;
    *:*/debian-archive-keyring.gpg) echo debian-archive-keyring ;;
    apt-get:qemu-io) echo qemu-utils ;;
    zypper:qemu-io) echo qemu-tools ;;
    *:qemu-io) echo qemu-img ;;
    apt-get:nbdcopy) echo libnbd-bin ;;
    *:nbdcopy) echo libnbd ;;
    apt-get:script) echo bsdutils ;;
    dnf:script) echo util-linux-script ;;
    apt-get:qemu-nbd) echo qemu-utils ;;
    zypper:qemu-nbd) echo qemu-tools ;;
    *:qemu-nbd) echo qemu-img ;;
    apt-get:xz) echo xz-utils ;;
    apt-get:cc) echo gcc libc6-dev ;;
    *:cc) echo gcc ;;
    apt-get:c++) echo g++ ;;
    pacman:c++) echo gcc ;;
    *:c++) echo gcc-c++ ;;
    apt-get:static-libc) echo libc6-dev ;;
    dnf:static-libc) echo glibc-static ;;
    zypper:static-libc) echo glibc-devel-static ;;
    pacman:static-libc) echo glibc ;;
    dnf:shellcheck | zypper:shellcheck) echo ShellCheck ;;
    dnf:targetcli) echo targetcli ;;
    *:targetcli) echo targetcli-fb ;;
    apt-get:iscsi-inq) echo libiscsi-bin ;;
    pacman:iscsi-inq) echo libiscsi ;;
    *:iscsi-inq) echo libiscsi-utils ;;
    apt-get:python-venv) echo python3-venv ;;
    dnf:iscsiadm) echo iscsi-initiator-utils ;;
    *:iscsiadm) echo open-iscsi ;;
    apt-get:perf) echo linux-perf ;;
    apt-get:nbd-client) echo nbd-client ;;
    *:nbd-client) echo nbd ;;
    apt-get:libclang) echo libclang-dev ;;
    pacman:libclang) echo clang ;;
    *:libclang) echo clang-devel ;;
    pacman:python3) echo python ;;
    apt-get:dbus-send) echo dbus ;;
    *:mke2fs | *:mkfs.ext4) echo e2fsprogs ;;
    *:mkfs.xfs) echo xfsprogs ;;
    *:debugfs) echo e2fsprogs ;;
    apt-get:*/blkid.h) echo libblkid-dev ;;
    *:*/blkid.h) echo libblkid-devel ;;
    apt-get:*/uuid.h) echo uuid-dev ;;
    *:*/uuid.h) echo libuuid-devel ;;
    *:dpkg-deb) echo dpkg ;;
    *:flock | *:script) echo util-linux ;;
    *:modprobe) echo kmod ;;
    *) echo "$2" ;;
  esac
}

install_tools() { # TOOL...
  local manager tool packages=()
  for manager in apt-get dnf pacman zypper none; do command -v "$manager" >/dev/null && break; done
  for tool; do read -ra packages <<<"${packages[*]} $(package_of "$manager" "$tool")"; done
  echo "${0##*/}: installing ${packages[*]}" >&2
  case $manager in
    apt-get)
      # One broken third-party source must not stop the installation.
      as_root apt-get -qq update || true
      as_root env DEBIAN_FRONTEND=noninteractive apt-get -qq -o DPkg::Lock::Timeout=300 \
        install --no-install-recommends "${packages[@]}"
      ;;
    dnf) as_root dnf -y install "${packages[@]}" ;;
    pacman) as_root pacman -S --needed --noconfirm "${packages[@]}" ;;
    zypper) as_root zypper --non-interactive install "${packages[@]}" ;;
    none) return 1 ;;
  esac >&2
}

need_tools() { # TOOL...
  local tool missing=() still=()
  for tool; do have_tool "$tool" || missing+=("$tool"); done
  ((${#missing[@]})) || return 0
  install_tools "${missing[@]}" || true
  for tool in "${missing[@]}"; do have_tool "$tool" || still+=("$tool"); done
  ((${#still[@]} == 0)) || die "could not install ${still[*]}; install that and try again"
}

# Prints a folder with the files of the tools that are missing, laid out as under /. Installing them would start
# their services. apt gets lists of its own, so this needs no root.
unpack_tools() ( # TOOL...
  local tool package packages=() cache=${XDG_CACHE_HOME:-$HOME/.cache}/tcmu-mem folder apt
  for tool; do have_tool "$tool" || read -ra packages <<<"${packages[*]} $(package_of apt-get "$tool")"; done
  # What is missing of their dependencies changes with what is installed.
  folder=$cache/unpacked-$(cat - /var/lib/dpkg/status <<<"${packages[*]}" 2>/dev/null | cksum | cut -d' ' -f1)
  mkdir -p "$cache" && exec 9>"$cache/unpacked.lock" && flock 9 || exit
  if [[ ! -d $folder ]]; then
    rm -rf "$folder.new"
    mkdir -p "$folder.new"/{usr/{bin,sbin,lib},etc,apt/{lists,archives}/partial} && cd "$folder.new" || exit
    ln -s usr/{bin,sbin,lib} .
    if ((${#packages[@]})); then
      have_tool apt-get || die "install $*, and try again"
      echo "${0##*/}: unpacking ${packages[*]} into $cache" >&2
      echo '#clear APT::Update; APT::Sandbox::User "root"; Debug::NoLocking "true";' >apt/settings
      apt=(apt-get -qq -c apt/settings -o "Dir::State::Lists=$PWD/apt/lists" -o "Dir::Cache=$PWD/apt")
      "${apt[@]}" update >&2 || true
      "${apt[@]}" install --download-only --no-install-recommends "${packages[@]}" >&2 || exit
      for package in apt/archives/*.deb; do
        dpkg-deb --fsys-tarfile "$package" | tar -x --keep-directory-symlink --no-same-owner || exit
      done
    fi
    rm -r apt && mv "$folder.new" "$folder" || exit
  fi
  echo "$folder"
)

# Leaves a cargo on PATH that is at least as new as the manifest's rust-version.
need_rust() { # REPOSITORY
  local wanted
  wanted=$(sed -n 's/^rust-version = "\(.*\)"/\1/p' "$1/Cargo.toml")
  PATH=$PATH:${CARGO_HOME:-$HOME/.cargo}/bin
  need_tools cc
  rust_is_at_least "$wanted" && return
  have_tool rustup || install_tools rustup || true
  have_tool rustup || die "Rust $wanted or later is missing; install it with rustup and try again"
  # The user's default toolchain stays as it is.
  rustup toolchain install stable --profile minimal --component clippy,rustfmt --no-self-update >&2 || true
  export RUSTUP_TOOLCHAIN=stable
  rust_is_at_least "$wanted" || die "rustup could not install Rust $wanted or later; see its message above"
}

rust_is_at_least() { # VERSION
  local found
  found=$(cargo --version 2>/dev/null) || return
  found=${found#cargo }
  printf '%s\n' "$1" "${found%% *}" | sort -C -V
}

need_commit() { # REPOSITORY COMMIT
  need_tools git
  git -C "$1" cat-file -e "$2^{commit}" 2>/dev/null ||
    die "the checkout lacks commit $2; fetch the history with 'git fetch --unshallow' and try again"
}

# Puts that version of a cargo subcommand on PATH. These do little work, so they are built the quickest way.
need_cargo_tool() { # CRATE VERSION
  local root=${XDG_CACHE_HOME:-$HOME/.cache}/tcmu-mem/tools
  PATH=$root/bin:$PATH
  [[ $("$root/bin/$1" --version 2>/dev/null) != *" $2" ]] || return 0
  CARGO_PROFILE_DEV_DEBUG=false cargo install --quiet --locked --debug --root "$root" "$1@$2" \
    --config 'profile.dev.package."*".opt-level=0'
}

# Like COMMAND &, but in a process group of its own, so that stop_job reaches its children too.
start_job() { # COMMAND...
  set -m
  "$@" </dev/null &
  set +m
}

stop_job() { # [PID]
  [[ $1 ]] || return 0
  kill -- "-$1" 2>/dev/null || true
  wait "$1" 2>/dev/null || true
}
