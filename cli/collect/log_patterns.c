#include "cli/collect/log_patterns.h"

#include "runtime/base/util.h"
#include "vendors/log_rows.h"
#include "vendors/vendor.h"

#define SOURCE MORI_LINE_NAMES_SOURCE
#define OF_GPU MORI_LINE_OF_GPU
#define MANY MORI_LINE_IF_MANY
#define NOT_AT_BOOT MORI_LINE_NOT_AT_BOOT
#define UNCORRECTABLE MORI_LINE_UNCORRECTABLE
#define FIRMWARE_FIRST MORI_LINE_FIRMWARE_FIRST

#define GPU "kernel.gpu"
#define GPU_JOBS "kernel.gpu_jobs"
#define IOMMU "kernel.iommu"
#define PCIE "kernel.pcie"
#define HOST "kernel.host"

#define RESEAT "drain the node and reseat the card and its riser" DISRUPTS
#define PASSTHROUGH "add iommu=pt to the kernel command line and " REBOOT
#define GPU_COOLING "check the node's fans, inlet temperature and power supplies: amd-smi metric"
#define GPU_ECC "send the output of 'sudo amd-smi metric --ecc' to its vendor"
#define GPU_RESET "reset the GPU with 'sudo amd-smi reset -G' (this ends all work on the GPUs)"
#define BMC_LOG "read the BMC's log: sudo ipmitool sel list"
#define AER_BITS                                                                                   \
	"if the lines beside it say ACSViol, UnsupReq or CmpltAbrt, see pcie.acs; for MalfTLP, "   \
	"pcie.payload; otherwise " RESEAT

#define GPU_HANGS                                                                                  \
	"gpu-queues, gpu-ring, gpu-reset-failed, gpu-smu, gpu-smu-hung, gpu-uncorrectable, "       \
	"gpu-poison"
#define PCIE_ERRORS "pcie-uncorrectable, pcie-nonfatal, aer-fatal, aer-nonfatal"

static const struct mori_log_pattern before_vendors[] = {
	{ "boot", .text = "Linux version *#", .flags = MORI_LINE_REBOOT },
	{ "harmless",
	  .text = " 0 uncorrectable hardware| 0 correctable hardware| 0 deferred hardware|"
		  "}0 uncorrectable hardware|}0 correctable hardware|}0 deferred hardware|"
		  " 0 new uncorrectable hardware| 0 new correctable hardware|"
		  " 0 new deferred hardware|no uncorrectable hardware errors|"
		  "expected when ethernet bond is active|"
		  /* The firmware's record lists these registers for every error. */
		  "[Hardware Error]: *aer_uncor_severity|[Hardware Error]: *aer_status|"
		  "[Hardware Error]: *vendor_id: " },
	{ 0 },
};

static const struct mori_log_pattern after_vendors[] = {
	/* Hot-plug slots say "Link Down" too, so they come before the NICs' links. */
	{ "pcie-slot-back", .text = "Slot(*): Link Up|Link Down/Up ignored|pci *] type 0* class 0x",
	  .cancels = "pcie-gone, pcie-contained" },
	{ "pcie-gone", PCIE,
	  "Slot(*): Link Down|Slot(*): Card not present|not ready *ms after *giving up", FAIL,
	  "a device left the PCI bus", POWER_CYCLE, LASTS },
	{ "link-up", .text = "Link up|NIC Link is Up", .flags = OF_NIC, .cancels = "",
	  .cancels_flags = UNTIL_LINK_UP },
	{ "link-down", LINK, "Link down|NIC Link is Down|Port module event: *Cable unplugged", WARN,
	  "its link went down, which can move its GIDs", CABLE, REPEATED | NOT_AT_BOOT | OF_NIC },
	{ "link-stuck", LINK, "TX timeout detected|Tx Timeout triggered", WARN,
	  "a transmit queue stuck", "look for a storm of pause frames: mori diagnose --watch 10",
	  OF_NIC },

	/* amdgpu and KFD */
	{ "gpu-signature", GPU, "get invalid ip discovery binary signature", FAIL,
	  "the GPU did not start", POWER_CYCLE "; a warm reboot does not clear this", LASTS },
	{ "gpu-init", GPU,
	  "Fatal error during GPU init|amdgpu_device_ip_init failed|hw_init of IP block *failed",
	  FAIL, "the driver could not start the GPU", POWER_CYCLE, LASTS },
	{ "gpu-loaded",
	  .text = "amdgpu kernel modesetting enabled|Virtual CRAT table created for CPU",
	  .flags = MORI_LINE_CANCELS_EVERYWHERE,
	  .cancels = "gpu-signature, gpu-skipped, gpu-queues" },
	{ "gpu-started", .text = "Initialized amdgpu ",
	  .cancels = "gpu-signature, gpu-init, gpu-lost, gpu-overheated, " GPU_HANGS },
	{ "gpu-reset-done", .text = "GPU reset(*) succeeded", .flags = MORI_LINE_CANCELS_NAMELESS,
	  .cancels = GPU_HANGS },
	{ "gpu-reset-failed", GPU,
	  "GPU reset(*) failed|Mode2 reset failed|GPU mode1 reset failed|ASIC reset failed with|"
	  "GPU Recovery Failed",
	  FAIL, "a reset of the GPU failed", POWER_CYCLE, LASTS },
	{ "gpu-reset", GPU, "GPU reset begin|VRAM is lost due to GPU reset", WARN,
	  "the GPU was reset, which ends all work on it", "restart the jobs that used it" },
	{ "gpu-ring", GPU, "ring * timeout, signaled seq", WARN, "an engine of the GPU hung",
	  "restart the jobs that used it" },
	{ "gpu-queues", GPU,
	  "qcm fence wait loop timeout|Queue preemption failed|cp might be in an unrecoverable state",
	  FAIL, "compute queues would not stop, as when a kernel waits for a dead peer",
	  "end the job, then " GPU_RESET, LASTS },
	{ "gpu-queue-reset", GPU_JOBS, "queue id * is reset", WARN,
	  "a job's compute queue hung, and was reset alone",
	  "find why the job's kernel did not end, such as a dead peer; the node need not be drained",
	  MORI_LINE_CANCELS_NAMELESS, "gpu-queues" },
	{ "gpu-smu-hung", GPU, "SMU is in hanged state", FAIL,
	  "the GPU's power controller (SMU) has hung", POWER_CYCLE, LASTS },
	{ "gpu-smu", GPU, "SMU: I'm not done with your previous command|SMU: No response", FAIL,
	  "the GPU's power controller (SMU) did not answer",
	  "if it goes on, " GPU_RESET ", or " POWER_CYCLE, REPEATED },
	{ "gpu-overheated", HEAT,
	  "GPU over temperature range|GPU HW Critical Temperature Fault|shutdown due to GPU * CTF",
	  FAIL, "the GPU overheated, and the driver shuts the node down", GPU_COOLING, LASTS },
	{ "gpu-power-cap", HEAT, "expect performance decrease. PPT.", NOTE,
	  "the GPU reached its power limit, as it may under load" },
	{ "gpu-throttled", HEAT, "GPU is throttled|GPU thermal throttling temperature reached",
	  WARN, "the GPU was slowed down for heat or power", GPU_COOLING, NOT_AT_BOOT },
	{ "gpu-lost", GPU, "device lost from bus", FAIL, "the GPU left the PCI bus", POWER_CYCLE,
	  LASTS },
	{ "gpu-uncorrectable", GPU, "uncorrectable hardware error", FAIL,
	  "the GPU had an uncorrectable error",
	  "unless it has been reset since, " GPU_RESET "; " GPU_ECC,
	  LASTS | OF_GPU | WARNS_WHEN_OVER },
	{ "gpu-poison", GPU, "poison is consumed by client|RAS poison consumption", FAIL,
	  "a job read corrupt (poisoned) GPU memory",
	  "discard that job's results; unless it has been reset since, " GPU_RESET "; " GPU_ECC,
	  WARNS_WHEN_OVER },
	{ "gpu-deferred", GPU, "deferred hardware errors detected|Poison is created", WARN,
	  "the GPU found corrupt memory, which no job has read yet, and will retire the page",
	  "if it recurs, " GPU_ECC },
	{ "gpu-corrected", GPU, "correctable hardware errors detected", WARN,
	  "the GPU corrected errors", "if the count keeps rising, " GPU_ECC, MANY },
	{ "gpu-pages-allowed", .text = "due to bad_page_threshold = -1", .cancels = "gpu-pages" },
	{ "gpu-pages-near", GPU, "RAS records:*exceeds 90% of threshold", WARN,
	  "the GPU has retired nearly as much memory as it may", "plan to have the GPU replaced",
	  LASTS },
	{ "gpu-pages", GPU, "RAS records:*exceed threshold|Saved bad pages *reaches threshold",
	  FAIL, "the GPU has retired too much memory", "have the GPU replaced",
	  LASTS | WARNS_WHEN_OVER },
	{ "gpu-bar", GPU, "Not enough PCI address space for a large BAR", FAIL,
	  "NICs cannot reach all of the GPU's memory",
	  "enable above-4G decoding and resizable BAR in the BIOS, and " REBOOT,
	  LASTS | MORI_LINE_IF_GIVEN },
	{ "gpu-small-bar", GPU, "Detected VRAM RAM=", FAIL,
	  "NICs cannot reach all of the GPU's memory",
	  "enable above-4G decoding and resizable BAR in the BIOS, and " REBOOT,
	  LASTS | MORI_LINE_IF_SMALL_BAR | MORI_LINE_IF_GIVEN },
	{ "gpu-skipped", GPU, "PCI rejects atomics", FAIL,
	  "the GPU was left out because its PCIe path has no atomics",
	  "use a slot, or settings of the virtual machine, that pass PCIe atomics",
	  LASTS | MORI_LINE_UNLESS_IN_KFD },
	{ "gpu-atomics", GPU, "PCIE atomic ops is not supported", WARN,
	  "the GPU's PCIe path has no atomics",
	  "use a slot, or settings of the virtual machine, that pass PCIe atomics" },
	{ "gpu-page-fault", GPU_JOBS, "page fault (src_id:", WARN,
	  "a job's kernel touched unmapped memory",
	  "check the job's expert ids and token capacities; the node need not be drained" },
	{ "gpu-runlist", GPU_JOBS, "Runlist is getting oversubscribed|SDMA queue to allocate", WARN,
	  "jobs want more queues than the GPU has",
	  "end stale processes ('amd-smi process' lists them), or use fewer streams" },
	{ "gpu-pin", GPU_JOBS, "Failed to pin bo| pin failed", WARN,
	  "GPU memory could not be pinned", "leave as much GPU memory free as the job registers",
	  OF_GPU },
	{ "gpu-pinned-free", GPU_JOBS, "WARNING*ttm_bo_release", WARN,
	  "a buffer was freed while pinned, so free GPU memory is now miscounted", REBOOT, LASTS },
	{ "gpu-restore", GPU_JOBS, "svm_range_restore_work*hogged CPU", WARN,
	  "GPU memory is evicted and restored over and over",
	  "sudo sysctl -w kernel.numa_balancing=0, and turn swap off", REPEATED },

	/* NVIDIA's driver numbers its faults. */
	{ "xid-lost", GPU, "NVRM: Xid *): 79,|GPU has fallen off the bus", FAIL,
	  "the GPU left the PCI bus", POWER_CYCLE, LASTS },
	{ "xid-reset", GPU,
	  "NVRM: Xid *): 48,|NVRM: Xid *): 62,|NVRM: Xid *): 64,|NVRM: Xid *): 74,|"
	  "NVRM: Xid *): 95,|NVRM: Xid *): 119,|NVRM: Xid *): 120,|NVRM: Xid *): 140,",
	  FAIL, "the GPU's memory, firmware or NVLink failed",
	  "reset the GPU with 'sudo nvidia-smi -r', or " REBOOT },
	{ "xid-job", GPU_JOBS, "NVRM: Xid *): 13,|NVRM: Xid *): 31,|NVRM: Xid *): 43,", WARN,
	  "a job's kernel faulted", "debug the job; the node need not be drained" },
	{ "xid-cleanup", GPU_JOBS, "NVRM: Xid *): 45,", NOTE, "a job ended with work on the GPU" },
	{ "xid", GPU, "NVRM: Xid ", WARN, "the GPU's driver reported a fault",
	  "look its number up in NVIDIA's list of Xid errors" },

	/* IOMMU */
	{ "iommu-translated", IOMMU, "Default domain type: Translated", WARN,
	  "the IOMMU, if it is on, translates by default", PASSTHROUGH,
	  MORI_LINE_ON_BARE_METAL | MORI_LINE_IF_GIVEN },
	{ "iommu-fault", IOMMU, "Event logged [IO_PAGE_FAULT|DMAR: [*Request device*fault addr",
	  FAIL, "it touched memory that the IOMMU had not mapped",
	  "if pcie.iommu or pcie.acs warns, begin there; otherwise a job freed memory too early",
	  SOURCE | MORI_LINE_ONE_JOB },
	{ "iommu-request", IOMMU,
	  "Event logged [INVALID_DEVICE_REQUEST|Event logged [ILLEGAL_DEV_TABLE_ENTRY", WARN,
	  "the IOMMU refused one of its requests", "check ATS in the BIOS, or " PASSTHROUGH,
	  SOURCE },
	{ "iommu-timeout", IOMMU,
	  "Event logged [IOTLB_INV_TIMEOUT|Completion-Wait loop timed out|"
	  "Invalidation Time-out Error",
	  FAIL, "a device or the IOMMU does not answer", "if it goes on, " REBOOT,
	  SOURCE | REPEATED },
	{ "iommu-overflow", IOMMU, "AMD-Vi: IOMMU * log restarting", WARN,
	  "the IOMMU had more faults than it could log",
	  "find the first one: sudo dmesg | grep -m1 'Event logged'" },

	/* PCIe */
	{ "pcie-recovered", .text = "AER: device recovery successful",
	  .cancels = PCIE_ERRORS ", pcie-contained, pcie-unrecovered" },
	{ "pcie-limited", PCIE, "available PCIe bandwidth, limited by", WARN,
	  "a slow PCIe link limited it when its driver started", RESEAT,
	  MORI_LINE_ON_BARE_METAL | MORI_LINE_IF_GIVEN },
	{ "pcie-nonfatal", PCIE, "PCIe Bus Error: severity=Uncorrect*(Non-Fatal)", WARN,
	  "it lost a PCIe transaction to an uncorrectable error; its link stayed up", AER_BITS,
	  UNCORRECTABLE },
	{ "pcie-uncorrectable", PCIE, "PCIe Bus Error: severity=Uncorrect", FAIL,
	  "it had an uncorrectable PCIe error", AER_BITS, UNCORRECTABLE },
	{ "pcie-corrected", PCIE, "PCIe Bus Error: severity=Correct", WARN,
	  "its PCIe link has a poor signal", RESEAT, REPEATED | NOT_AT_BOOT },
	/* Where the firmware handles AER, it passes errors on through APEI. */
	{ "aer-corrected", PCIE, "aer_status: 0x", WARN,
	  "the firmware reported corrected PCIe errors, so its link has a poor signal", RESEAT,
	  REPEATED | NOT_AT_BOOT | FIRMWARE_FIRST | MORI_LINE_AER_STATUS },
	{ "aer-fatal", PCIE, "aer_uncor_severity: 0x", FAIL,
	  "the firmware reported an uncorrectable PCIe error", AER_BITS,
	  UNCORRECTABLE | FIRMWARE_FIRST | MORI_LINE_IF_AER_FATAL },
	{ "aer-nonfatal", PCIE, "aer_uncor_severity: 0x", WARN,
	  "the firmware reported an uncorrectable PCIe error that was not fatal", AER_BITS,
	  UNCORRECTABLE | FIRMWARE_FIRST },
	{ "aer-record", PCIE, "}[Hardware Error]: *device_id: ", WARN,
	  "the firmware keeps recording PCIe errors of it", RESEAT,
	  REPEATED | NOT_AT_BOOT | FIRMWARE_FIRST },
	{ "pcie-contained", PCIE, "DPC: containment event", FAIL,
	  "its PCIe port was shut off after an error", REBOOT, LASTS },
	/* A function whose driver has no error handler gives these after any error, and works on.
	 */
	{ "pcie-no-handler", PCIE, "AER: can't recover", NOTE,
	  "its driver has no way to recover from a PCIe error" },
	{ "pcie-unrecovered", PCIE, "AER: device recovery failed", WARN,
	  "not every driver below it recovered from a PCIe error",
	  "if a device there no longer works, " REBOOT },
	{ "pcie-assigned", .text = "BAR *]: assigned|BAR *: assigned [", .cancels = "pcie-bar" },
	/* Before Linux 6.8, the ROM, the VFs' BARs and a bridge's windows are BARs 6 to 16. */
	{ "pcie-optional-bar",
	  .text = "[io  size|VF BAR |: ROM [|bridge window|BAR 6: |BAR 7: |BAR 8: |BAR 9: |"
		  "BAR 10: |BAR 11: |BAR 12: |BAR 13: |BAR 14: |BAR 15: |BAR 16: " },
	{ "pcie-bar", PCIE, "BAR *can't assign; no space|BAR *failed to assign", WARN,
	  "one of its memory windows found no room",
	  "if 'lspci -v' shows a region unassigned, enable above-4G decoding in the BIOS and " REBOOT },
	{ "pcie-redirect", PCIE, "ACS redirect is set between the client and provider", WARN,
	  "ACS sends its peer traffic through the CPU",
	  "add the pci=disable_acs_redir= that the next line gives to the kernel command line, "
	  "and " REBOOT },
	{ "pcie-no-peer", PCIE, "cannot be used for peer-to-peer DMA", FAIL,
	  "it has no peer-to-peer path to a device that a job paired it with",
	  "use the NIC under the GPU's own switch: unset MORI_DISABLE_TOPO and MORI_RDMA_DEVICES",
	  MORI_LINE_ONE_JOB },
	{ "firmware-fatal", PCIE, "}[Hardware Error]: event severity: fatal", FAIL,
	  "the platform reported a fatal hardware error", BMC_LOG, LASTS },
	/* Without a {number}, it is the firmware's record of the boot before. */
	{ "firmware-earlier", PCIE, "[Hardware Error]: event severity: fatal", WARN,
	  "a fatal hardware error ended the boot before", BMC_LOG },
	{ "firmware-recoverable", PCIE, "[Hardware Error]: event severity: recoverable", WARN,
	  "the platform reported a hardware error", BMC_LOG },
	{ "firmware-report", PCIE, "Hardware error from APEI Generic Hardware Error Source", WARN,
	  "the platform reported a hardware event", BMC_LOG, MANY },

	/* The host's processors and memory */
	{ "host-page-retired", .text = "Memory failure: *recovery action for *: Recovered",
	  .cancels = "host-uncorrected" },
	/* A process can access the page long after the kernel has retired it. */
	{ "host-page-touched", HOST, "MCE: Killing *due to hardware memory corruption fault", WARN,
	  "a process was killed for touching a page that a memory error had retired",
	  "plan to replace the part that the BMC's log names: sudo ipmitool sel list" },
	{ "host-uncorrected", HOST,
	  "EDAC MC* UE |: Machine Check Exception: |Uncorrected hardware memory error|"
	  "[Hardware Error]: Uncorrected, software|[Hardware Error]: System Fatal error|"
	  "due to hardware memory corruption",
	  FAIL, "the host's memory or a processor had an uncorrectable error",
	  "drain the node, and replace the part that the BMC's log names: sudo ipmitool sel list",
	  LASTS | WARNS_WHEN_OVER },
	/* The status's first digit has the bit UC. At boot, the record is of the boot before. */
	{ "host-latent", HOST,
	  "Machine Check: * Bank *: a|Machine Check: * Bank *: b|Machine Check: * Bank *: e|"
	  "Machine Check: * Bank *: f|[Hardware Error]: Deferred error",
	  WARN, "a processor recorded an uncorrected machine check, and the kernel went on",
	  BMC_LOG },
	{ "host-corrected", HOST,
	  "EDAC MC* CE |Machine check events logged|: Machine Check: |"
	  "[Hardware Error]: Corrected error",
	  WARN, "the host's memory or a processor corrected errors",
	  "plan to replace the part that 'sudo ras-mc-ctl --errors' or the BMC's log names", MANY },
	{ "host-panic", HOST, "Kernel panic - not syncing", FAIL, "the kernel panicked",
	  "read the lines before it, and " POWER_CYCLE, LASTS },
	{ "host-lockup", HOST, "BUG: soft lockup - CPU|Watchdog detected hard LOCKUP", WARN,
	  "a CPU was stuck in the kernel, which stalls ranks",
	  "the trace after the line names the driver; if it goes on, " REBOOT },
	{ "host-job-memory", HOST, "Memory cgroup out of memory: Kill", WARN,
	  "a process was killed at the memory limit of its job or container",
	  "raise that limit, in which pinned memory and /dev/shm count; the node need not be drained" },
	{ "host-memory", HOST, "Out of memory*: Kill", WARN,
	  "the host ran out of memory, and killed a process",
	  "end stale processes and empty /dev/shm, or let jobs pin less host memory" },
	{ 0 },
};

const struct mori_log_pattern *mori_log_table(size_t index)
{
	if (!index--)
		return before_vendors;
	mori_each_vendor(vendor)
		if (vendor->log_patterns && !index--)
			return vendor->log_patterns;
	return index ? NULL : after_vendors;
}

const struct mori_log_pattern *mori_log_pattern_named(const char *id)
{
	mori_each_log_pattern(pattern)
		if (mori_same(pattern->id, id))
			return pattern;
	return NULL;
}
