#!/usr/bin/env bats
# Prometheus output, and the shipped alert rules on it.
# shellcheck disable=SC2154,SC2016 # bats sets output; jq has variables of its own
load gpu
load ../prometheus

GPU3=0000:65:00.0
GPU='node="node1",device="0000:65:00.0"'

setup_file() {
	machine mlx5
	diagnose --save "$BATS_FILE_TMPDIR/node.json"
}

setup() { cd "$BATS_TEST_TMPDIR" || return; }

# usage: metrics NAME JQ_EDIT [OPTION...] -- writes NAME.prom, as the shipped service would
metrics() {
	jq -L "$BATS_TEST_DIRNAME" 'include "reports"; def nic(n): .nodes[0].nics[n]; def gpu(n): .nodes[0].gpus[n];
		.time = 3600 | .nodes[0] |= with_optics | '"$2" "$BATS_FILE_TMPDIR/node.json" >"$1.json"
	run --separate-stderr "$MORI" check --from "$1.json" --scope node --only "$NODE_RULES" -o "$1.prom" "${@:3}"
	output=$(<"$1.prom")
}

# Each line of the standard input is a line of $output.
assert_series() { diff /dev/null <(grep -vxFf <(echo "$output") -); }

@test "check and diagnose give a GPU's readings, as amdgpu's files have them, in base units" {
	machine ionic
	gpu_file 3 ras/umc_err_count 'ue: 2' 'ce: 48211' 'de: 1'
	gpu_file 3 ras/gpu_vram_bad_pages '0x0001a2b3 : 0x00001000 : R' '0x0001a2b4 : 0x00001000 : P'
	hwmon 3 temp2_input 101500
	metric 3 memory_heat 77
	metric 3 link2 0
	for command in check diagnose; do
		run -1 "$MORI" $command --root "$NODE" --only gpu --format prometheus
		assert_series <<-END
			mori_rule_status{rule="gpu.ras",$GPU} 3
			mori_gpu_info{$GPU,index="3",serial="692251001123",model="1002:74a1",vbios="113-M3000100-102",compute_partition="SPX",memory_partition="NPS1"} 1
			mori_gpu_ras_errors_total{$GPU,kind="uncorrectable"} 2
			mori_gpu_ras_errors_total{$GPU,kind="corrected"} 48211
			mori_gpu_ras_errors_total{$GPU,kind="deferred"} 1
			# TYPE mori_gpu_ras_errors_total counter
			mori_gpu_bad_pages{$GPU,state="pending"} 1
			mori_gpu_temperature_celsius{$GPU,sensor="junction"} 101.5
			mori_gpu_temperature_limit_celsius{$GPU,sensor="junction",limit="throttle"} 100
			mori_gpu_temperature_limit_celsius{$GPU,sensor="memory",limit="shutdown"} 105
			mori_gpu_power_watts{$GPU} 141
			mori_gpu_power_cap_watts{$GPU} 750
			mori_gpu_throttled_cycles_total{$GPU,cause="memory_heat"} 77
			mori_gpu_xgmi_links{$GPU,state="down"} 1
			mori_gpu_xgmi_lane_bytes_per_second{$GPU} 4000000000
		END
	done
}

@test "a link has its rates, its FEC counts, and its light in watts beside the module's limits" {
	metrics node .
	port='node="node1",device="mlx5_3",netdev="'$(jq -r '.nodes[0].nics[3].netdev' node.json)'"'
	assert_series <<-END
		mori_nic_fec_corrected_bit_errors_total{node="node1",device="mlx5_3"} 9000000000000
		mori_nic_fec_uncorrectable_blocks_total{node="node1",device="mlx5_3"} 4321
		mori_port_speed_bytes_per_second{$port} 50000000000
		mori_port_top_speed_bytes_per_second{$port} 50000000000
		mori_port_fec_info{$port,fec="RS"} 1
		mori_module_temperature_celsius{$port} 47.5
		mori_module_temperature_limit_celsius{$port,limit="low_alarm"} -10
		mori_module_rx_power_watts{$port,lane="1"} 0.001
		mori_module_rx_power_watts{$port,lane="4"} 0.0005
		mori_module_rx_power_limit_watts{$port,limit="low_alarm"} 0.0001
		mori_module_tx_power_watts{$port,lane="2"} 0.0015849
	END
}

@test "a measured GPU has its speeds, and a busy one has none" {
	metrics node '.nodes[0] |= with_speeds'
	assert_series <<-END
		mori_gpu_copy_bytes_per_second{$GPU,path="memory"} 4210500000000
		mori_gpu_peer_copy_bytes_per_second{$GPU,peer="0000:e5:00.0"} 47500000000
	END
	run -1 grep '_copy_.*:25:' node.prom
}

@test "what was not read has no series" {
	metrics node 'del(.time) | gpu(3).readings = {unread: "it is in a reset"} | gpu(4).readings.ras.incomplete = "no umc"
		| del(gpu(5).readings.sensors[].limit) | gpu(5).readings.watts = "many"
		| nic(0) += {counters: {unread: "the driver hung"}, gbps: {unread: "no rate"}}
		| nic(1).links[0].module = {medium: "copper"} | nic(2).links[0].module = {unread: "not root"}'
	run -1 grep -E "^mori_last_run|^mori_gpu_(ras|temp|power_watts|bad|thr|xgmi|pcie).*$GPU3|^mori_gpu_ras.*:85:|:a5:.*\"throttle\"" node.prom
	run -1 grep -E "^mori_gpu_power_watts.*:a5:|^mori_nic_[a-z_]*(total|second).*mlx5_0|^mori_module_(.x|temp).*mlx5_1|^mori_module.*mlx5_2" node.prom
	grep -q '^mori_gpu_temperature_celsius.*:a5:' node.prom
	grep -q '^mori_module_info.*mlx5_1.*medium="copper"} 1$' node.prom
	run "$MORI" check --from "$TESTS/release/0.1/ionic/snapshot.json" --format prometheus
	assert_contains "$output" mori_nic_link_bytes_per_second
	run -1 grep -E '^mori_(module|port|gpu_(ras|temp|power|bad|thr|xgmi|pcie)|nic_fec)' <<<"$output"
}

@test "in a fleet, a rule that passes everywhere has one series" {
	metrics fleet 'fleet(6) | .nodes[1].nics[2].state = "DOWN"'
	assert_series <<-END
		mori_rule_status{rule="gpu.ras",node="",device=""} 0
		mori_rule_status{rule="nic.port",node="gpu1",device=""} 0
		mori_rule_status{rule="nic.port",node="gpu2",device="mlx5_2"} 3
		mori_port_switch_info{node="gpu2",device="mlx5_2",netdev="$(jq -r '.nodes[0].nics[2].netdev' fleet.json)",switch="pod0-leaf2",port="swp2"} 1
	END
	[[ $(grep -c 'rule="gpu.ras"' fleet.prom) == 1 ]]
}

@test "promtool accepts every metric, with hostile text too, and the manual names each" {
	need_promtool
	metrics node 'fleet(1) | .nodes[0] |= with_speeds | nic(0).watch = nic(0).counters | nic(1).links[0].module.vendor = "a\"} 1\nb\\"
		| gpu(0).serial = "\u001b\"" | gpu(1).readings.sensors[].name = "twice" | nic(3).name = nic(2).name'
	promtool check metrics <node.prom
	[[ -z $(grep -v '^#' node.prom | sed 's/ [^ ]*$//' | sort | uniq -d) ]]
	while read -r name; do
		[[ $name != mori_nic_*_@(total|per_second) ]] || continue
		assert_contains "$(<"$TESTS/../docs/monitoring.md")" "\`$name\`"
	done < <(sed -n 's/^# TYPE \([^ ]*\).*/\1/p' node.prom)
}

@test "no alert fires for a healthy node under load, with old errors and one link loss" {
	need_promtool
	promtool check rules --lint-fatal "$TESTS/../packaging/prometheus/alerts.yml"
	metrics before '.time = 0 | gpu(3).readings.ras.corrected = 5000'
	metrics after 'gpu(3).readings.ras.corrected = 5020 | .nodes[0].gpus[].readings.throttle |= (.cycles += 3600000 | .power += 3000000)
		| .nodes[0].nics[].counters.fec_corrected_bits += 1e8 | nic(1).counters |= (.link_downs += 1 | .fec_uncorrectable_blocks += 900)'
	assert_alerts before.prom after.prom 60
}

@test "each fault fires its alert, with its device" {
	need_promtool
	metrics before '.time = 0'
	metrics after 'nic(0).state = "DOWN" | nic(1).links[0].module.rx_power.values[0] = -7.5
		| nic(2).counters.link_downs += 6 | nic(3).counters.link_errors += 600
		| nic(4).counters.fec_uncorrectable_blocks += 8 | nic(5).counters.fec_corrected_bits += 3e10
		| gpu(3).readings |= (.ras.corrected += 2000 | .throttle |= (.cycles += 3600000 | .memory += 400000))'
	assert_alerts before.prom after.prom 60 MoriRuleFails:mlx5_0 MoriRuleWarns:mlx5_1 MoriLinkFlaps:mlx5_2 \
		MoriLinkDamagesFrames:mlx5_{3,4} MoriLinkBitErrorRate:mlx5_5 Mori{GpuCorrectedErrors,GpuThrottled}:$GPU3
}

@test "a report that is old, gone or incomplete fires an alert" {
	only_in_full
	need_promtool
	metrics before '.time = 0'
	assert_alerts before.prom before.prom 60 MoriReportStale
	metrics after 'gpu(3).readings.ras = {unread: "it is in a reset"}' --require gpu.ras
	assert_alerts before.prom after.prom 60 MoriCheckIncomplete
	assert_alerts before.prom after.prom 20 MoriReportMissing MoriNoReports
}

@test "the real node exporter serves the file, and shows a GPU node that has none" {
	only_in_full
	need_promtool
	need_program prometheus-node-exporter prometheus-node-exporter
	mkdir -p textfile sys/class/hwmon/hwmon0
	echo amdgpu >sys/class/hwmon/hwmon0/name
	metrics textfile/mori .
	address=127.0.0.1:$(free_port)
	timeout 60 prometheus-node-exporter --web.listen-address "$address" --path.sysfs sys --collector.disable-defaults \
		--collector.{hwmon,textfile} --collector.textfile.directory textfile --web.disable-exporter-metrics &>log 3>&- &
	for _ in {1..100}; do promtool debug metrics "http://$address" &>/dev/null && break || sleep 0.2; done
	kill $!
	tar -xf debug.tar.gz
	grep -qx 'node_textfile_scrape_error 0' metrics.txt
	[[ $(grep -c ^mori_ metrics.txt) == $(grep -c ^mori_ textfile/mori.prom) ]]
	grep ^node_ metrics.txt >without.prom
	assert_alerts without.prom without.prom 60 MoriReportMissing MoriNoReports
}
