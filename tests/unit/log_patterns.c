/* A line for every pattern of the kernel's log, as its driver words it. */
#include <stdlib.h>

#include "cli/collect/log_match.h"
#include "cli/collect/log_scan.h"
#include "cli/rules/rules.h"
#include "tests/unit/unit.h"

#define AT "0000:41:00.0"
#define MLX5 "mlx5_core " AT ": "
#define BNXT "bnxt_en " AT " enp65s0: "
#define IONIC "ionic " AT ": "
#define GPU "amdgpu " AT ": amdgpu: "
#define PORT "pcieport " AT ": "

static const char *const samples[][2] = {
	{ "boot", "Linux version 6.8.0-60-generic (gcc 13.3.0) #63-Ubuntu SMP" },
	{ "harmless", GPU "0 uncorrectable hardware errors detected in umc block" },
	{ "mlx5-recovered", MLX5 "health recovery succeeded" },
	{ "mlx5-late", MLX5 "cmd[0]: CREATE_CQ(0x400) recovered after timeout" },
	{ "mlx5-heartbeat", MLX5 "device's health compromised - reached miss count" },
	{ "mlx5-severe",
	  MLX5 "Health issue observed, firmware internal error, severity(3) ERROR:" },
	{ "mlx5-severe",
	  MLX5 "print_health_info:1:(pid 0): synd 0x8: unrecoverable hardware error" },
	{ "mlx5-health", MLX5 "Health issue observed, unrecognized error, severity(4) WARNING:" },
	{ "mlx5-fatal", MLX5 "Fatal error 1 detected" },
	{ "mlx5-command", MLX5 "QUERY_CQ(0x402) timeout. Will cause a leak of a command resource" },
	{ "mlx5-start", MLX5 "Firmware over 120000 MS in pre-initializing state, aborting" },
	{ "mlx5-register", MLX5 "ACCESS_REG(0x805) op_mod(0x1) failed, status bad parameter(0x3)" },
	{ "mlx5-refused", MLX5 "CREATE_MKEY(0x200) op_mod(0x0) failed, status bad parameter(0x3)" },
	{ "mlx5-cq-overrun", MLX5 "CQ error on CQN 0x4c, syndrome 0x1" },
	{ "mlx5-cq-access", MLX5 "CQ error on CQN 0x1, syndrome 0x2" },
	{ "mlx5-qp",
	  "infiniband mlx5_0: mlx5_0/1: QP 77 error: local protection error (0x51 0x0 0x1)" },
	{ "mlx5-cqe", MLX5 "Error cqe on cqn 0x10, ci 0x2, qn 0x3, opcode 0xd, syndrome 0x4" },
	{ "mlx5-create", "infiniband mlx5_0: create mkey failed" },
	{ "mlx5-power", MLX5 "Detected insufficient power on the PCIe slot (27W)." },
	{ "mlx5-module", MLX5 "Port module event[error]: module 0, Cable error, Bus stuck" },
	{ "bnxt-stall",
	  BNXT "QPLIB: check: FW STALL Detected. cmdq[0xe]=0x3 waited (102 > 100) msec" },
	{ "bnxt-slow", BNXT "rcfw timedout: cookie = 0x4, free_slots = 8" },
	{ "bnxt-refused", BNXT "QPLIB: cmdq[0x55]=0xf status 0x3" },
	{ "bnxt-modify", "infiniband bnxt_re0: Failed to modify HW QP" },
	{ "bnxt-limit", "infiniband bnxt_re0: Failed to create CQ -max exceeded" },
	{ "nic-region", "infiniband bnxt_re0: MR Size: 9000 > Max supported:8000" },
	{ "bnxt-gid", "infiniband bnxt_re0: Failed to add GID: 0xfffffff4" },
	{ "bnxt-no-rdma", BNXT "RoCE requires minimum 2 MSI-X vectors, but only 1 reserved" },
	{ "bnxt-silent", BNXT "Error (timeout: 500015) msg {0x23 0x1b} len:0" },
	{ "bnxt-request", BNXT "hwrm req_type 0x11b seq id 0x2c error 0x2" },
	{ "bnxt-asked-reset", BNXT "Solicited firmware reset event, data1: 0x1" },
	{ "bnxt-reset", BNXT "Non-fatal firmware reset event, data1: 0x1" },
	{ "nic-cooled", BNXT "Chip temperature has gone below the warning thermal threshold!" },
	{ "nic-hot", BNXT "Chip temperature has gone above the warning thermal threshold!" },
	{ "bnxt-optic", BNXT "Unqualified SFP+ module detected on port 0" },
	{ "ionic-recovered", IONIC "FW heartbeat restored at 55" },
	{ "ionic-heartbeat", IONIC "FW heartbeat stalled at 54" },
	{ "ionic-dead", IONIC "FW Up: LIFs restart failed - err -5" },
	{ "ionic-timeout", IONIC "DEVCMD IONIC_CMD_IDENTIFY (1) timeout after 5 secs" },
	{ "ionic-restart", IONIC "FW generation 0x10 -> 0x20" },
	{ "ionic-version", IONIC "ionic_rdma: Firmware RDMA Version 3" },
	{ "ionic-dcqcn", "infiniband ionic_0: dcqcn profile 1 not set, error -22" },
	{ "ionic-region", "infiniband rocep9s0: opcode 3 error 5" },
	{ "ionic-refused", "infiniband ionic_0: opcode 13 error 5" },
	{ "ionic-refused", IONIC "IONIC_CMD_Q_INIT (40) failed: IONIC_RC_EINVAL (-22)" },
	{ "ionic-admin", "infiniband ionic_0: bad cqe type 9" },
	{ "ionic-cmb", "infiniband ionic_0: could not place sq in cmb as required" },
	{ "pcie-slot-back", PORT "pciehp: Slot(3): Link Up" },
	{ "pcie-gone", PORT "pciehp: Slot(3): Link Down" },
	{ "link-up", IONIC "Link up - 400 Gbps" },
	{ "link-down", BNXT "NIC Link is Down" },
	{ "link-stuck", IONIC "Tx Timeout triggered - txq 3" },
	{ "gpu-signature", "[drm] *ERROR* get invalid ip discovery binary signature" },
	{ "gpu-init", GPU "hw_init of IP block <psp> failed -22" },
	{ "gpu-started", "[drm] Initialized amdgpu 3.59.0 for " AT " on minor 1" },
	{ "gpu-reset-done", GPU "GPU reset(2) succeeded!" },
	{ "gpu-reset-failed", GPU "GPU reset(2) failed" },
	{ "gpu-reset", GPU "GPU reset begin!" },
	{ "gpu-ring", GPU "ring sdma0 timeout, signaled seq=4, emitted seq=6" },
	{ "gpu-queues", GPU "qcm fence wait loop timeout expired" },
	{ "gpu-lost", GPU "device lost from bus!" },
	{ "gpu-uncorrectable", GPU "10 uncorrectable hardware errors detected in umc block" },
	{ "gpu-uncorrectable",
	  GPU "uncorrectable hardware error(ERREVENT_ATHUB_INTERRUPT) detected!" },
	{ "gpu-corrected", GPU "20 correctable hardware errors detected in umc block" },
	{ "gpu-pages", GPU "RAS records:300 exceed threshold:256" },
	{ "gpu-bar", GPU "Not enough PCI address space for a large BAR." },
	{ "gpu-small-bar", "[drm] Detected VRAM RAM=196592M, BAR=256M" },
	{ "gpu-skipped", "kfd kfd: amdgpu: skipped device 1002:74a1, PCI rejects atomics 1<2" },
	{ "gpu-atomics", GPU "PCIE atomic ops is not supported" },
	{ "gpu-page-fault", GPU "[gfxhub0] no-retry page fault (src_id:0 ring:40 vmid:3 pasid:7)" },
	{ "gpu-runlist", "amdgpu: No more XGMI SDMA queue to allocate" },
	{ "gpu-pin", "amdgpu: Failed to pin bo. ret -12" },
	{ "gpu-pinned-free", "WARNING: CPU: 3 PID: 9 at ttm_bo.c:326 ttm_bo_release+0x2a/0x30" },
	{ "gpu-restore",
	  "workqueue: svm_range_restore_work [amdgpu] hogged CPU for >10000us 4 times" },
	{ "iommu-translated", "iommu: Default domain type: Translated" },
	{ "iommu-fault", MLX5 "AMD-Vi: Event logged [IO_PAGE_FAULT domain=0x0001 address=0x0]" },
	{ "iommu-request",
	  "AMD-Vi: Event logged [INVALID_DEVICE_REQUEST device=41:00.0 pasid=0x0]" },
	{ "iommu-timeout", "AMD-Vi: Completion-Wait loop timed out" },
	{ "iommu-overflow", "AMD-Vi: IOMMU Event log restarting" },
	{ "pcie-recovered", PORT "AER: device recovery successful" },
	{ "pcie-limited",
	  MLX5 "126.024 Gb/s available PCIe bandwidth, limited by 16.0 GT/s PCIe x8" },
	{ "pcie-uncorrectable",
	  PORT "PCIe Bus Error: severity=Uncorrected (Fatal), type=Data Link" },
	{ "pcie-corrected", PORT "PCIe Bus Error: severity=Correctable, type=Physical Layer" },
	{ "pcie-contained", PORT "DPC: containment event, status:0x1f01" },
	{ "pcie-assigned", "pci " AT ": BAR 0 [mem 0x1000-0x1fff 64bit pref]: assigned" },
	{ "pcie-optional-bar", "pci " AT ": BAR 13: failed to assign [io  size 0x1000]" },
	{ "pcie-bar", "pci " AT ": BAR 0 [mem size 0x1000 64bit pref]: can't assign; no space" },
	{ "pcie-redirect",
	  MLX5 "ACS redirect is set between the client and provider (0000:05:00.0)" },
	{ "pcie-no-peer", MLX5 "cannot be used for peer-to-peer DMA as the client and provider" },
	{ "firmware-fatal", "{1}[Hardware Error]: event severity: fatal" },
	{ "firmware-earlier", "[Hardware Error]: event severity: fatal" },
	{ "firmware-recoverable", "{1}[Hardware Error]: event severity: recoverable" },
	{ "firmware-report", "Hardware error from APEI Generic Hardware Error Source: 512" },
	{ "mlx5-recovered", MLX5 "firmware version: 28.40.1000" },
	{ "mlx5-module-hot",
	  MLX5 "Port module event[error]: module 0, Cable error, High Temperature" },
	{ "mlx5-module-power", MLX5 "Port module event[error]: module 0, Power budget exceeded" },
	{ "bnxt-loaded", "bnxt_re: Broadcom NetXtreme-C/E RoCE Driver" },
	{ "bnxt-slow", BNXT "Non-Blocking QPLIB: cmdq[0x4]=0x3 waited (2000) msec bit 1" },
	{ "bnxt-pin", "infiniband bnxt_re0: bnxt_re_reg_user_mr: ib_umem_get failed! rc = -14" },
	{ "bnxt-dead", BNXT "Firmware reset aborted" },
	{ "ionic-restarted", IONIC "FW Up: LIFs restarted" },
	{ "gpu-loaded", "[drm] amdgpu kernel modesetting enabled." },
	{ "gpu-queue-reset", GPU "queue id 0x1 at pasid 0x8004 is reset" },
	{ "gpu-smu-hung", GPU "SMU is in hanged state, failed to send smu message!" },
	{ "gpu-smu", GPU "SMU: I'm not done with your previous command: SMN_C2PMSG_66:0x9" },
	{ "gpu-overheated", GPU "ERROR: GPU HW Critical Temperature Fault(aka CTF) detected!" },
	{ "gpu-power-cap", GPU "WARN: GPU is throttled, expect performance decrease. PPT." },
	{ "gpu-throttled",
	  GPU "WARN: GPU is throttled, expect performance decrease. PPT and HBM." },
	{ "gpu-poison", GPU "GPU reset for umc RAS poison consumption is issued!" },
	{ "gpu-deferred",
	  GPU "socket: 0, die: 1, 2 new deferred hardware errors detected in umc block" },
	{ "gpu-pages-allowed", GPU "But GPU can be operated due to bad_page_threshold = -1." },
	{ "gpu-pages-near", GPU "RAS records:240 exceeds 90% of threshold:256" },
	{ "xid-lost", "NVRM: GPU " AT ": GPU has fallen off the bus." },
	{ "xid-reset", "NVRM: Xid (PCI:0000:41:00): 48, pid=7, An uncorrectable double bit error" },
	{ "xid-job", "NVRM: Xid (PCI:0000:41:00): 13, pid=7, Graphics Exception" },
	{ "xid-cleanup", "NVRM: Xid (PCI:0000:41:00): 45, pid=7, Ch 00000010" },
	{ "xid", "NVRM: Xid (PCI:0000:41:00): 94, pid=7, Contained: SM (0x1)" },
	{ "pcie-nonfatal",
	  PORT "PCIe Bus Error: severity=Uncorrected (Non-Fatal), type=Transaction" },
	{ "aer-corrected", PORT "AER: aer_status: 0x00000040, aer_mask: 0x00000000" },
	{ "aer-fatal", PORT "AER: aer_uncor_severity: 0x00462030" },
	{ "aer-nonfatal", PORT "aer_status: 0x00004010, aer_mask: 0x00000010\n" PORT
			       "aer_uncor_severity: 0x00462030" },
	{ "aer-record", "{1}[Hardware Error]:   device_id: " AT },
	{ "pcie-no-handler", PORT "AER: can't recover (no error_detected callback)" },
	{ "pcie-unrecovered", PORT "AER: device recovery failed" },
	{ "host-page-retired",
	  "Memory failure: 0x1f: recovery action for free buddy page: Recovered" },
	{ "host-page-touched", "MCE: Killing a:7 due to hardware memory corruption fault at 7f00" },
	{ "host-uncorrected", "[Hardware Error]: Uncorrected, software containable error." },
	{ "host-latent", "[Hardware Error]: Deferred error, no action required." },
	{ "host-corrected", "[Hardware Error]: Corrected error, no action required." },
	{ "host-panic", "Kernel panic - not syncing: Fatal machine check" },
	{ "host-lockup", "NMI watchdog: Watchdog detected hard LOCKUP on cpu 3" },
	{ "host-job-memory", "Memory cgroup out of memory: Killed process 7 (python)" },
	{ "host-memory", "Out of memory (oom_kill_allocating_task): Killed process 7 (python)" },
};

/* Of several lines, the last one's. */
static struct mori_log_match match(const char *lines)
{
	struct mori_log_matcher *matcher = mori_log_matcher_new();
	struct mori_log_match found = { 0 };
	char *copy = mori_format("%s", lines), *rest = copy;

	for (char *line; (line = strsep(&rest, "\n"));)
		mori_log_match(matcher,
			       &(struct mori_haystack){ line, strlen(line), 0, strlen(line) },
			       &found);
	free(copy);
	mori_log_matcher_free(matcher);
	return found;
}

TEST(each_line_matches_its_own_pattern)
{
	for (size_t i = 0; i < ARRAY_SIZE(samples); i++) {
		const struct mori_log_pattern *found = match(samples[i][1]).pattern;

		if (!found || strcmp(found->id, samples[i][0]))
			fail_msg("'%s' matches %s", samples[i][1], found ? found->id : "nothing");
	}
}

TEST(each_pattern_has_a_line_a_rule_and_a_remedy)
{
	mori_each_log_pattern(pattern) {
		bool sampled = false;

		for (size_t i = 0; i < ARRAY_SIZE(samples); i++)
			sampled |= !strcmp(samples[i][0], pattern->id);
		if (!sampled || mori_log_pattern_named(pattern->id) != pattern)
			fail_msg("%s has no line, or is listed twice", pattern->id);
		for (const char *id = pattern->cancels; id && *id; id += strspn(id, ", ")) {
			char *name = mori_format("%.*s", (int)strcspn(id, ","), id);

			if (!mori_log_pattern_named(name))
				fail_msg("%s cancels %s, which is no pattern", pattern->id, name);
			id += strlen(name);
			free(name);
		}
		if (pattern->level == MORI_LINE_IGNORED)
			continue;
		assert_null(mori_pattern_without_rule(pattern->rule));
		assert_non_null(pattern->meaning);
		assert_true(pattern->remedy || pattern->level == MORI_LINE_NOTE);
	}
}

TEST(advice_that_disrupts_the_host_says_so)
{
	mori_each_log_pattern(pattern)
		if (pattern->remedy &&
		    (strstr(pattern->remedy, "reboot") || strstr(pattern->remedy, "power cycle")))
			assert_contains(pattern->remedy, "ends every job");
}

TEST(lines_that_only_look_alike_do_not_match)
{
	static const char *const lines[] = {
		"[drm] Detected VRAM RAM=196592M, BAR=262144M",
		"igb 0000:01:00.0 eno1: igb: eno1 NIC Link is Down",
		"server: Fatal error in worker detected",
		"mlx5_core: 504.112 Gb/s available PCIe bandwidth (32.0 GT/s PCIe x16 link)",
		"DMAR: DRHD: handling fault status reg 2",
		"iommu: Default domain type: Passthrough",
		"",
	};

	for (size_t i = 0; i < ARRAY_SIZE(lines); i++)
		assert_null(match(lines[i]).at);
}

TEST(a_time_of_day_is_not_an_address)
{
	static const char *const lines[][2] = {
		{ "2026-03-01 10:41:00.1 GPU reset begin!", "" },
		{ "[10:41:00.123] GPU reset begin!", "" },
		{ "Mar  1 10:41:00.1 amdgpu 10000:e1:00.7: GPU reset begin!", "10000:e1:00.7" },
		{ "infiniband roce_rail-1: Failed to modify HW QP", "roce_rail-1" },
	};

	for (size_t i = 0; i < ARRAY_SIZE(lines); i++) {
		struct mori_log_match found = match(lines[i][0]);

		assert_non_null(found.pattern);
		assert_string_equal(found.device, lines[i][1]);
	}
}

static json_t *scan_in_pieces(const struct mori_text *text, size_t piece)
{
	struct mori_log_scan *scan = mori_log_scan_new();
	json_t *log = json_object();

	for (size_t at = 0; at < text->length; at += piece)
		mori_log_scan_feed(scan, text->data + at, MIN(piece, text->length - at));
	mori_log_scan_finish(scan, -1, log);
	return log;
}

TEST(how_a_log_is_cut_into_reads_does_not_matter)
{
	struct mori_text text = { 0 };
	json_t *whole, *bytewise;

	for (size_t i = 0; i < ARRAY_SIZE(samples); i++)
		mori_text_add(&text, "[%5zu.000000] %*s%s\n", i, (int)(i * i / 2), "",
			      samples[i][1]);
	whole = scan_in_pieces(&text, text.length);
	bytewise = scan_in_pieces(&text, 1);
	assert_int_equal(mori_json_int(whole, "lines", 0), ARRAY_SIZE(samples) + 1);
	assert_true(json_equal(whole, bytewise));
	json_decref(whole);
	json_decref(bytewise);
	mori_text_free(&text);
}

TEST(a_fault_anywhere_in_a_long_line_counts_once)
{
	for (int padding = 7500; padding < 8300; padding += 7) {
		struct mori_text text = { 0 };
		json_t *log, *events;

		mori_text_add(&text, "%*s %s%9000s\n", padding, "", GPU "device lost from bus!",
			      "");
		log = scan_in_pieces(&text, 4096);
		events = mori_json(log, "events");
		assert_int_equal(json_array_size(events), 1);
		assert_int_equal(mori_json_int(json_array_get(events, 0), "count", 0), 1);
		assert_true(mori_json_is(json_array_get(events, 0), "device", AT));
		json_decref(log);
		mori_text_free(&text);
	}
}

int main(void)
{
	const struct CMUnitTest tests[] = {
		cmocka_unit_test(each_line_matches_its_own_pattern),
		cmocka_unit_test(each_pattern_has_a_line_a_rule_and_a_remedy),
		cmocka_unit_test(advice_that_disrupts_the_host_says_so),
		cmocka_unit_test(lines_that_only_look_alike_do_not_match),
		cmocka_unit_test(a_time_of_day_is_not_an_address),
		cmocka_unit_test(how_a_log_is_cut_into_reads_does_not_matter),
		cmocka_unit_test(a_fault_anywhere_in_a_long_line_counts_once),
	};

	return cmocka_run_group_tests(tests, NULL, NULL);
}
