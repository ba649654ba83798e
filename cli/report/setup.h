/* Printing a run of setup. */
#ifndef MORI_REPORT_SETUP_H
#define MORI_REPORT_SETUP_H

#include "cli/setup/fleet.h"

/* It prints text, and gathers in @setup->out what --json prints at the end. */
extern const struct mori_setup_printer mori_setup_printer;

/**
 * mori_print_setup_verdict() - print what check's rules make of the NICs after a finished run
 * Return: the run's exit @status, or MORI_EXIT_FAILED if a rule fails.
 */
int mori_print_setup_verdict(const struct mori_setup *setup, const struct mori_run *run,
			     int status);

/** mori_print_switch_needs() - what the switch ports need for the "class" in @setup->out */
void mori_print_switch_needs(const struct mori_setup *setup);

/** mori_print_step() - one of the "steps" of --json, as a line of a plan */
void mori_print_step(const struct mori_setup *setup, const json_t *step);

/* A fleet run: its class and plan, and at its end what became of each node. */
void mori_print_fleet_plan(const struct mori_fleet *fleet);
void mori_print_fleet_outcome(const struct mori_fleet *fleet);

void mori_print_setup_json(const struct mori_setup *setup);

#endif
