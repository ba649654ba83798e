#include "cli/probe/survey.h"

#define BEST_LIKENESS 3

struct matching {
	const struct mori_mesh *mesh;
	struct mori_pair *pairs;
	int rows, columns;
	int row_of[MORI_MAX_PORTS], column_of[MORI_MAX_PORTS]; /* -1 without a partner */
	bool visited[MORI_MAX_PORTS];
};

static struct mori_pair *pair_at(const struct matching *m, int row, int column)
{
	return &m->pairs[row * m->columns + column];
}

static bool works(const struct matching *m, int row, int column)
{
	const struct mori_pair *pair = pair_at(m, row, column);

	return mori_pair_outcome(&pair->out, &pair->back) == MORI_ARRIVED;
}

/* Among paths that work, the one that a job would take shares a subnet, or else a position. */
static int likeness(const struct matching *m, int row, int column)
{
	const struct mori_probe *probe = &pair_at(m, row, column)->out;

	return 2 * mori_same(m->mesh->ports[probe->from].subnet, m->mesh->ports[probe->to].subnet) +
	       (row == column);
}

static void join(struct matching *m, int row, int column)
{
	m->row_of[column] = row;
	m->column_of[row] = column;
}

static bool reaches_nothing(const struct matching *m, int row, int column)
{
	for (int i = 0; i < m->columns; i++)
		if (works(m, row, i))
			return false;
	for (int i = 0; i < m->rows; i++)
		if (works(m, i, column))
			return false;
	return true;
}

static void join_alike(struct matching *m, bool (*allowed)(const struct matching *, int, int))
{
	for (int wanted = BEST_LIKENESS; wanted >= 0; wanted--)
		for (int row = 0; row < m->rows; row++)
			for (int column = 0; column < m->columns && m->column_of[row] < 0; column++)
				if (m->row_of[column] < 0 && likeness(m, row, column) == wanted &&
				    allowed(m, row, column))
					join(m, row, column);
}

/* Finds @row a partner by moving others to partners that also work. */
static bool make_room(struct matching *m, int row)
{
	for (int column = 0; column < m->columns; column++) {
		if (m->visited[column] || !works(m, row, column))
			continue;
		m->visited[column] = true;
		if (m->row_of[column] < 0 || make_room(m, m->row_of[column])) {
			join(m, row, column);
			return true;
		}
	}
	return false;
}

static void mark(const struct matching *m, int row, int column)
{
	pair_at(m, row, column)->out.rail = pair_at(m, row, column)->back.rail = true;
}

/* A port whose own partner is faulty still gets a figure, from one that is taken. */
static void share_partners(struct matching *m)
{
	for (int row = 0; row < m->rows; row++) {
		for (int column = 0; column < m->columns; column++) {
			if ((m->column_of[row] >= 0 && m->row_of[column] >= 0) ||
			    !works(m, row, column))
				continue;
			join(m, row, column);
			mark(m, row, column);
		}
	}
}

void mori_rails_choose(const struct mori_mesh *mesh, struct mori_pair *pairs, int rows, int columns)
{
	struct matching m = { mesh, pairs, rows, columns };

	memset(m.row_of, -1, sizeof(m.row_of));
	memset(m.column_of, -1, sizeof(m.column_of));
	join_alike(&m, works);
	for (int row = 0; row < rows; row++) {
		memset(m.visited, 0, sizeof(m.visited));
		if (m.column_of[row] < 0)
			make_room(&m, row);
	}
	join_alike(&m, reaches_nothing);
	for (int row = 0; row < rows; row++)
		if (m.column_of[row] >= 0)
			mark(&m, row, m.column_of[row]);
	share_partners(&m);
}
