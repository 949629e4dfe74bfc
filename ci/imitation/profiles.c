/* What each imitated device can do, and its habits. */
#include "imitation.h"

#include <stdio.h>

/* mlx5 takes more inline data than Soft-RoCE's 512 bytes, which is therefore the limit here. The
 * kernel's hw/mlx5/qp.c has no command for RTS to SQD. mlx5/cq.c copies `sl` and `slid` from the
 * hardware's entry, where RoCE puts other things; the two values here are made up. */
#define MLX5                                                                                   \
    .vendor = 0x02c9, .max_inline = 512, .max_segments = 30, .max_depth = 32768,               \
    .inline_habit = INLINE_ROUNDED_UP, .completion_queue_size = SIZE_BELOW_POWER_OF_TWO,       \
    .windows = WINDOWS_BOTH, .oversize_error = ENOMEM, .packet_type = 2, .junk_lid = 0xc123,   \
    .uc = true, .ud = true, .shared_receives = true, .resizes = true, .rounds_depths = true,   \
    .reuses_keys = true, .extended_polling = true, .timestamps = true, .thread_domains = true, \
    .advertises_paging = true, .masks_reads = true, .counts_blocks = true,                     \
    .negotiates_options = true, .dma_bufs = true

static const struct profile profiles[] = {
    /* A ConnectX-6 on RoCE. That its firmware waits about half a second for each try is one outside measurement. */
    {.name = "mlx5", MLX5, .part = 0x101b, .atomics = true, .least_ack_timeout = 17},

    /* A ConnectX-5 virtual function on an InfiniBand fabric, whose firmware offers no atomics.
     * `set_qpc_atomic_flags`, in the kernel's hw/mlx5/qp.c, then refuses remote-atomic access. */
    {.name = "infiniband", MLX5, .part = 0x1018, .refuses_atomic_access = true, .infiniband = true},

    /* A BCM57508. `__bnxt_re_create_qp`, in bnxt_re/verbs.c, drops the error of each of its checks,
     * which until version 60 include the inline length. The kernel advertises windows, but the provider
     * has no `alloc_mw`. Older providers have no working `resize_cq` either. The provider never writes
     * `slid`, so it holds leftovers. */
    {.name = "bnxt_re", .vendor = 0x14e4, .part = 0x1750,
     .max_inline = 96, .max_segments = 6, .max_depth = 32768,
     .inline_habit = INLINE_EXACT, .completion_queue_size = SIZE_BELOW_POWER_OF_TWO,
     .windows = WINDOWS_ONLY_ADVERTISED, .oversize_error = ENOMEM, .packet_type = 2, .junk_lid = 0xc123,
     .atomics = true, .ud = true, .shared_receives = true, .drains = true,
     .rounds_depths = true, .refuses_without_errno = true, .grants_access = true},

    /* A HIP08, which gives programs no UD. hns/hns_roce_u_verbs.c cuts the inline length and rounds
     * depths up to 64 or more. `check_qp_state`, in the kernel's hw/hns, has no edge to SQD. */
    {.name = "hns", .vendor = 0x19e5, .part = 0xa222,
     .max_inline = 32, .max_segments = 32, .max_depth = 32768, .min_depth = 64,
     .inline_habit = INLINE_CUT, .completion_queue_size = SIZE_POWER_OF_TWO,
     .windows = WINDOWS_NONE, .oversize_error = EINVAL,
     .atomics = true, .shared_receives = true, .rounds_depths = true,
     .extended_polling = true, .thread_domains = true},

    /* An E810, with the limits of the kernel's hw/irdma/user.h and the habits of its
     * `irdma_modify_qp_roce`. Providers 37 to 43 take inline data from the first segment only. */
    {.name = "irdma", .vendor = 0x8086, .part = 0x1592,
     .max_inline = 101, .max_segments = 13, .max_depth = 4063,
     .inline_habit = INLINE_EXACT, .completion_queue_size = SIZE_EXACT,
     .windows = WINDOWS_TYPE_1, .oversize_error = EINVAL, .junk_lid = 0xc123,
     .ud = true, .resizes = true, .drains = true, .extended_polling = true,
     .inlines_first_segment = true, .keeps_access = true, .resets_to_error = true},
};

const struct profile *profile;

__attribute__((constructor)) static void choose_profile(void) {
    const char *name = getenv("WITH_RDMA_IMITATE");
    for (size_t index = 0; name && index < sizeof profiles / sizeof *profiles; index++)
        if (!strcmp(name, profiles[index].name)) profile = &profiles[index];
    if (!profile) give_up("WITH_RDMA_IMITATE does not name a device");
}

uint64_t habit(const char *name) {
    char variable[64];
    snprintf(variable, sizeof variable, "WITH_RDMA_%s", name);
    const char *value = getenv(variable);
    return value ? strtoull(value, NULL, 10) : 0;
}

EXPORT const char *imitation_name(void) {
    return profile->name;
}
