/* What each QP has done, as a line of JSON. */
#include <inttypes.h>

#include "model.h"

/* The lines of the QPs that are gone. */
static FILE *past;
static char *past_text;
static size_t past_size;

static void print_by_opcode(FILE *stream, const char *name, const uint64_t values[OPCODES])
{
	static const char *const opcodes[] = { "write", "write_imm",	"send",	     "send_imm",
					       "read",	"compare_swap", "fetch_add", "nop" };
	uint64_t sum = 0;

	fprintf(stream, ", \"%s\": {", name);
	for (int i = 0; i < OPCODES; i++) {
		fprintf(stream, "\"%s\": %" PRIu64 ", ", opcodes[i], values[i]);
		sum += values[i];
	}
	fprintf(stream, "\"all\": %" PRIu64 "}", sum);
}

static void print_qp(FILE *stream, const struct qp *qp)
{
	const struct context *context = qp->object.context;
	const struct counters *counters = &qp->counters;

	fprintf(stream,
		"{\"node\": %d, \"nic\": %d, \"pid\": %d, \"qp\": %u, \"peer_nic\": %d, \"peer_qp\": %u, \"ring\": %u",
		context->nic->node, context->nic->index, context->pid, qp->object.id,
		qp->peer_nic ? qp->peer_nic->index : -1, qp->attr.dest_qp_num, qp->sq.entries);
#define PRINT(name) fprintf(stream, ", \"" #name "\": %" PRIu64, counters->name)
	PRINT(doorbells);
	PRINT(completions);
	PRINT(errors);
	PRINT(rejected);
	PRINT(reordered);
	PRINT(retries);
	print_by_opcode(stream, "requests", counters->requests);
	print_by_opcode(stream, "bytes", counters->bytes);
	fputs("}\n", stream);
}

void keep_counters(const struct qp *qp)
{
	if (!past && !(past = open_memstream(&past_text, &past_size)))
		fail("out of memory");
	print_qp(past, qp);
}

void print_counters(FILE *stream)
{
	struct context *context;
	struct object *object;

	if (past && !fflush(past))
		fwrite(past_text, 1, past_size, stream);
	LIST_FOREACH(context, &model.contexts, link)
		LIST_FOREACH(object, &context->objects, link)
			if (object->kind == QP)
				print_qp(stream, (struct qp *)object);
}
