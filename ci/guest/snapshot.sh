# shellcheck shell=bash disable=SC2154
# Booting under emulation takes seconds, so each kind of guest boots once and is saved, and
# every run restores a copy. Sourced by `run`.

# Prints the monitor commands that save the guest, once it is ready.
save_when_ready() {
    local deadline=$((SECONDS + $1))
    until grep -qsE 'ready to be saved|Kernel panic|KVM internal error|^qemu-system[^ ]* [^w]' \
        "$job"/{console,qemu} || ((SECONDS > deadline)); do
        sleep 0.1
    done
    if grep -qs 'ready to be saved' "$job/console"; then
        echo 'migrate_set_parameter max-bandwidth 10G'
        # shellcheck disable=SC2016
        echo 'migrate "exec:cat >\"$SNAPSHOT\""'
    fi
    echo quit
}

# save SECONDS: makes $snapshot, and keeps it only if a copy of it runs.
save() {
    local root=$job/root
    rm -rf "$root" "$job"/{console,qemu,status}
    mkdir -p "$root/bin"
    cp -r "$image/modules" "$ci/guest/init" "$root/"
    cp /bin/busybox "$root/bin/"
    (cd "$root" && find . | cpio -o -H newc -R 0:0 --quiet) >"$job/initrd"
    touch "$job/trial"
    # In the background, so that a signal is handled at once.
    save_when_ready "$1" | SNAPSHOT=$snapshot.new boot "$image/kernel" "$job/initrd" "$1" &
    if wait $! && [[ -s $snapshot.new ]]; then
        restore "$snapshot.new" "$1" </dev/null &
        wait $!
    fi
    [[ ! -s $job/status ]] || mv "$snapshot.new" "$snapshot"
    rm -f "$snapshot.new" "$job"/{trial,status}
    [[ -f $snapshot ]]
}

# Sets mode to kvm or tcg if it is auto, and sets snapshot to a saved guest of that kind.
prepare_snapshot() {
    local recipe stem lock
    recipe=$({
        cat "$ci"/guest/{init,qemu.sh}
        stat -Lc '%s %Y' "$(command -v qemu-system-x86_64)"
        grep -m 1 '^flags' /proc/cpuinfo
        uname -r
    } | cksum)
    stem=$image/${recipe%% *}
    exec {lock}>"$image/lock"
    if [[ $mode == auto ]]; then
        mode=kvm
        [[ -r /dev/kvm && -w /dev/kvm && ! -e $stem-no-kvm ]] || mode=tcg
    fi
    snapshot=$stem-$mode-$cpus
    [[ -f $snapshot ]] || flock "$lock"
    # Nested KVM can open and then hang, so it gets one short trial.
    if [[ $mode == kvm && ! -f $snapshot ]] && { [[ -e $stem-no-kvm ]] || ! save 15; }; then
        touch "$stem-no-kvm"
        mode=tcg snapshot=$stem-tcg-$cpus
    fi
    if [[ ! -f $snapshot ]] && ! save 300; then
        show_logs
        die "the guest could not start; its messages are above"
    fi
    exec {lock}>&-
}
