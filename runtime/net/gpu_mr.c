#include "runtime/net/gpu_mr.h"

#include <stdlib.h>
#include <sys/resource.h>
#include <unistd.h>

#include "runtime/base/env.h"
#include "runtime/gpu/gpu.h"
#include "runtime/net/dmabuf_probe.h"

#define SMALL_BYTES 4096
#define REASON_SIZE 224

const char *mori_net_gpu_method_name(enum mori_net_gpu_method method)
{
	static const char *const names[] = { "peer memory or dma-buf", "peer memory", "dma-buf",
					     "staging in host memory" };

	return names[method];
}

static enum mori_net_gpu_method other_method(enum mori_net_gpu_method method)
{
	return method == MORI_NET_GPU_DMABUF ? MORI_NET_GPU_PEER_MEMORY : MORI_NET_GPU_DMABUF;
}

/* @why names the call that failed. */
static int attempt(struct mori_net_device *device, struct mori_net_mr_config config,
		   enum mori_net_gpu_method method, struct mori_net_mr **out, char why[REASON_SIZE])
{
	const char *failure = "the NIC refuses", *call = "";
	bool moves = false;
	char scratch[96];
	int err = 0;

	config.dmabuf = config.gpu && method == MORI_NET_GPU_DMABUF;
	if (config.dmabuf) {
		mori_log_expect_failure(true);
		moves = mori_net_dmabuf_moves_memory(device, config.gpu);
		if (!moves)
			err = mori_gpu_dmabuf_export(config.gpu, config.start, config.size,
						     &config.dmabuf_fd, &config.dmabuf_offset);
		mori_log_expect_failure(false);
	}
	if (moves) {
		snprintf(
			why, REASON_SIZE,
			"dma-buf would move it to host memory (this needs amdgpu-dkms or Linux 6.15, and PCIe peer-to-peer between the NIC and the GPU)");
		return -EOPNOTSUPP;
	}
	if (err) {
		failure = "the GPU's driver does not export";
	} else {
		err = mori_net_mr_try(device, &config, out);
		if (device->rdma)
			call = config.dmabuf ? "ibv_reg_dmabuf_mr: " : "ibv_reg_mr: ";
		if (config.dmabuf)
			close(config.dmabuf_fd); /* the MR holds the buffer */
	}
	if (err)
		snprintf(why, REASON_SIZE, "%s %s (%s%s)", failure,
			 config.gpu ? mori_net_gpu_method_name(method) : "it", call,
			 strerror_r(-err, scratch, sizeof(scratch)));
	return err;
}

static int choose(struct mori_net_device *device, const struct mori_net_mr_config *config,
		  enum mori_net_gpu_method *method, struct mori_net_mr **out,
		  char why[2 * REASON_SIZE + 8])
{
	bool either = *method == MORI_NET_GPU_ANY && config->gpu && device->rdma;
	enum mori_net_gpu_method tried = device->rdma ? *method : MORI_NET_GPU_STAGED;
	bool dmabuf_first = false;
	char second[REASON_SIZE];
	int err;

	/* dma-buf is not the default, since some amdgpu versions count such memory twice. */
	if (either) {
		err = mori_env_bool("MORI_ENABLE_DMABUF_REG", &dmabuf_first);
		if (err) {
			snprintf(why, REASON_SIZE, "%s", mori_last_error());
			return err;
		}
		tried = dmabuf_first ? MORI_NET_GPU_DMABUF : MORI_NET_GPU_PEER_MEMORY;
	}
	err = attempt(device, *config, tried, out, why);
	if (err && either) {
		tried = other_method(tried);
		if (attempt(device, *config, tried, out, second))
			snprintf(why + strlen(why), REASON_SIZE + 8, " and %s", second);
		else
			err = 0;
	}
	if (!err)
		*method = tried;
	return err;
}

int mori_net_gpu_mr_try(struct mori_net_device *device, const struct mori_net_mr_config *config,
			enum mori_net_gpu_method *method, struct mori_net_mr **out)
{
	char why[2 * REASON_SIZE + 8];

	return choose(device, config, method, out, why);
}

static bool registers(struct mori_net_device *device, struct mori_net_mr_config config,
		      enum mori_net_gpu_method method)
{
	struct mori_net_mr *mr;

	if (mori_net_gpu_mr_try(device, &config, &method, &mr))
		return false;
	mori_net_mr_deregister(mr);
	return true;
}

/* Returns the flag without which it registers, or NULL. */
static const char *refused_access(struct mori_net_device *device,
				  const struct mori_net_mr_config *config,
				  enum mori_net_gpu_method method)
{
	struct mori_net_mr_config strict = *config, write_only = *config;

	strict.strict_order = true;
	write_only.readable = false;
	if (!config->strict_order && registers(device, strict, method))
		return "relaxed ordering";
	if (config->readable && registers(device, write_only, method))
		return "remote read";
	return NULL;
}

/* Returns the largest power of two below the size that registers, or 0. */
static size_t largest_size(struct mori_net_device *device, struct mori_net_mr_config config,
			   enum mori_net_gpu_method method)
{
	size_t refused = config.size, largest = 0;

	for (config.size = SMALL_BYTES; config.size < refused && registers(device, config, method);
	     config.size *= 2)
		largest = config.size;
	return largest;
}

static bool host_page_registers(struct mori_net_device *device)
{
	void *page = aligned_alloc(SMALL_BYTES, SMALL_BYTES);
	struct mori_net_mr_config config = { page, SMALL_BYTES, .strict_order = true };
	bool works = page && registers(device, config, MORI_NET_GPU_ANY);

	free(page);
	return works;
}

/* The limits on the total of all MRs. */
static const char *limits_text(const struct mori_net_device *device, char text[REASON_SIZE])
{
	uint64_t table_bytes = (uint64_t)device->limits.page_table_entries * MORI_NET_PAGE;
	struct rlimit limit;
	int length = 0;

	text[0] = '\0';
	if (!getrlimit(RLIMIT_MEMLOCK, &limit) && limit.rlim_cur != RLIM_INFINITY)
		length = snprintf(text, REASON_SIZE, "; ulimit -l allows %llu bytes",
				  (unsigned long long)limit.rlim_cur);
	if (table_bytes)
		snprintf(
			text + length, REASON_SIZE - length,
			"; all processes share the NIC's page table, which holds about %llu GiB of small pages, so use huge pages for host memory",
			(unsigned long long)(table_bytes >> 30));
	return text;
}

void mori_net_mr_diagnose_total(const struct mori_net_device *device, uint64_t bytes,
				char diagnosis[MORI_NET_DIAGNOSIS_SIZE])
{
	char limits[REASON_SIZE];

	snprintf(diagnosis, MORI_NET_DIAGNOSIS_SIZE,
		 "the total matters: about %llu bytes of it register, in MRs of any size%s",
		 (unsigned long long)bytes, limits_text(device, limits));
}

#define CONCLUDE(cause, ...) (snprintf(diagnosis, MORI_NET_DIAGNOSIS_SIZE, __VA_ARGS__), cause)

enum mori_net_cause mori_net_mr_diagnose(struct mori_net_device *device,
					 const struct mori_net_mr_config *config,
					 enum mori_net_gpu_method method,
					 char diagnosis[MORI_NET_DIAGNOSIS_SIZE])
{
	char why[2 * REASON_SIZE + 8], limit[REASON_SIZE];
	struct mori_net_mr *mr;
	const char *flag;
	size_t size;

	if (!choose(device, config, &method, &mr, why)) {
		mori_net_mr_deregister(mr);
		return CONCLUDE(MORI_NET_CAUSE_NONE, "it registers when tried again");
	}
	if (config->gpu && method != MORI_NET_GPU_ANY &&
	    registers(device, *config, other_method(method)))
		return CONCLUDE(MORI_NET_CAUSE_METHOD, "the method matters: %s, but %s works", why,
				mori_net_gpu_method_name(other_method(method)));
	flag = refused_access(device, config, method);
	if (flag)
		return CONCLUDE(MORI_NET_CAUSE_ACCESS,
				"the access flags matter: it registers without %s", flag);
	size = largest_size(device, *config, method);
	if (size)
		return CONCLUDE(MORI_NET_CAUSE_SIZE,
				"the size matters: %zu bytes register and %zu do not; "
				"the NIC advertises %llu%s",
				size, MIN(2 * size, config->size),
				(unsigned long long)device->limits.max_mr_size,
				limits_text(device, limit));
	if (host_page_registers(device))
		return CONCLUDE(MORI_NET_CAUSE_MEMORY, "%s: %s",
				config->gpu ? "the kind of memory matters: host memory registers, "
					      "and GPU memory of any size does not"
					    : "the memory matters: another page registers, so this "
					      "may be unmapped, read-only or a GPU's",
				why);
	return CONCLUDE(MORI_NET_CAUSE_DEVICE,
			"not even a page of host memory registers, so the memory is not the cause: "
			"%s%s",
			why, limits_text(device, limit));
}
