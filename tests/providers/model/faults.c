/* Faults, which begin at a time or after a number of requests. ../run has their syntax. */
#include "model.h"

#define ANY (-1)

enum action {
	DOWN,
	DROP,
	STALL,
	FATAL,
	ERROR,
	CORRUPT,
	CLEAR,
	NODE,
	NIC,
	PID,
	QPN,
	AT,
	AFTER,
	FOR
};

struct fault {
	LIST_ENTRY(fault) link;
	enum action action;
	enum ibv_wc_status status;
	int64_t node, nic, pid, qp;
	int64_t begins, span, ends;
	int64_t after; /* requests that are still to pass */
	enum {
		WAITING,
		ON,
		OVER
	} state;
};

static LIST_HEAD(, fault) faults;

static bool is_on_nic(const struct fault *fault, const struct nic *nic)
{
	return (fault->node == ANY || fault->node == nic->node) &&
	       (fault->nic == ANY || fault->nic == nic->index);
}

static bool is_on_qp(const struct fault *fault, const struct qp *qp)
{
	return is_on_nic(fault, qp->object.context->nic) &&
	       (fault->pid == ANY || fault->pid == qp->object.context->pid) &&
	       (fault->qp == ANY || fault->qp == qp->object.id);
}

static void tell_contexts(const struct nic *nic, enum ibv_event_type type)
{
	struct context *context;

	LIST_FOREACH(context, &model.contexts, link)
		if (context->nic == nic)
			raise_event(context, NULL, type);
}

static void turn(struct fault *fault, bool on)
{
	int change = on ? 1 : -1;

	fault->state = on ? ON : OVER;
	fault->ends = fault->span ? model.now + fault->span : NEVER;
	for (struct nic *nic = model.nics; nic < model.nics + model.nic_count; nic++) {
		if (!is_on_nic(fault, nic))
			continue;
		nic->dropping += fault->action == DROP ? change : 0;
		nic->stalled += fault->action == STALL ? change : 0;
		if (fault->action == DOWN && (nic->down += change) == on) {
			write_port_state(nic);
			tell_contexts(nic, on ? IBV_EVENT_PORT_ERR : IBV_EVENT_PORT_ACTIVE);
		} else if (fault->action == FATAL && (nic->dead = on)) {
			tell_contexts(nic, IBV_EVENT_DEVICE_FATAL);
		}
	}
}

int64_t run_faults(void)
{
	int64_t due = NEVER;
	struct fault *fault;

	LIST_FOREACH(fault, &faults, link) {
		if (fault->state == WAITING && !fault->after && fault->begins <= model.now) {
			turn(fault, true);
		} else if (fault->state == ON && fault->ends <= model.now) {
			turn(fault, false);
			due = model.now;
		}
		if (fault->state == ON)
			due = MIN(due, fault->ends);
		else if (fault->state == WAITING && !fault->after)
			due = MIN(due, fault->begins);
	}
	return due;
}

/* Without a span, an error or a corruption hits one request. */
static bool hits(struct fault *fault, enum action action, const struct qp *qp)
{
	if (fault->action != action || fault->state != ON || !is_on_qp(fault, qp))
		return false;
	if (!fault->span)
		fault->state = OVER;
	return true;
}

void count_for_faults(struct qp *qp, struct request *request)
{
	struct fault *fault;

	LIST_FOREACH(fault, &faults, link) {
		if (hits(fault, ERROR, qp))
			request->status = fault->status;
		if (fault->state == WAITING && fault->after && is_on_qp(fault, qp) &&
		    !--fault->after && fault->begins <= model.now)
			turn(fault, true);
	}
}

bool take_corruption(const struct qp *qp)
{
	struct fault *fault;

	LIST_FOREACH(fault, &faults, link)
		if (hits(fault, CORRUPT, qp))
			return true;
	return false;
}

static void clear_faults(void)
{
	struct fault *fault;

	LIST_FOREACH(fault, &faults, link) {
		if (fault->state == ON)
			turn(fault, false);
		fault->state = OVER;
	}
}

/* Those that a requester can get on every card. */
static bool is_status(double value)
{
	static const int statuses[] = { IBV_WC_LOC_LEN_ERR,	 IBV_WC_LOC_QP_OP_ERR,
					IBV_WC_LOC_PROT_ERR,	 IBV_WC_BAD_RESP_ERR,
					IBV_WC_REM_INV_REQ_ERR,	 IBV_WC_REM_ACCESS_ERR,
					IBV_WC_REM_OP_ERR,	 IBV_WC_RETRY_EXC_ERR,
					IBV_WC_RNR_RETRY_EXC_ERR };

	for (size_t i = 0; i < COUNT_OF(statuses); i++)
		if (value == statuses[i])
			return true;
	return false;
}

static const char *parse(char *text, struct fault *fault)
{
	static char *const words[] = { "down",	  "drop",  "stall", "fatal", "error",
				       "corrupt", "clear", "node",  "nic",   "pid",
				       "qp",	  "at",	   "after", "for",   NULL };
	int64_t *const fields[] = {
		[NODE] = &fault->node, [NIC] = &fault->nic,   [PID] = &fault->pid,
		[QPN] = &fault->qp,    [AT] = &fault->begins, [AFTER] = &fault->after,
		[FOR] = &fault->span
	};

	for (bool first = true; first || *text; first = false) {
		char *value = NULL, *end = NULL;
		int word = getsubopt(&text, words, &value);
		double number = value ? strtod(value, &end) : 0;

		if (word < 0 || first != (word <= CLEAR))
			return "expected down, drop, stall, fatal, error, corrupt or clear, and then any of node, nic, pid, qp, at, after and for";
		if ((word == ERROR || !first) != !!value ||
		    (value && (*end || end == value || !(number >= 0 && number < 1e9))))
			return "a number is missing, wrong or out of place";
		if (word == ERROR && !is_status(number))
			return "the status must be 1, 2, 4, 7, or 9 to 13";
		if (first) {
			fault->action = word;
			fault->status = number;
		} else {
			*fields[word] = number * (word == AT || word == FOR ? SECOND : 1);
		}
	}
	return NULL;
}

const char *add_fault(const char *text)
{
	struct fault fault = { .node = ANY, .nic = ANY, .pid = ANY, .qp = ANY }, *kept;
	const char *problem;
	char copy[256];

	snprintf(copy, sizeof(copy), "%s", text);
	problem = parse(copy, &fault);
	if (problem)
		return problem;
	if (!find_nic(MAX(fault.node, 0), MAX(fault.nic, 0)))
		return "there is no such NIC";
	if (fault.action == CLEAR) {
		clear_faults();
		return NULL;
	}
	fault.begins += model.now;
	kept = allocate(sizeof(*kept));
	*kept = fault;
	LIST_INSERT_HEAD(&faults, kept, link);
	return NULL;
}
