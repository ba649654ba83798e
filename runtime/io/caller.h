/* The target's side: an engine that has dialled this one. */
#ifndef MORI_IO_CALLER_H
#define MORI_IO_CALLER_H

#include "runtime/io/engine.h"
#include "runtime/io/gate.h"

struct mori_io_identity {
	LIST_ENTRY(mori_io_identity) link;
	uint64_t sender, instance; /* the first is the hash of its key */
	bool superseded, removed;
	bool unconfirmed; /* its removal has not returned 0 yet */
};

struct mori_io_caller {
	TAILQ_ENTRY(mori_io_caller) link;
	struct mori_io_engine *engine;
	struct mori_io_channel channel;
	struct mori_io_identity *identity; /* NULL until its whole hello has arrived */
	bool trusted;			   /* it has shown that of a memory */
	bool unwanted; /* it was accepted only to be told that descriptors have run out */
	bool ended;    /* it has no rights left, and stays only while it may be in a copy */
	LIST_HEAD(, mori_io_grant) grants;
	LIST_HEAD(, mori_io_served_path) paths;
	uint64_t revocations;		      /* sent on this connection */
	uint64_t notifications, acknowledged; /* likewise counted */
	/* If it is on this node; else NULL and -1. */
	struct mori_io_gate *gate;
	int pidfd;
};

/* caller.c, for the control thread. */
int mori_io_listen(struct mori_io_engine *engine, struct mori_endpoint *at);
void mori_io_caller_accept(struct mori_io_engine *engine);
void mori_io_caller_receive(struct mori_io_caller *caller);
/* Frees those that have failed. */
void mori_io_callers_tend(struct mori_io_engine *engine, bool tick);
/* Answers a message about @subject, a route or a path, with an error. */
void mori_io_caller_deny(struct mori_io_caller *caller, enum mori_io_message kind, uint64_t subject,
			 int err, const char *why);
/* Ends all its rights, and tells it why. */
void mori_io_caller_refuse(struct mori_io_caller *caller, int err, const char *why);
/* A bit for each rail on which it has a path. */
uint32_t mori_io_caller_rails(const struct mori_io_caller *caller);

/* grant.c */
void mori_io_on_lookup(struct mori_io_caller *caller, struct mori_codec *in);
void mori_io_on_release(struct mori_io_caller *caller, struct mori_codec *in);
void mori_io_on_by_wire(struct mori_io_caller *caller, struct mori_codec *in);
/* Tells its users that @memory is going. Grants stay until the direct ones have let go. */
void mori_io_grants_revoke(struct mori_io_memory *memory);
/* The same for all that @caller has, and will ever have. */
void mori_io_grants_end(struct mori_io_caller *caller);
/* Frees the revoked ones that are no longer used; all of them, if the caller is @gone. */
void mori_io_grants_tend(struct mori_io_caller *caller, bool gone);

/* identity.c. They last as long as the engine. */
struct mori_io_identity *mori_io_identity_find(const struct mori_io_engine *engine, uint64_t sender,
					       uint64_t instance);
/* Makes it the latest of its key, with all rights. NULL if there is no memory. */
struct mori_io_identity *mori_io_identity_admit(struct mori_io_engine *engine, uint64_t sender,
						uint64_t instance);
void mori_io_identities_free(struct mori_io_engine *engine);

/* notification.c. @flushed starts as zeros for each read of the connection. */
void mori_io_on_notify(struct mori_io_caller *caller, struct mori_codec *in,
		       uint32_t flushed[MORI_IO_MAX_GPUS]);
/* Acknowledges as many as the inbox has room for. */
void mori_io_notifications_acknowledge(struct mori_io_caller *caller);

#endif
