/* Counting the calls that tests ask about. The layer's own calls to Soft-RoCE are not counted. */
#include "imitation.h"

static const char *const names[VERBS] = {
    [QUERY_QP] = "query_qp",   [MODIFY_QP] = "modify_qp", [REG_MR] = "reg_mr",
    [DEREG_MR] = "dereg_mr",   [RESIZE_CQ] = "resize_cq", [CREATE_AH] = "create_ah",
    [CREATE_CQ] = "create_cq", [CREATE_QP] = "create_qp", [QUERY_PORT] = "query_port",
    [LISTEN] = "listen",       [DEALLOC_TD] = "dealloc_td", [UNLOCKED_QUEUE] = "unlocked_queue",
    [REG_RELAXED] = "reg_relaxed", [RESOLVE_ROUTE] = "resolve_route", [CONNECT] = "connect",
    [LISTEN_IN_CLASS] = "listen_in_class",
};
static _Atomic uint64_t by_process[VERBS];
static _Thread_local uint64_t by_thread[VERBS];

void count(enum verb verb) {
    by_process[verb]++;
    by_thread[verb]++;
}

static enum verb verb_named(const char *name) {
    for (enum verb verb = 0; verb < VERBS; verb++)
        if (!strcmp(name, names[verb])) return verb;
    /* An answer of zero would let a misspelt test pass. */
    give_up("that verb is not counted");
}

EXPORT uint64_t imitation_count(const char *verb) {
    return by_process[verb_named(verb)];
}

EXPORT uint64_t imitation_thread_count(const char *verb) {
    return by_thread[verb_named(verb)];
}
