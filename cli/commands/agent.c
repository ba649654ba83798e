/* What check starts on a peer. It is not for people, so the help leaves it out. */
#include <unistd.h>

#include "cli/remote/agent.h"
#include "cli/remote/rank.h"
#include "cli/util/command.h"
#include "cli/util/jsonl.h"

static int run_agent(int argc, char **argv)
{
	if (argc == 2 && !strcmp(argv[1], "--protocol")) {
		puts(mori_build_id);
		return MORI_EXIT_OK;
	}
	if (argc == 2 && !strcmp(argv[1], "--rank"))
		return mori_rank_serve(STDIN_FILENO, STDOUT_FILENO);
	if (argc > 1 || isatty(STDIN_FILENO)) {
		mori_complain("'mori check PEER' starts the agent; see 'mori check --help'");
		return MORI_EXIT_USAGE;
	}
	return mori_agent_serve(STDIN_FILENO, STDOUT_FILENO, MORI_AGENT_PROCESS);
}

const struct mori_subcommand mori_agent_command = { "agent", NULL, run_agent };
