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

# Prints cargo's options for every feature but rdma-sys, one on each line.
without_rdma_sys() {
    local manifest
    echo --no-default-features
    for manifest in "$checkout"/rdma-*/Cargo.toml; do
        sed -En -e '/^(default|rdma-sys) = /d' \
            -e "/^\[features\]/,/^\[/ s|^([a-z0-9_-]+) = .*|--features=$(basename "${manifest%/*}")/\1|p" "$manifest"
    done
}

# tally DEVICE LOG SECONDS: prints how many of the tests in a log passed, failed and were skipped.
tally() {
    # The harness counts a skipped test as passed. A test that runs itself again, alone, has a
    # summary of its own, which is left out.
    awk -v device="$1" -v seconds="$3" '
        /skipped: .* needs / { skipped++ }
        /^test result: / && ($4 + $6 > 1 || $12 == 0) { passed += $4; failed += $6 }
        END { printf "%-10s %3d passed, %3d failed, %3d skipped, in %d s\n",
            device, passed - skipped, failed, skipped, seconds }' "$2"
}
