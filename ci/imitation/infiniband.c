/* An InfiniBand link layer. A port's LID and its one GID are made from its interface's first IPv4
 * address, over which all of its traffic really goes. The interface stands for the IPoIB one. */
#include "imitation.h"

#include <arpa/inet.h>
#include <ifaddrs.h>

static const uint16_t partitions[] = {0xffff, 0x8001, [CM_PARTITION_INDEX] = CM_PARTITION};
enum { PARTITIONS = sizeof partitions / sizeof *partitions, GIDS = 8, FIRST_GROUP_LID = 0xc000 };

/* Each kind of GID is one of these prefixes and an IPv4 address. The last is IPoIB's for groups. */
enum { PREFIX = 12 };
static const uint8_t mapped_prefix[PREFIX] = {[10] = 0xff, 0xff};
static const uint8_t port_prefix[PREFIX] = {0xfe, 0x80, [8] = 0x00, 0x02, 0xc9, 0x03};
static const uint8_t group_prefix[PREFIX] = {0xff, 0x12, 0x40, 0x1b, CM_PARTITION >> 8, CM_PARTITION & 0xff};

/* An address that nobody has on the guest's dummy link, which discards what is sent to it. */
#define NOWHERE htonl(0xc00002fe)

/* Soft-RoCE's provider reads the GID table itself when it makes an address handle. */
static _Thread_local bool in_provider;

static union ibv_gid make_gid(const uint8_t *prefix, in_addr_t address) {
    union ibv_gid gid;
    memcpy(gid.raw, prefix, PREFIX);
    memcpy(gid.raw + PREFIX, &address, sizeof address);
    return gid;
}

static bool has_prefix(const union ibv_gid *gid, const uint8_t *prefix) {
    return !memcmp(gid->raw, prefix, PREFIX);
}

static in_addr_t address_in(const union ibv_gid *gid) {
    in_addr_t address;
    memcpy(&address, gid->raw + PREFIX, sizeof address);
    return address;
}

static uint16_t lid_of(in_addr_t address) {
    return ntohl(address) & 0x7fff;
}

static in_addr_t ipv4_of(const struct ifaddrs *entry) {
    bool ipv4 = entry->ifa_addr && entry->ifa_addr->sa_family == AF_INET;
    return ipv4 ? ((struct sockaddr_in *)entry->ifa_addr)->sin_addr.s_addr : 0;
}

static bool has_gid(const struct ifaddrs *entry, const union ibv_gid *gid) {
    if (has_prefix(gid, mapped_prefix)) return ipv4_of(entry) == address_in(gid);
    return entry->ifa_addr && entry->ifa_addr->sa_family == AF_INET6 &&
           !memcmp(&((struct sockaddr_in6 *)entry->ifa_addr)->sin6_addr, gid, sizeof *gid);
}

static struct ifaddrs *interfaces(void) {
    struct ifaddrs *list;
    if (getifaddrs(&list)) give_up("cannot list the interfaces' addresses");
    return list;
}

/* The first IPv4 address of the interface that has this GID of Soft-RoCE's. */
static in_addr_t address_of_gid(const union ibv_gid *gid) {
    struct ifaddrs *list = interfaces(), *owner = list, *first = list;
    while (owner && !has_gid(owner, gid)) owner = owner->ifa_next;
    while (owner && first && !(ipv4_of(first) && !strcmp(first->ifa_name, owner->ifa_name))) first = first->ifa_next;
    in_addr_t address = owner && first ? ipv4_of(first) : NOWHERE;
    freeifaddrs(list);
    return address;
}

static in_addr_t address_of_lid(uint16_t lid) {
    struct ifaddrs *list = interfaces(), *entry = list;
    while (entry && !(ipv4_of(entry) && lid_of(ipv4_of(entry)) == lid)) entry = entry->ifa_next;
    in_addr_t address = entry ? ipv4_of(entry) : NOWHERE;
    freeifaddrs(list);
    return address;
}

/* The first IPv4 entry of Soft-RoCE's table, or zeros if it has none. */
static struct ibv_gid_entry real_source(struct ibv_context *context) {
    struct ibv_gid_entry table[64];
    ssize_t filled = REAL(_ibv_query_gid_table)(context, table, 64, 0, sizeof *table);
    for (ssize_t index = 0; index < filled; index++)
        if (has_prefix(&table[index].gid, mapped_prefix)) return table[index];
    return (struct ibv_gid_entry){0};
}

static struct ibv_gid_entry shown_source(struct ibv_context *context) {
    struct ibv_gid_entry real = real_source(context);
    return (struct ibv_gid_entry){
        .gid = make_gid(port_prefix, address_in(&real.gid)), .port_num = 1, .gid_type = IBV_GID_TYPE_IB};
}

uint16_t port_lid(struct ibv_context *context) {
    struct ibv_gid_entry real = real_source(context);
    return lid_of(address_in(&real.gid));
}

void show_port(struct ibv_context *context, struct ibv_port_attr *attr) {
    attr->link_layer = IBV_LINK_LAYER_INFINIBAND;
    attr->flags &= ~IBV_QPF_GRH_REQUIRED;
    attr->port_cap_flags &= ~IBV_PORT_IP_BASED_GIDS;
    attr->lid = port_lid(context);
    attr->sm_lid = 1;
    attr->gid_tbl_len = GIDS;
    attr->pkey_tbl_len = PARTITIONS;
}

uint16_t show_gid(union ibv_gid *gid) {
    if (has_prefix(gid, mapped_prefix) && IN_MULTICAST(ntohl(address_in(gid))))
        *gid = make_gid(group_prefix, address_in(gid));
    if (gid->raw[0] == 0xff) return CM_GROUP_LID;
    if (!gid->global.subnet_prefix && !gid->global.interface_id) return 0;
    if (!has_prefix(gid, port_prefix)) *gid = make_gid(port_prefix, address_of_gid(gid));
    return lid_of(address_in(gid));
}

/* Within a subnet, the connection manager gives a global header only to a multicast path. */
void show_path(struct ibv_ah_attr *path) {
    path->dlid = show_gid(&path->grh.dgid);
    path->is_global = path->dlid >= FIRST_GROUP_LID;
    path->grh.sgid_index = 0;
    if (!path->is_global) path->grh = (struct ibv_global_route){0};
}

static union ibv_gid real_group(const union ibv_gid *group) {
    return has_prefix(group, group_prefix) ? make_gid(mapped_prefix, address_in(group)) : *group;
}

/* Switches forward by LID, so a path with a wrong one is accepted and leads nowhere. */
static int hide_path(struct ibv_context *context, struct ibv_ah_attr *path) {
    if (path->is_global && path->grh.sgid_index != 0) return EINVAL;
    if (!path->is_global) path->grh = (struct ibv_global_route){0};
    if (path->is_global && path->dlid >= FIRST_GROUP_LID)
        path->grh.dgid = real_group(&path->grh.dgid);
    else
        path->grh.dgid = make_gid(mapped_prefix, address_of_lid(path->dlid));
    path->grh.sgid_index = real_source(context).gid_index;
    path->grh.hop_limit = 64;
    path->is_global = 1;
    path->dlid = 0;
    return 0;
}

/* Soft-RoCE has one partition. Giving each of ours its own Q_Keys keeps their datagrams apart. */
uint32_t real_queue_key(uint32_t key, uint16_t partition_index) {
    return key ^ (uint32_t)(partition_index & 3) << 28;
}

void copy_shown(struct ibv_qp_attr *to, const struct ibv_qp_attr *from, int mask) {
    if (mask & IBV_QP_PKEY_INDEX) to->pkey_index = from->pkey_index;
    if (mask & IBV_QP_QKEY) to->qkey = from->qkey;
    if (mask & IBV_QP_TIMEOUT) to->timeout = from->timeout;
    if (mask & IBV_QP_AV) to->ah_attr = from->ah_attr;
    if (mask & IBV_QP_ALT_PATH) to->alt_ah_attr = from->alt_ah_attr;
}

int to_soft_roce(struct ibv_qp *qp, const struct ibv_qp_attr *shown, struct ibv_qp_attr *attr, int *mask) {
    struct ibv_qp_attr next = *shown;
    copy_shown(&next, attr, *mask);
    if (next.pkey_index >= PARTITIONS) return EINVAL;
    attr->pkey_index = 0;
    /* Every edge on which UD takes a P_Key takes a Q_Key too. */
    if (qp->qp_type == IBV_QPT_UD && (*mask & IBV_QP_PKEY_INDEX)) *mask |= IBV_QP_QKEY;
    attr->qkey = real_queue_key(next.qkey, next.pkey_index);
    /* An alternate path is remembered and never taken. */
    *mask &= ~IBV_QP_ALT_PATH;
    if (!(*mask & IBV_QP_AV)) return 0;

    /* A peer in another partition is out of reach. Only one of this process and port can be seen. */
    bool local = (*mask & IBV_QP_DEST_QPN) && attr->ah_attr.dlid == port_lid(qp->context);
    int peers = local ? partition_of(qp->context->device, attr->dest_qp_num) : -1;
    if (peers >= 0 && peers != next.pkey_index) attr->ah_attr.dlid = lid_of(NOWHERE);
    return hide_path(qp->context, &attr->ah_attr);
}

static _Thread_local uint8_t last_path_bits;

EXPORT uint8_t imitation_path_bits(void) {
    return last_path_bits;
}

EXPORT struct ibv_ah *ibv_create_ah(struct ibv_pd *pd, struct ibv_ah_attr *asked) {
    count(CREATE_AH);
    struct ibv_ah_attr path = *asked;
    last_path_bits = path.src_path_bits;
    int error = profile->infiniband ? hide_path(pd->context, &path) : 0;
    if (error) return null_with(error);
    in_provider = true;
    struct ibv_ah *ah = REAL(ibv_create_ah)(host_domain(pd), &path);
    in_provider = false;
    return ah;
}

EXPORT int ibv_attach_mcast(struct ibv_qp *qp, const union ibv_gid *gid, uint16_t lid) {
    if (!profile->infiniband) return REAL(ibv_attach_mcast)(qp, gid, lid);
    /* A real port would attach it and deliver nothing. A refusal tells a test sooner. */
    if (lid == CM_GROUP_LID && queue_pair_of(qp)->partition_index != CM_PARTITION_INDEX) return EINVAL;
    union ibv_gid group = real_group(gid);
    return REAL(ibv_attach_mcast)(qp, &group, 0);
}

EXPORT int ibv_detach_mcast(struct ibv_qp *qp, const union ibv_gid *gid, uint16_t lid) {
    if (!profile->infiniband) return REAL(ibv_detach_mcast)(qp, gid, lid);
    union ibv_gid group = real_group(gid);
    return REAL(ibv_detach_mcast)(qp, &group, 0);
}

EXPORT ssize_t _ibv_query_gid_table(struct ibv_context *context, struct ibv_gid_entry *table, size_t room,
                                    uint32_t flags, size_t size) {
    /* A port on InfiniBand has its GID even with no IP address. */
    if (is_unusable(context) && !profile->infiniband) return 0;
    if (!profile->infiniband) return REAL(_ibv_query_gid_table)(context, table, room, flags, size);
    if (room < 1) return -EINVAL;
    table[0] = shown_source(context);
    return 1;
}

EXPORT int _ibv_query_gid_ex(struct ibv_context *context, uint32_t port, uint32_t index,
                             struct ibv_gid_entry *entry, uint32_t flags, size_t size) {
    if (!profile->infiniband || in_provider) return REAL(_ibv_query_gid_ex)(context, port, index, entry, flags, size);
    if (port != 1 || index >= GIDS) return EINVAL;
    if (index) return ENODATA;
    *entry = shown_source(context);
    return 0;
}

EXPORT int ibv_query_gid(struct ibv_context *context, uint8_t port, int index, union ibv_gid *gid) {
    if (!profile->infiniband || in_provider) return REAL(ibv_query_gid)(context, port, index, gid);
    if (port != 1 || index < 0 || index >= GIDS) return minus_one_with(EINVAL);
    *gid = index ? (union ibv_gid){0} : shown_source(context).gid;
    return 0;
}

EXPORT int ibv_query_pkey(struct ibv_context *context, uint8_t port, int index, __be16 *key) {
    if (!profile->infiniband) return REAL(ibv_query_pkey)(context, port, index, key);
    if (port != 1 || index < 0 || index >= PARTITIONS) return minus_one_with(EINVAL);
    *key = htons(partitions[index]);
    return 0;
}

EXPORT int ibv_get_pkey_index(struct ibv_context *context, uint8_t port, __be16 key) {
    __be16 entry;
    for (int index = 0; !ibv_query_pkey(context, port, index, &entry); index++)
        if (entry == key) return index;
    return -1;
}
