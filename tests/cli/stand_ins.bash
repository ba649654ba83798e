# Stand-ins for HIP and RCCL, whose GPUs are the CPU. Their sources list their variables.
# shellcheck shell=bash

with_stand_in_gpus() {
	export ROCM_PATH=${MORI%/*}/tests/rocm
	[[ -d $ROCM_PATH ]] || skip 'the HIP headers are not installed'
	[[ -e ${MORI%/*}/kernels/mori_pattern_program.gfx942 ]] || skip 'the AMD kernels were not built'
}

with_stand_in_rccl() {
	with_stand_in_gpus
	export LD_LIBRARY_PATH=${MORI%/*}/tests/rccl STAND_IN_RCCL_FOLDER=$BATS_TEST_TMPDIR
}
