//! The constants that only a device needs.

super::declare::constants! {
    const IBV_PORT_DOWN = 1;
    const IBV_PORT_ACTIVE = 4;
    const IBV_MTU_256 = 1;
    const IBV_MTU_4096 = 5;
    const IBV_GID_TYPE_ROCE_V2 = 2;
    const IBV_NODE_CA = 1;
    const IBV_ATOMIC_HCA = 1;

    const IBV_ACCESS_LOCAL_WRITE = 1 << 0;
    const IBV_ACCESS_REMOTE_WRITE = 1 << 1;
    const IBV_ACCESS_REMOTE_READ = 1 << 2;
    const IBV_ACCESS_REMOTE_ATOMIC = 1 << 3;
    const IBV_ACCESS_MW_BIND = 1 << 4;
    const IBV_ACCESS_ZERO_BASED = 1 << 5;
    const IBV_ACCESS_ON_DEMAND = 1 << 6;

    const IBV_QPS_RESET = 0;
    const IBV_QPS_INIT = 1;
    const IBV_QPS_RTR = 2;
    const IBV_QPS_RTS = 3;
    const IBV_QPS_SQD = 4;
    const IBV_QPS_SQE = 5;
    const IBV_QPS_ERR = 6;

    const IBV_WC_LOC_LEN_ERR = 1;
    const IBV_WC_LOC_QP_OP_ERR = 2;
    const IBV_WC_LOC_PROT_ERR = 4;
    const IBV_WC_MW_BIND_ERR = 6;
    const IBV_WC_REM_INV_REQ_ERR = 9;
    const IBV_WC_REM_ACCESS_ERR = 10;
    const IBV_WC_REM_OP_ERR = 11;
    const IBV_WC_RETRY_EXC_ERR = 12;
    const IBV_WC_RNR_RETRY_EXC_ERR = 13;

    const IBV_EVENT_CQ_ERR = 0;
    const IBV_EVENT_QP_REQ_ERR = 2;
    const IBV_EVENT_QP_ACCESS_ERR = 3;
    const IBV_EVENT_COMM_EST = 4;
    const IBV_EVENT_SQ_DRAINED = 5;
    const IBV_EVENT_DEVICE_FATAL = 8;
    const IBV_EVENT_PORT_ACTIVE = 9;
    const IBV_EVENT_PORT_ERR = 10;
    const IBV_EVENT_SRQ_LIMIT_REACHED = 15;
    const IBV_EVENT_QP_LAST_WQE_REACHED = 16;
}
