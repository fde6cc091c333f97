// What the launch plans that printer.py writes are made of. It is pasted into AOTInductor's wrapper, and calls only
// torch's stable C shim and the CUDA driver. The printer defines kLastFaultyDriver and kFaultyBit before it.
#include <cuda.h>
#include <torch/csrc/inductor/aoti_runtime/utils.h>

#include <cstdint>
#include <initializer_list>
#include <mutex>
#include <stdexcept>
#include <string>
#include <unordered_map>

namespace fuseattn {
namespace {  // so that two packages in one process share nothing

using Owned = torch::aot_inductor::RAIIAtenTensorHandle;
using Sizes = std::initializer_list<int64_t>;

[[noreturn]] inline void fail(const std::string& cause) {
  throw std::runtime_error("fuseattn: " + cause);
}

inline void check(CUresult result, const char* action, const char* subject = "") {
  if (result != CUDA_SUCCESS) {
    const char* text = nullptr;
    cuGetErrorString(result, &text);
    fail(std::string("could not ") + action + subject + ": CUDA error " + std::to_string(result) + ", " +
         (text ? text : "unknown"));
  }
}

struct Device {
  int32_t type;
  int32_t index;
};

// Where one call's kernels go. The wrapper has made its device and its stream current.
struct Queue {
  unsigned long long context_id = 0;  // unlike a context's address, it is never used again
  void* stream = nullptr;

  explicit Queue(Device device) {
    CUcontext context = nullptr;
    check(cuCtxGetCurrent(&context), "find the context");
    if (!context) {  // a thread has none until it calls the runtime
      CUdevice gpu;
      check(cuDeviceGet(&gpu, device.index), "find the device");
      check(cuDevicePrimaryCtxRetain(&context, gpu), "find the device's context");
      check(cuCtxSetCurrent(context), "enter the device's context");
    }
    check(cuCtxGetId(context, &context_id), "identify the context");
    AOTI_TORCH_ERROR_CODE_CHECK(aoti_torch_get_current_cuda_stream(device.index, &stream));
  }
};

struct Tensor {
  Owned owner;  // empty if the wrapper owns it
  AtenTensorHandle handle;
  uint64_t address;

  Tensor(AtenTensorHandle tensor, bool owns) : owner(owns ? Owned(tensor) : Owned()), handle(tensor) {
    void* data = nullptr;
    AOTI_TORCH_ERROR_CODE_CHECK(aoti_torch_get_data_ptr(tensor, &data));
    address = reinterpret_cast<uint64_t>(data);
  }

  // The offset is in elements, from this tensor's first.
  Tensor view(Sizes shape, Sizes strides, int64_t offset) const {
    AtenTensorHandle part;
    AOTI_TORCH_ERROR_CODE_CHECK(
        aoti_torch__reinterpret_tensor(handle, shape.size(), shape.begin(), strides.begin(), offset, &part));
    return {part, true};
  }
};

// From torch's allocator, which orders a buffer's reuse on the stream, and serves a CUDA graph that is being captured.
inline Tensor empty(Device device, Sizes shape, Sizes strides, int32_t dtype) {
  AtenTensorHandle tensor;
  AOTI_TORCH_ERROR_CODE_CHECK(aoti_torch_empty_strided(
      shape.size(), shape.begin(), strides.begin(), dtype, device.type, device.index, &tensor));
  return {tensor, true};
}

inline void zero_(const Tensor& tensor) {
  AOTI_TORCH_ERROR_CODE_CHECK(aoti_torch_zero_(tensor.handle));
}

inline void copy_(const Tensor& to, const Tensor& from) {
  AOTI_TORCH_ERROR_CODE_CHECK(aoti_torch_copy_(to.handle, from.handle, 0));
}

inline void clone(Device, AtenTensorHandle tensor, Owned& result) {
  AtenTensorHandle copy;
  AOTI_TORCH_ERROR_CODE_CHECK(aoti_torch_clone(tensor, &copy));
  result = Owned(copy);
}

// The kernels were built for a tensor that starts `remainder` bytes after a multiple of 16. Any other is copied to such
// a place, with its strides.
inline Tensor placed(Device device, AtenTensorHandle handle, uint64_t remainder) {
  Tensor given(handle, false);
  if (given.address % 16 == remainder) {
    return given;
  }
  int64_t rank, *shape, *strides, span = 1;
  int32_t dtype;
  AOTI_TORCH_ERROR_CODE_CHECK(aoti_torch_get_dim(handle, &rank));
  AOTI_TORCH_ERROR_CODE_CHECK(aoti_torch_get_sizes(handle, &shape));
  AOTI_TORCH_ERROR_CODE_CHECK(aoti_torch_get_strides(handle, &strides));
  AOTI_TORCH_ERROR_CODE_CHECK(aoti_torch_get_dtype(handle, &dtype));
  for (int64_t axis = 0; axis < rank; ++axis) {
    if (shape[axis] == 0) {
      return given;
    }
    span += (shape[axis] - 1) * strides[axis];
  }
  const int64_t lead = remainder / aoti_torch_dtype_element_size(dtype);
  Tensor moved = empty(device, {lead + span}, {1}, dtype).view({span}, {1}, lead);
  copy_(moved, given.view({span}, {1}, 0));
  return moved;
}

// A dynamic size's place among those that were planned for.
inline int64_t position(int64_t size, int64_t least, int64_t most) {
  if (size < least || size > most) {
    fail("a dynamic size is " + std::to_string(size) + ", but the package was made for " + std::to_string(least) +
         " to " + std::to_string(most));
  }
  return size - least;
}

// The axes are listed innermost first, and the innermost has no stride.
struct TensorMapLayout {
  int data_type;
  int swizzle;
  cuuint32_t rank;
  cuuint64_t shape[5];
  cuuint64_t byte_strides[4];
  cuuint32_t box[5];
  bool is_small;
};

inline bool driver_is_faulty() {
  static const bool is_faulty = [] {
    int version;
    check(cuDriverGetVersion(&version), "read the driver's version");
    return version <= kLastFaultyDriver;
  }();
  return is_faulty;
}

inline CUtensorMap tensor_map(const TensorMapLayout& layout, uint64_t address) {
  static const cuuint32_t every_element[5] = {1, 1, 1, 1, 1};
  alignas(128) CUtensorMap map{};
  check(cuTensorMapEncodeTiled(&map, CUtensorMapDataType(layout.data_type), layout.rank,
                               reinterpret_cast<void*>(address), layout.shape, layout.byte_strides, layout.box,
                               every_element, CU_TENSOR_MAP_INTERLEAVE_NONE, CUtensorMapSwizzle(layout.swizzle),
                               CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE),
        "encode a TMA descriptor");
  if (layout.is_small && driver_is_faulty()) {
    map.opaque[1] &= ~kFaultyBit;
  }
  return map;
}

struct Grid {
  unsigned x, y, z;
};

class Kernel {
 public:
  struct Facts {
    const char* name;
    const char* cubin;
    int architecture;  // as in sm_90
    unsigned warps;
    unsigned shared_bytes;
    bool starts_early;  // a programmatic dependent launch
  };

  explicit Kernel(Facts facts) : facts_(facts) {}

  // The driver has copied the parameters by the time that it returns.
  template <typename... Parameters>
  void launch(const Queue& queue, Grid grid, const Parameters&... parameters) {
    const void* pointers[] = {&parameters...};
    submit(queue, grid, const_cast<void**>(pointers));
  }

 private:
  AOTI_NOINLINE void submit(const Queue& queue, Grid grid, void** parameters) {
    if (!grid.x || !grid.y || !grid.z) {  // a dynamic size is zero, and the driver takes no empty grid
      return;
    }
    CUlaunchAttribute starts_early{};
    starts_early.id = CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION;
    starts_early.value.programmaticStreamSerializationAllowed = 1;
    CUlaunchConfig config{};
    config.gridDimX = grid.x;
    config.gridDimY = grid.y;
    config.gridDimZ = grid.z;
    config.blockDimX = 32 * facts_.warps;
    config.blockDimY = config.blockDimZ = 1;
    config.sharedMemBytes = facts_.shared_bytes;
    config.hStream = static_cast<CUstream>(queue.stream);
    config.attrs = &starts_early;
    config.numAttrs = facts_.starts_early;
    check(cuLaunchKernelEx(&config, function(queue), parameters, nullptr), "launch ", facts_.name);
  }

  // All instances of the model share it. It is never unloaded, since a CUDA graph may outlive them.
  CUfunction function(const Queue& queue) {
    const std::lock_guard<std::mutex> lock(mutex_);
    CUfunction& loaded = by_context_[queue.context_id];
    if (!loaded) {
      loaded = load();
    }
    return loaded;
  }

  CUfunction load() const {
    CUdevice gpu;
    int major, minor;
    check(cuCtxGetDevice(&gpu), "find the device");
    check(cuDeviceGetAttribute(&major, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, gpu), "query the device");
    check(cuDeviceGetAttribute(&minor, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, gpu), "query the device");
    if (10 * major + minor != facts_.architecture) {
      fail("the package's kernels are for sm_" + std::to_string(facts_.architecture) + ", but this GPU is sm_" +
           std::to_string(10 * major + minor) + ": package the model on such a GPU");
    }
    CUmodule module;
    CUfunction function;
    check(cuModuleLoadData(&module, facts_.cubin), "load ", facts_.name);
    check(cuModuleGetFunction(&function, module, facts_.name), "find ", facts_.name);
    if (facts_.shared_bytes > 48 * 1024) {  // the most that a kernel gets without asking
      check(cuFuncSetCacheConfig(function, CU_FUNC_CACHE_PREFER_SHARED), "prefer shared memory in ", facts_.name);
      check(cuFuncSetAttribute(function, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, facts_.shared_bytes),
            "reserve shared memory for ", facts_.name);
    }
    return function;
  }

  const Facts facts_;
  std::mutex mutex_;
  std::unordered_map<unsigned long long, CUfunction> by_context_;
};

}  // namespace
}  // namespace fuseattn
