// A CUDA driver for an H100 that accepts everything and runs nothing. cuda_host_time.py uses it.
#include <cuda.h>

long launches;

CUresult cuLaunchKernelEx(const CUlaunchConfig* config, CUfunction f, void** args, void** extra) {
  ++launches;
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute name, CUdevice device) {
  *value = name == CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT ? 132 : 227 * 1024;
  return CUDA_SUCCESS;
}

CUresult cuFuncGetAttribute(int* value, CUfunction_attribute name, CUfunction f) {
  *value = name == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK ? 1024 : 0;
  return CUDA_SUCCESS;
}

CUresult cuPointerGetAttribute(void* value, CUpointer_attribute name, CUdeviceptr pointer) {
  *(CUdeviceptr*)value = pointer;
  return CUDA_SUCCESS;
}

CUresult cuPointerGetAttributes(unsigned count, CUpointer_attribute* names, void** values,
                                CUdeviceptr pointer) {
  for (unsigned i = 0; i < count; ++i)
    if (names[i] == CU_POINTER_ATTRIBUTE_DEVICE_POINTER) *(CUdeviceptr*)values[i] = pointer;
  return CUDA_SUCCESS;
}

#define GIVES(function, handle, ...) \
  CUresult function(__VA_ARGS__) { return *result = (handle)1, CUDA_SUCCESS; }
GIVES(cuCtxGetCurrent, CUcontext, CUcontext* result)
GIVES(cuDeviceGet, CUdevice, CUdevice* result, int index)
GIVES(cuModuleLoadData, CUmodule, CUmodule* result, const void* image)
GIVES(cuModuleGetFunction, CUfunction, CUfunction* result, CUmodule module, const char* name)

#define IGNORES(function) \
  int ignore_##function() __asm__(#function); \
  int ignore_##function() { return 0; }
IGNORES(cuCtxGetDevice) IGNORES(cuCtxGetLimit) IGNORES(cuCtxSetCurrent) IGNORES(cuCtxSetLimit)
IGNORES(cuDevicePrimaryCtxRetain) IGNORES(cuDriverGetVersion) IGNORES(cuFuncSetAttribute)
IGNORES(cuFuncSetCacheConfig) IGNORES(cuGetErrorString) IGNORES(cuModuleUnload)
IGNORES(cuStreamIsCapturing) IGNORES(cuTensorMapEncodeTiled) IGNORES(cuTensorMapEncodeIm2col)
