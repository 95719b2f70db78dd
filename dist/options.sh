# shellcheck shell=bash disable=SC2154 # the script sets $project
# Reads the options of a script in this folder, and sets $binary, $out and $scratch. Sourced.

binary='' out=$project/target/dist
while (($#)); do
  case $1 in
    --binary | --out) (($# > 1)) || misuse "$1 needs a value" ;;&
    --binary) binary=$(realpath "$2") && shift ;;
    --out) out=$(realpath -m "$2") && shift ;;
    -h | --help) print_help && exit ;;
    *) misuse "unknown option '$1'" ;;
  esac
  shift
done

scratch=$(mktemp -d)
trap 'rm -r "$scratch"' EXIT
if [[ -z $binary ]]; then
  "$project/tests/harness/build" release "$scratch" --bin tcmu-mem --locked
  binary=$scratch/tcmu-mem
fi
mkdir -p "$out"
