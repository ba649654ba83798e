#include <fcntl.h>
#include <jansson.h>
#include <mori/base.h>
#include <signal.h>
#include <sys/resource.h>
#include <unistd.h>

#include "cli/util/command.h"
#include "common/text.h"

#define MANY_DESCRIPTORS 65536

extern const struct mori_subcommand mori_check_command, mori_diagnose_command, mori_setup_command,
	mori_bench_ep_command, mori_bench_io_command, mori_trace_command,
	mori_first_hardware_command, mori_agent_command;

/* In the order of the help. */
static const struct mori_subcommand *const commands[] = {
	&mori_check_command,	      &mori_diagnose_command, &mori_setup_command,
	&mori_bench_ep_command,	      &mori_bench_io_command, &mori_trace_command,
	&mori_first_hardware_command, &mori_agent_command,    NULL,
};

static void print_help(FILE *out)
{
	fputs("Usage: mori COMMAND [OPTION...]\n"
	      "Bring up GPU nodes for RDMA, and prove that they work.\n\nCommands:\n",
	      out);
	for (int i = 0; commands[i]; i++)
		if (commands[i]->summary)
			fprintf(out, "  %-14s %s\n", commands[i]->name, commands[i]->summary);
	fputs("\nOptions:\n  --help     Show this help\n  --version  Show the version\n\n"
	      "'mori COMMAND --help' has each command's options and examples.\n",
	      out);
}

/* A full disk or a closed pipe must not leave a cut report with a status of success. */
static void finish_output(int status, void *unused MORI_UNUSED)
{
	/* A network file system tells of a full disk only when a descriptor is closed. */
	int copy = fflush(stdout) ? -1 : dup(STDOUT_FILENO);

	if (copy < 0 || close(copy))
		mori_complain("cannot write to standard output: %m");
	else if (ferror(stdout))
		mori_complain("cannot write to standard output: it is full or closed");
	else
		return;
	if (status == MORI_EXIT_OK)
		_exit(MORI_EXIT_INCOMPLETE);
}

/* Or the next file to be opened would take the number, and what is printed. Using these fails. */
static void plug_closed_streams(void)
{
	for (int fd = STDIN_FILENO; fd <= STDERR_FILENO; fd++)
		if (fcntl(fd, F_GETFD) < 0)
			open("/dev/null", fd == STDIN_FILENO ? O_WRONLY : O_RDONLY);
}

/* A cluster needs a few for each node, and a mesh over TCP a few for each pair. */
static void allow_many_descriptors(void)
{
	struct rlimit limit;

	if (getrlimit(RLIMIT_NOFILE, &limit))
		return;
	limit.rlim_cur = MAX(limit.rlim_cur, MIN(limit.rlim_max, MANY_DESCRIPTORS));
	setrlimit(RLIMIT_NOFILE, &limit);
}

int main(int argc, char **argv)
{
	static char title[64];

	signal(SIGPIPE, SIG_IGN);
	signal(SIGXFSZ, SIG_IGN);
	plug_closed_streams();
	/* Without memory jansson would drop a fact or a finding, and go on. */
	json_set_alloc_funcs(mori_alloc_bytes, free);
	allow_many_descriptors();
	on_exit(finish_output, NULL);
	argp_err_exit_status = MORI_EXIT_USAGE;
	if (argc < 2) {
		print_help(stderr);
		return MORI_EXIT_USAGE;
	}
	if (argc > 2 && mori_same(argv[1], "help")) {
		argv[1] = argv[2];
		argv[2] = "--help";
	}
	if (mori_list_has("--help,-h,-?,help", argv[1])) {
		print_help(stdout);
		return MORI_EXIT_OK;
	}
	if (mori_list_has("--version,-V,version", argv[1])) {
		printf("mori %s\n", mori_version());
		return MORI_EXIT_OK;
	}
	for (int i = 0; commands[i]; i++) {
		if (mori_same(argv[1], commands[i]->name)) {
			snprintf(title, sizeof(title), "mori %s", commands[i]->name);
			argv[1] = title;
			return commands[i]->run(argc - 1, argv + 1);
		}
	}
	mori_complain("'%s' is not a command; 'mori --help' lists them", argv[1]);
	return MORI_EXIT_USAGE;
}
