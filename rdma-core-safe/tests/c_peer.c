/* An independent peer. Usage: peer DEVICE GID_INDEX QPN QKEY
 * Sends a datagram with the immediate 0x01020304 to a local queue pair, and prints the answer's. */
#include <arpa/inet.h>
#include <infiniband/verbs.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define MUST(condition) do { if (!(condition)) { perror(#condition); exit(1); } } while (0)

int main(int argc, char **argv)
{
    static char header[40];
    alarm(60);
    struct ibv_device **device = ibv_get_device_list(NULL);
    MUST(argc == 5 && device);
    while (*device && strcmp(ibv_get_device_name(*device), argv[1]))
        device++;
    struct ibv_context *context;
    struct ibv_pd *pd;
    struct ibv_cq *cq;
    struct ibv_mr *mr;
    struct ibv_qp *qp;
    MUST(*device && (context = ibv_open_device(*device)) && (pd = ibv_alloc_pd(context)));
    MUST(cq = ibv_create_cq(context, 4, NULL, NULL, 0));
    MUST(mr = ibv_reg_mr(pd, header, sizeof header, IBV_ACCESS_LOCAL_WRITE));
    struct ibv_qp_init_attr init = {.send_cq = cq, .recv_cq = cq, .cap = {1, 1, 1, 1}, .qp_type = IBV_QPT_UD};
    MUST(qp = ibv_create_qp(pd, &init));

    struct ibv_qp_attr attr = {.qp_state = IBV_QPS_INIT, .port_num = 1, .qkey = atoi(argv[4])};
    MUST(!ibv_modify_qp(qp, &attr, IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_QKEY));
    attr.qp_state = IBV_QPS_RTR;
    MUST(!ibv_modify_qp(qp, &attr, IBV_QP_STATE));
    attr.qp_state = IBV_QPS_RTS;
    MUST(!ibv_modify_qp(qp, &attr, IBV_QP_STATE | IBV_QP_SQ_PSN));

    struct ibv_sge segment = {(uintptr_t)header, sizeof header, mr->lkey};
    struct ibv_recv_wr receive = {.sg_list = &segment, .num_sge = 1}, *bad_receive;
    MUST(!ibv_post_recv(qp, &receive, &bad_receive));

    struct ibv_ah_attr path = {.is_global = 1, .port_num = 1, .grh = {.sgid_index = atoi(argv[2]), .hop_limit = 1}};
    MUST(!ibv_query_gid(context, 1, path.grh.sgid_index, &path.grh.dgid));
    struct ibv_send_wr send = {
        .opcode = IBV_WR_SEND_WITH_IMM,
        .imm_data = htonl(0x01020304),
        .wr.ud = {ibv_create_ah(pd, &path), atoi(argv[3]), attr.qkey},
    }, *bad_send;
    MUST(send.wr.ud.ah && !ibv_post_send(qp, &send, &bad_send));

    struct ibv_wc done;
    while (!ibv_poll_cq(cq, 1, &done))
        usleep(1000);
    MUST(done.status == IBV_WC_SUCCESS && done.wc_flags & IBV_WC_WITH_IMM);
    printf("%08x", ntohl(done.imm_data));
    return 0;
}
