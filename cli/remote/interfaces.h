/* This node's IP interfaces: the rails of --transport tcp, and the way to its control traffic. */
#ifndef MORI_REMOTE_INTERFACES_H
#define MORI_REMOTE_INTERFACES_H

#include <net/if.h>
#include <stdbool.h>
#include <stdint.h>

struct mori_interface {
	char name[IF_NAMESIZE];
	uint8_t address[16];
};

/** mori_interface_by_name() - false if it has no address; IPv4 is preferred */
bool mori_interface_by_name(const char *name, struct mori_interface *out);

/** mori_interface_toward() - the one that the kernel would send from; sends nothing */
bool mori_interface_toward(const char *address, struct mori_interface *out);

/**
 * mori_interface_for_control() - the one by which other nodes most likely reach this one
 * @fd: the control connection, or -1
 *
 * It is that of @fd or the ssh login, else of the default route, else any, and loopback last.
 */
void mori_interface_for_control(int fd, struct mori_interface *out);

#endif
