#!/usr/bin/env bats
load ../helpers

@test "a full ring loses no command on its way through the verbs transport" {
	run -0 timeout 300 "$MORI_BUILD/tests/proxy_rate" 3 1
}
