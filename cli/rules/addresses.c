/* IP addresses that more than one NIC has, within a node or across nodes. Linear in the NICs. */
#include "cli/rules/addresses.h"

#include "cli/model/run.h"

#define MOST_NAMED 4

/* Returns a new array. Release 0.1 kept only a NIC's best GID. */
static json_t *addresses_of(json_t *nic)
{
	if (mori_fact(nic, NIC_ADDRESSES) || mori_fact_true(nic, NIC_INFINIBAND) ||
	    !mori_fact_false(mori_fact(nic, NIC_GID), GID_LINK_LOCAL))
		return json_incref(mori_fact(nic, NIC_ADDRESSES));
	return json_pack("[{sO?sO?sO?}]", "address",
			 mori_fact(mori_fact(nic, NIC_GID), GID_ADDRESS), "netdev",
			 mori_fact(nic, NIC_NETDEV), "vrf",
			 mori_fact_true(nic, NIC_IN_VRF) ? mori_fact(nic, NIC_NETDEV) : NULL);
}

static bool differ(const json_t *a, const json_t *b, enum mori_fact fact)
{
	return mori_fact(a, fact) && mori_fact(b, fact) && !mori_fact_same(a, b, fact);
}

/* An owner is a "node", one of its NICs ("nic"), and that NIC's "entry" for the address. */
static bool clash(const json_t *a, const json_t *b)
{
	json_t *node = mori_json(a, "node"), *other = mori_json(b, "node");
	json_t *entry = mori_json(a, "entry"), *other_entry = mori_json(b, "entry");
	json_t *nic = mori_json(a, "nic"), *other_nic = mori_json(b, "nic");

	/* Two RDMA devices may share a bond, and each VRF is a network of its own. */
	if (node == other)
		return !mori_fact_same(entry, other_entry, ADDRESS_NETDEV) &&
		       mori_same_or_null(mori_fact_text(entry, ADDRESS_VRF, NULL),
					 mori_fact_text(other_entry, ADDRESS_VRF, NULL));
	/* A machine is in the run twice if it was saved twice, or seen from a container too. */
	if (mori_fact_same(node, other, NODE_ID))
		return !mori_nodes_are_one(node, other) && differ(nic, other_nic, DEVICE_PCI);
	/* A namesake is the same machine after a reboot, unless its NIC shows it to be a clone. */
	return !mori_fact_same(node, other, NODE_HOSTNAME) || differ(nic, other_nic, NIC_GUID);
}

/* Adds the owner to its address's entry, unless it is one that is named there already. */
static void add_owner(json_t *all, json_t *node, json_t *nic, json_t *entry)
{
	const char *address = mori_fact_text(entry, ADDRESS_IP, "");
	json_t *owner = json_pack("{sOsOsO}", "node", node, "nic", nic, "entry", entry), *owners;
	bool distinct = true;

	if (!json_object_get(all, address))
		mori_json_add_array(all, address);
	owners = json_object_get(all, address);
	for (size_t i = 0; i < MIN(json_array_size(owners), MOST_NAMED); i++)
		distinct &= clash(json_array_get(owners, i), owner);
	if (distinct)
		json_array_append(owners, owner);
	json_decref(owner);
}

static void name_owners(json_t *owners, const char *address, json_t *duplicates)
{
	size_t count = json_array_size(owners);
	MORI_AUTO_TEXT struct mori_text text = { 0 };

	for (size_t i = 0; i < MIN(count, MOST_NAMED); i++)
		mori_text_item(
			&text, i + 1 == count ? " and " : ", ", "%s %s",
			mori_fact_text(mori_json(json_array_get(owners, i), "node"), NODE_NAME,
				       "?"),
			mori_fact_text(mori_json(json_array_get(owners, i), "nic"), NIC_NAME, "?"));
	if (count > MOST_NAMED)
		mori_text_add(&text, " and %zu more", count - MOST_NAMED);
	mori_json_set_format(duplicates, address, "%s %s have %s", text.data,
			     count == 2 ? "both" : "all", address);
}

json_t *mori_duplicate_addresses(const struct mori_run *run)
{
	json_t *all = json_object(), *duplicates = json_object(), *owners;
	const char *address;

	mori_each_node(node, run) {
		mori_each_fact(nic, node, NODE_NICS) {
			MORI_AUTO_JSON json_t *addresses = addresses_of(nic);

			mori_each(entry, addresses)
				add_owner(all, node, nic, entry);
		}
	}
	json_object_foreach(all, address, owners)
		if (*address && json_array_size(owners) > 1)
			name_owners(owners, address, duplicates);
	json_decref(all);
	return duplicates;
}

static void judge_address(struct mori_case *c, const json_t *entry)
{
	const char *address = mori_fact_text(entry, ADDRESS_IP, "");
	json_t *duplicate = json_object_get(mori_json(c->memo, "duplicates"), address);

	if (duplicate) {
		mori_fail(c, "%s", json_string_value(duplicate));
		c->findings->items[c->latest].names_itself = true;
	} else if (mori_fact_true(entry, ADDRESS_DAD_FAILED)) {
		mori_fail(c, "another host on its link answered for %s", address);
		mori_fix(
			c,
			"find that host with 'ndisc6 %s %s', give one of the two another address, and add this one again",
			mori_shell_word(c, address),
			mori_shell_word(c, mori_fact_text(entry, ADDRESS_NETDEV, "INTERFACE")));
	} else if (mori_known(c, c->nic, NIC_ADDRESSES,
			      "whether its other addresses are its own")) {
		mori_pass(c, "no other NIC that was read has its address");
	}
}

static void addresses_are_its_own(struct mori_case *c)
{
	MORI_AUTO_JSON json_t *addresses = addresses_of(c->nic);

	if (!mori_json(c->memo, "duplicates"))
		json_object_set_new(c->memo, "duplicates", mori_duplicate_addresses(c->run));
	mori_each(entry, addresses)
		judge_address(c, entry);
}

const struct mori_rule mori_address_rules[] = {
	{ MORI_ADDRESS_RULE, MORI_PER_NIC, addresses_are_its_own,
	  "whichever owner answers ARP last gets the packets, and the other looks like a dead cable",
	  "give each of them an address of its own, also in the network configuration that is applied at boot" },
	{ 0 },
};
