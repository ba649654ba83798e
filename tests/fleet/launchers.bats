# Real Slurm and real Open MPI, over four network namespaces.
load ../helpers
load namespaces
load slurm

CHECK=(mori check --transport tcp --only 'fabric,fleet' --json)

setup_file() {
	[[ ${MORI_TEST_FULL:-} ]] || return 0
	! { fleet_unavailable || slurm_unavailable; } >/dev/null || return 0
	fleet_start 4
	slurm_start 4
}
teardown_file() { fleet_stop; }
setup() {
	only_in_full
	if why=$(fleet_unavailable || slurm_unavailable); then skip "$why"; fi
}

assert_four_nodes_pass() {
	assert_status 0
	assert_json .healthy '["node1","node2","node3","node4"]'
	assert_finding fleet.coverage info '' '6 of the 6 pairs'
}

# mpirun itself is on a node that rank 0 is not on.
with_mpirun() {
	printf 'node%d\n' 1 2 3 4 >"$BATS_TEST_TMPDIR/hosts"
	run --separate-stderr inside node4 timeout 200 mpirun --allow-run-as-root --bind-to none \
		--mca plm_rsh_agent "$FLEET_DIR/bin/ssh" --mca plm_rsh_no_tree_spawn 1 --map-by seq \
		--hostfile "$BATS_TEST_TMPDIR/hosts" "$@"
}

@test "srun mori check" {
	run --separate-stderr inside node2 timeout 200 srun -N 4 "${CHECK[@]}"
	assert_four_nodes_pass
}

@test "srun passes on the verdict as its status" {
	run --separate-stderr inside node2 timeout 200 srun -N 4 "${CHECK[@]}" --min-bw 100000
	assert_status 1
}

@test "srun mori check, through PMIx" {
	run --separate-stderr inside node2 timeout 200 srun -N 4 --mpi=pmix env -u SLURM_STEP_NODELIST "${CHECK[@]}"
	assert_four_nodes_pass
}

@test "mpirun mori check, through PMIx" {
	with_mpirun -n 4 "${CHECK[@]}"
	assert_four_nodes_pass
}

@test "mpirun mori check, without PMIx" {
	with_mpirun -n 4 -x MASTER_ADDR=node1 env -u PMIX_RANK "${CHECK[@]}"
	assert_four_nodes_pass
}

@test "mpirun mori bench-io" {
	with_mpirun -n 2 mori bench-io --backend tcp --mem-type cpu --iters 2 --json
	assert_status 0
	assert_json .verified true
}
