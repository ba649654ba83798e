/*
 * The vendors' functions, declared without their headers.
 *
 * A file that includes this names the gpu_* types first: backend.h as plain pointers and integers,
 * and the tests as the types in the real headers, to compare each row with the real declaration.
 * No row passes a struct whose layout depends on the library's version.
 */
#ifndef MORI_GPU_CALLS_H
#define MORI_GPU_CALLS_H

/* clang-format off */

/* X(field, HIP symbol, CUDA symbol, parameters): streams and kernels, which the CPU has too. */
#define MORI_QUEUE_CALLS(X) \
	X(stream_create, hipStreamCreateWithPriority, cuStreamCreateWithPriority, \
	  (gpu_stream *, unsigned, int)) \
	X(stream_destroy, hipStreamDestroy, cuStreamDestroy_v2, (gpu_stream)) \
	X(stream_query, hipStreamQuery, cuStreamQuery, (gpu_stream)) \
	X(stream_follow, hipStreamWaitEvent, cuStreamWaitEvent, (gpu_stream, gpu_event, unsigned)) \
	X(event_create, hipEventCreateWithFlags, cuEventCreate, (gpu_event *, unsigned)) \
	X(event_destroy, hipEventDestroy, cuEventDestroy_v2, (gpu_event)) \
	X(event_record, hipEventRecord, cuEventRecord, (gpu_event, gpu_stream)) \
	X(event_query, hipEventQuery, cuEventQuery, (gpu_event)) \
	X(event_elapsed, hipEventElapsedTime, cuEventElapsedTime, (float *, gpu_event, gpu_event)) \
	X(capture_begin, hipStreamBeginCapture, cuStreamBeginCapture_v2, (gpu_stream, unsigned)) \
	X(capture_mode_swap, hipThreadExchangeStreamCaptureMode, cuThreadExchangeStreamCaptureMode, \
	  (unsigned *)) \
	X(capture_end, hipStreamEndCapture, cuStreamEndCapture, (gpu_stream, gpu_capture *)) \
	X(capture_destroy, hipGraphDestroy, cuGraphDestroy, (gpu_capture)) \
	X(graph_create, hipGraphInstantiateWithFlags, cuGraphInstantiateWithFlags, \
	  (gpu_graph *, gpu_capture, unsigned long long)) \
	X(graph_launch, hipGraphLaunch, cuGraphLaunch, (gpu_graph, gpu_stream)) \
	X(graph_destroy, hipGraphExecDestroy, cuGraphExecDestroy, (gpu_graph)) \
	X(fill, hipMemsetD8Async, cuMemsetD8Async, (gpu_address, unsigned char, size_t, gpu_stream)) \
	X(module_unload, hipModuleUnload, cuModuleUnload, (gpu_module)) \
	X(kernel_find, hipModuleGetFunction, cuModuleGetFunction, \
	  (gpu_function *, gpu_module, const char *)) \
	X(kernel_occupancy, hipModuleOccupancyMaxActiveBlocksPerMultiprocessor, \
	  cuOccupancyMaxActiveBlocksPerMultiprocessor, (int *, gpu_function, int, size_t)) \
	X(launch, hipModuleLaunchKernel, cuLaunchKernel, \
	  (gpu_function, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, \
	   gpu_stream, void **, void **))

/* The same columns: devices and memory. */
#define MORI_DRIVER_CALLS(X) \
	X(init, hipInit, cuInit, (unsigned)) \
	X(device_count, hipGetDeviceCount, cuDeviceGetCount, (int *)) \
	X(device_get, hipDeviceGet, cuDeviceGet, (int *, int)) \
	X(device_name, hipDeviceGetName, cuDeviceGetName, (char *, int, int)) \
	X(device_pci, hipDeviceGetPCIBusId, cuDeviceGetPCIBusId, (char *, int, int)) \
	X(device_attribute, hipDeviceGetAttribute, cuDeviceGetAttribute, (int *, unsigned, int)) \
	X(memory_info, hipMemGetInfo, cuMemGetInfo_v2, (size_t *, size_t *)) \
	X(device_alloc, hipMalloc, cuMemAlloc_v2, (gpu_address *, size_t)) \
	X(device_free, hipFree, cuMemFree_v2, (gpu_address)) \
	X(host_alloc, hipHostMalloc, cuMemHostAlloc, (void **, size_t, unsigned)) \
	X(host_free, hipHostFree, cuMemFreeHost, (void *)) \
	X(host_register, hipHostRegister, cuMemHostRegister_v2, (void *, size_t, unsigned)) \
	X(host_unregister, hipHostUnregister, cuMemHostUnregister, (void *)) \
	X(host_address, hipHostGetDevicePointer, cuMemHostGetDevicePointer_v2, \
	  (gpu_address *, void *, unsigned)) \
	X(range, hipMemGetAddressRange, cuMemGetAddressRange_v2, \
	  (gpu_address *, size_t *, gpu_address)) \
	X(module_variable, hipModuleGetGlobal, cuModuleGetGlobal_v2, \
	  (gpu_address *, size_t *, gpu_module, const char *)) \
	X(ipc_export, hipIpcGetMemHandle, cuIpcGetMemHandle, (gpu_ipc_handle *, gpu_address)) \
	X(ipc_open, hipIpcOpenMemHandle, cuIpcOpenMemHandle_v2, \
	  (gpu_address *, gpu_ipc_handle, unsigned)) \
	X(ipc_close, hipIpcCloseMemHandle, cuIpcCloseMemHandle, (gpu_address))

/* The same columns: virtual memory. A library may lack these. */
#define MORI_VMM_CALLS(X) \
	X(reserve, hipMemAddressReserve, cuMemAddressReserve, \
	  (gpu_address *, size_t, size_t, gpu_address, unsigned long long)) \
	X(unreserve, hipMemAddressFree, cuMemAddressFree, (gpu_address, size_t)) \
	X(retain, hipMemRetainAllocationHandle, cuMemRetainAllocationHandle, (gpu_allocation *, void *)) \
	X(export, hipMemExportToShareableHandle, cuMemExportToShareableHandle, \
	  (void *, gpu_allocation, unsigned, unsigned long long)) \
	X(import, hipMemImportFromShareableHandle, cuMemImportFromShareableHandle, \
	  (gpu_allocation *, void *, unsigned)) \
	X(release, hipMemRelease, cuMemRelease, (gpu_allocation)) \
	X(map, hipMemMap, cuMemMap, (gpu_address, size_t, size_t, gpu_allocation, unsigned long long)) \
	X(unmap, hipMemUnmap, cuMemUnmap, (gpu_address, size_t)) \
	X(set_access, hipMemSetAccess, cuMemSetAccess, (gpu_address, size_t, const gpu_access *, size_t))

/* X(field, symbol, result, parameters) */
#define MORI_HIP_CALLS(X) \
	X(version, hipRuntimeGetVersion, gpu_result, (int *)) \
	X(get_device, hipGetDevice, gpu_result, (int *)) \
	X(set_device, hipSetDevice, gpu_result, (int)) \
	X(error_text, hipGetErrorString, const char *, (gpu_result)) \
	X(clear_error, hipGetLastError, gpu_result, (void)) \
	X(alloc_with_flags, hipExtMallocWithFlags, gpu_result, (void **, size_t, unsigned)) \
	X(enable_peer, hipDeviceEnablePeerAccess, gpu_result, (int, unsigned)) \
	X(copy, hipMemcpyAsync, gpu_result, (void *, const void *, size_t, unsigned, gpu_stream)) \
	X(module_load, hipModuleLoadData, gpu_result, (gpu_module *, const void *))

#define MORI_CUDA_CALLS(X) \
	X(retain, cuDevicePrimaryCtxRetain, gpu_result, (gpu_context *, int)) \
	X(release, cuDevicePrimaryCtxRelease_v2, gpu_result, (int)) \
	X(push, cuCtxPushCurrent_v2, gpu_result, (gpu_context)) \
	X(pop, cuCtxPopCurrent_v2, gpu_result, (gpu_context *)) \
	X(error_text, cuGetErrorString, gpu_result, (gpu_result, const char **)) \
	X(enable_peer, cuCtxEnablePeerAccess, gpu_result, (gpu_context, unsigned)) \
	X(copy, cuMemcpyAsync, gpu_result, (gpu_address, gpu_address, size_t, gpu_stream)) \
	X(module_load, cuModuleLoadDataEx, gpu_result, \
	  (gpu_module *, const void *, unsigned, unsigned *, void **))

/* X(our name, value, HIP name, CUDA name): values that the vendors agree on. */
#define MORI_SHARED_VALUES(X) \
	X(GPU_INVALID_VALUE, 1, hipErrorInvalidValue, CUDA_ERROR_INVALID_VALUE) \
	X(GPU_OUT_OF_MEMORY, 2, hipErrorOutOfMemory, CUDA_ERROR_OUT_OF_MEMORY) \
	X(GPU_NOT_FOUND, 500, hipErrorNotFound, CUDA_ERROR_NOT_FOUND) \
	X(GPU_NOT_READY, 600, hipErrorNotReady, CUDA_ERROR_NOT_READY) \
	X(GPU_PEER_ALREADY_ENABLED, 704, hipErrorPeerAccessAlreadyEnabled, \
	  CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED) \
	X(GPU_STREAM_NON_BLOCKING, 1, hipStreamNonBlocking, CU_STREAM_NON_BLOCKING) \
	X(GPU_EVENT_UNTIMED, 2, hipEventDisableTiming, CU_EVENT_DISABLE_TIMING) \
	X(GPU_CAPTURE_RELAXED, 2, hipStreamCaptureModeRelaxed, CU_STREAM_CAPTURE_MODE_RELAXED) \
	X(GPU_HANDLE_IS_FD, 1, hipMemHandleTypePosixFileDescriptor, \
	  CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR) \
	X(GPU_LOCATION_DEVICE, 1, hipMemLocationTypeDevice, CU_MEM_LOCATION_TYPE_DEVICE) \
	X(GPU_ACCESS_READ_WRITE, 3, hipMemAccessFlagsProtReadWrite, CU_MEM_ACCESS_FLAGS_PROT_READWRITE) \
	X(GPU_HOST_PORTABLE, 1, hipHostMallocPortable, CU_MEMHOSTALLOC_PORTABLE) \
	X(GPU_REGISTER_MAPPED, 2, hipHostRegisterMapped, CU_MEMHOSTREGISTER_DEVICEMAP) \
	X(GPU_HOST_MAPPED, 2, hipHostMallocMapped, CU_MEMHOSTALLOC_DEVICEMAP)

/* X(our name, value, the vendor's name) */
#define MORI_HIP_VALUES(X) \
	X(HIP_PROCESSORS, 63, hipDeviceAttributeMultiprocessorCount) \
	X(HIP_LANES, 87, hipDeviceAttributeWarpSize) \
	X(HIP_COPY_ANY, 4, hipMemcpyDefault) \
	X(HIP_HOST_COHERENT, 0x40000000, hipHostMallocCoherent) \
	X(HIP_FINE_GRAINED, 1, hipDeviceMallocFinegrained)

/* Older libraries refuse these, and the back end then does without. */
#define MORI_HIP_6_VALUES(X) \
	X(HIP_UNCACHED, 3, hipDeviceMallocUncached) \
	X(HIP_IPC_ENABLE_PEER, 1, hipIpcMemLazyEnablePeerAccess) \
	X(HIP_CLOCK_KHZ, 10017, hipDeviceAttributeWallClockRate)

#define MORI_CUDA_VALUES(X) \
	X(CUDA_PROCESSORS, 16, CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT) \
	X(CUDA_LANES, 10, CU_DEVICE_ATTRIBUTE_WARP_SIZE) \
	X(CUDA_MAJOR, 75, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR) \
	X(CUDA_MINOR, 76, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR) \
	X(CUDA_JIT_MAX_REGISTERS, 0, CU_JIT_MAX_REGISTERS) \
	X(CUDA_JIT_LOG, 5, CU_JIT_ERROR_LOG_BUFFER) \
	X(CUDA_JIT_LOG_SIZE, 6, CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES) \
	X(CUDA_REGISTER_IO, 4, CU_MEMHOSTREGISTER_IOMEMORY) \
	X(CUDA_IPC_ENABLE_PEER, 1, CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS) \
	X(CUDA_RANGE_DMABUF, 1, CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD)

/* clang-format on */

#endif
