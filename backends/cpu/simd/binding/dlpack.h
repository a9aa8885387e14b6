// Views a framework's tensor through DLPack's C interface. Going by way of NumPy would take longer
// than a small call's arithmetic. The layouts are those of DLPack 1.
#pragma once

#include <Python.h>

#include <cstdint>

namespace anyattn::dlpack {

constexpr int32_t kCpu = 1;

struct Tensor {
  char* data;
  int32_t device_type, device_index, rank;
  uint8_t kind, bits;
  uint16_t lanes;
  int64_t *shape, *strides;  // in items
  uint64_t byte_offset;
};

struct Exchange {
  uint32_t major, minor;
  void *older, *allocate, *take, *give;
  int (*view)(void* object, Tensor* tensor);
};

// False if that failed, and then a Python error may be set.
inline bool view(PyObject* object, Tensor& tensor) {
  PyObject* capsule = PyObject_GetAttrString(object, "__dlpack_c_exchange_api__");
  if (!capsule) return false;
  const auto* api = static_cast<Exchange*>(PyCapsule_GetPointer(capsule, "dlpack_exchange_api"));
  Py_DecRef(capsule);
  return api && api->major == 1 && api->view && api->view(object, &tensor) == 0;
}

}  // namespace anyattn::dlpack
