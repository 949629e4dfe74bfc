/* A device that is listed first, and whose active port has no address, as that of a NIC which nobody
 * has configured. It is the first real device under another name. Only the thread that asks sees it,
 * and librdmacm never does, since that looks behind the public part of a device. */
#include "imitation.h"

#include <dlfcn.h>

static _Thread_local bool listed;
static _Thread_local struct ibv_device stand_in, **real_list, **shown_list;
static _Thread_local struct ibv_context *opened;

EXPORT void imitation_add_unusable_device(void) {
    listed = true;
}

EXPORT struct ibv_device **ibv_get_device_list(int *total) {
    int found = 0;
    struct ibv_device **list = REAL(ibv_get_device_list)(&found);
    Dl_info caller;
    if (listed && found && dladdr(__builtin_return_address(0), &caller) && !strstr(caller.dli_fname, "librdmacm")) {
        if (shown_list) give_up("a thread with an unusable device holds two lists of devices");
        stand_in = *list[0];
        strcpy(stand_in.name, "unusable0");
        stand_in.dev_path[0] = 0;
        real_list = list;
        list = shown_list = allocate((found + 2) * sizeof *list);
        list[0] = &stand_in;
        memcpy(list + 1, real_list, found++ * sizeof *list);
    }
    if (total) *total = found;
    return list;
}

EXPORT void ibv_free_device_list(struct ibv_device **list) {
    if (list == shown_list) {
        free(list);
        shown_list = NULL;
        list = real_list;
    }
    REAL(ibv_free_device_list)(list);
}

/* The stand-in sorts first. The others keep their indices, by which librdmacm finds them. */
EXPORT int ibv_get_device_index(struct ibv_device *device) {
    return device == &stand_in ? -1 : REAL(ibv_get_device_index)(device);
}

struct ibv_context *open_listed(struct ibv_device *device) {
    if (device != &stand_in) return REAL(ibv_open_device)(device);
    return opened = REAL(ibv_open_device)(real_list[0]);
}

bool is_unusable(struct ibv_context *context) {
    return context == opened;
}

EXPORT int ibv_close_device(struct ibv_context *context) {
    if (context == opened) opened = NULL;
    return REAL(ibv_close_device)(context);
}
