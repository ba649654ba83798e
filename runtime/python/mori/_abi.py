"""The public headers' types, values and functions. A test compiles each against the headers."""

from ctypes import (
    POINTER,
    Structure,
    c_bool,
    c_char,
    c_char_p,
    c_double,
    c_int,
    c_size_t,
    c_uint,
    c_uint8,
    c_uint64,
    c_void_p,
)
from typing import Any

MORI_DEVICE_AUTO, MORI_DEVICE_CPU, MORI_DEVICE_HIP, MORI_DEVICE_CUDA = range(4)
MORI_DTYPE_F32, MORI_DTYPE_BF16, MORI_DTYPE_F16 = 1, 2, 3
MORI_DTYPE_FP8_E4M3, MORI_DTYPE_FP8_E4M3_FNUZ, MORI_DTYPE_FP4 = 4, 5, 6
MORI_LOG_TRACE, MORI_LOG_DEBUG, MORI_LOG_INFO, MORI_LOG_WARN, MORI_LOG_ERROR = range(5)
MORI_LOG_OFF = 5
MORI_NODE_NAME_SIZE = 32
MORI_EP_MODE_AUTO, MORI_EP_MODE_THROUGHPUT, MORI_EP_MODE_LATENCY = range(3)
MORI_EP_BOTH_MODES, MORI_EP_ZERO_COPY_ONLY, MORI_EP_EXTERNAL_ONLY = range(3)
MORI_EP_PATH_AUTO, MORI_EP_PATH_RELAY, MORI_EP_PATH_DIRECT = range(3)
MORI_EP_LAYOUT_FLAT, MORI_EP_LAYOUT_EXPERT, MORI_EP_LAYOUT_PADDED = range(3)
MORI_EP_QUANT_NONE, MORI_EP_QUANT_FP8_BLOCKWISE, MORI_EP_QUANT_MXFP8, MORI_EP_QUANT_MXFP4 = range(4)
MORI_EP_SCALE_F32, MORI_EP_SCALE_POW2, MORI_EP_SCALE_E8M0 = range(3)
MORI_EP_SCALES_BY_ROW, MORI_EP_SCALES_BY_COLUMN = range(2)
MORI_EP_COUNT_EXPERTS, MORI_EP_REPLAY, MORI_EP_IDS_64, MORI_EP_DENSE_SCALES = 1, 2, 4, 8
MORI_EP_ZERO_COPY, MORI_EP_SUM_WEIGHTS, MORI_EP_WEIGH, MORI_EP_SLOT_IDS_64 = 1, 2, 4, 8
MORI_EP_DISPATCH_GRADIENT = MORI_EP_COMBINE_GRADIENT = 16
MORI_EP_WIRE_PLAIN, MORI_EP_WIRE_FP8_DIRECT, MORI_EP_WIRE_FP8_BLOCKWISE = range(3)
MORI_EP_WIRE_FP4_BLOCKWISE = 3
MORI_IO_LOCAL, MORI_IO_RDMA, MORI_IO_TCP, MORI_IO_NO_BACKEND = 1, 2, 4, 0x100
MORI_IO_WRITE, MORI_IO_READ = 1, 2
MORI_IO_PEER_LOST, MORI_IO_PATH_FAILED, MORI_IO_NIC_DOWN = 1, 2, 3
MORI_IO_HOST = -1
MORI_IO_PACKED_SIZE = 1024


def _fields(*groups: tuple[Any, str]) -> list[tuple[str, Any]]:
    return [(name, kind) for kind, names in groups for name in names.split()]


class mori_shmem_id(Structure):
    _fields_ = _fields((c_uint8 * 128, "bytes"))


class mori_shmem_config(Structure):
    _fields_ = _fields(
        (c_size_t, "size"),
        (mori_shmem_id, "id"),
        (c_int, "rank ranks device device_index"),
        (c_size_t, "heap_bytes"),
        (c_double, "timeout_seconds"),
        (c_int, "ranks_per_node replacement"),
    )


class mori_shmem_replacement(Structure):
    _fields_ = _fields(
        (c_size_t, "size"),
        (mori_shmem_id, "id"),
        (POINTER(c_int), "ranks"),
        (c_int, "count reserved"),
        (c_double, "timeout_seconds"),
    )


class mori_shmem_network(Structure):
    _fields_ = _fields(
        (c_size_t, "size"),
        (c_int, "nodes ranks_per_node rdma rail_only"),
        (c_char * 64, "nic"),
        (c_uint64, "commands put_bytes got_bytes"),
        (c_int, "ibgda reserved"),
    )


class mori_ep_grid(Structure):
    _fields_ = _fields((c_int, "blocks waves"))


class mori_ep_config(Structure):
    _fields_ = _fields(
        (c_size_t, "size"),
        (c_int, "max_tokens hidden local_experts top_k dispatch_dtype combine_dtype"),
        (c_int, "scale_bytes max_received combine_modes mode"),
        (mori_ep_grid, "grid"),
        (c_double, "timeout_seconds"),
        (c_int, "mask_late_ranks reserved path layout expert_alignment expert_rows"),
    )


class mori_ep_buffers(Structure):
    _fields_ = _fields(
        (c_size_t, "size capacity"),
        (c_void_p, "count rows ids weights scales origins expert_counts results expert_offsets"),
        (c_size_t, "scale_rows"),
    )


class mori_ep_dispatch_args(Structure):
    _fields_ = _fields(
        (c_size_t, "size"),
        (c_int, "tokens hidden dtype"),
        (c_uint, "flags"),
        (c_void_p, "rows ids weights scales routing"),
        (mori_ep_grid, "grid"),
        (c_int, "quant quant_dtype scale_format scale_layout"),
        (c_void_p, "into"),
        (c_size_t, "into_rows"),
    )


class mori_ep_combine_args(Structure):
    _fields_ = _fields(
        (c_size_t, "size"),
        (c_int, "tokens hidden dtype"),
        (c_uint, "flags"),
        (c_int, "wire wire_dtype"),
        (c_void_p, "rows weights out out_weights routing"),
        (mori_ep_grid, "grid"),
        (c_size_t, "rows_lacking"),
        (c_void_p, "slot_ids slot_weights"),
    )


class mori_ep_groups(Structure):
    _fields_ = _fields(
        (c_size_t, "size"),
        (c_int, "group_rows hidden dtype reserved"),
        (c_void_p, "rows counts origins scales"),
    )


class mori_ep_tally_args(Structure):
    _fields_ = _fields(
        (c_size_t, "size"),
        (c_int, "tokens top_k experts ids_64"),
        (c_void_p, "ids counts in_rank"),
    )


class mori_ep_export_args(Structure):
    _fields_ = _fields(
        (c_size_t, "size"),
        (c_int, "room pads"),
        (c_void_p, "ids weights origins scales rows in_rank"),
    )


class mori_ep_count_args(Structure):
    _fields_ = _fields(
        (c_size_t, "size"),
        (c_int, "rank local_experts top_k reserved"),
        (c_void_p, "ids rows counts"),
    )


class mori_io_tuning(Structure):
    _fields_ = _fields(
        (c_int, "queues nics post_batch gather"),
        (c_uint64, "chunk_bytes window_bytes region_bytes"),
        (c_int, "queue_depth never_spin"),
        (c_uint64 * 8, "reserved"),
    )


class mori_io_config(Structure):
    _fields_ = _fields(
        (c_char_p, "key host"),
        (c_int, "port"),
        (c_uint, "backends"),
        (c_int, "device_kind timeout_ms"),
        (mori_io_tuning, "tuning"),
        (c_uint64 * 8, "reserved"),
    )


class mori_io_engine_desc(Structure):
    _fields_ = _fields(
        (c_char * 256, "key"),
        (c_char * 72, "node_id hostname"),
        (c_char * 48, "host"),
        (c_int, "port pid"),
        (c_uint64, "instance"),
        (c_uint8 * 16, "secret"),
        (c_uint64 * 8, "reserved"),
    )


class mori_io_memory_desc(Structure):
    _fields_ = _fields(
        (c_char * 256, "engine_key"),
        (c_char * 16, "bus_id"),
        (c_uint64, "instance id address size"),
        (c_int, "device numa"),
        (c_uint8 * 16, "secret"),
        (c_uint64 * 8, "reserved"),
    )


class mori_io_range(Structure):
    _fields_ = _fields((c_uint64, "local_offset remote_offset size"))


class mori_io_request(Structure):
    _fields_ = _fields(
        (c_int, "op"),
        (c_void_p, "ranges"),
        (c_size_t, "count"),
        (c_bool, "notify"),
        (c_uint64, "id"),
        (c_int, "timeout_ms"),
        (c_uint64 * 4, "reserved"),
    )


class mori_io_failure(Structure):
    _fields_ = _fields(
        (c_int, "kind err"),
        (c_char * 256, "peer_key"),
        (c_char * 64, "nic"),
        (c_int, "port"),
        (c_char * 260, "message"),
        (c_uint64 * 8, "reserved"),
    )


class mori_trace_totals(Structure):
    _fields_ = _fields((c_size_t, "size"), (c_uint64, "events unpaired overwritten"))


class mori_trace_rings(Structure):
    _fields_ = _fields(
        (c_size_t, "size"), (c_int, "rings ring_events"), (c_void_p, "events counts")
    )


class mori_trace_export_args(Structure):
    _fields_ = _fields(
        (c_size_t, "size"),
        (c_void_p, "events"),
        (c_size_t, "count"),
        (c_double, "clock_hz"),
        (POINTER(c_char_p), "names"),
        (c_int, "name_count keep_unpaired"),
    )


_p = c_void_p
_totals = POINTER(mori_trace_totals)
_out = POINTER(c_void_p)
_engine_desc = POINTER(mori_io_engine_desc)
_memory_desc = POINTER(mori_io_memory_desc)

# name: (result, parameters...)
FUNCTIONS: dict[str, tuple[Any, ...]] = {
    "mori_version": (c_char_p,),
    "mori_last_error": (c_char_p,),
    "mori_log_set_level": (None, c_int),
    "mori_device_find": (c_int, POINTER(c_int), POINTER(c_int)),
    "mori_node_gpu_arch": (c_int, c_char_p, c_char_p),
    "mori_node_nic_type": (c_int, c_char_p, c_char_p),
    "mori_shmem_create_id": (c_int, POINTER(mori_shmem_id)),
    "mori_shmem_read_launcher": (c_int, POINTER(mori_shmem_config)),
    "mori_shmem_init": (c_int, POINTER(mori_shmem_config), _out),
    "mori_shmem_replace": (c_int, _p, POINTER(mori_shmem_replacement)),
    "mori_shmem_finalize": (None, _p),
    "mori_shmem_rank": (c_int, _p),
    "mori_shmem_ranks": (c_int, _p),
    "mori_shmem_device": (c_int, _p),
    "mori_shmem_device_index": (c_int, _p),
    "mori_shmem_get_network": (c_int, _p, POINTER(mori_shmem_network)),
    "mori_shmem_malloc": (c_int, _p, c_size_t, c_size_t, _out),
    "mori_shmem_free": (c_int, _p, _p),
    "mori_shmem_peer_pointer": (_p, _p, _p, c_int),
    "mori_shmem_bind_module": (c_int, _p, _p),
    "mori_shmem_unbind_module": (c_int, _p, _p),
    "mori_shmem_host_barrier": (c_int, _p),
    "mori_shmem_host_gather": (c_int, _p, _p, c_size_t, _p),
    "mori_shmem_barrier": (c_int, _p, _p),
    "mori_shmem_status": (c_int, _p, _p),
    "mori_shmem_synchronize": (c_int, _p, _p),
    "mori_ep_heap_bytes_across": (c_int, POINTER(mori_ep_config), c_int, c_int, POINTER(c_size_t)),
    "mori_ep_create": (c_int, _p, POINTER(mori_ep_config), _out),
    "mori_ep_destroy": (None, _p),
    "mori_ep_get_buffers": (c_int, _p, POINTER(mori_ep_buffers)),
    "mori_ep_status": (c_int, _p, _p),
    "mori_ep_synchronize": (c_int, _p, _p),
    "mori_ep_get_mask": (c_int, _p, _p, c_size_t),
    "mori_ep_clear_mask": (c_int, _p),
    "mori_ep_dispatch": (c_int, _p, _p, _p),
    "mori_ep_dispatch_send": (c_int, _p, _p, _p),
    "mori_ep_dispatch_receive": (c_int, _p, c_uint, _p),
    "mori_ep_combine": (c_int, _p, _p, _p),
    "mori_ep_combine_send": (c_int, _p, _p, _p),
    "mori_ep_combine_receive": (c_int, _p, _p),
    "mori_ep_routing_create": (c_int, _p, _out),
    "mori_ep_routing_destroy": (None, _p),
    "mori_ep_routing_bytes": (c_size_t, _p),
    "mori_ep_routing_attach": (c_int, _p, _p, c_int),
    "mori_ep_count": (c_int, _p, POINTER(mori_ep_count_args), _p),
    "mori_ep_routing_count": (_p, _p),
    "mori_ep_group": (c_int, _p, POINTER(mori_ep_groups), _p),
    "mori_ep_ungroup": (c_int, _p, POINTER(mori_ep_groups), _p, _p),
    "mori_ep_mask_rank": (c_int, _p, c_int),
    "mori_ep_restart": (c_int, _p),
    "mori_ep_mark_masked": (c_int, _p, _p, _p),
    "mori_ep_tally": (c_int, _p, POINTER(mori_ep_tally_args), _p),
    "mori_ep_export": (c_int, _p, POINTER(mori_ep_export_args), _p),
    "mori_ep_export_wait": (c_int, _p, _p, _p),
    "mori_io_engine_create": (c_int, POINTER(mori_io_config), _out),
    "mori_io_engine_destroy": (c_int, _p),
    "mori_io_engine_set_backends": (c_int, _p, c_uint, POINTER(mori_io_tuning)),
    "mori_io_engine_backends": (c_uint, _p),
    "mori_io_engine_describe": (None, _p, _engine_desc),
    "mori_io_engine_next_id": (c_uint64, _p),
    "mori_io_engine_take_failure": (c_int, _p, POINTER(mori_io_failure)),
    "mori_io_peer_add": (c_int, _p, _engine_desc),
    "mori_io_peer_remove": (c_int, _p, c_char_p),
    "mori_io_memory_register": (c_int, _p, _p, c_size_t, c_int, _out),
    "mori_io_memory_deregister": (c_int, _p),
    "mori_io_memory_describe": (None, _p, _memory_desc),
    "mori_io_engine_desc_pack": (c_size_t, _engine_desc, _p),
    "mori_io_engine_desc_unpack": (c_int, _p, c_size_t, _engine_desc),
    "mori_io_memory_desc_pack": (c_size_t, _memory_desc, _p),
    "mori_io_memory_desc_unpack": (c_int, _p, c_size_t, _memory_desc),
    "mori_io_submit": (c_int, _p, _memory_desc, POINTER(mori_io_request), _out),
    "mori_io_session_create": (c_int, _p, _memory_desc, _out),
    "mori_io_session_destroy": (None, _p),
    "mori_io_session_alive": (c_bool, _p),
    "mori_io_session_submit": (c_int, _p, POINTER(mori_io_request), _out),
    "mori_io_status_wait": (c_int, _p, c_int),
    "mori_io_status_wait_all": (c_int, _p, c_size_t, c_int),
    "mori_io_status_extend": (None, _p, c_int),
    "mori_io_status_message": (c_char_p, _p),
    "mori_io_status_fallback": (c_char_p, _p),
    "mori_io_status_release": (None, _p),
    "mori_io_notification_wait": (c_int, _p, c_char_p, c_uint64, c_int),
    "mori_trace_open": (c_int, _p, _p, _out),
    "mori_trace_close": (None, _p),
    "mori_trace_start": (c_int, _p),
    "mori_trace_stop": (c_int, _p),
    "mori_trace_write": (c_int, _p, c_char_p, _totals),
    "mori_trace_get_rings": (c_int, _p, _p, POINTER(mori_trace_rings)),
    "mori_trace_clock_hz": (c_int, c_int, c_int, POINTER(c_double)),
    "mori_trace_export": (c_int, POINTER(mori_trace_export_args), c_char_p, _totals),
}
