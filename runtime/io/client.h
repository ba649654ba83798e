/* The target's view of a client: an engine that has connected to this engine. */
#ifndef MORI_IO_CLIENT_H
#define MORI_IO_CLIENT_H

#include "runtime/io/engine.h"
#include "runtime/io/gate.h"

struct mori_io_identity {
	LIST_ENTRY(mori_io_identity) link;
	uint64_t sender, instance; /* sender is the hash of the engine's key */
	bool superseded, removed;
	bool unconfirmed; /* mori_io_peer_remove() has not yet returned 0 for it */
};

struct mori_io_client {
	TAILQ_ENTRY(mori_io_client) link;
	struct mori_io_engine *engine;
	struct mori_io_channel channel;
	struct mori_io_identity *identity; /* NULL until its whole hello has arrived */
	bool trusted;			   /* has presented the secret of some memory */
	bool out_of_fds; /* accepted only to be told that descriptors have run out */
	bool ended;	 /* has no access left; kept while it may be in a copy */
	LIST_HEAD(, mori_io_grant) grants;
	LIST_HEAD(, mori_io_served_path) paths;
	uint64_t revocations;	       /* sent on this connection */
	uint64_t notifications, acked; /* on this connection */
	/* For a client on this node; else NULL and negative. */
	struct mori_io_gate *gate;
	int pidfd;
};

/* client.c, for the control thread. */
int mori_io_listen(struct mori_io_engine *engine, struct mori_endpoint *at);
void mori_io_client_accept(struct mori_io_engine *engine);
void mori_io_client_receive(struct mori_io_client *client);
/* Frees the clients that have failed or disconnected. */
void mori_io_clients_service(struct mori_io_engine *engine, bool tick);
/* Replies with an error to a message about @subject, a route or a path. */
void mori_io_client_deny(struct mori_io_client *client, enum mori_io_message kind, uint64_t subject,
			 int err, const char *why);
/* Revokes all the client's access, and sends it the reason. */
void mori_io_client_refuse(struct mori_io_client *client, int err, const char *why);
/* A bit for each rail on which the client has a path. */
uint32_t mori_io_client_rails(const struct mori_io_client *client);

/* grant.c */
void mori_io_on_lookup(struct mori_io_client *client, struct mori_codec *in);
void mori_io_on_release(struct mori_io_client *client, struct mori_codec *in);
void mori_io_on_by_wire(struct mori_io_client *client, struct mori_codec *in);
void mori_io_on_register(struct mori_io_client *client, struct mori_codec *in);
/* Answers the clients that wait for the rkeys of @rail. */
void mori_io_grants_answer(struct mori_io_memory *memory, int rail, int err, const char *why);
/* Revokes every grant of @memory. A direct grant stays until its client has released the memory. */
void mori_io_grants_revoke(struct mori_io_memory *memory);
/* Revokes all the client's grants, and shuts its gate. */
void mori_io_grants_end(struct mori_io_client *client);
/* Frees the revoked grants that are no longer used; all grants, if the client is @gone. */
void mori_io_grants_service(struct mori_io_client *client, bool gone);

/* chunk_socket.c, for the control thread. Serving releases the lock. */
int mori_io_chunks_offer(struct mori_io_memory *memory, struct mori_gpu_ipc *ipc);
void mori_io_chunks_serve(struct mori_io_engine *engine);

/* identity.c. Identities last as long as the engine. */
struct mori_io_identity *mori_io_identity_find(const struct mori_io_engine *engine, uint64_t sender,
					       uint64_t instance);
/* Makes the instance the latest of its key, with full access. NULL if memory ran out. */
struct mori_io_identity *mori_io_identity_admit(struct mori_io_engine *engine, uint64_t sender,
						uint64_t instance);
void mori_io_identities_free(struct mori_io_engine *engine);

/* notification.c. @flushed starts as zeros for each read of the connection. */
void mori_io_on_notify(struct mori_io_client *client, struct mori_codec *in,
		       uint32_t flushed[MORI_IO_MAX_GPUS]);
/* Acks as many notifications as the inbox has room for. */
void mori_io_notifications_ack(struct mori_io_client *client);

#endif
