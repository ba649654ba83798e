#ifndef MORI_COMMANDS_SHARED_LISTEN_H
#define MORI_COMMANDS_SHARED_LISTEN_H

#include "cli/remote/peer.h"

/**
 * mori_listen() - --listen: print what the other node must run, and be its agent
 * @command: the subcommand that the other node runs, such as "check"
 * Return: the exit status.
 */
int mori_listen(const struct mori_reach *reach, const char *command, bool json);

#endif
