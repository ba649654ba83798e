/* Starts the command, serves its processes until it ends, and ends as it did. See ../run. */
#include <fcntl.h>
#include <ftw.h>
#include <getopt.h>
#include <poll.h>
#include <signal.h>
#include <stdarg.h>
#include <sys/epoll.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/signalfd.h>
#include <sys/wait.h>

#include "model.h"

#define RIG_FAILED 125
/* Nothing tells of a write to a doorbell register. They are polled less often as time passes. */
#define SHORTEST_SLEEP 30000
#define LONGEST_SLEEP 2000000
#define IDLE_TO_SLEEP 16

struct model model;

static int events, listener, signals;
static pid_t child;

static int remove_entry(const char *path, const struct stat *status, int type, struct FTW *walk)
{
	(void)status, (void)type, (void)walk;
	return remove(path);
}

static void remove_folder(void)
{
	if (model.folder)
		nftw(model.folder, remove_entry, 16, FTW_DEPTH | FTW_PHYS);
}

void fail(const char *format, ...)
{
	va_list args;

	va_start(args, format);
	fputs("NIC model: ", stderr);
	vfprintf(stderr, format, args);
	fputc('\n', stderr);
	va_end(args);
	remove_folder();
	exit(RIG_FAILED);
}

int reject(const struct context *context, int result, const char *format, ...)
{
	char text[256];
	va_list args;

	va_start(args, format);
	vsnprintf(text, sizeof(text), format, args);
	va_end(args);
	fprintf(stderr, "NIC model: %s, process %d: %s\n", context->nic->name, context->pid, text);
	return result;
}

void *allocate(size_t size)
{
	void *memory = calloc(1, size);

	if (!memory)
		fail("out of memory");
	return memory;
}

static void watch(int fd, void *tag)
{
	struct epoll_event event = { EPOLLIN, { tag } };

	if (fd < 0 || epoll_ctl(events, EPOLL_CTL_ADD, fd, &event))
		fail("epoll_ctl: %m");
}

static void accept_process(void)
{
	struct context *context = allocate(sizeof(*context));
	struct ucred peer;
	socklen_t size = sizeof(peer);

	context->socket = accept4(listener, NULL, NULL, SOCK_CLOEXEC);
	if (context->socket < 0 ||
	    getsockopt(context->socket, SOL_SOCKET, SO_PEERCRED, &peer, &size))
		fail("accept: %m");
	context->pid = peer.pid;
	watch(context->socket, context);
} /* NOLINT(clang-analyzer-unix.Malloc): epoll keeps the context */

static void *map_shared(int fd, size_t size)
{
	void *memory = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);

	if (memory == MAP_FAILED)
		fail("mmap: %m");
	return memory;
}

static int open_context(struct context *context, const struct call *call)
{
	struct nic *nic = find_nic(call->node, call->argument);

	if (!nic || nic->dead)
		return nic ? EIO : ENXIO;
	context->nic = nic;
	/* gVisor gives a socket's own credentials as its peer's. */
	if (context->pid == getpid() || context->pid <= 0)
		context->pid = call->pid;
	context->doorbell_file = memfd_create("doorbells", MFD_CLOEXEC);
	if (ftruncate(context->doorbell_file, sizeof(struct doorbells)))
		fail("memfd_create: %m");
	context->doorbells = map_shared(context->doorbell_file, sizeof(struct doorbells));
	LIST_INSERT_HEAD(&model.contexts, context, link);
	return 0;
}

static int control(const char *text, int output, struct reply *reply)
{
	const char *problem = NULL;
	unsigned micros;
	FILE *stream;

	if (sscanf(text, "delay=%u", &micros) == 1) {
		model.delay = micros * 1000LL;
	} else if (sscanf(text, "reorder=%u", &micros) == 1) {
		model.reorder = micros * 1000LL;
	} else if (strcmp(text, "counters")) {
		problem = add_fault(text);
		run_faults();
	} else if ((stream = fdopen(dup(output), "w"))) {
		print_counters(stream);
		fclose(stream);
	}
	snprintf(reply->data, sizeof(reply->data), "%s", problem ? problem : "");
	return problem ? EINVAL : 0;
}

static void serve_call(struct context *context)
{
	struct reply reply = { 0 };
	int fds[MAX_FDS], page;
	struct call call;

	if (!receive_message(context->socket, &call, sizeof(call), fds)) {
		close_context(context);
		return;
	}
	switch (call.kind) {
	case CALL_WAKE:
		return;
	case CALL_OPEN:
		reply.err = open_context(context, &call);
		reply.value = getpid();
		break;
	case CALL_IOCTL:
		/* A doorbell that was rung before the command is seen before it. */
		take_doorbells(context);
		reply.err = serve_ioctl(context, &call, fds);
		break;
	case CALL_MMAP:
		page = model.card.page_at(call.argument);
		reply.err = page < 0 ? EINVAL : 0;
		reply.value = (uint64_t)page * PAGE;
		break;
	case CALL_MAILBOX:
		context->mailbox = map_shared(fds[0], sizeof(struct mailbox));
		break;
	case CALL_NETLINK:
		reply.err = answer_netlink(&call, &reply);
		break;
	default:
		reply.err = control(call.data, fds[0], &reply);
	}
	for (int i = 0; i < MAX_FDS; i++)
		if (fds[i] >= 0)
			close(fds[i]);
	send_message(context->socket, &reply, sizeof(reply), &context->doorbell_file,
		     !reply.err && (call.kind == CALL_OPEN || call.kind == CALL_MMAP));
}

/* Returns whether the command has ended. */
static bool take_signal(int *status)
{
	struct signalfd_siginfo info;

	if (read(signals, &info, sizeof(info)) != sizeof(info))
		return false;
	/* What a terminal sends has reached the command too. */
	if (info.ssi_signo != SIGCHLD && info.ssi_code != SI_KERNEL)
		kill(child, info.ssi_signo);
	return waitpid(child, status, WNOHANG) == child;
}

static bool take_all_doorbells(void)
{
	struct context *context;
	bool any = false;

	LIST_FOREACH(context, &model.contexts, link)
		any |= take_doorbells(context);
	return any;
}

static void sleep_until(int64_t due, int64_t idle)
{
	int64_t limit = MIN(MAX(idle / IDLE_TO_SLEEP, SHORTEST_SLEEP), LONGEST_SLEEP);
	int64_t span = MIN(due - now_ns(), LIST_EMPTY(&model.contexts) ? SECOND / 10 : limit);
	struct pollfd readable = { events, POLLIN };
	struct context *context;

	if (span <= 0 || model.busy_poll)
		return;
	LIST_FOREACH(context, &model.contexts, link) {
		context->doorbells->awake = false;
		if (context->doorbells->head != context->doorbells->tail)
			return;
	}
	ppoll(&readable, 1, &(struct timespec){ 0, span }, NULL);
}

static int serve(void)
{
	int64_t last_work = 0, last_call = 0;

	for (;;) {
		struct epoll_event ready[32];
		int64_t due, faults_due;
		int count = 0, status;
		bool rung;

		/* While busy-polling, a system call for each round would be most of the time. */
		model.now = now_ns();
		if (!model.busy_poll || model.now - last_call > SHORTEST_SLEEP) {
			count = epoll_wait(events, ready, COUNT_OF(ready), 0);
			last_call = model.now;
		}
		for (int i = 0; i < count; i++) {
			if (ready[i].data.ptr == &listener)
				accept_process();
			else if (ready[i].data.ptr != &signals)
				serve_call(ready[i].data.ptr);
			else if (take_signal(&status))
				return status;
		}
		rung = take_all_doorbells();
		/* Again, so that no request's delay is counted from before its doorbell. */
		model.now = now_ns();
		if (rung || count > 0)
			last_work = model.now;
		due = run_transport();
		faults_due = run_faults();
		if (due <= model.now)
			last_work = model.now;
		sleep_until(MIN(due, faults_due), model.now - last_work);
	}
}

static void start_command(char **command, const char *preload)
{
	static const int passed_on[] = {
		SIGCHLD, SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2
	};
	struct sockaddr_un address = model_address(model.folder);
	struct rlimit files;
	sigset_t set, before;

	listener = socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0);
	if (bind(listener, (struct sockaddr *)&address, sizeof(address)) ||
	    listen(listener, SOMAXCONN))
		fail("listen on %s: %m", address.sun_path);
	sigemptyset(&set);
	for (size_t i = 0; i < COUNT_OF(passed_on); i++)
		sigaddset(&set, passed_on[i]);
	sigprocmask(SIG_BLOCK, &set, &before);
	child = fork();
	if (child < 0)
		fail("fork: %m");
	if (!child) {
		prctl(PR_SET_PDEATHSIG, SIGKILL);
		sigprocmask(SIG_SETMASK, &before, NULL);
		setenv("LD_PRELOAD", preload, 1);
		execvp(command[0], command);
		int err = errno;

		fprintf(stderr, "NIC model: %s: %m\n", command[0]);
		_exit(err == ENOENT ? 127 : 126);
	}
	/* Pipes must end when the command closes them. */
	if (!freopen("/dev/null", "r", stdin) || !freopen("/dev/null", "w", stdout))
		fail("/dev/null: %m");
	signal(SIGPIPE, SIG_IGN);
	events = epoll_create1(EPOLL_CLOEXEC);
	signals = signalfd(-1, &set, SFD_CLOEXEC);
	watch(listener, &listener);
	watch(signals, &signals);
	getrlimit(RLIMIT_NOFILE, &files);
	files.rlim_cur = files.rlim_max;
	setrlimit(RLIMIT_NOFILE, &files);
	prctl(PR_SET_TIMERSLACK, 1000);
	/* A NIC does not wait for the CPU behind those who poll it. This needs privilege. */
	if (!model.busy_poll)
		setpriority(PRIO_PROCESS, 0, -10);
}

static int send_control(const char *text)
{
	const char *folder = getenv("PROVIDERS_FOLDER");
	int fd = folder ? connect_to_model(folder) : -1, output = STDOUT_FILENO;
	struct call call = { CALL_CONTROL };
	struct reply reply = { .data = "the model has ended" };

	if (fd < 0)
		fail("this works only under tests/providers/run");
	snprintf(call.data, sizeof(call.data), "%s", text);
	if (call_model(fd, &call, &output, 1, &reply, NULL))
		fail("%s: %s", text, reply.data);
	return 0;
}

static int64_t number(const char *option)
{
	char *end;
	long long value = strtoll(optarg, &end, 0);

	if (*end || end == optarg || value < 0)
		fail("--%s takes a whole number, not '%s'", option, optarg);
	return value;
}

static void choose_card(const char *name)
{
	static const struct card *const cards[] = { &mlx5_card, &bnxt_card, &ionic_card };

	for (size_t i = 0; i < COUNT_OF(cards); i++)
		if (!strcmp(cards[i]->name, name))
			model.card = *cards[i];
	if (!model.card.name)
		fail("no card is named %s", name);
}

/* usage: model FOLDER VENDOR PRELOAD [OPTION...] -- COMMAND..., or model FAULT|counters */
int main(int argc, char **argv)
{
	static const struct option options[] = {
		{ "delay", 1, NULL, 'd' },	    { "reorder", 1, NULL, 'r' },
		{ "seed", 1, NULL, 's' },	    { "fault", 1, NULL, 'f' },
		{ "counters", 1, NULL, 'c' },	    { "busy-poll", 0, NULL, 'b' },
		{ "rail-only", 0, NULL, 'l' },	    { "page-table", 1, NULL, 't' },
		{ "no-peer-memory", 0, NULL, 'p' }, { "max-mr-size", 1, NULL, 'm' },
		{ "max-reads", 1, NULL, 'R' },	    { 0 }
	};
	const char *problem;
	FILE *counters = NULL;
	int option, index = 0, status;

	if (argc == 2)
		return send_control(argv[1]);
	if (argc < 5)
		fail("usage: $PROVIDERS_CONTROL FAULT|delay=US|reorder=US|counters");
	model.folder = argv[1];
	model.now = now_ns();
	choose_card(argv[2]);
	read_nics();
	optind = 4;
	while ((option = getopt_long(argc, argv, "+", options, &index)) != -1) {
		const char *name = options[index].name;

		switch (option) {
		case 'd':
			model.delay = number(name) * 1000;
			break;
		case 'r':
			model.reorder = number(name) * 1000;
			break;
		case 's':
			memcpy(model.random, &(int64_t){ number(name) }, sizeof(model.random));
			break;
		case 'f':
			if ((problem = add_fault(optarg)))
				fail("--fault %s: %s", optarg, problem);
			break;
		case 'c':
			if (!(counters = fopen(optarg, "we")))
				fail("%s: %m", optarg);
			break;
		case 'b':
			model.busy_poll = true;
			break;
		case 'l':
			model.rail_only = true;
			break;
		case 'p':
			model.no_peer_memory = true;
			break;
		case 't':
			model.card.page_entries = number(name);
			break;
		case 'm':
			model.card.limits.max_mr_size = number(name);
			break;
		case 'R':
			model.card.limits.max_qp_init_rd_atom = number(name);
			break;
		default:
			fail("see tests/providers/run --help");
		}
	}
	if (optind == argc)
		fail("there is no command");
	run_faults();
	start_command(argv + optind, argv[3]);
	status = serve();
	if (counters) {
		print_counters(counters);
		if (fclose(counters))
			fail("write the counters: %m");
	}
	remove_folder();
	return WIFSIGNALED(status) ? 128 + WTERMSIG(status) : WEXITSTATUS(status);
}
