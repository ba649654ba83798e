#ifndef MORI_PROBE_RAILS_H
#define MORI_PROBE_RAILS_H

#include "cli/probe/survey.h"

/**
 * mori_rails_choose() - mark the pairs that are rails, by what is reachable and never by name
 * @pairs: @rows times @columns, by row
 *
 * Every port that reaches anything is in a rail that works. Ports that reach nothing are paired
 * with each other, as the rails that should be there.
 */
void mori_rails_choose(const struct mori_mesh *mesh, struct mori_pair *pairs, int rows,
		       int columns);

#endif
