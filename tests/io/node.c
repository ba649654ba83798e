/*
 * One engine in a process of its own, which does the steps on its command line.
 * usage: io_node FOLDER KEY BACKEND STEP...
 *
 * Descriptors and marks are files in FOLDER. A step that fails ends it with status 1, except
 * `wait`, which prints how each transfer ended. PORT chooses the engine's port.
 */
#include <fcntl.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <signal.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "bench/io/pattern.h"
#include "runtime/base/clock.h"
#include "runtime/base/env.h"
#include "runtime/base/util.h"
#include "runtime/net/gpu_mr.h"
#include "tests/io/node.h"

#define TIMEOUT_SECONDS 900
#define MAX_STATUSES 16

static struct mori_io_engine *engine;
static struct mori_io_memory *memory;
static struct mori_io_memory_desc own, remote;
static struct mori_io_status *statuses[MAX_STATUSES];
static int status_count, timeout_ms;
static const char *key;
static int64_t deadline;

static void require(bool good, const char *what)
{
	if (good)
		return;
	printf("%s: %s failed: %s\n", key, what, mori_last_error());
	exit(1);
}

static size_t number(const char *text)
{
	size_t value = 0;

	require(!mori_parse_size(text, &value), text);
	return value;
}

static void pause_briefly(const char *what)
{
	require(!mori_deadline_passed(deadline), what);
	usleep(20000);
}

static void await(const char *name)
{
	while (access(name, F_OK))
		pause_briefly(name);
}

static void save(const char *name, const void *bytes, size_t size)
{
	char draft[MORI_IO_KEY_SIZE + 8];
	FILE *file;

	snprintf(draft, sizeof(draft), "%s.draft", key);
	file = fopen(draft, "w");
	require(file && fwrite(bytes, 1, size, file) == size && !fclose(file) &&
			!rename(draft, name),
		name);
}

static void mark(const char *name)
{
	save(name, "", 0);
}

struct descriptors {
	size_t engine_size, memory_size;
	uint8_t engine[MORI_IO_PACKED_SIZE], memory[MORI_IO_PACKED_SIZE];
};

static void publish(const char *name)
{
	struct mori_io_engine_desc self;
	struct descriptors packed = { 0 };

	mori_io_engine_describe(engine, &self);
	packed.engine_size = mori_io_engine_desc_pack(&self, packed.engine);
	packed.memory_size = mori_io_memory_desc_pack(&own, packed.memory);
	save(name, &packed, sizeof(packed));
}

static void use(const char *name)
{
	struct mori_io_engine_desc peer;
	struct descriptors packed;
	FILE *file;

	await(name);
	file = fopen(name, "r");
	require(file && fread(&packed, sizeof(packed), 1, file) == 1 && !fclose(file) &&
			!mori_io_engine_desc_unpack(packed.engine, packed.engine_size, &peer) &&
			!mori_io_memory_desc_unpack(packed.memory, packed.memory_size, &remote) &&
			!mori_io_peer_add(engine, &peer),
		name);
}

static void take_memory(int err)
{
	require(!err, "memory");
	mori_io_memory_describe(memory, &own);
}

static void alloc_host(const char *size)
{
	take_memory(mori_io_memory_alloc(engine, number(size), MORI_IO_HOST, &memory));
}

static void alloc_gpu(const char *size)
{
	take_memory(mori_io_memory_alloc(engine, number(size), 0, &memory));
}

static void register_own(const char *size)
{
	static char *bytes;

	bytes = calloc(1, number(size) + 1);
	take_memory(
		mori_io_memory_register(engine, bytes + 1, number(size), MORI_IO_HOST, &memory));
}

static void deregister(const char *unused MORI_UNUSED)
{
	int err = mori_io_memory_deregister(memory);

	printf("%s: %s\n", key, err ? mori_last_error() : "deregistered");
}

static void fill(const char *seed)
{
	mori_pattern_fill(mori_io_memory_start(memory), 0, own.size, number(seed));
}

static void check(const char *seed)
{
	const uint8_t *bytes = mori_io_memory_start(memory);
	uint8_t block[4096];

	for (size_t at = 0; at < own.size; at += sizeof(block)) {
		size_t size = MIN(sizeof(block), own.size - at);

		mori_pattern_fill(block, at, size, number(seed));
		require(!memcmp(bytes + at, block, size), "check");
	}
	printf("%s: pattern %s is whole\n", key, seed);
}

static void set_timeout(const char *milliseconds)
{
	timeout_ms = (int)number(milliseconds);
}

static void start(enum mori_io_op op, const char *id)
{
	struct mori_io_range all = { 0, 0, own.size };
	struct mori_io_request request = { op, &all, 1, true, number(id), timeout_ms };

	require(status_count < MAX_STATUSES &&
			!mori_io_submit(memory, &remote, &request, &statuses[status_count++]),
		"submit");
}

static void start_write(const char *id)
{
	start(MORI_IO_WRITE, id);
}

static void start_read(const char *id)
{
	start(MORI_IO_READ, id);
}

static void wait_for_all(const char *unused MORI_UNUSED)
{
	for (int i = 0; i < status_count; i++) {
		int err = mori_io_status_wait(statuses[i], -1);

		printf("%s: %s%s\n", key, err ? "failed: " : "done",
		       mori_io_status_message(statuses[i]));
		mori_io_status_release(statuses[i]);
	}
	status_count = 0;
}

static void await_notification(const char *id)
{
	require(!mori_io_notification_wait(engine, "a", number(id), mori_deadline_ms(deadline)),
		"notified");
}

static void await_bytes_on_first_nic(const char *bytes)
{
	struct mori_io_nic_stats nic = { 0 };

	while (!mori_io_engine_nic_stats(engine, 0, &nic) && nic.bytes < number(bytes))
		pause_briefly("moved");
}

static void print_stats(const char *unused MORI_UNUSED)
{
	struct mori_io_nic_stats nic;
	struct mori_io_stats stats;

	for (int i = 0; !mori_io_engine_nic_stats(engine, i, &nic); i++)
		printf("%s %llu\n", nic.name, (unsigned long long)nic.bytes);
	mori_io_engine_stats(engine, &stats);
	printf("path_failures %llu\n", (unsigned long long)stats.path_failures);
	print_footprint();
}

static void print_method(const char *unused MORI_UNUSED)
{
	struct mori_io_session *session = NULL;
	const char *method;

	require(!mori_io_session_create(memory, &remote, &session), "session");
	mori_io_session_backend(session, &method);
	printf("%s: by %s\n", key, method);
	mori_io_session_destroy(session);
}

static void run_soak(const char *transfers)
{
	require(soak(memory, &remote, (long)number(transfers)), "soak");
}

static void remove_peer(const char *peer)
{
	int err = mori_io_peer_remove(engine, peer);

	printf("%s: %s\n", key, err ? mori_last_error() : "removed");
}

static void stop_then_allow(int signal MORI_UNUSED)
{
	close(creat("trapped", 0600));
	raise(SIGSTOP);
	/* NOLINTNEXTLINE(bugprone-signal-handler,cert-sig30-c): both are plain on Linux */
	mprotect(mori_io_memory_start(memory), own.size, PROT_READ | PROT_WRITE);
}

/* The process stops within its next copy. */
static void trap(const char *unused MORI_UNUSED)
{
	signal(SIGSEGV, stop_then_allow);
	require(!mprotect(mori_io_memory_start(memory), own.size, PROT_NONE), "mprotect");
}

/* A helper that never touches mori, as one of Python's multiprocessing. */
static void fork_helper(const char *until)
{
	pid_t child = fork();

	require(child >= 0, "fork");
	if (child)
		return;
	await(until);
	_exit(0);
}

static void allow_descriptors(const char *more)
{
	int lowest = dup(STDOUT_FILENO);
	struct rlimit limit;

	require(!close(lowest) && !getrlimit(RLIMIT_NOFILE, &limit), "getrlimit");
	limit.rlim_cur = lowest + number(more);
	require(!setrlimit(RLIMIT_NOFILE, &limit), "setrlimit");
}

static void print_cpu_time(const char *unused MORI_UNUSED)
{
	printf("cpu_ms %ld\n", clock() / (CLOCKS_PER_SEC / 1000));
}

static void print_port(const char *unused MORI_UNUSED)
{
	struct mori_io_engine_desc self;

	mori_io_engine_describe(engine, &self);
	printf("port %d\n", self.port);
}

/* As a container's profile does, for this process alone. */
static void deny(const char *call)
{
	struct sock_filter rules[] = {
		BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr)),
		BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K,
			 strcmp(call, "readv") ? SYS_process_vm_writev : SYS_process_vm_readv, 0,
			 1),
		BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | EPERM),
		BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
	};
	struct sock_fprog program = { ARRAY_SIZE(rules), rules };

	require(!prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) &&
			!syscall(SYS_seccomp, SECCOMP_SET_MODE_FILTER, SECCOMP_FILTER_FLAG_TSYNC,
				 &program),
		"seccomp");
}

/* Any descriptor will do: a NIC without dma-buf refuses before it looks. */
static void offer_dmabuf(const char *name)
{
	struct mori_net_mr_config config = { mori_io_memory_start(memory), own.size, .dmabuf = true,
					     .dmabuf_fd = STDOUT_FILENO };
	struct mori_net_path path = { .gid_index = MORI_GID_BEST };
	struct mori_nic nic = { .port = 1 };
	struct mori_net_device *device = NULL;
	struct mori_net_mr *region;

	MORI_COPY_TEXT(nic.name, name);
	require(!mori_net_open_verbs(&nic, &path, &device), name);
	printf("dma-buf: %s\n", strerror(-mori_net_mr_try(device, &config, &region)));
	mori_net_close(device);
}

static const struct {
	const char *name;
	void (*run)(const char *value);
} steps[] = {
	{ "alloc", alloc_host },
	{ "gpu", alloc_gpu },
	{ "own", register_own },
	{ "deregister", deregister },
	{ "publish", publish },
	{ "use", use },
	{ "mark", mark },
	{ "await", await },
	{ "fill", fill },
	{ "check", check },
	{ "timeout", set_timeout },
	{ "write", start_write },
	{ "read", start_read },
	{ "wait", wait_for_all },
	{ "notified", await_notification },
	{ "moved", await_bytes_on_first_nic },
	{ "stats", print_stats },
	{ "method", print_method },
	{ "soak", run_soak },
	{ "remove", remove_peer },
	{ "trap", trap },
	{ "fork", fork_helper },
	{ "descriptors", allow_descriptors },
	{ "cpu", print_cpu_time },
	{ "port", print_port },
	{ "deny", deny },
	{ "dmabuf", offer_dmabuf },
};

/* A step is NAME or NAME=VALUE. */
static void run_step(char *step)
{
	const char *name = strsep(&step, "=");
	size_t i = 0;

	while (i < ARRAY_SIZE(steps) && strcmp(steps[i].name, name))
		i++;
	require(i < ARRAY_SIZE(steps), name);
	steps[i].run(step);
}

int main(int argc, char **argv)
{
	struct mori_io_config config = { .device_kind = MORI_DEVICE_CPU };

	if (argc < 4 || chdir(argv[1]))
		return 64;
	setvbuf(stdout, NULL, _IOLBF, 0);
	deadline = mori_deadline_in(TIMEOUT_SECONDS);
	config.key = key = argv[2];
	config.backends = mori_same(argv[3], "rdma")  ? MORI_IO_RDMA
			  : mori_same(argv[3], "tcp") ? MORI_IO_TCP
						      : MORI_IO_LOCAL;
	config.host = config.backends == MORI_IO_RDMA ? NULL : "127.0.0.1";
	require(!mori_env_int("PORT", 1, UINT16_MAX, &config.port), "PORT");
	require(!mori_io_engine_create(&config, &engine), "engine");
	for (int i = 4; i < argc; i++)
		run_step(argv[i]);
	require(!mori_io_engine_destroy(engine), "destroy");
	return 0;
}
