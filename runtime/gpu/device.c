/* Choosing, counting and opening devices. */
#include <stdarg.h>
#include <stdlib.h>

#include "runtime/base/root.h"
#include "runtime/gpu/driver.h"

#define WHY_SIZE 256

_Thread_local const char *mori_gpu_failed_function;

static const struct {
	const char *name;
	const struct mori_gpu_backend *backend;
} kinds[] = {
	[MORI_DEVICE_AUTO] = { "auto", NULL },
	[MORI_DEVICE_CPU] = { "cpu", &mori_cpu_backend },
	[MORI_DEVICE_HIP] = { "hip", &mori_hip_backend },
	[MORI_DEVICE_CUDA] = { "cuda", &mori_cuda_backend },
};

/* PCI device ids of the GPUs that the kernels are written for. */
static const struct {
	long vendor, first, last;
} known_gpus[] = {
	{ 0x1002, 0x7408, 0x7410 }, /* gfx90a */
	{ 0x1002, 0x74a0, 0x74bf }, /* gfx942 */
	{ 0x1002, 0x75a0, 0x75bf }, /* gfx950 */
	{ 0x10de, 0x2080, 0x20ff }, /* GA100 */
	{ 0x10de, 0x2200, 0xffff }, /* the rest of Ampere, and later */
};

const char *mori_gpu_kind_name(enum mori_device_kind kind)
{
	return (size_t)kind < ARRAY_SIZE(kinds) ? kinds[kind].name : "unknown";
}

int mori_gpu_check(struct mori_gpu *gpu, gpu_result result, const char *format, ...)
{
	const char *function;
	char what[512];
	va_list args;

	if (!result)
		return 0;
	function = gpu->backend->symbols ? mori_gpu_failed_function : NULL;
	va_start(args, format);
	vsnprintf(what, sizeof(what), format, args);
	va_end(args);
	return mori_log_error(result == GPU_OUT_OF_MEMORY   ? ENOMEM
			      : result == GPU_INVALID_VALUE ? EINVAL
							    : EIO,
			      "%s device %d: cannot %s: %s%s%s", mori_gpu_kind_name(gpu->info.kind),
			      gpu->info.index, what, function ? function : "", function ? ": " : "",
			      gpu->backend->explain(gpu, result));
}

static int load(struct mori_gpu *gpu, enum mori_device_kind kind, char why[WHY_SIZE])
{
	if ((size_t)kind >= ARRAY_SIZE(kinds) || !kinds[kind].backend) {
		snprintf(why, WHY_SIZE, "%d is not a kind of device", kind);
		return 0;
	}
	gpu->backend = kinds[kind].backend;
	gpu->info.kind = kind;
	return gpu->backend->load(gpu, why, WHY_SIZE);
}

static int load_device(struct mori_gpu *gpu, enum mori_device_kind kind, int index)
{
	char why[WHY_SIZE];
	int count = load(gpu, kind, why);

	if (!count)
		return mori_log_error(ENODEV, "no %s device: %s", mori_gpu_kind_name(kind), why);
	if (index < 0 || index >= count)
		return mori_log_error(ENODEV, "there is no %s device %d; the devices are 0 to %d",
				      mori_gpu_kind_name(kind), index, count - 1);
	gpu->info.index = index;
	return 0;
}

int mori_gpu_count(enum mori_device_kind kind, char *why, size_t why_size)
{
	struct mori_gpu gpu = { 0 };
	char reason[WHY_SIZE];
	int count = load(&gpu, kind, reason);

	if (!count && why)
		snprintf(why, why_size, "%s", reason);
	return count;
}

int mori_gpu_pci_address(enum mori_device_kind kind, int index, char pci[16])
{
	struct mori_gpu gpu = { 0 };
	int err = load_device(&gpu, kind, index);

	if (err)
		return err;
	if (kind == MORI_DEVICE_CPU)
		return mori_log_error(EINVAL, "the CPU has no PCI address");
	return mori_driver_pci_address(&gpu, index, pci);
}

int mori_gpu_cuda_capability(int index, int *capability)
{
	enum {
		MORI_CUDA_VALUES(MORI_VALUE)
	};
	struct mori_gpu gpu = { 0 };
	int major = 0, minor = 0, err = load_device(&gpu, MORI_DEVICE_CUDA, index);
	gpu_result result;

	if (err)
		return err;
	result = MORI_CALL(&gpu, driver.device_get, &gpu.device, index);
	if (!result)
		result = MORI_CALL(&gpu, driver.device_attribute, &major, CUDA_MAJOR, gpu.device);
	if (!result)
		result = MORI_CALL(&gpu, driver.device_attribute, &minor, CUDA_MINOR, gpu.device);
	if (!result)
		*capability = major * 10 + minor;
	return mori_gpu_check(&gpu, result, "read the compute capability");
}

static bool is_known_gpu(const char *root, const char *pci)
{
	long vendor, device, class;

	if (mori_root_read_long(root, &class, "/sys/bus/pci/devices/%s/class", pci) ||
	    (class >> 16 != 0x03 && class >> 16 != 0x12) ||
	    mori_root_read_long(root, &vendor, "/sys/bus/pci/devices/%s/vendor", pci) ||
	    mori_root_read_long(root, &device, "/sys/bus/pci/devices/%s/device", pci))
		return false;
	for (size_t i = 0; i < ARRAY_SIZE(known_gpus); i++)
		if (vendor == known_gpus[i].vendor && device >= known_gpus[i].first &&
		    device <= known_gpus[i].last)
			return true;
	return false;
}

bool mori_gpu_on_bus(const char *root, char pci[16])
{
	struct mori_names list;
	bool found = false;

	mori_root_list(root, &list, "/sys/bus/pci/devices");
	for (size_t i = 0; i < list.count && !found; i++) {
		found = is_known_gpu(root, list.names[i]);
		if (found)
			snprintf(pci, 16, "%s", list.names[i]);
	}
	mori_names_free(&list);
	return found;
}

static int choose_kind(enum mori_device_kind *kind)
{
	char no_hip[WHY_SIZE], no_cuda[WHY_SIZE], pci[16];

	if (mori_gpu_count(MORI_DEVICE_HIP, no_hip, sizeof(no_hip)))
		*kind = MORI_DEVICE_HIP;
	else if (mori_gpu_count(MORI_DEVICE_CUDA, no_cuda, sizeof(no_cuda)))
		*kind = MORI_DEVICE_CUDA;
	else if (!mori_gpu_on_bus("", pci))
		*kind = MORI_DEVICE_CPU;
	else
		return mori_log_error(ENODEV, "the GPU at %s cannot be used. HIP: %s. CUDA: %s",
				      pci, no_hip, no_cuda);
	return 0;
}

int mori_device_find(enum mori_device_kind *kind, int *count)
{
	char why[WHY_SIZE];
	int err, found;

	if (!kind || !count)
		return mori_log_error(EINVAL, "mori_device_find: kind and count must not be NULL");
	err = *kind == MORI_DEVICE_AUTO ? choose_kind(kind) : 0;
	if (err)
		return err;
	found = mori_gpu_count(*kind, why, sizeof(why));
	if (!found)
		return mori_log_error(ENODEV, "no %s device: %s", mori_gpu_kind_name(*kind), why);
	*count = found;
	return 0;
}

int mori_gpu_open(enum mori_device_kind kind, int index, struct mori_gpu **out)
{
	struct mori_gpu *gpu = calloc(1, sizeof(*gpu));
	int err;

	if (!gpu)
		return mori_log_errno(ENOMEM, "open a device");
	err = kind == MORI_DEVICE_AUTO ? choose_kind(&kind) : 0;
	if (!err)
		err = load_device(gpu, kind, index);
	if (!err)
		err = gpu->backend->open(gpu);
	if (err) {
		free(gpu);
		return err;
	}
	pthread_mutex_init(&gpu->lock, NULL);
	/* The CPU's default stream is synchronous. */
	err = kind == MORI_DEVICE_CPU ? 0 : mori_gpu_own_stream_create(gpu);
	if (err) {
		mori_gpu_close(gpu);
		return err;
	}
	*out = gpu;
	return 0;
}

void mori_gpu_close(struct mori_gpu *gpu)
{
	if (!gpu)
		return;
	mori_gpu_stream_destroy(gpu, gpu->own_stream);
	if (gpu->backend->close)
		gpu->backend->close(gpu);
	pthread_mutex_destroy(&gpu->lock);
	free(gpu);
}

const struct mori_gpu_info *mori_gpu_info(const struct mori_gpu *gpu)
{
	return &gpu->info;
}

int mori_gpu_make_current(struct mori_gpu *gpu)
{
	int previous;

	return mori_gpu_check(gpu, gpu->backend->enter(gpu, &previous), "choose the device");
}
