# Editing the GPUs of a described machine. GPU is a number from 0 to 7.
# shellcheck shell=bash disable=SC2154 # bats sets output
load diagnose

# usage: gpu_path GPU -- without a subshell for gpu_pci: its bus is 32 * GPU + 5
gpu_path() { printf '%s/sys/bus/pci/devices/0000:%02x:00.0' "$NODE" $((32 * $1 + 5)); }

# usage: gpu_file GPU FILE LINE...
gpu_file() { put "$(gpu_path "$1")/$2" "${@:3}"; }

# usage: hwmon GPU FILE VALUE
hwmon() { gpu_file "$1" "hwmon/hwmon$(($1 + 2))/$2" "$3"; }

# usage: every_gpu gpu_file|hwmon|metric ARGUMENT...
every_gpu() { for gpu in {0..7}; do "$1" "$gpu" "${@:2}"; done; }

# usage: metric GPU FIELD VALUE -- sets a field of gpu_metrics 1.7; linkN is xGMI slot N's state
metric() {
	local -A places=([cycles]=40:4 [prochot]=44:4 [ppt]=48:4 [socket_heat]=52:4 [memory_heat]=60:4
		[xgmi_lanes]=72:2 [xgmi_speed]=74:2 [replays]=112:8 [naks_sent]=128:4)
	local place=${places[$2]:-$((264 + 2 * ${2#link})):2} bytes='' i
	for ((i = 0; i < ${place#*:}; i++)); do printf -v bytes '%s\\x%02x' "$bytes" $(($3 >> 8 * i & 255)); done
	printf %b "$bytes" | dd of="$(gpu_path "$1")/gpu_metrics" bs=1 seek="${place%:*}" conv=notrunc status=none
}

# usage: vendors VENDOR -- prints it, or in a full run all three
vendors() { if [[ ${MORI_TEST_FULL:-} ]]; then echo ionic bnxt mlx5; else echo "$1"; fi; }

# usage: prolog [OPTION...]
prolog() { run --separate-stderr "$MORI" check --passive --scope node --root "$NODE" "$@"; }
