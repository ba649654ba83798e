/* Sizing the proxy's queues for its number of peers, before anything is allocated. */
#include "runtime/base/resources.h"
#include "runtime/proxy/state.h"

#define MAX_DEPTH 512
#define MIN_DEPTH 4
#define MIN_MESSAGE_WINDOW 4
/* The peers share one window, so many peers need no more work requests in all than a few. */
#define HARDWARE_REQUESTS (1 << 18)
#define SOFTWARE_REQUESTS (1 << 13)
#define DEPTH_FOR_ANY_JOB 32
/* Estimates of what a transport and the kernel keep: for a QP, and for a WQE and its CQE. */
#define QP_BYTES 8192
#define REQUEST_BYTES 128
/* The listener, two epoll sets and the doorbell, and those that init cannot do without. */
#define OTHER_DESCRIPTORS 8

static int receives_per_peer(const struct mori_proxy_config *config, int message_window)
{
	return config->data_qps * mori_proxy_receives(config, message_window, 0) +
	       mori_proxy_receives(config, message_window, config->data_qps);
}

static int refuse(const struct mori_proxy_config *config, int err, const char *why)
{
	char text[256];

	MORI_COPY_TEXT(text, why);
	return mori_log_error(
		err, "rank %d cannot connect to %u peers with %d QPs each: %s%s%s", config->rank,
		mori_rank_set_count(&config->peers), mori_proxy_qps(config), text,
		config->rail_only ? "" : "; MORI_ENABLE_RAIL_ONLY=1 needs fewer peers",
		config->data_qps == 1 ? "" : "; MORI_NUM_QP_PER_PE=1 needs fewer QPs");
}

static int fit_nic(const struct mori_proxy_config *config, int peers,
		   struct mori_proxy_sizes *sizes)
{
	const struct mori_net_device *device = config->device;
	const struct mori_net_limits *limits = &device->limits;
	int qps = peers * mori_proxy_qps(config), window = MORI_PROXY_MESSAGES, receives, depth;
	char why[128];

	if (limits->max_qp && qps > limits->max_qp) {
		snprintf(why, sizeof(why), "%s has at most %d QPs", device->name, limits->max_qp);
		return refuse(config, ENOSPC, why);
	}
	while (window > MIN_MESSAGE_WINDOW &&
	       peers * receives_per_peer(config, window) > limits->max_cqe / 2)
		window /= 2;
	receives = peers * receives_per_peer(config, window);
	if (receives + qps * MIN_DEPTH > limits->max_cqe) {
		snprintf(why, sizeof(why), "they need a CQ of %d entries, and %s allows %d",
			 receives + qps * MIN_DEPTH, device->name, limits->max_cqe);
		return refuse(config, ENOSPC, why);
	}
	depth = MAX((device->software ? SOFTWARE_REQUESTS : HARDWARE_REQUESTS) / qps,
		    DEPTH_FOR_ANY_JOB);
	depth = MIN(MIN(depth, MAX_DEPTH),
		    MIN(limits->max_qp_wr, (limits->max_cqe - receives) / qps));
	*sizes = (struct mori_proxy_sizes){ depth, qps * depth + receives, window };
	return 0;
}

static int fit_memory(const struct mori_proxy_config *config, int peers,
		      const struct mori_proxy_sizes *sizes)
{
	size_t qp_bytes =
		QP_BYTES + sizes->qp_depth * (REQUEST_BYTES + sizeof(struct mori_wr_chain));
	size_t peer_bytes = sizeof(struct mori_proxy_peer) + sizeof(struct mori_message_buffer) +
			    mori_proxy_qps(config) * qp_bytes;
	size_t needed = config->machine_proxies * (sizeof(struct mori_ring) + peers * peer_bytes),
	       available;
	char why[128];

	if (mori_available_memory(&available) || needed <= available)
		return 0;
	snprintf(why, sizeof(why),
		 "this machine's %d proxies need %zu MiB of memory, and %zu MiB are available",
		 config->machine_proxies, needed >> 20, available >> 20);
	return refuse(config, ENOMEM, why);
}

static int fit_descriptors(const struct mori_proxy_config *config, int peers)
{
	int sockets = config->device->rdma ? 0 : peers * mori_proxy_qps(config);
	int err = config->process_proxies ? mori_reserve_descriptors(config->process_proxies *
								     (sockets + OTHER_DESCRIPTORS))
					  : 0;

	return err ? refuse(config, err, mori_last_error()) : 0;
}

int mori_proxy_plan(const struct mori_proxy_config *config, struct mori_proxy_sizes *sizes)
{
	int peers = mori_rank_set_count(&config->peers), err = fit_nic(config, peers, sizes);

	if (!err)
		err = fit_descriptors(config, peers);
	return err ? err : fit_memory(config, peers, sizes);
}
