#!/usr/bin/env bats
# AMD's Python package beside ours.
# shellcheck disable=SC2154 # bats sets output
load diagnose

VENV=opt/venv/lib/python3.12/site-packages

# usage: installed FOLDER ENTRY...
installed() {
	for entry in "${@:2}"; do put "$1/$entry/METADATA" ''; done
}

@test "host.python warns of both packages in one environment" {
	machine ionic
	installed $VENV mori_runtime-0.1.0.dist-info amd_mori-1.2.4.dist-info
	installed usr/lib/python3/dist-packages mori-0.0.0.egg-info
	installed usr/local/lib/python3.10/dist-packages mori_runtime-0.1.0.dist-info
	diagnose
	fires host.python warn '' "amd_mori and mori-runtime have written over each other's files in /$VENV"
	fires host.python warn '' 'mori in /usr/lib/python3/dist-packages and mori-runtime in /usr/local'
}

@test "host.python is quiet about other environments, other Pythons and other names" {
	machine ionic
	installed $VENV mori mori_runtime-0.1.0.dist-info morin-1.0.dist-info mori_tools-1.dist-info
	installed usr/local/lib/python3.12/dist-packages amd_mori-1.2.4.dist-info
	installed usr/local/lib/python3.10/dist-packages mori_runtime-0.1.0.dist-info
	diagnose
	quiet host.python
}

@test "host.python follows the caller's PATH and PYTHONPATH" {
	NODE=$BATS_TEST_TMPDIR
	installed env/lib/python3.12/site-packages mori_runtime-0.1.0.dist-info
	installed extra amd_mori_nightly-1.3.dist-info
	put env/bin/python3 ''
	chmod +x "$NODE/env/bin/python3"
	run --separate-stderr env PATH="$NODE/env/bin:$PATH" PYTHONPATH="$NODE/extra" \
		"$MORI" diagnose --json --only host.python
	fires host.python warn '' "amd_mori_nightly in $NODE/extra and mori-runtime in $NODE/env"
}
