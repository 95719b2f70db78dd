# Turns one help page into facts. Takes the variable `command`.
# A script depends on an argument's place and not on its name, so arguments are numbered.

function fact(text) { print command ": " text }

# Returns what stands between "[LABEL: " and "]".
function note(label) {
  if (!match($0, "\\[" label ": [^]]*\\]")) return ""
  return substr($0, RSTART + length(label) + 3, RLENGTH - length(label) - 4)
}

function flag(    head, words, count, i, takes) {
  head = $0
  sub(/^ +/, "", head)
  sub(/  .*/, "", head)
  count = split(head, words, /,? /)
  takes = words[count] ~ /^-/ ? " is a switch" : " takes a value"
  for (i = 1; i <= count && words[i] ~ /^-/; i++) {
    item = words[i]
    fact(item takes)
    if (!index(usage, " " item " ")) fact(item " may be left out")
  }
}

function argument() {
  item = "argument " ++arguments
  fact(item)
  if ($1 ~ /^\[/) fact(item " may be left out")
  if ($1 ~ /\.\.\.$/) fact(item " repeats")
}

/^Usage:/ { usage = $0 " " }
/^[^ ]/ { section = $0; item = ""; next }

section == "Commands:" && /^  [^ ]/ { fact("subcommand " $1) }
section == "Arguments:" && /^  [<[]/ { argument() }
section != "Examples:" && /^(  -[A-Za-z]|      --)/ { flag() }

item != "" {
  if (match($0, /^ +- [^ :]+(:|$)/)) { value = $2; sub(/:$/, "", value); fact(item " may be " value) }
  count = split(note("possible values"), values, /, /)
  for (i = 1; i <= count; i++) fact(item " may be " values[i])
  # A default of several words is prose.
  if (note("default") ~ /^[^ ]+$/) fact(item " defaults to " note("default"))
}
