# shellcheck shell=bash disable=SC2154
# Starts QEMU. Sourced by `run`, which sets image, job, cpus and writable.

# boot kvm|tcg|icount SECONDS: becomes the guest, which ends when this process or its parent does.
boot() {
    local machine shares=() share
    case $1 in
        kvm) machine=(-accel kvm -cpu host) ;;
        tcg) machine=(-accel 'tcg,thread=multi' -cpu 'max,la57=off') ;;
        icount) machine=(-accel tcg -cpu 'max,la57=off' -icount 'shift=0,sleep=off') ;;
    esac
    for share in host,readonly=on,path=/ "job,path=${job//,/,,}" ${writable:+"writable,path=${writable//,/,,}"}; do
        shares+=(-virtfs "local,security_model=none,multidevs=remap,mount_tag=$share")
    done
    # The watchdogs are off because a busy host starves the guest, which is no fault of its own.
    local kernel_options=(console=ttyS0 loglevel=5 oops=panic panic=-1 mitigations=off
        nowatchdog no_timer_check rcupdate.rcu_cpu_stall_suppress=1 tsc=reliable
        cryptomgr.notests dummy.numdummies=0)
    # The shared directories hold a descriptor for each file that the guest has open.
    ulimit -n hard
    exec setpriv --pdeathsig TERM timeout --foreground -k 5 "$2" qemu-system-x86_64 \
        "${machine[@]}" -smp "$cpus" -m 2G -nodefaults -nic none -display none -no-reboot \
        "${shares[@]}" -serial "file:$job/console" \
        -chardev stdio,id=stdin,signal=off -device virtio-serial,max_ports=2 \
        -device virtserialport,chardev=stdin \
        -kernel "$image/kernel" -initrd "$image/initrd" -append "${kernel_options[*]}" \
        >"$job/qemu" 2>&1
}

# Prints kvm or tcg. Nested KVM can open and then hang, so it has to pass a trial boot,
# once each time that this machine starts.
fastest_mode() {
    local verdict
    [[ -r /dev/kvm && -w /dev/kvm ]] || { echo tcg && return; }
    verdict=$cache/mode-$(</proc/sys/kernel/random/boot_id)
    exec 9>"$cache/mode.lock"
    flock 9
    if [[ ! -s $verdict ]]; then
        rm -f "$cache"/mode-*
        : >"$job/trial"
        (boot kvm 10) </dev/null || true
        if [[ -s $job/status ]]; then echo kvm; else echo tcg; fi >"$verdict"
        rm -f "$job/trial" "$job/status"
    fi
    cat "$verdict"
}
