/* A stand-in InfiniBand adapter: just enough of libibverbs and librdmacm for libfabric's verbs
 * provider to open a domain and register memory. It moves no data.
 *
 * A registration's key is the number that its buffer started with at that moment. A test writes a
 * new number into each new page, so an old key shows a registration of pages that are gone. */
#include <errno.h>
#include <infiniband/verbs.h>
#include <rdma/rdma_cma.h>
#include <stdatomic.h>
#include <stdlib.h>

#undef ibv_query_port
#undef ibv_reg_mr

atomic_long registrations_made, registrations_live;

static struct ibv_device device = {.node_type = IBV_NODE_CA, .transport_type = IBV_TRANSPORT_IB, .name = "standin0"};
static struct ibv_context context = {.device = &device};
static struct ibv_pd domain = {.context = &context};
static struct ibv_cq completions = {.context = &context};
static struct ibv_qp pair = {.context = &context};
static struct ibv_device *devices[] = {&device, NULL};
static struct ibv_context *contexts[] = {&context, NULL};

struct ibv_device **ibv_get_device_list(int *count) {
    if (count) *count = 1;
    return devices;
}

struct ibv_context **rdma_get_devices(int *count) {
    if (count) *count = 1;
    return contexts;
}

int ibv_query_device(struct ibv_context *, struct ibv_device_attr *about) {
    *about = (struct ibv_device_attr){
        .max_mr_size = -1, .max_qp = 64, .max_qp_wr = 1024, .max_sge = 8, .max_cq = 64, .max_mr = 1 << 20, .phys_port_cnt = 1};
    return 0;
}

/* The caller has zeroed it, and it starts as the public struct does. */
int ibv_query_port(struct ibv_context *, uint8_t, struct _compat_ibv_port_attr *old) {
    struct ibv_port_attr *port = (struct ibv_port_attr *)old;
    port->state = IBV_PORT_ACTIVE;
    port->max_mtu = port->active_mtu = IBV_MTU_4096;
    port->max_msg_sz = 1 << 30;
    port->link_layer = IBV_LINK_LAYER_INFINIBAND;
    return 0;
}

int ibv_query_gid(struct ibv_context *, uint8_t, int, union ibv_gid *gid) {
    *gid = (union ibv_gid){.raw = {0xfe, 0x80, [15] = 1}};
    return 0;
}

struct ibv_mr *ibv_reg_mr(struct ibv_pd *, void *address, size_t length, int) {
    struct ibv_mr *region = malloc(sizeof *region);
    *region = (struct ibv_mr){&context, &domain, address, length, .rkey = *(uint32_t *)address};
    registrations_made++;
    registrations_live++;
    return region;
}

struct ibv_mr *ibv_reg_mr_iova2(struct ibv_pd *, void *address, size_t length, uint64_t, unsigned) {
    return ibv_reg_mr(&domain, address, length, 0);
}

int ibv_dereg_mr(struct ibv_mr *region) {
    registrations_live--;
    free(region);
    return 0;
}

int ibv_fork_init(void) { return 0; }
void ibv_free_device_list(struct ibv_device **) {}
void rdma_free_devices(struct ibv_context **) {}
const char *ibv_get_device_name(struct ibv_device *) { return device.name; }
struct ibv_context *ibv_open_device(struct ibv_device *) { return &context; }
int ibv_close_device(struct ibv_context *) { return 0; }
int ibv_query_pkey(struct ibv_context *, uint8_t, int, __be16 *key) { return *key = 0xffff, 0; }
struct ibv_pd *ibv_alloc_pd(struct ibv_context *) { return &domain; }
int ibv_dealloc_pd(struct ibv_pd *) { return 0; }
struct ibv_cq *ibv_create_cq(struct ibv_context *, int, void *, struct ibv_comp_channel *, int) { return &completions; }
int ibv_destroy_cq(struct ibv_cq *) { return 0; }
struct ibv_qp *ibv_create_qp(struct ibv_pd *, struct ibv_qp_init_attr *) { return &pair; }
int ibv_destroy_qp(struct ibv_qp *) { return 0; }

/* It has no IP address, and is not Amazon's adapter. */
int rdma_create_id(struct rdma_event_channel *, struct rdma_cm_id **, void *, enum rdma_port_space) { return errno = ENODEV, -1; }
int rdma_getaddrinfo(const char *, const char *, const struct rdma_addrinfo *, struct rdma_addrinfo **) { return errno = ENODEV, -1; }
int efadv_query_device(struct ibv_context *, void *, uint32_t) { return EOPNOTSUPP; }
