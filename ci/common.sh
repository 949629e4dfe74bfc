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

# Every script builds the tests with these, so they are built once. The tests turn on the libraries' other features.
# shellcheck disable=SC2034
as_tested=(--no-default-features --locked)

# test_programs CARGO_OPTION...: builds tests, and prints the path of each program.
test_programs() {
    cargo test --no-run --message-format json-render-diagnostics "$@" |
        sed -n 's/.*"test":true},"features":.*"executable":"\([^"]*\)".*/\1/p' | sort
}

# program NAME: prints the path of that test program, from the list in $built.
# shellcheck disable=SC2154
program() { grep "/deps/$1-" <<<"$built"; }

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

# Copies the output of tests, without the line for each that has passed or was skipped.
without_passes() { sed -u -e '/ \.\.\. ok$/d' -e '/^skipped: /d' -e '/^running [0-9]* test/d' -e '/^$/d'; }
