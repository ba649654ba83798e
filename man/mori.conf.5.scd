mori.conf(5)

# NAME

mori.conf - a site's profile for mori setup, check and diagnose

# DESCRIPTION

The profile is the first of: *--config*, *MORI_QOS_CONFIG*, _~/.mori/mori.conf_ (under sudo, the
invoking user's before root's) and _/etc/mori/mori.conf_.

It has one _KEY_=_value_ a line, and is parsed, never run. CRLF, a byte order mark, *export*, quotes,
blanks, lower case, hex (*0x1a*) and comments after *#* are all accepted. An unknown key, a value
out of range or a contradiction is reported with its line, and the command exits with 64.

# QOS AND DCQCN

Each of these keys also exists with the prefix *IONIC\_*, which applies to ionic NICs only and
outranks the plain key there.

If the profile has at least one of them for a vendor, the others take their defaults, *mori setup*
applies the result, and *mori check* fails a NIC that lacks the class. If the profile has none, *mori setup*
keeps the class that the NICs have.

*ROCE_DSCP*, *ROCE_PRIO*
	The lossless class: DSCP 0 to 63 (26) on priority 0 to 7 (3).

*CNP_DSCP*, *CNP_PRIO*
	The strict class of congestion notices: 48 and 6. Each must differ from RoCE's.

*ROCE_BW*
	RoCE's share of a busy link, 1 to 99 percent (90). The other classes divide the rest. Unless it
	is stated, a NIC with a second lossless priority keeps its shares. mlx5 keeps its own arbitration.

*CNP_RATE_LIMIT*
	The most that congestion notices may take, 1 to 1600 Gb/s (10). ionic only.

*DCQCN_INDEX*
	The DCQCN profile to set and to give new QPs, 1 to 8 (1). ionic only.

The following are *nicctl update dcqcn*'s options of the same names. On mlx5, a key that is stated is
written to the file shown, in that driver's units; the defaults are not. bnxt keeps its own tuning.

[[ *Key*
:> *Default*
:[ *mlx5*
|  DCQCN_TOKEN_BUCKET_SIZE
:  800000
:  none
|  DCQCN_AI_RATE
:  160
:  rpg_ai_rate
|  DCQCN_HAI_RATE
:  300
:  rpg_hai_rate
|  DCQCN_ALPHA_UPDATE_INTERVAL
:  1
:  dce_tcp_rtt
|  DCQCN_ALPHA_UPDATE_G
:  512
:  dce_tcp_g
|  DCQCN_INITIAL_ALPHA_VALUE
:  64
:  initial_alpha_value
|  DCQCN_RATE_INCREASE_BYTE_COUNT
:  431068
:  rpg_byte_reset
|  DCQCN_RATE_INCREASE_THRESHOLD
:  1
:  rpg_threshold
|  DCQCN_RATE_INCREASE_INTERVAL
:  1
:  rpg_time_reset
|  DCQCN_RATE_REDUCE_MONITOR_PERIOD
:  1
:  rate_reduce_monitor_period

# EXPECTATIONS

A node that misses one of these fails, also under *--scope node*. What cannot be read is unknown.
The versions, modes and numbers of devices that are stated here are not compared between devices or
nodes.

*EXPECT_NICS*, *EXPECT_GPUS*
	How many fabric NICs and GPUs a node has. A node with another number fails.

*EXPECT_GBPS*
	The least rate of each fabric NIC's link, 1 to 12800 Gb/s.

*EXPECT_FIRMWARE*, *EXPECT_DRIVER*
	The versions of the fabric NICs' firmware and RDMA driver. The kernel's own driver has the
	version *Linux* _release_.

*EXPECT_KERNEL*, *EXPECT_AMDGPU*, *EXPECT_VBIOS*
	The kernel's release, amdgpu's version or *in-tree*, and the part number of each GPU's VBIOS.

	Each of these five is a list with commas, of which any entry will do. An entry is a version or
	its leading parts: *6.8* takes 6.8.0-60-generic, and not 6.80. Case does not count, nor which
	mark stands between two parts.

*EXPECT_GPU_FIRMWARE*
	A list of _part_=_version_, in decimal or hex, such as *smc=0x00556f00, mec=177*. The parts are
	*smc*, *sos*, *mec*, *rlc*, *sdma*, *ta_ras* and *ta_xgmi*. A part that is listed twice may have
	either version.

*EXPECT_PARTITION*
	A list of the compute modes (*SPX*, *DPX*, *TPX*, *QPX*, *CPX*) and memory modes (such as *NPS1*)
	that a GPU may have. If it has none of one kind, any mode of that kind will do.

*FABRIC*
	*full* or *rail-only*. A fabric of the other shape fails.

*FIRMWARE_GOOD*
	Versions, or their leading numbers, that the site has tested with GPU-driven RDMA, such as
	*238.1, 236.1.153*.

*SILENCE*
	Rules to leave out, as for *--skip*.

*FAIL_ON*
	Rules whose warnings are failures, as for *--fail-on*, which adds to them. They are judged under
	*--scope node* too. *mori check* and *mori diagnose* refuse a pattern that matches no rule.

# EXAMPLE

```
ROCE_DSCP=24
ROCE_BW=99
CNP_DSCP=46
EXPECT_NICS=8
```

_share/mori/mori.conf.example_, under the installation's prefix, has every key.

# SEE ALSO

*mori-setup*(1), *mori-check*(1)
