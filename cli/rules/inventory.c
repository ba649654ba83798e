/* Step 1: which NICs there are, and whether any is missing. */
#include "cli/model/qos.h"
#include "cli/rules/gpus.h"
#include "cli/rules/siblings.h"

static void report_none(struct mori_case *c)
{
	MORI_AUTO_TEXT struct mori_text present = { 0 };

	mori_each_fact(nic, c->node, NODE_NICS)
		mori_text_item(&present, ", ", "%s", mori_fact_text(nic, NIC_NAME, "?"));
	if (mori_fact_true(c->run->facts, RUN_TCP)) {
		mori_skip(c, "RDMA was not judged: TCP was asked for, and there is no fabric NIC");
	} else if (present.length) {
		mori_fail(c, "the device list '%s' leaves no NIC; this node has %s",
			  mori_fact_text(c->node, CHOICE_LIST, ""), mori_text_get(&present));
		mori_fix(c, "correct --devices or MORI_RDMA_DEVICES");
	} else {
		mori_fail(c, "no RDMA NIC was found on the PCI bus or in /sys/class/infiniband");
	}
}

static void fabric_nics_exist(struct mori_case *c)
{
	static const char *const bases[][2] = {
		{ "named", "as named" },
		{ "nearest", "those nearest to the GPUs" },
		{ "largest", "the largest group of one model" },
	};
	int count = mori_count_fabric_functions(c->node);
	MORI_AUTO_TEXT struct mori_text names = { 0 };

	if (!mori_known(c, c->node, NODE_NICS, "the list of NICs"))
		return;
	if (!count) {
		report_none(c);
		return;
	}
	mori_each_fact(nic, c->node, NODE_NICS)
		if (mori_fact_true(nic, NIC_FABRIC))
			mori_text_item(&names, ", ", "%s", mori_fact_text(nic, NIC_NAME, "?"));
	for (size_t i = 0; i < ARRAY_SIZE(bases); i++)
		if (mori_fact_is(c->node, CHOICE_BASIS, bases[i][0]))
			mori_pass(c, "%d fabric NIC%s, %s: %s", count, count == 1 ? "" : "s",
				  bases[i][1], mori_text_get(&names));
	if (mori_fact_is(c->node, CHOICE_BASIS, "tie"))
		mori_info(
			c,
			"it is a tie which NICs form the fabric, so all %d candidates are checked "
			"(choose with --devices): %s",
			count, mori_text_get(&names));
}

static void named_nics_exist(struct mori_case *c)
{
	const char *list = mori_fact_text(c->node, CHOICE_LIST, "");
	json_t *absent = mori_fact(c->node, CHOICE_ABSENT);

	if (!*list || !mori_count_fabric_functions(c->node))
		return;
	if (!json_array_size(absent))
		mori_pass(c, "every NIC in the device list is present");
	mori_each(name, absent) {
		if (strchr(list, '^')) {
			mori_info(c, "the device list leaves out %s, which is not here",
				  mori_json_text(name, "", "?"));
		} else if (!mori_fact_is(c->node, CHOICE_BASIS, "named")) {
			mori_info(c,
				  "no name in the device list is known here, so it was not used");
		} else {
			c->device = json_string_value(name);
			mori_fail(c, "it is in the device list, but this node has no such NIC");
		}
	}
}

static void list_incidental(struct mori_case *c)
{
	mori_each_fact(nic, c->node, NODE_NICS) {
		mori_case_at_nic(c, c->node, nic);
		if (mori_fact_false(nic, NIC_FABRIC))
			mori_info(c, "incidental, and not judged: %s",
				  mori_fact_text(nic, NIC_INCIDENTAL, "no reason was given"));
	}
}

/* NICs of a fabric model count even when left out: they have not vanished. */
static int count_nics_near(const json_t *node, const json_t *gpu)
{
	int count = 0;

	mori_each_fact(name, gpu, GPU_NEAR) {
		json_t *near = mori_node_nic(node, json_string_value(name));

		count += near && mori_is_of_fabric_model(node, near);
	}
	return count;
}

static void every_gpu_has_its_nic(struct mori_case *c)
{
	json_t *gpus = mori_fact(c->node, NODE_GPUS), *counts = json_array();
	size_t agreeing, total = json_array_size(gpus);
	long majority;

	mori_each(gpu, gpus)
		json_array_append_new(counts, json_integer(count_nics_near(c->node, gpu)));
	majority = json_integer_value(mori_most_common(counts, &agreeing));
	/* Half the switches without a NIC is a design; one or two is a loss. */
	if (majority && 2 * agreeing > total) {
		mori_each(gpu, gpus) {
			long own = json_integer_value(json_array_get(counts, gpu_index));

			c->device = mori_fact_text(gpu, DEVICE_PCI, NULL);
			if (own >= majority)
				mori_pass(c, "a fabric NIC shares its PCIe switch");
			else
				mori_fail(
					c,
					"a NIC is missing from the PCI bus: this GPU's switch has %ld "
					"fabric NICs, and those of %zu other GPUs have %ld",
					own, agreeing, majority);
		}
	}
	json_decref(counts);
}

static void count_is_as_expected(struct mori_case *c)
{
	long expected = mori_fact_int(c->run->facts, RUN_EXPECT_NICS, -1);
	int count = mori_count_fabric_functions(c->node), present = 0;

	/* A device list narrows what is checked, and not what the node has. */
	mori_each(nic, mori_fact_is(c->node, CHOICE_BASIS, "named") ? mori_fact(c->node, NODE_NICS)
								    : NULL)
		present += mori_is_of_fabric_model(c->node, nic);
	if (expected < 0) {
		if (mori_fact_is(c->node, CHOICE_BASIS, "nearest"))
			every_gpu_has_its_nic(c);
	} else if (count == expected) {
		mori_pass(c, "%d fabric NICs, as the profile expects", count);
	} else if (count < expected && present >= expected) {
		mori_pass(
			c,
			"the device list takes %d of the %ld fabric NICs that the profile expects",
			count, expected);
	} else {
		mori_fail(c, "%d fabric NICs, but the profile expects %ld", count, expected);
		if (count > expected)
			mori_fix(
				c,
				"name the fabric NICs with --devices or MORI_RDMA_DEVICES, or correct EXPECT_NICS in the profile");
	}
}

static void nics_have_their_gpus(struct mori_case *c)
{
	mori_each_fact(nic, c->node, NODE_NICS) {
		if (!mori_nic_lost_gpu(c, nic))
			continue;
		mori_case_at_nic(c, c->node, nic);
		mori_warn(c, "it is of the fabric's model, but its GPU is gone from the PCI bus");
	}
}

static void drivers_are_loaded(struct mori_case *c)
{
	mori_each_fact(nic, c->node, NODE_NICS) {
		const struct mori_vendor_ops *vendor = mori_vendor_of(nic);

		if (!vendor || !mori_fact_true(nic, NIC_FABRIC))
			continue;
		/* A built-in driver may have no folder in /sys/module; its devices prove it. */
		if (mori_fact_true(nic, NIC_HAS_DEVICE) ||
		    mori_fact_true(nic, NIC_RDMA_MODULE_LOADED)) {
			mori_pass(c, "%s is loaded", vendor->rdma_module);
			continue;
		}
		mori_fail(c, "the RDMA driver %s is not loaded", vendor->rdma_module);
		mori_fix(c, "on the host: sudo modprobe -a %s %s", vendor->ethernet_module,
			 vendor->rdma_module);
	}
}

static void functions_have_devices(struct mori_case *c)
{
	mori_each_fact(nic, c->node, NODE_NICS) {
		const char *driver = mori_fact_text(nic, DEVICE_DRIVER, NULL);

		if (!mori_fact_true(nic, NIC_FABRIC))
			continue;
		mori_case_at_nic(c, c->node, nic);
		if (mori_fact_true(nic, NIC_HAS_DEVICE)) {
			mori_pass(c, "it has an RDMA device");
			continue;
		}
		mori_fail(c, "it is on the PCI bus, %s%s, but has no RDMA device",
			  driver ? "bound to " : "with no driver bound", driver ? driver : "");
		mori_fix(
			c,
			"see why its driver failed: sudo dmesg | grep %s; check that RDMA is enabled "
			"in its firmware, and that firmware and driver are of one release",
			mori_shell_word(c, mori_fact_text(nic, DEVICE_PCI, "?")));
	}
}

const struct mori_rule mori_inventory_rules[] = {
	{ "nic.fabric", MORI_PER_NODE, fabric_nics_exist, "a job needs at least one RDMA NIC",
	  "check that the cards show in lspci; to test without RDMA: mori check --transport tcp localhost",
	  .required = true },
	{ "nic.named", MORI_PER_NODE, named_nics_exist,
	  "a job does not start, or uses fewer NICs, when its device list names one that is absent",
	  "correct --devices or MORI_RDMA_DEVICES; if the name is right, the NIC has vanished" },
	{ "nic.incidental", MORI_PER_NODE, list_incidental,
	  "management and storage NICs are listed, but never fail a node" },
	{ "nic.count", MORI_PER_NODE, count_is_as_expected,
	  "a NIC that fell off the bus leaves its GPU without a rail",
	  "look for PCIe errors with 'mori diagnose', then power cycle the node (this ends its "
	  "jobs) or reseat the card; if it is built this way, set EXPECT_NICS in the profile" },
	{ "nic.gpu", MORI_PER_NODE, nics_have_their_gpus,
	  "a GPU that fell off the bus leaves no trace but its NIC, which would pass for a spare",
	  MORI_POWER_CYCLE "; if it is built this way, set EXPECT_GPUS in the profile",
	  "gpu.count" },
	{ "nic.driver", MORI_PER_NODE, drivers_are_loaded,
	  "without its RDMA driver a NIC carries only ordinary Ethernet", "load the driver" },
	{ "nic.device", MORI_PER_NODE, functions_have_devices,
	  "a NIC whose driver failed is invisible to jobs, which then run short of a rail",
	  "read the kernel log", "nic.driver,kernel.nic_firmware,kernel.pcie,pcie.present" },
	{ 0 },
};
