/*
 * The plainest copies, timed as `mori bench-io` times a batch. Prints the median in GB/s.
 * usage: io_copy memcpy|process_vm_writev|device BYTES ITERATIONS
 */
#include <errno.h>
#include <signal.h>
#include <stdlib.h>
#include <sys/prctl.h>
#include <sys/uio.h>
#include <sys/wait.h>
#include <unistd.h>

#include "runtime/base/clock.h"
#include "runtime/base/util.h"
#include "runtime/gpu/gpu.h"

#define WARM_UPS 3
#define PAGE 4096

static void *to, *from, *stream;
static struct mori_gpu *gpu;
static size_t size;
static pid_t child;

static void require(bool good, const char *what)
{
	if (good)
		return;
	fprintf(stderr, "io_copy: cannot %s\n", what);
	exit(2);
}

static void copy_here(void)
{
	memcpy(to, from, size);
	__asm__ volatile("" ::: "memory");
}

static void copy_to_child(void)
{
	struct iovec here = { from, size }, there = { to, size };

	require(process_vm_writev(child, &here, 1, &there, 1, 0) == (ssize_t)size,
		"write to the other process");
}

static void copy_on_device(void)
{
	int err = mori_gpu_copy_async(gpu, to, from, size, stream) ?: -EAGAIN;

	while (err == -EAGAIN)
		err = mori_gpu_stream_query(gpu, stream);
	require(!err, "copy on the device");
}

static void prepare_host(bool with_child)
{
	require(!posix_memalign(&to, PAGE, size) && !posix_memalign(&from, PAGE, size), "allocate");
	child = with_child ? fork() : -1;
	memset(to, 1, size);
	if (!child) {
		prctl(PR_SET_PDEATHSIG, SIGKILL);
		raise(SIGSTOP);
		_exit(0);
	}
	memset(from, 2, size);
	require(!with_child || (child > 0 && waitpid(child, NULL, WUNTRACED) == child), "fork");
}

static void prepare_device(void)
{
	require(!mori_gpu_open(MORI_DEVICE_AUTO, 0, &gpu) &&
			mori_gpu_info(gpu)->kind != MORI_DEVICE_CPU &&
			!mori_gpu_alloc(gpu, MORI_GPU_MEMORY_DEVICE, size, &to) &&
			!mori_gpu_alloc(gpu, MORI_GPU_MEMORY_DEVICE, size, &from) &&
			!mori_gpu_fill(gpu, from, 2, size) && !mori_gpu_stream_create(gpu, &stream),
		"use a GPU");
}

int main(int argc, char **argv)
{
	void (*copy)(void);
	long iterations;
	double *times;

	if (argc != 4 || !mori_list_has("memcpy,process_vm_writev,device", argv[1]) ||
	    mori_parse_size(argv[2], &size) || mori_parse_long(argv[3], 1, 1000000, &iterations)) {
		fputs("usage: io_copy memcpy|process_vm_writev|device BYTES ITERATIONS\n", stderr);
		return 64;
	}
	copy = mori_same(argv[1], "device")   ? copy_on_device
	       : mori_same(argv[1], "memcpy") ? copy_here
					      : copy_to_child;
	if (copy == copy_on_device)
		prepare_device();
	else
		prepare_host(copy == copy_to_child);
	times = calloc(iterations, sizeof(*times));
	require(times, "allocate");
	for (long i = -WARM_UPS; i < iterations; i++) {
		int64_t start = mori_now();

		copy();
		times[MAX(i, 0)] = (double)(mori_now() - start);
	}
	printf("%.4f\n", (double)size / mori_median(times, iterations));
	free(times);
	return 0;
}
