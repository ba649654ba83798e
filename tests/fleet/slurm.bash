# A real Slurm cluster in the namespaces of namespaces.bash. Its daemons end with fleet_stop.
# shellcheck shell=bash

# usage: slurm_daemon NAME NODE COMMAND...
slurm_daemon() {
	nsenter --net --uts --mount --target "$(<"$FLEET_DIR/$2.pid")" "${@:3}" \
		</dev/null &>"$FLEET_DIR/$1.log" 3>&- &
	echo $! >"$FLEET_DIR/$1.pid"
	disown
}

# usage: slurm_wait STATE COUNT -- until so many nodes are in that state
slurm_wait() {
	local deadline=$((SECONDS + 90))
	until [[ $(inside node1 sinfo -hN -o %T 2>/dev/null | grep -cx "$1") == "$2" ]]; do
		((SECONDS < deadline)) || {
			tail "$FLEET_DIR"/*.log
			return 1
		}
		sleep 0.3
	done
}

# Installing Debian's Slurm would start munged on this machine, so only the nodes get the programs.
slurm_unavailable() {
	command -v slurmd slurmctld munged srun | grep -c . | grep -qx 4 && return 1
	SLURM_TREE=$("$TESTS/unpack" slurmd slurmctld slurm-client munge) && return 1
	echo 'Slurm is not installed, and apt did not give it'
}

# usage: slurm_provide NODE -- slurmd knows slurmstepd only by its installed path
slurm_provide() {
	local folder program
	for folder in bin sbin; do
		mkdir -p "$FLEET_DIR/links/$folder"
		for program in "$SLURM_TREE/usr/$folder"/*-wlm; do
			[[ ! -e $program ]] || ln -sf "$program" "$FLEET_DIR/links/$folder/$(basename "$program" -wlm)"
		done
		inside "$1" mount -t overlay overlay "/usr/$folder" \
			-o "lowerdir=$FLEET_DIR/links/$folder:$SLURM_TREE/usr/$folder:/usr/$folder"
	done
}

# usage: slurm_start NODES -- its programs are $FLEET_DIR/{prolog,health-check}, at first empty
slurm_start() {
	local n
	! slurm_unavailable || return
	for ((n = 1; n <= $1; n++)); do [[ -z ${SLURM_TREE:-} ]] || slurm_provide "node$n"; done
	export SLURM_CONF=$FLEET_DIR/slurm.conf
	chmod 755 "$FLEET_DIR"
	for n in prolog health-check; do install -m 755 /dev/stdin "$FLEET_DIR/$n" <<<'#!/bin/sh'; done
	(umask 077 && head -c 128 /dev/urandom >"$FLEET_DIR/munge.key")
	cat >"$SLURM_CONF" <<-END
		ClusterName=test
		SlurmctldHost=node1
		SlurmUser=root
		AuthInfo=socket=$FLEET_DIR/munge.socket
		StateSaveLocation=$FLEET_DIR/state
		SlurmdSpoolDir=$FLEET_DIR/spool-%n
		SlurmctldPidFile=$FLEET_DIR/slurmctld.own
		SlurmdPidFile=$FLEET_DIR/slurmd-%n.own
		ProctrackType=proctrack/linuxproc
		TaskPlugin=task/none
		TmpFS=$FLEET_DIR/tmp-%n
		MpiDefault=none
		MailProg=/bin/true
		RebootProgram=/bin/true
		ReturnToService=2
		Prolog=$FLEET_DIR/prolog
		HealthCheckProgram=$FLEET_DIR/health-check
		HealthCheckInterval=2
		NodeName=node[1-$1] CPUs=1
		PartitionName=all Nodes=ALL Default=YES
	END
	slurm_daemon munged node1 munged --foreground --force --key-file "$FLEET_DIR/munge.key" \
		--socket "$FLEET_DIR/munge.socket" --pid-file "$FLEET_DIR/munged.own" --seed-file "$FLEET_DIR/munge.seed"
	for _ in {1..300}; do [[ -S $FLEET_DIR/munge.socket ]] || sleep 0.1; done
	slurm_daemon slurmctld node1 slurmctld -D
	for ((n = 1; n <= $1; n++)); do
		mkdir "$FLEET_DIR/tmp-node$n"
		slurm_daemon "slurmd$n" "node$n" slurmd -D -N "node$n"
	done
	slurm_wait idle "$1"
}
