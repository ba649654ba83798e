#include "tests/ep/harness.h"

#include <getopt.h>
#include <math.h>
#include <stdarg.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <unistd.h>

#include "bench/ep/numbers.h"
#include "runtime/base/clock.h"
#include "runtime/base/env.h"
#include "runtime/ep/ep.h"

#define MOST_KEPT 4096

enum mori_device_kind test_device = MORI_DEVICE_CPU;
int test_cases = 40, test_most_ranks = 18;
unsigned test_waves = 2;
uint64_t test_seed = 1;
bool test_together;
const char *test_transport = "tcp";
int test_node_ranks;

static const char *label = "", *running = "";
static struct {
	void *host, *device;
	struct mori_ep_truth *truth;
} kept[MOST_KEPT];
static atomic_int kept_count;

void test_fail(const char *file, int line, const char *format, ...)
{
	va_list args;

	flockfile(stdout);
	printf("not ok - %s%s\n# %s:%d: ", label, running, file, line);
	va_start(args, format);
	vprintf(format, args);
	va_end(args);
	printf("\n# the seed is %llu\n", (unsigned long long)test_seed);
	fflush(stdout);
	_exit(1);
}

void test_equal(const char *file, int line, const char *what, long long seen, long long expected)
{
	if (seen != expected)
		test_fail(file, line, "%s is %lld; expected %lld", what, seen, expected);
}

void test_result(const char *file, int line, int result, int expected, const char *part)
{
	if (result != expected || !strstr(mori_last_error(), part))
		test_fail(file, line, "got %d and '%s'; expected %d and '%s'", result,
			  mori_last_error(), expected, part);
}

static int node_ranks_for(int ranks)
{
	int size = MAX(ranks / (2 + (int)(test_seed % 2)), 1);

	while (ranks % size)
		size--;
	return test_node_ranks == TEST_ANY_NODES ? size : test_node_ranks;
}

struct mori_ep_plan test_plan(int ranks)
{
	bool rail_only = false;

	OK(mori_env_bool("MORI_ENABLE_RAIL_ONLY", &rail_only));
	return (struct mori_ep_plan){
		.ranks = ranks,
		.rail_only = rail_only,
		.node_ranks = node_ranks_for(ranks),
		.config = { sizeof(struct mori_ep_config), .max_tokens = 12, .hidden = 200,
			    .local_experts = 3, .top_k = 4, .dispatch_dtype = MORI_DTYPE_BF16,
			    .combine_dtype = MORI_DTYPE_BF16, .scale_bytes = 6, .grid.blocks = 2 },
		.seed = test_seed,
	};
}

struct mori_ep_team *test_start(int ranks, size_t heap_bytes, double timeout)
{
	struct mori_shmem_config config = { sizeof(config),
					    .ranks = ranks,
					    .device = test_device,
					    .heap_bytes = heap_bytes,
					    .timeout_seconds = timeout,
					    .ranks_per_node = node_ranks_for(ranks) };
	struct mori_ep_team *team = calloc(1, sizeof(*team));

	CHECK(team);
	OK(mori_shmem_create_id(&config.id));
	if (mori_ep_team_open(team, &config, ranks))
		FAIL("%s", *team->error ? team->error : mori_last_error());
	return team;
}

struct mori_ep_team *test_start_plan(const struct mori_ep_plan *plan)
{
	struct mori_ep_team *team;
	size_t bytes;

	OK(mori_ep_plan_heap_bytes(plan, &bytes));
	team = test_start(plan->ranks, bytes, 0);
	if (mori_ep_team_init(team, plan))
		FAIL("%s", team->error);
	return team;
}

struct mori_ep_team *test_start_nodes(const struct mori_ep_plan *plan)
{
	struct mori_ep_team *team;

	test_node_ranks = plan->node_ranks;
	team = test_start_plan(plan);
	test_node_ranks = 0;
	return team;
}

void test_stop(struct mori_ep_team *team)
{
	if (mori_ep_team_wrong(team))
		FAIL("%s", mori_ep_team_wrong(team));
	for (int i = 0; i < kept_count; i++) {
		free(kept[i].host);
		mori_gpu_free(team->gpu, MORI_GPU_MEMORY_DEVICE, kept[i].device);
		mori_ep_truth_free(kept[i].truth);
	}
	memset(kept, 0, sizeof(kept));
	kept_count = 0;
	mori_ep_team_close(team);
	free(team);
}

static int do_work(struct mori_ep_member *member, const void *work)
{
	(*(void (*const *)(struct mori_ep_member *))work)(member);
	return 0;
}

void test_each(struct mori_ep_team *team, void (*work)(struct mori_ep_member *member))
{
	OK(mori_ep_team_each(team, do_work, &work));
}

void test_launched(struct mori_ep_member *member)
{
	if (test_device != MORI_DEVICE_CPU)
		OK(mori_shmem_host_barrier(member->shmem));
}

static int keep(void)
{
	int index = atomic_fetch_add_explicit(&kept_count, 1, memory_order_relaxed);

	CHECK(index < MOST_KEPT);
	return index;
}

void *test_array(struct mori_gpu *gpu, const void *data, size_t bytes)
{
	void **array = &kept[keep()].device;

	OK(mori_gpu_alloc(gpu, MORI_GPU_MEMORY_DEVICE, bytes, array));
	OK(data ? mori_gpu_copy(gpu, *array, data, bytes) : mori_gpu_fill(gpu, *array, 0, bytes));
	return *array;
}

void *test_read(struct mori_gpu *gpu, const void *array, size_t bytes)
{
	void *copy = kept[keep()].host = malloc(bytes + 1);

	CHECK(copy);
	OK(mori_gpu_copy(gpu, copy, array, bytes));
	return copy;
}

struct mori_ep_truth *test_truth(const struct mori_ep_plan *plan, int tokens, int round)
{
	struct mori_ep_truth *truth = kept[keep()].truth =
		mori_ep_truth_create(plan, tokens, round);

	CHECK(truth);
	return truth;
}

void test_set_deadline(struct mori_ep_member *member, double seconds)
{
	member->ep->link.timeout = seconds * mori_gpu_info(member->gpu)->clock_hz;
}

void test_expect_no_rows(struct mori_ep_member *member, int code, const char *part)
{
	REFUSED(mori_ep_synchronize(member->ep, member->stream), code, part);
	EQUAL(*(int32_t *)test_read(member->gpu, member->buffers.count, sizeof(int32_t)), 0);
}

void test_expect_no_sums(struct mori_ep_member *member, int code, const char *part)
{
	size_t elements = (size_t)member->combine.tokens * member->plan->config.hidden;
	const uint16_t *out;

	REFUSED(mori_ep_synchronize(member->ep, member->stream), code, part);
	out = test_read(member->gpu, member->combine.out, elements * sizeof(*out));
	for (size_t i = 0; i < elements; i++)
		CHECK(isnan(mori_reference_decode(MORI_DTYPE_BF16, out[i])));
}

/* A part that starts with ^ leaves tests out. With no other part, all the rest are chosen. */
static bool is_chosen(const char *name, char **parts)
{
	bool any = false, named = false;

	for (char **part = parts; *part; part++) {
		if (**part == '^' && strstr(name, *part + 1))
			return false;
		any |= **part != '^';
		named |= strstr(name, *part) != NULL;
	}
	return named || !any;
}

static void read_options(int argc, char **argv)
{
	long value = 0;
	int option;

	while ((option = getopt(argc, argv, "gl:n:r:s:tT:w:")) != -1) {
		if (option == '?' ||
		    (strchr("nrsw", option) && mori_parse_long(optarg, 1, INT32_MAX, &value)))
			FAIL("usage: %s [-gt] [-l LABEL] [-n CASES] [-r RANKS] [-s SEED] [-T TRANSPORT] [-w WAVES] [[^]PART OF A NAME...]",
			     argv[0]);
		test_device = option == 'g' ? MORI_DEVICE_AUTO : test_device;
		test_together |= option == 't';
		test_transport = option == 'T' ? optarg : test_transport;
		label = option == 'l' ? optarg : label;
		test_cases = option == 'n' ? value : test_cases;
		test_most_ranks = option == 'r' ? value : test_most_ranks;
		test_seed = option == 's' ? (uint64_t)value : test_seed;
		test_waves = option == 'w' ? value : test_waves;
	}
}

int main(int argc, char **argv)
{
	const struct test *const tables[] = { number_tests,    shmem_tests,    call_tests,
					      fault_tests,     trace_tests,    case_tests,
					      network_tests,   mask_tests,     jam_tests,
					      agreement_tests, refusal_tests,  size_tests,
					      order_tests,     survivor_tests, detour_tests,
					      option_tests,    proxy_tests,    large_tests,
					      stopped_tests,   rounds_tests,   ibgda_tests };
	int devices, planned = 0;
	size_t count;

	setvbuf(stdout, NULL, _IOLBF, 0);
	mori_log_set_level(MORI_LOG_OFF);
	setenv("MORI_SOCKET_IFNAME", "lo", 1);
	/* Short deadlines are for kernels, not for ranks that start slowly. */
	setenv("MORI_BOOTSTRAP_TIMEOUT", "100", 1);
	setenv("CUDA_DEVICE_MAX_CONNECTIONS", "32", 1);
	setenv("GPU_MAX_HW_QUEUES", "16", 1);
	read_options(argc, argv);
	setenv("MORI_SHMEM_TRANSPORT", test_transport, 1);
	if (test_device == MORI_DEVICE_AUTO) {
		struct mori_gpu *gpu;

		OK(mori_device_find(&test_device, &devices));
		if (test_device == MORI_DEVICE_CPU)
			return 77;
		/* Left open, so that the driver keeps its context from test to test. */
		OK(mori_gpu_open(test_device, 0, &gpu));
	}
	count = ARRAY_SIZE(tables) - 3 * (!argv[optind] || *argv[optind] == '^');
	for (size_t i = 0; i < count; i++)
		for (const struct test *test = tables[i]; test->name; test++)
			planned += is_chosen(test->name, argv + optind);
	CHECK(planned);
	printf("1..%d\n", planned);
	for (size_t i = 0; i < count; i++) {
		for (const struct test *test = tables[i]; test->name; test++) {
			int64_t start = mori_now();

			if (!is_chosen(test->name, argv + optind))
				continue;
			running = test->name;
			if (tables[i] == large_tests && test_why_not_large()) {
				printf("ok - %s%s # skip %s\n", label, running,
				       test_why_not_large());
				continue;
			}
			test->run();
			printf("ok - %s%s (%.1f s)\n", label, running, (mori_now() - start) * 1e-9);
		}
	}
	return 0;
}
