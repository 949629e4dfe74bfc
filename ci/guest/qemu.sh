# shellcheck shell=bash disable=SC2154
# The guest's hardware. Sourced by `run`, which sets job, mode, cpus and writable.

# qemu SECONDS OPTION...: becomes the guest, which ends when this process or its parent does.
qemu() {
    local seconds=$1 machine share shares=() shared=${writable:-$job}
    shift
    case $mode in
        kvm) machine=(-accel kvm -cpu host) ;;
        # With ERMS or FSRM the kernel would copy by `rep movsb`, which is emulated byte by byte. SMAP and
        # protection keys slow each of its system calls and switches.
        tcg) machine=(-accel 'tcg,thread=multi' -cpu 'max,la57=off,erms=off,fsrm=off,smap=off,pku=off') ;;
        # An idle guest's clock must follow the host's. If it skipped to the next timer instead, a wait for the host's
        # files would use up whatever timeout was running.
        icount) machine=(-accel tcg -cpu 'max,la57=off' -icount 'shift=0,sleep=on') ;;
    esac
    # A restored guest needs the devices that it was saved with, so all three are always there.
    for share in host,readonly=on,path=/ "job,path=${job//,/,,}" "writable,path=${shared//,/,,}"; do
        shares+=(-virtfs "local,security_model=none,multidevs=remap,mount_tag=$share")
    done
    # The shares hold a descriptor for each file that the guest has open.
    ulimit -n hard
    exec setpriv --pdeathsig TERM timeout --foreground -k 5 "$seconds" qemu-system-x86_64 \
        "${machine[@]}" -smp "$cpus" -m 2G -nodefaults -nic none -display none -no-reboot \
        "${shares[@]}" -serial "file:$job/console" -device vmgenid \
        -device virtio-serial,max_ports=2 -device virtserialport,chardev=stdin "$@" \
        >"$job/qemu" 2>&1
}

# boot KERNEL INITRD SECONDS: starts a guest afresh, and takes monitor commands on standard input.
boot() {
    # The watchdogs are off because a busy host starves the guest through no fault of its own.
    # With fixed addresses, QEMU need not translate a program again each time it starts.
    local options=(console=ttyS0 loglevel=5 oops=panic panic=-1 mitigations=off nowatchdog
        no_timer_check rcupdate.rcu_cpu_stall_suppress=1 tsc=reliable cryptomgr.notests norandmaps)
    qemu "$3" -chardev file,id=stdin,path=/dev/null -monitor stdio \
        -kernel "$1" -initrd "$2" -append "${options[*]}"
}

# restore SNAPSHOT SECONDS: resumes a saved guest, and gives it standard input.
restore() {
    qemu "$2" -chardev stdio,id=stdin,signal=off -incoming "exec:cat $(quote "$1")"
}

show_logs() {
    tail -n 200 "$job/console" >&2
    cat "$job/qemu" >&2
}
