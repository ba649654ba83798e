/* The thread that copies to and from a CUDA GPU's memory for the model, while kernels run. */
#include <pthread.h>
#include <signal.h>
#include <sys/mman.h>

#include "preload.h"

#define MAX_GPUS 16
#define CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL 9
#define CU_STREAM_NON_BLOCKING 1
#define CU_MEMHOSTREGISTER_PORTABLE 1

static struct {
	int (*pointer_attribute)(void *value, int attribute, uint64_t pointer);
	int (*retain_context)(void **context, int device);
	int (*set_context)(void *context);
	int (*create_stream)(void **stream, unsigned flags);
	int (*register_host)(void *start, size_t size, unsigned flags);
	int (*copy)(uint64_t to, uint64_t from, size_t size, void *stream);
	int (*synchronize)(void *stream);
} cuda;

static bool load_cuda(void)
{
	void *library = dlopen("libcuda.so.1", RTLD_LAZY | RTLD_NOLOAD);

#define LOAD(field, name) (*(void **)&cuda.field = dlsym(library, name))
	return library && LOAD(pointer_attribute, "cuPointerGetAttribute") &&
	       LOAD(retain_context, "cuDevicePrimaryCtxRetain") &&
	       LOAD(set_context, "cuCtxSetCurrent") && LOAD(create_stream, "cuStreamCreate") &&
	       LOAD(register_host, "cuMemHostRegister_v2") && LOAD(copy, "cuMemcpyAsync") &&
	       LOAD(synchronize, "cuStreamSynchronize");
}

/* A GPU's first copy is the test that registers its memory, so the setup precedes any kernel. */
static bool copy(struct mailbox *mailbox, bool write)
{
	static void *contexts[MAX_GPUS], *streams[MAX_GPUS];
	uint64_t host = (uintptr_t)mailbox->data;
	int gpu;

	if (cuda.pointer_attribute(&gpu, CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL, mailbox->address) ||
	    gpu < 0 || gpu >= MAX_GPUS ||
	    (!contexts[gpu] && cuda.retain_context(&contexts[gpu], gpu)) ||
	    cuda.set_context(contexts[gpu]))
		return false;
	if (!streams[gpu]) {
		if (cuda.create_stream(&streams[gpu], CU_STREAM_NON_BLOCKING))
			return false;
		/* If this fails, the copies are only slower. */
		cuda.register_host(mailbox->data, CHUNK, CU_MEMHOSTREGISTER_PORTABLE);
	}
	return !cuda.copy(write ? mailbox->address : host, write ? host : mailbox->address,
			  mailbox->size, streams[gpu]) &&
	       !cuda.synchronize(streams[gpu]);
}

static void *serve(void *argument)
{
	struct mailbox *mailbox = argument;

	for (;;) {
		while (mailbox->state == MAILBOX_IDLE)
			mailbox_wait(mailbox, MAILBOX_IDLE);
		mailbox->err = copy(mailbox, mailbox->state == MAILBOX_WRITE) ? 0 : EFAULT;
		mailbox_set(mailbox, MAILBOX_IDLE);
	}
	return NULL;
}

static int start_thread(void)
{
	int fd = memfd_create("mailbox", MFD_CLOEXEC), err = ENOMEM;
	struct mailbox *mailbox = MAP_FAILED;
	sigset_t all, before;
	pthread_t thread;

	if (fd >= 0 && !ftruncate(fd, sizeof(*mailbox)))
		mailbox = mmap(NULL, sizeof(*mailbox), PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
	sigfillset(&all);
	pthread_sigmask(SIG_SETMASK, &all, &before);
	if (mailbox != MAP_FAILED)
		err = pthread_create(&thread, NULL, serve, mailbox);
	pthread_sigmask(SIG_SETMASK, &before, NULL);
	if (err) {
		fputs("NIC model: cannot start the thread that copies a GPU's memory\n", stderr);
		abort();
	}
	return fd;
}

int gpu_mailbox(void)
{
	static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
	static pid_t owner;
	static int fd;
	int result;

	pthread_mutex_lock(&mutex);
	if (owner != getpid() && load_cuda()) {
		fd = start_thread();
		owner = getpid();
	}
	result = owner == getpid() ? fd : -1;
	pthread_mutex_unlock(&mutex);
	return result;
}
