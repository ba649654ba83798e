#!/usr/bin/env bats
# Jobs of more ranks than a word has bits, with small shapes.
load ../helpers

setup() {
	only_in_full
	unset RANK WORLD_SIZE MASTER_ADDR MASTER_PORT "${!SLURM_@}" "${!OMPI_@}"
	export MORI_SHMEM_TRANSPORT=tcp MORI_SOCKET_IFNAME=lo
}

# usage: verify SECONDS RANKS OPTION...
verify() {
	run --separate-stderr timeout "$1" "$MORI" bench-ep --json --device cpu --world-size "$2" \
		--max-tokens 4 --hidden-dim 128 --num-experts-per-rank 2 --scale-dim 1 --warmup 0 \
		--iters 1 --graph-replay-iters 1 --combine-weights "${@:3}"
	assert_status 0
	assert_json '[.verified, .config.world_size]' "[true,$2]"
}

@test "72 processes on one node" {
	verify 180 72
	assert_json .processes 72
}

@test "144 processes as 18 nodes" {
	verify 180 144 --gpu-per-node 8
	assert_json '[.processes, .network.nodes]' '[144,18]'
}

@test "144 processes on rails, with masking, quantising and rows by expert" {
	MORI_ENABLE_RAIL_ONLY=1 verify 180 144 --gpu-per-node 8 --mask-late-ranks --layout expert \
		--dispatch-quant mxfp8
	assert_json '.network | [.rail_only, .path]' '[true,"relay"]'
}

@test "1024 threads" {
	verify 900 1024 --launch threads --timeout 300
}
