#include "examples/moe_layer/model.h"

#include <math.h>
#include <stdbool.h>
#include <stdlib.h>

#include "bench/ep/numbers.h"

static double widen(uint16_t value)
{
	return mori_reference_decode(MORI_DTYPE_BF16, value);
}

static void fill(void *array, size_t bytes, double largest, unsigned short seed[3])
{
	for (size_t i = 0; i < bytes / sizeof(uint16_t); i++)
		((uint16_t *)array)[i] =
			mori_reference_encode(MORI_DTYPE_BF16, largest * (2 * erand48(seed) - 1));
}

static void add_expert(struct model *model, int token, int expert, double weight)
{
	double middle[INNER];

	for (int i = 0; i < INNER; i++) {
		double gate = 0, up = 0;

		for (int k = 0; k < HIDDEN; k++) {
			gate += widen(model->gate[expert][i][k]) * widen(model->tokens[token][k]);
			up += widen(model->up[expert][i][k]) * widen(model->tokens[token][k]);
		}
		middle[i] = gate / (1 + exp(-gate)) * up;
	}
	for (int k = 0; k < HIDDEN; k++)
		for (int i = 0; i < INNER; i++)
			model->expected[token][k] +=
				weight * widen(model->down[expert][k][i]) * middle[i];
}

static bool is_chosen(const float *logits, int expert)
{
	int better = 0;

	for (int other = 0; other < ALL_EXPERTS; other++)
		better += logits[other] > logits[expert];
	return better < TOP_K;
}

static void compute_expected(struct model *model, int token)
{
	const float *logits = model->logits[token];
	double total = 0;

	for (int k = 0; k < HIDDEN; k++)
		model->expected[token][k] = widen(model->tokens[token][k]);
	for (int expert = 0; expert < ALL_EXPERTS; expert++)
		total += is_chosen(logits, expert) ? expf(logits[expert]) : 0;
	for (int expert = 0; expert < ALL_EXPERTS; expert++)
		if (is_chosen(logits, expert))
			add_expert(model, token, expert, expf(logits[expert]) / total);
}

void model_make(struct model *model)
{
	unsigned short seed[3] = { 1, 2, 3 };

	fill(model->tokens, sizeof(model->tokens), 1, seed);
	fill(model->gate, sizeof(model->gate), 4 / sqrt(HIDDEN), seed);
	fill(model->up, sizeof(model->up), 4 / sqrt(HIDDEN), seed);
	fill(model->down, sizeof(model->down), 2 / sqrt(INNER), seed);
	for (int token = 0; token < ALL_TOKENS; token++) {
		for (int expert = 0; expert < ALL_EXPERTS; expert++)
			model->logits[token][expert] = 4 * erand48(seed);
		compute_expected(model, token);
	}
}

double model_error(const struct model *model, const uint16_t *out)
{
	double worst = 0;

	for (int token = 0; token < ALL_TOKENS; token++) {
		double error = 0, added = 0;

		for (int k = 0; k < HIDDEN; k++) {
			error += pow(widen(out[token * HIDDEN + k]) - model->expected[token][k], 2);
			added += pow(model->expected[token][k] - widen(model->tokens[token][k]), 2);
		}
		worst = isnan(error) ? INFINITY : fmax(worst, sqrt(error / added));
	}
	return worst;
}
