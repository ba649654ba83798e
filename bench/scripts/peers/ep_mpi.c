/*
 * Dispatch and combine as one writes them with MPI: pack, MPI_Alltoallv, add. The shape is that of
 * mori bench-ep --dtype fp8_e4m3. Prints the median microseconds of each phase.
 */
#include <mpi.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum {
	HIDDEN = 7168,
	EXPERTS = 256,
	TOP_K = 8,
	SCALES = 32,
	MOST_RANKS = 64,
	ROUNDS = 31
};

struct token {
	uint8_t row[HIDDEN];
	int32_t ids[TOP_K];
	float weights[TOP_K], scales[SCALES];
	int32_t origin;
};

typedef uint16_t result[HIDDEN];

struct job {
	int rank, ranks, tokens;
	struct token *own, *packed, *received;
	result *results, *returned, *sums;
	uint64_t *destinations;
	int sending[MOST_RANKS], sent_at[MOST_RANKS], receiving[MOST_RANKS],
		received_at[MOST_RANKS];
	MPI_Datatype token_type, result_type;
};

static void *allocate(size_t count, size_t size)
{
	void *memory = aligned_alloc(64, (count * size + 63) / 64 * 64);

	if (!memory) {
		MPI_Abort(MPI_COMM_WORLD, 2);
		exit(2);
	}
	return memset(memory, 0, count * size);
}

static void dispatch(struct job *job)
{
	int next[MOST_RANKS];

	memset(job->sending, 0, sizeof(job->sending));
	for (int token = 0; token < job->tokens; token++) {
		uint64_t ranks = 0;

		for (int slot = 0; slot < TOP_K; slot++)
			ranks |= UINT64_C(1) << job->own[token].ids[slot] / (EXPERTS / job->ranks);
		job->destinations[token] = ranks;
		for (; ranks; ranks &= ranks - 1)
			job->sending[__builtin_ctzll(ranks)]++;
	}
	MPI_Alltoall(job->sending, 1, MPI_INT, job->receiving, 1, MPI_INT, MPI_COMM_WORLD);
	for (int rank = 1; rank < job->ranks; rank++) {
		job->sent_at[rank] = job->sent_at[rank - 1] + job->sending[rank - 1];
		job->received_at[rank] = job->received_at[rank - 1] + job->receiving[rank - 1];
	}
	memcpy(next, job->sent_at, sizeof(next));
	for (int token = 0; token < job->tokens; token++)
		for (uint64_t ranks = job->destinations[token]; ranks; ranks &= ranks - 1)
			job->packed[next[__builtin_ctzll(ranks)]++] = job->own[token];
	MPI_Alltoallv(job->packed, job->sending, job->sent_at, job->token_type, job->received,
		      job->receiving, job->received_at, job->token_type, MPI_COMM_WORLD);
}

static float widen(uint16_t code)
{
	uint32_t bits = (uint32_t)code << 16;
	float value;

	memcpy(&value, &bits, sizeof(value));
	return value;
}

static uint16_t narrow(float value)
{
	uint32_t bits;

	memcpy(&bits, &value, sizeof(bits));
	return (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

static void combine(struct job *job)
{
	int next[MOST_RANKS];

	MPI_Alltoallv(job->results, job->receiving, job->received_at, job->result_type,
		      job->returned, job->sending, job->sent_at, job->result_type, MPI_COMM_WORLD);
	memcpy(next, job->sent_at, sizeof(next));
	for (int token = 0; token < job->tokens; token++) {
		float sum[HIDDEN] = { 0 };

		for (uint64_t ranks = job->destinations[token]; ranks; ranks &= ranks - 1) {
			const uint16_t *row = job->returned[next[__builtin_ctzll(ranks)]++];

			for (int i = 0; i < HIDDEN; i++)
				sum[i] += widen(row[i]);
		}
		for (int i = 0; i < HIDDEN; i++)
			job->sums[token][i] = narrow(sum[i]);
	}
}

static void prepare(struct job *job)
{
	size_t rows = (size_t)job->tokens * job->ranks;

	job->own = allocate(job->tokens, sizeof(struct token));
	job->packed = allocate(rows, sizeof(struct token));
	job->received = allocate(rows, sizeof(struct token));
	job->results = allocate(rows, sizeof(result));
	job->returned = allocate(rows, sizeof(result));
	job->sums = allocate(job->tokens, sizeof(result));
	job->destinations = allocate(job->tokens, sizeof(uint64_t));
	MPI_Type_contiguous(sizeof(struct token), MPI_BYTE, &job->token_type);
	MPI_Type_contiguous(sizeof(result), MPI_BYTE, &job->result_type);
	MPI_Type_commit(&job->token_type);
	MPI_Type_commit(&job->result_type);
	srandom(job->rank + 1);
	for (int token = 0; token < job->tokens; token++) {
		for (int i = 0; i < HIDDEN; i++)
			job->own[token].row[i] = random() % 4;
		for (int slot = 0; slot < TOP_K; slot++)
			job->own[token].ids[slot] = random() % EXPERTS;
		job->own[token].origin = job->rank * job->tokens + token;
	}
}

/* Experts that give back each element as it came, so a sum is that times the number of ranks. */
static int is_right(struct job *job)
{
	int last = job->ranks - 1, right = 1;

	dispatch(job);
	for (int row = 0; row < job->received_at[last] + job->receiving[last]; row++)
		for (int i = 0; i < HIDDEN; i++)
			job->results[row][i] = narrow(job->received[row].row[i]);
	combine(job);
	for (int token = 0; token < job->tokens; token++)
		for (int i = 0; i < HIDDEN; i++)
			right &= widen(job->sums[token][i]) ==
				 job->own[token].row[i] *
					 __builtin_popcountll(job->destinations[token]);
	return right;
}

static int by_value(const void *a, const void *b)
{
	return (*(const double *)a > *(const double *)b) -
	       (*(const double *)a < *(const double *)b);
}

int main(int argc, char **argv)
{
	struct job job = { .tokens = argc == 2 ? strtol(argv[1], NULL, 10) : 0 };
	double times[2][ROUNDS];

	MPI_Init(&argc, &argv);
	MPI_Comm_rank(MPI_COMM_WORLD, &job.rank);
	MPI_Comm_size(MPI_COMM_WORLD, &job.ranks);
	if (job.tokens < 1 || job.ranks > MOST_RANKS || EXPERTS % job.ranks) {
		fputs("usage: mpirun -n 1|2|4|...|64 ep_mpi TOKENS\n", stderr);
		MPI_Abort(MPI_COMM_WORLD, 64);
		return 64;
	}
	prepare(&job);
	if (!is_right(&job))
		MPI_Abort(MPI_COMM_WORLD, 1);
	for (int i = 0; i < 2 * ROUNDS; i++) {
		double start;

		MPI_Barrier(MPI_COMM_WORLD);
		start = MPI_Wtime();
		(i % 2 ? combine : dispatch)(&job);
		times[i % 2][i / 2] = (MPI_Wtime() - start) * 1e6 / job.ranks;
	}
	MPI_Allreduce(MPI_IN_PLACE, times, 2 * ROUNDS, MPI_DOUBLE, MPI_SUM, MPI_COMM_WORLD);
	for (int phase = 0; phase < 2 && job.rank == 0; phase++) {
		qsort(times[phase], ROUNDS, sizeof(double), by_value);
		printf("%.1f\n", times[phase][ROUNDS / 2]);
	}
	return MPI_Finalize();
}
