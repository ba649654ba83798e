/* /dev/infiniband/uverbsN is a socket to the model, which gets its ioctl() and mmap() calls. */
#include <infiniband/verbs.h>
#include <pthread.h>
#include <rdma/ib_user_ioctl_cmds.h>
#include <rdma/ib_user_verbs.h>
#include <rdma/rdma_user_ioctl_cmds.h>
#include <sched.h>
#include <stdarg.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/sysmacros.h>

#include "preload.h"

struct uverbs {
	int fd, number;
	ino_t inode; /* close() is not replaced, so this tells when the descriptor is another's */
	pid_t owner;
	pthread_mutex_t mutex;
	struct doorbells *doorbells;
	struct ibv_context_ops provider;
	bool has_mailbox;
};

static struct uverbs *_Atomic files[1 << 16];

static struct uverbs *file_with(int fd, const struct stat *status)
{
	struct uverbs *file = fd >= 0 && fd < (int)COUNT_OF(files) ? files[fd] : NULL;

	return file && S_ISSOCK(status->st_mode) && file->inode == status->st_ino ? file : NULL;
}

static struct uverbs *find_file(int fd)
{
	struct stat status;

	if (fd < 0 || fd >= (int)COUNT_OF(files) || !files[fd] || syscall(SYS_fstat, fd, &status))
		return NULL;
	return file_with(fd, &status);
}

void describe_uverbs(int fd, struct stat *status)
{
	struct uverbs *file = file_with(fd, status);

	if (file) {
		status->st_mode = S_IFCHR | 0666;
		status->st_rdev = makedev(UVERBS_MAJOR, UVERBS_FIRST_MINOR + file->number);
	}
}

int open_uverbs(int number)
{
	struct call call = { CALL_OPEN, rig_node(), getpid(), .argument = number };
	int fd = connect_to_model(rig_folder()), shared = -1, err;
	struct doorbells *doorbells = MAP_FAILED;
	struct uverbs *file = NULL;
	struct reply reply;
	struct stat status;

	if (fd < 0)
		return -1;
	err = fd < (int)COUNT_OF(files) ? call_model(fd, &call, NULL, 0, &reply, &shared) : EMFILE;
	if (!err) {
		doorbells = mmap(NULL, sizeof(*doorbells), PROT_READ | PROT_WRITE, MAP_SHARED,
				 shared, 0);
		close(shared);
		if (!files[fd])
			files[fd] = calloc(1, sizeof(*file));
		file = files[fd];
	}
	if (err || doorbells == MAP_FAILED || !file || syscall(SYS_fstat, fd, &status)) {
		close(fd);
		errno = err ? err : ENOMEM;
		return -1;
	}
	if (file->doorbells)
		munmap(file->doorbells, sizeof(*doorbells));
	*file = (struct uverbs){
		fd, number, status.st_ino, getpid(), PTHREAD_MUTEX_INITIALIZER, doorbells
	};

	/* The model reads this process's memory, which Yama allows only to its ancestors. */
	prctl(PR_SET_PTRACER, reply.value);
	return fd;
}

static void wake_model(struct uverbs *file)
{
	static const struct call call = { CALL_WAKE };

	if (!atomic_exchange(&file->doorbells->awake, true))
		send_message(file->fd, &call, sizeof(call), NULL, 0);
}

static bool queue_doorbells(struct uverbs *file)
{
	struct doorbells *doorbells = file->doorbells;
	bool any = false;

	for (uint32_t i = 0; i < doorbells->register_count; i++) {
		uint64_t value = take_register(doorbells, doorbells->registers[i]);

		if (!value)
			continue;
		for (int64_t end = now_ns() + 60 * SECOND;
		     doorbells->head - doorbells->tail == DOORBELL_QUEUE; sched_yield()) {
			if (now_ns() > end) {
				fputs("NIC model: it has taken no doorbell for a minute\n", stderr);
				abort();
			}
		}
		doorbells->queue[doorbells->head % DOORBELL_QUEUE] =
			(struct doorbell){ doorbells->registers[i], value };
		doorbells->head++;
		any = true;
	}
	return any;
}

#define PASS_ON(context, name, ...)                                                                \
	__extension__({                                                                            \
		struct uverbs *file = files[(context)->cmd_fd];                                    \
		while (atomic_exchange(&file->doorbells->locked, true))                            \
			sched_yield();                                                             \
		bool rung = queue_doorbells(file);                                                 \
		int result = file->provider.name(__VA_ARGS__);                                     \
		rung |= queue_doorbells(file);                                                     \
		file->doorbells->locked = false;                                                   \
		if (rung)                                                                          \
			wake_model(file);                                                          \
		result;                                                                            \
	})

static int post_send(struct ibv_qp *qp, struct ibv_send_wr *wr, struct ibv_send_wr **bad)
{
	return PASS_ON(qp->context, post_send, qp, wr, bad);
}

static int post_recv(struct ibv_qp *qp, struct ibv_recv_wr *wr, struct ibv_recv_wr **bad)
{
	return PASS_ON(qp->context, post_recv, qp, wr, bad);
}

static int poll_cq(struct ibv_cq *cq, int count, struct ibv_wc *wcs)
{
	return PASS_ON(cq->context, poll_cq, cq, count, wcs);
}

static int req_notify_cq(struct ibv_cq *cq, int solicited)
{
	return PASS_ON(cq->context, req_notify_cq, cq, solicited);
}

/* At the first CQ, whose handle leads to the context however the program has opened it. */
static void watch_doorbells(struct uverbs *file, const struct ibv_cq *cq)
{
	struct ibv_context_ops *ops = &cq->context->ops;

	if (ops->post_send == post_send)
		return;
	file->provider = *ops;
	ops->post_send = post_send;
	ops->post_recv = post_recv;
	ops->poll_cq = poll_cq;
	ops->req_notify_cq = req_notify_cq;
}

static const struct ib_uverbs_attr *attribute(const struct ib_uverbs_ioctl_hdr *header, int object,
					      int method, int id)
{
	for (int i = 0; i < header->num_attrs; i++)
		if (header->object_id == object && header->method_id == method &&
		    header->attrs[i].attr_id == id)
			return &header->attrs[i];
	return NULL;
}

static int pass_ioctl(struct uverbs *file, const struct ib_uverbs_ioctl_hdr *header)
{
	const struct ib_uverbs_attr *command = attribute(
		header, UVERBS_OBJECT_DEVICE, UVERBS_METHOD_INVOKE_WRITE, UVERBS_ATTR_WRITE_CMD);
	const struct ib_uverbs_attr *cq =
		attribute(header, UVERBS_OBJECT_CQ, UVERBS_METHOD_CQ_CREATE,
			  UVERBS_ATTR_CREATE_CQ_USER_HANDLE);
	bool events = command && (command->data == IB_USER_VERBS_CMD_GET_CONTEXT ||
				  command->data == IB_USER_VERBS_CMD_CREATE_COMP_CHANNEL);
	int mailbox = file->has_mailbox ? -1 : gpu_mailbox(), ends[2] = { -1, -1 }, err;
	struct call call = { CALL_MAILBOX };
	struct reply reply;

	if (mailbox >= 0)
		file->has_mailbox = !call_model(file->fd, &call, &mailbox, 1, &reply, NULL);
	if (cq)
		watch_doorbells(file, (struct ibv_cq *)(uintptr_t)cq->data);
	if (events && socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends))
		return errno;
	call = (struct call){ CALL_IOCTL, .event_fd = ends[0], .argument = (uintptr_t)header };
	err = call_model(file->fd, &call, ends, events ? 2 : 0, &reply, NULL);
	if (events)
		close(ends[1]);
	if (events && err)
		close(ends[0]);
	return err;
}

REPLACE(int, ioctl, int fd, unsigned long request, ...)
{
	struct uverbs *file = request == RDMA_VERBS_IOCTL ? find_file(fd) : NULL;
	int err = EACCES;
	void *argument;
	va_list rest;

	va_start(rest, request);
	argument = va_arg(rest, void *);
	va_end(rest);
	if (!file)
		return NEXT(ioctl)(fd, request, argument);
	if (file->owner == getpid()) {
		pthread_mutex_lock(&file->mutex);
		err = pass_ioctl(file, argument);
		pthread_mutex_unlock(&file->mutex);
	}
	if (err)
		errno = err;
	return err ? -1 : 0;
}

REPLACE(void *, mmap, void *address, size_t size, int protection, int flags, int fd, off_t offset)
{
	struct call call = { CALL_MMAP, .argument = offset };
	struct uverbs *file = flags & MAP_ANONYMOUS ? NULL : find_file(fd);
	struct reply reply;
	int err = EINVAL;

	if (!file)
		return NEXT(mmap)(address, size, protection, flags, fd, offset);
	pthread_mutex_lock(&file->mutex);
	if (size == PAGE)
		err = call_model(file->fd, &call, NULL, 0, &reply, &fd);
	pthread_mutex_unlock(&file->mutex);
	if (err) {
		errno = err;
		return MAP_FAILED;
	}
	address = NEXT(mmap)(address, size, protection | PROT_READ, flags, fd, reply.value);
	close(fd);
	return address;
}

REPLACE(void *, mmap64, void *address, size_t size, int protection, int flags, int fd, off_t offset)
{
	return replaced_mmap(address, size, protection, flags, fd, offset);
}
