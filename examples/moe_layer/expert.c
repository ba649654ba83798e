/* An expert: out = in + down(silu(gate(in)) * up(in)), in bf16 with fp32 sums. */
#include "examples/moe_layer/kernels.h"

#include "kernels/ep/router.h"

#define TILE EXPERT_TILE
#define THREADS (MORI_LANES == 1 ? 1 : EXPERT_GPU_THREADS)
/* The cells of a tile that one thread sums. */
#define CELLS (TILE * TILE / THREADS)

/* The odd width keeps a column out of a single bank. */
struct tiles {
	float in[TILE][TILE + 1], weights[TILE][TILE + 1];
};

/* A tile of one expert's outputs: where it starts, and the size of the whole. */
struct tile {
	uint32_t expert, row, column, rows, columns;
};

MORI_INLINE float widen(uint16_t value)
{
	return mori_float_of((uint32_t)value << 16);
}

MORI_INLINE uint16_t narrow(float value)
{
	return mori_to_bf16((mori_floats)mori_splat(mori_bits_of(value)))[0];
}

MORI_INLINE float silu(float x)
{
	float small = router_exp(x < 0 ? x : -x);

	return x * (x < 0 ? small : 1) / (1 + small);
}

/* Gate, up and down are all this: @sums = in x weights^T, over @depth elements. */
MORI_INLINE void project(float sums[CELLS], const struct expert_launch *launch, struct tile tile,
			 MORI_GLOBAL const uint16_t *in, MORI_GLOBAL const uint16_t *weights,
			 uint32_t depth, struct mori_thread self, struct tiles *tiles)
{
	in += ((uint64_t)tile.expert * launch->group_rows + tile.row) * depth;
	weights += ((uint64_t)tile.expert * tile.columns + tile.column) * depth;
	for (uint32_t i = 0; i < CELLS; i++)
		sums[i] = 0;
	for (uint32_t start = 0; start < depth; start += TILE) {
		for (uint32_t cell = self.index; cell < TILE * TILE; cell += THREADS) {
			uint32_t line = cell / TILE, k = cell % TILE, at = line * depth + start + k;
			bool inside = start + k < depth;

			tiles->in[line][k] =
				inside && tile.row + line < tile.rows ? widen(in[at]) : 0;
			tiles->weights[line][k] = inside && tile.column + line < tile.columns
							  ? widen(weights[at])
							  : 0;
		}
		mori_block_sync();
		for (uint32_t i = 0, cell = self.index; i < CELLS; i++, cell += THREADS)
			for (uint32_t k = 0; k < TILE; k++)
				sums[i] +=
					tiles->in[cell / TILE][k] * tiles->weights[cell % TILE][k];
		mori_block_sync();
	}
}

/* Tile number @index of all experts' outputs. Past the last, the expert is out of range. */
MORI_INLINE struct tile tile_at(const struct expert_launch *launch, uint32_t columns,
				uint32_t index)
{
	uint32_t across = mori_divide_up(columns, TILE);
	uint32_t down = mori_divide_up(launch->group_rows, TILE), expert = index / across / down;

	return (struct tile){ expert, index / across % down * TILE, index % across * TILE,
			      expert < launch->experts ? (uint32_t)launch->counts[expert] : 0,
			      columns };
}

/* Where a thread's cell number @i lies in the output, or -1 if it is past the edge. */
MORI_INLINE int64_t place_of(const struct expert_launch *launch, struct tile tile, uint32_t i,
			     struct mori_thread self)
{
	uint32_t cell = self.index + i * THREADS;
	uint32_t row = tile.row + cell / TILE, column = tile.column + cell % TILE;

	if (row >= tile.rows || column >= tile.columns)
		return -1;
	return ((int64_t)tile.expert * launch->group_rows + row) * tile.columns + column;
}

MORI_INLINE void gate_and_up(const struct expert_launch *launch, struct mori_thread self,
			     struct tiles *tiles)
{
	for (uint32_t index = self.block;; index += self.blocks) {
		struct tile tile = tile_at(launch, launch->inner, index);
		float gate[CELLS], up[CELLS];

		if (tile.expert >= launch->experts)
			return;
		if (tile.row >= tile.rows)
			continue;
		project(gate, launch, tile, launch->in, launch->gate, launch->hidden, self, tiles);
		project(up, launch, tile, launch->in, launch->up, launch->hidden, self, tiles);
		for (uint32_t i = 0; i < CELLS; i++) {
			int64_t at = place_of(launch, tile, i, self);

			if (at >= 0)
				launch->middle[at] = narrow(silu(gate[i]) * up[i]);
		}
	}
}

/* A token's weights add up to 1, so combine's sum holds the residual exactly once. */
MORI_INLINE void down_and_residual(const struct expert_launch *launch, struct mori_thread self,
				   struct tiles *tiles)
{
	for (uint32_t index = self.block;; index += self.blocks) {
		struct tile tile = tile_at(launch, launch->hidden, index);
		float down[CELLS];

		if (tile.expert >= launch->experts)
			return;
		if (tile.row >= tile.rows)
			continue;
		project(down, launch, tile, launch->middle, launch->down, launch->inner, self,
			tiles);
		for (uint32_t i = 0; i < CELLS; i++) {
			int64_t at = place_of(launch, tile, i, self);

			if (at >= 0)
				launch->out[at] = narrow(widen(launch->in[at]) + down[i]);
		}
	}
}

#define KERNELS(X)                                                                                 \
	X(expert_gate_and_up, gate_and_up, struct expert_launch, struct tiles)                     \
	X(expert_down, down_and_residual, struct expert_launch, struct tiles)

MORI_PROGRAM(KERNELS)
