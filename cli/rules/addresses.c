/* IP addresses that more than one NIC has, within a node or across nodes. Linear in the NICs. */
#include "cli/rules/addresses.h"

#include <stdlib.h>

#include "cli/model/run.h"

#define MOST_NAMED 4

/* Returns a new array. Release 0.1 kept only a NIC's best GID. */
static json_t *addresses_of(json_t *nic)
{
	if (mori_json(nic, "addresses") || mori_json_true(nic, "infiniband") ||
	    !mori_json_false(nic, "gid.link_local"))
		return json_incref(mori_json(nic, "addresses"));
	return json_pack("[{sO?sO?sO?}]", "address", mori_json(nic, "gid.address"), "netdev",
			 mori_json(nic, "netdev"), "vrf",
			 mori_json_true(nic, "ip.in_vrf") ? mori_json(nic, "netdev") : NULL);
}

static bool agree(const json_t *a, const json_t *b, const char *path)
{
	return mori_json_is(a, path, mori_json_text(b, path, NULL));
}

static bool differ(const json_t *a, const json_t *b, const char *path)
{
	return mori_json(a, path) && mori_json(b, path) && !agree(a, b, path);
}

/* A holder is a node, one of its NICs, and that NIC's entry for the address. */
static bool clash(const json_t *a, const json_t *b)
{
	json_t *node = mori_json(a, "node"), *other = mori_json(b, "node");

	/* Two RDMA devices may share a bond, and each VRF is a network of its own. */
	if (node == other)
		return !agree(a, b, "entry.netdev") &&
		       mori_same_or_null(mori_json_text(a, "entry.vrf", NULL),
					 mori_json_text(b, "entry.vrf", NULL));
	/* A machine is in the run twice if it was saved twice, or seen from a container too. */
	if (agree(node, other, "id"))
		return !mori_nodes_are_one(node, other) && differ(a, b, "nic.pci");
	/* A namesake is the same machine after a reboot, unless its NIC shows it to be a clone. */
	return !agree(node, other, "hostname") || differ(a, b, "nic.guid");
}

/* Adds the holder to its address's entry, unless it is one that is named there already. */
static void add_holder(json_t *all, json_t *node, json_t *nic, json_t *entry)
{
	const char *address = mori_json_text(entry, "address", "");
	json_t *holder = json_pack("{sOsOsO}", "node", node, "nic", nic, "entry", entry), *holders;
	bool distinct = true;

	if (!json_object_get(all, address))
		mori_json_add_array(all, address);
	holders = json_object_get(all, address);
	for (size_t i = 0; i < MIN(json_array_size(holders), MOST_NAMED); i++)
		distinct &= clash(json_array_get(holders, i), holder);
	if (distinct)
		json_array_append(holders, holder);
	json_decref(holder);
}

static void name_holders(json_t *holders, const char *address, json_t *duplicates)
{
	size_t count = json_array_size(holders);
	struct mori_text text = { 0 };

	for (size_t i = 0; i < MIN(count, MOST_NAMED); i++)
		mori_text_item(&text, i + 1 == count ? " and " : ", ", "%s %s",
			       mori_json_text(json_array_get(holders, i), "node.name", "?"),
			       mori_json_text(json_array_get(holders, i), "nic.name", "?"));
	if (count > MOST_NAMED)
		mori_text_add(&text, " and %zu more", count - MOST_NAMED);
	mori_json_set_format(duplicates, address, "%s %s have %s", text.data,
			     count == 2 ? "both" : "all", address);
	mori_text_free(&text);
}

json_t *mori_duplicate_addresses(const struct mori_run *run)
{
	json_t *all = json_object(), *duplicates = json_object(), *holders;
	const char *address;

	mori_each(node, mori_json(run->facts, "nodes")) {
		mori_each(nic, mori_json(node, "nics")) {
			json_t *addresses = addresses_of(nic);

			mori_each(entry, addresses)
				add_holder(all, node, nic, entry);
			json_decref(addresses);
		}
	}
	json_object_foreach(all, address, holders)
		if (*address && json_array_size(holders) > 1)
			name_holders(holders, address, duplicates);
	json_decref(all);
	return duplicates;
}

static void judge_address(struct mori_case *c, const json_t *entry)
{
	const char *address = mori_json_text(entry, "address", "");
	json_t *duplicate = json_object_get(mori_json(c->memo, "duplicates"), address);

	if (duplicate) {
		mori_fail(c, "%s", json_string_value(duplicate));
		c->findings->items[c->latest].names_itself = true;
	} else if (mori_json_true(entry, "dad_failed")) {
		mori_fail(c, "another host on its link answered for %s", address);
		mori_fix(
			c,
			"find that host with 'ndisc6 %s %s', give one of the two another address, and add this one again",
			mori_shell_word(c, address),
			mori_shell_word(c, mori_json_text(entry, "netdev", "INTERFACE")));
	} else if (mori_known(c, c->nic, "addresses", "whether its other addresses are its own")) {
		mori_pass(c, "no other NIC that was read has its address");
	}
}

static void addresses_are_its_own(struct mori_case *c)
{
	json_t *addresses = addresses_of(c->nic);

	if (!mori_json(c->memo, "duplicates"))
		json_object_set_new(c->memo, "duplicates", mori_duplicate_addresses(c->run));
	mori_each(entry, addresses)
		judge_address(c, entry);
	json_decref(addresses);
}

const struct mori_rule mori_address_rules[] = {
	{ MORI_ADDRESS_RULE, MORI_PER_NIC, addresses_are_its_own,
	  "whichever holder answers ARP last gets the packets, and the other looks like a dead cable",
	  "give each of them an address of its own, also in the network configuration that is applied at boot" },
	{ 0 },
};
