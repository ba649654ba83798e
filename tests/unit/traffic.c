/* Streaming from several hardware NICs at once, which no software device's path shows. */
#include <pthread.h>

#include "cli/probe/prober.h"
#include "tests/unit/unit.h"

#define NICS 8
#define BROKEN 5

/* Its writes arrive at once. */
struct nic {
	struct mori_net_cq cq; /* first, so that a CQ leads to its NIC */
	struct mori_net_device device;
	struct mori_net_qp qps[MORI_PROBE_QPS];
	struct mori_net_completion done[MORI_PROBE_QPS * MORI_PROBE_DEPTH];
	size_t count;
	long bytes;
	pthread_t thread;
	bool shared; /* more than one thread has posted to it */
};

static struct nic nics[NICS];

static int post_send(struct mori_net_qp *qp, const struct mori_net_wr *write, int count MORI_UNUSED)
{
	struct nic *nic = (struct nic *)qp->cq;

	if (nic->count == ARRAY_SIZE(nic->done))
		return -ENOMEM;
	nic->shared |= nic->bytes && !pthread_equal(nic->thread, pthread_self());
	nic->thread = pthread_self();
	nic->bytes += write->size;
	nic->done[nic->count++] =
		(struct mori_net_completion){ write->id, nic == nics + BROKEN ? -EIO : 0,
					      "retries exceeded" };
	return 0;
}

static int poll_cq(struct mori_net_cq *cq, struct mori_net_completion *out, int max)
{
	struct nic *nic = (struct nic *)cq;
	int count = 0;

	while (nic->count && count < max)
		out[count++] = nic->done[--nic->count];
	return count;
}

/* Returns how many threads posted. */
static int stream_with(int cpus)
{
	static const struct mori_net_ops ops = { .post_send = post_send, .poll = poll_cq };
	static uint8_t bytes[MORI_PORT_BYTES];
	struct mori_probe_endpoint endpoints[NICS];
	struct mori_prober prober = { .endpoints = endpoints, .endpoint_count = NICS };
	MORI_AUTO_JSON json_t *request = json_pack("{s[]sf}", "endpoints", "seconds", 0.03),
			      *reply = json_object();
	int threads = 0;

	for (int i = 0; i < cpus; i++)
		CPU_SET(i, &prober.cpus);
	for (int i = 0; i < NICS; i++) {
		nics[i] = (struct nic){ { &nics[i].device },
					{ &ops, .numa = -1, .rdma = true,
					  .limits.window_bytes = 4 << 20 } };
		prober.ports[i] =
			(struct mori_prober_port){ .device = &nics[i].device, .host.bytes = bytes };
		endpoints[i] =
			(struct mori_probe_endpoint){ &prober.ports[i], &prober.ports[i].host,
						      &nics[i].cq, .qp_count = MORI_PROBE_QPS,
						      .connected = true };
		for (int qp = 0; qp < MORI_PROBE_QPS; qp++) {
			nics[i].qps[qp].cq = &nics[i].cq;
			endpoints[i].qps[qp] = &nics[i].qps[qp];
		}
		json_array_append_new(mori_json(request, "endpoints"),
				      json_pack("{si}", "endpoint", i));
	}
	assert_null(mori_prober_stream(&prober, request, reply));
	for (int i = 0; i < NICS; i++) {
		json_t *result = json_array_get(mori_json(reply, "endpoints"), i);

		assert_true(nics[i].bytes && !nics[i].shared);
		assert_int_equal(mori_json_int(result, "bytes", -1),
				 i == BROKEN ? 0 : nics[i].bytes);
		assert_string_equal(mori_json_text(result, "error", ""),
				    i == BROKEN ? "retries exceeded" : "");
		threads += !i || !pthread_equal(nics[i].thread, nics[i - 1].thread);
		free(endpoints[i].error);
	}
	return threads;
}

static void each_nic_is_served_by_one_thread_and_no_thread_waits_for_a_cpu(void **state MORI_UNUSED)
{
	assert_int_equal(stream_with(1), 1);
	assert_in_range(stream_with(3), 1, 3);
	stream_with(2 * NICS);
}

int main(void)
{
	const struct CMUnitTest tests[] = {
		cmocka_unit_test(each_nic_is_served_by_one_thread_and_no_thread_waits_for_a_cpu),
	};

	return cmocka_run_group_tests(tests, NULL, NULL);
}
