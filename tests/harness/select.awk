# Reads the guest tests' names and marks, and prints "KERNEL BOOT SECONDS SPOILS FILE NAME" for each run.
# Takes the variables `long`, `ci` and `only` (a kernel), and PATTERN from the environment.

function refuse(why) {
  printf "tests/guest/%s:%d: %s\n", substr(FILENAME, 3), FNR, why >"/dev/stderr"
  exit 2
}

function runs_on(kernel) {
  if (only != "" && only != kernel) return 0
  if ("arm64" in marks || kernel ~ /^arm64/) return "arm64" in marks && kernel ~ /^arm64/ && (long || only != "")
  if ("6.12" in marks || "6.1" in marks || "backports" in marks) return kernel in marks && (kernel != "backports" || long || only != "")
  if ("new" in marks && kernel == "6.1") return 0
  return kernel == "6.12" || only != "" || long || ("main" in marks && kernel == "6.1")
}

function boot() {
  return "systemd" in marks ? "systemd" : "one-cpu" in marks ? "one-cpu" : "plain"
}

function select(kernel) {
  if (!runs_on(kernel)) return
  print kernel, boot(), (seconds ? seconds : 120) * (long ? 5 : 2),
    ("systemd" in marks || "spoils" in marks), file, name
}

FNR == 1 {
  file = FILENAME
  gsub(/^.*\/|\.sh$/, "", file)
  if (files[file]++) refuse("another folder has a file of this name")
}

/^# marks:/ {
  for (i = 3; i <= NF; i++) {
    if ($i ~ /^timeout=[0-9]+$/) seconds = substr($i, 9) + 0
    else if ($i ~ /^(main|long|ci|systemd|one-cpu|spoils|new|6\.1|6\.12|backports|arm64)$/) marks[$i] = 1
    else refuse("unknown mark " $i)
  }
}

/^(function +)?test_[^ =]* *[({]/ {
  if ($0 !~ /^test_[A-Za-z0-9_]+\(\)/) refuse("a test starts with test_NAME(), in letters, digits and _")
  name = substr($0, 6, index($0, "(") - 6)
  if (seen[file, name]++) refuse("a second test_" name)
  if ((long || !("long" in marks) && (ci || !("ci" in marks))) && (ENVIRON["PATTERN"] == "" || (file "/" name) ~ ENVIRON["PATTERN"] ||
      ("test_" name) ~ ("^(" ENVIRON["PATTERN"] ")$"))) {
    select("6.12")
    select("6.1")
    select("backports")
    select("arm64")
    select("arm64-16k")
  }
}

!/^#/ {
  split("", marks)
  seconds = 0
}
