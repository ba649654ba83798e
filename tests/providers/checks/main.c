#include <poll.h>
#include <sys/mman.h>

#include "checks.h"

#define DEADLINE (20 * SECOND)
#define IPV4_GID (is_vendor("ionic") ? 1 : 3)

struct end a, b;
static struct ibv_device **devices;

bool is_vendor(const char *prefix)
{
	return !strncmp(ibv_get_device_name(devices[0]), prefix, strlen(prefix));
}

bool is_old_bnxt(void)
{
	struct ibv_device_attr attr;

	return is_vendor("bnxt") && !ibv_query_device(a.context, &attr) && attr.max_sge == 6;
}

void make_qp(struct end *end, struct ibv_pd *pd, uint32_t depth)
{
	struct ibv_qp_init_attr attr = { .send_cq = end->cq,
					 .recv_cq = end->cq,
					 .qp_type = IBV_QPT_RC,
					 .cap = { depth, 64, 4, 2, 32 } };

	if (end->qp)
		assert_int_equal(ibv_destroy_qp(end->qp), 0);
	end->qp = ibv_create_qp(pd, &attr);
	assert_non_null(end->qp);
	end->qpn = end->qp->qp_num;
}

void open_end(struct end *end, int nic)
{
	*end = (struct end){
		.attr = { .qp_access_flags = ALL_ACCESS,
			  .port_num = 1,
			  .path_mtu = IBV_MTU_1024,
			  .max_rd_atomic = 4,
			  .max_dest_rd_atomic = 4,
			  .min_rnr_timer = 1,
			  .timeout = 10,
			  .retry_cnt = 2,
			  .rnr_retry = 7,
			  .ah_attr = { .is_global = 1,
				       .port_num = 1,
				       .grh.sgid_index = IPV4_GID } },
	};
	for (struct ibv_device **device = devices; *device; device++)
		if (ibv_get_device_index(*device) == nic)
			end->context = ibv_open_device(*device);
	assert_non_null(end->context);
	assert_non_null(end->pd = ibv_alloc_pd(end->context));
	assert_non_null(end->channel = ibv_create_comp_channel(end->context));
	assert_non_null(end->cq = ibv_create_cq(end->context, 255, NULL, end->channel, 0));
	end->buffer =
		mmap(NULL, BUFFER, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
	assert_non_null(end->mr = ibv_reg_mr(end->pd, end->buffer, BUFFER, ALL_ACCESS));
	end->rkey = end->mr->rkey;
	assert_int_equal(ibv_query_gid(end->context, 1, IPV4_GID, &end->gid), 0);
	make_qp(end, end->pd, 64);
}

/* As at a process's exit: the kernel destroys what is left. */
static void close_end(struct end *end)
{
	if (!end->context)
		return;
	if (end->qp)
		ibv_destroy_qp(end->qp);
	close(end->channel->fd);
	ibv_close_device(end->context);
	munmap(end->buffer, BUFFER);
}

int set_up(void **state)
{
	(void)state;
	open_end(&a, 0);
	open_end(&b, 1);
	for (uint64_t i = 0; i < BUFFER / 8; i++)
		((uint64_t *)a.buffer)[i] = (i + 1) * 0x9e3779b97f4a7c15 | 0x0101010101010101;
	return 0;
}

int tear_down(void **state)
{
	(void)state;
	control("clear");
	control("delay=0");
	control("reorder=0");
	close_end(&a);
	close_end(&b);
	return 0;
}

void start_again(void)
{
	tear_down(NULL);
	set_up(NULL);
}

int move_qp(struct end *end, enum ibv_qp_state state, int mask)
{
	end->attr.qp_state = state;
	return ibv_modify_qp(end->qp, &end->attr, mask);
}

void aim(struct end *end, const struct end *peer)
{
	end->attr.dest_qp_num = peer->qpn;
	end->attr.ah_attr.grh.dgid = peer->gid;
}

void bring_up(struct end *end, const struct end *peer, enum ibv_qp_state state)
{
	static const int masks[] = { 0, INIT_MASK, RTR_MASK, RTS_MASK };

	aim(end, peer);
	for (enum ibv_qp_state next = IBV_QPS_INIT; next <= state; next++)
		assert_int_equal(move_qp(end, next, masks[next]), 0);
}

void connect_ends(void)
{
	bring_up(&a, &b, IBV_QPS_RTS);
	bring_up(&b, &a, IBV_QPS_RTS);
}

enum ibv_qp_state state_of(const struct end *end)
{
	struct ibv_qp_init_attr made;
	struct ibv_qp_attr attr;

	assert_int_equal(ibv_query_qp(end->qp, &attr, IBV_QP_STATE, &made), 0);
	return attr.qp_state;
}

struct work work(enum ibv_wr_opcode opcode, uint64_t offset, uint32_t length)
{
	struct work made = { { .wr_id = offset,
			       .num_sge = length > 0,
			       .opcode = opcode,
			       .send_flags = IBV_SEND_SIGNALED },
			     { (uintptr_t)a.buffer + offset, length, a.mr->lkey } };

	/* Both kinds of request have the address first. */
	made.wr.wr.rdma.remote_addr = (uintptr_t)b.buffer + offset;
	if (opcode == IBV_WR_ATOMIC_FETCH_AND_ADD || opcode == IBV_WR_ATOMIC_CMP_AND_SWP)
		made.wr.wr.atomic.rkey = b.rkey;
	else
		made.wr.wr.rdma.rkey = b.rkey;
	return made;
}

void post(struct work request)
{
	struct ibv_send_wr *bad;

	if (!request.wr.sg_list)
		request.wr.sg_list = &request.sge;
	assert_int_equal(ibv_post_send(a.qp, &request.wr, &bad), 0);
}

void post_receive(uint64_t offset, uint32_t length)
{
	struct ibv_sge sge = { (uintptr_t)b.buffer + offset, length, b.mr->lkey };
	struct ibv_recv_wr wr = { offset, NULL, &sge, length > 0 }, *bad;

	assert_int_equal(ibv_post_recv(b.qp, &wr, &bad), 0);
}

struct ibv_wc next_completion(const struct end *end)
{
	int64_t deadline = now_ns() + DEADLINE;
	struct ibv_wc wc;
	int count;

	while (!(count = ibv_poll_cq(end->cq, 1, &wc)) && now_ns() < deadline)
		usleep(10);
	assert_int_equal(count, 1);
	return wc;
}

void expect_silence(const struct end *end)
{
	struct ibv_wc wc;

	usleep(A_WHILE_US);
	assert_int_equal(ibv_poll_cq(end->cq, 1, &wc), 0);
}

void expect_event(const struct end *end, enum ibv_event_type type)
{
	struct pollfd readable = { end->context->async_fd, POLLIN };
	struct ibv_async_event event;

	assert_int_equal(poll(&readable, 1, DEADLINE / 1000000), 1);
	assert_int_equal(ibv_get_async_event(end->context, &event), 0);
	ibv_ack_async_event(&event);
	assert_int_equal(event.event_type, type);
}

bool is_zero(const uint8_t *bytes, size_t size)
{
	return !bytes[0] && !memcmp(bytes, bytes + 1, size - 1);
}

void control(const char *format, ...)
{
	int fd = connect_to_model(getenv("PROVIDERS_FOLDER"));
	struct call call = { CALL_CONTROL };
	struct reply reply;
	va_list args;

	va_start(args, format);
	vsnprintf(call.data, sizeof(call.data), format, args);
	va_end(args);
	assert_int_equal(call_model(fd, &call, NULL, 0, &reply, NULL), 0);
	close(fd);
}

int main(int argc, char **argv)
{
	int count = 0;

	devices = getenv("PROVIDERS_FOLDER") ? ibv_get_device_list(&count) : NULL;
	if (count < 2) {
		puts("Bail out! This needs two NICs of tests/providers/run");
		return 1;
	}
	if (argc > 1)
		cmocka_set_test_filter(argv[1]);
	setvbuf(stdout, NULL, _IOLBF, 0);
	return run_request_tests() + run_object_tests() + run_fault_tests() + run_net_tests() +
	       (is_vendor("mlx5") ? run_direct_tests() : 0);
}
