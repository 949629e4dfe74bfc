# shellcheck shell=bash
# Sourced by the scripts in this folder.

ci=$(dirname "$(realpath "${BASH_SOURCE[0]}")")
# shellcheck disable=SC2034
checkout=${ci%/*} cache=${XDG_CACHE_HOME:-${HOME:-$ci/../target}/.cache}/with-rdma
PATH=$PATH:/usr/sbin:/sbin

say() { printf '%s: %s\n' "${speaker:-${0##*/}}" "$*" >&2; }

die() {
    say "$@"
    exit "${failure:-1}"
}

step() { printf '\n== %s (at %d s)\n' "$*" "$SECONDS" >&2; }

have() {
    local program
    for program; do command -v "$program" >/dev/null || return; done
}

# await WHAT COMMAND...: polls until the command succeeds, for at most a minute.
await() {
    local what=$1 deadline=$((SECONDS + 60))
    shift
    until "$@"; do
        ((SECONDS < deadline)) || die "timed out waiting for $what"
        sleep 0.05
    done
}

target_directory() {
    cargo metadata --no-deps --format-version 1 | sed 's/.*"target_directory":"\([^"]*\)".*/\1/'
}
