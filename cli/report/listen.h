#ifndef MORI_REPORT_LISTEN_H
#define MORI_REPORT_LISTEN_H

#include <stdbool.h>

/** mori_print_listen_notice() - the command that reaches this node's --listen at @address */
void mori_print_listen_notice(const char *command, const char *token, const char *address,
			      bool json);

#endif
