/* Printing a run of setup. */
#ifndef MORI_REPORT_SETUP_H
#define MORI_REPORT_SETUP_H

#include "cli/setup/setup.h"

/* It prints text, and gathers in @setup->out what --json prints at the end. */
extern const struct mori_setup_printer mori_setup_printer;

/**
 * mori_print_setup_verdict() - print what check's rules make of the NICs after a finished run
 * Return: the run's exit @status, or MORI_EXIT_FAILED if a rule fails.
 */
int mori_print_setup_verdict(const struct mori_setup *setup, int status);

void mori_print_setup_json(const struct mori_setup *setup);

#endif
