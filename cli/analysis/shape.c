#include "cli/analysis/shape.h"

const char *const mori_shape_names[] = { "full", "rail-only", "unknown", "partial", "dead" };

/* One pair test. Each cell stands for both directions. */
struct paths {
	int rows, columns;
	uint8_t cells[MORI_MAX_PORTS][MORI_MAX_PORTS];
	int in_row[MORI_MAX_PORTS], in_column[MORI_MAX_PORTS]; /* pairs reached */
	int probed, reached;
};

/* A pair that passes only small packets has a path. */
static bool is_reached(enum mori_outcome outcome)
{
	return outcome != MORI_NOT_RUN && outcome != MORI_NO_PATH;
}

static bool reach_the_same(const struct paths *paths, int row, int other)
{
	for (int column = 0; column < paths->columns; column++)
		if (is_reached(paths->cells[row][column]) !=
		    is_reached(paths->cells[other][column]))
			return false;
	return true;
}

/*
 * Rails are separate groups, each whole in itself and all of one size. Unequal groups are a cut
 * through a full fabric, such as one leaf without its uplinks.
 */
static bool is_equal_groups(const struct paths *paths)
{
	int size = 0, groups = 0;

	for (int row = 0; row < paths->rows; row++) {
		int alike = 0, earlier = 0;

		for (int other = 0; other < paths->rows && paths->in_row[row]; other++) {
			alike += reach_the_same(paths, row, other);
			earlier += other < row && reach_the_same(paths, row, other);
		}
		for (int column = 0; column < paths->columns; column++)
			if (is_reached(paths->cells[row][column]) &&
			    paths->in_column[column] != alike)
				return false;
		groups += alike && !earlier;
		size = MAX(size, MAX(alike, paths->in_row[row]));
	}
	/* NICs that reach nothing fill the groups that are short. */
	return groups * size <= MAX(paths->rows, paths->columns);
}

/* A NIC that reaches nothing is a separate fault, and is ignored here. */
static enum mori_shape classify(const struct paths *paths)
{
	int gaps = 0, unprobed = 0;

	if (!paths->reached)
		return paths->probed ? MORI_SHAPE_DEAD : MORI_SHAPE_UNKNOWN;
	for (int row = 0; row < paths->rows; row++) {
		for (int column = 0; column < paths->columns; column++) {
			if (!paths->in_row[row] || !paths->in_column[column])
				continue;
			gaps += paths->cells[row][column] == MORI_NO_PATH;
			unprobed += paths->cells[row][column] == MORI_NOT_RUN;
		}
	}
	if (!gaps)
		return unprobed ? MORI_SHAPE_UNKNOWN : MORI_SHAPE_FULL;
	return is_equal_groups(paths) ? MORI_SHAPE_RAIL_ONLY : MORI_SHAPE_PARTIAL;
}

/* One working pair among several NICs on both agents fits either kind of fabric. */
static bool is_lone_pair(const struct paths *paths)
{
	return paths->reached == 1 && paths->rows > 1 && paths->columns > 1;
}

static struct paths read_paths(const struct mori_mesh *mesh, const struct mori_pair_test *pair_test)
{
	struct mori_grid out = mori_mesh_grid(mesh, pair_test, false, false);
	struct mori_grid back = mori_mesh_grid(mesh, pair_test, true, false);
	struct paths paths = { out.rows, out.columns };

	for (int row = 0; row < out.rows; row++) {
		for (int column = 0; column < out.columns; column++) {
			enum mori_outcome outcome = mori_pair_outcome(
				mori_grid_at(&out, row, column), mori_grid_at(&back, column, row));

			paths.cells[row][column] = outcome;
			paths.in_row[row] += is_reached(outcome);
			paths.in_column[column] += is_reached(outcome);
			paths.probed += outcome != MORI_NOT_RUN;
			paths.reached += is_reached(outcome);
		}
	}
	free(out.cells);
	free(back.cells);
	return paths;
}

struct mori_fabric mori_fabric_read(const struct mori_mesh *mesh)
{
	struct mori_fabric fabric = { MORI_SHAPE_UNKNOWN, MORI_SHAPE_UNKNOWN };
	int votes[MORI_SHAPE_DEAD + 1] = { 0 }, pair_tests = 0, lone_pairs = 0;
	bool has_silent_nic = false;

	for (int i = 0; i < mesh->pair_test_count; i++) {
		struct paths paths;

		if (mori_pair_test_is_local(&mesh->pair_tests[i]))
			continue;
		paths = read_paths(mesh, &mesh->pair_tests[i]);
		if (is_lone_pair(&paths))
			lone_pairs++;
		else
			votes[classify(&paths)]++;
		pair_tests++;
		for (int row = 0; row < paths.rows; row++)
			has_silent_nic |= !paths.in_row[row];
		for (int column = 0; column < paths.columns; column++)
			has_silent_nic |= !paths.in_column[column];
	}
	if (votes[MORI_SHAPE_RAIL_ONLY] > votes[MORI_SHAPE_FULL])
		fabric.design = MORI_SHAPE_RAIL_ONLY;
	else if (votes[MORI_SHAPE_FULL])
		fabric.design = MORI_SHAPE_FULL;
	fabric.only_rails = fabric.design == MORI_SHAPE_RAIL_ONLY ||
			    (fabric.design == MORI_SHAPE_UNKNOWN && lone_pairs);
	if (votes[MORI_SHAPE_UNKNOWN] == pair_tests)
		fabric.state = MORI_SHAPE_UNKNOWN;
	else if (votes[MORI_SHAPE_DEAD] == pair_tests)
		fabric.state = MORI_SHAPE_DEAD;
	else if (has_silent_nic || votes[fabric.design] < pair_tests)
		fabric.state = MORI_SHAPE_PARTIAL;
	else
		fabric.state = fabric.design;
	return fabric;
}

void mori_fabric_exports(const struct mori_run *run, json_t *env)
{
	if (run->mesh.tcp || mori_fabric_read(&run->mesh).design != MORI_SHAPE_RAIL_ONLY)
		return;
	mori_json_set_text(env, "MORI_ENABLE_RAIL_ONLY", "1");
	mori_json_set_text(env, "MORI_IO_RAIL_AFFINITY", "1");
}
