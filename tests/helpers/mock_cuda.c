// A CUDA driver that runs nothing. It appends what it is given to the file $MOCK_CUDA_LOG, as lines of JSON.
#include <cuda.h>
#include <elf.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

int mock_architecture = 90, mock_version = 13000, mock_keeps_memory = 0;
unsigned long long mock_context_id = 1;
void* mock_stream = (void*)0x1234;
static __thread CUcontext current;

struct CUfunc_st {
  const char* name;
  unsigned long long context_id;
  int most_shared_bytes, count, sizes[512];
};

#define NOTE(...) ({ FILE* log = fopen(getenv("MOCK_CUDA_LOG"), "a"); __VA_ARGS__; fclose(log); CUDA_SUCCESS; })

// Where this library is preloaded, it also stands in for torch's stream, and can keep addresses from being used twice.
int aoti_torch_get_current_cuda_stream(int device, void** stream) { return *stream = mock_stream, 0; }
void __libc_free(void*);
void free(void* memory) { if (!mock_keeps_memory) __libc_free(memory); }

CUresult cuDriverGetVersion(int* version) { return *version = mock_version, CUDA_SUCCESS; }
CUresult cuGetErrorString(CUresult error, const char** text) { return *text = "the mock refuses", CUDA_SUCCESS; }
CUresult cuDeviceGet(CUdevice* device, int index) { return *device = index, CUDA_SUCCESS; }
CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device) { return *context = (void*)8, CUDA_SUCCESS; }
CUresult cuCtxGetCurrent(CUcontext* context) { return *context = current, CUDA_SUCCESS; }
CUresult cuCtxSetCurrent(CUcontext context) { return current = context, CUDA_SUCCESS; }
CUresult cuCtxGetId(CUcontext context, unsigned long long* id) { return *id = mock_context_id, CUDA_SUCCESS; }
CUresult cuCtxGetDevice(CUdevice* device) { return *device = 0, CUDA_SUCCESS; }
CUresult cuFuncSetCacheConfig(CUfunction function, CUfunc_cache config) { return CUDA_SUCCESS; }

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice device) {
  *value = attribute == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR ? mock_architecture / 10 : mock_architecture % 10;
  return CUDA_SUCCESS;
}

CUresult cuFuncSetAttribute(CUfunction function, CUfunction_attribute attribute, int value) {
  if (attribute == CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES) function->most_shared_bytes = value;
  return CUDA_SUCCESS;
}

// A checksum of all up to the end of the section headers.
static unsigned checksum(const unsigned char* image) {
  const Elf64_Ehdr* header = (const void*)image;
  unsigned sum = 0;
  for (size_t n = 0; n < header->e_shoff + header->e_shnum * sizeof(Elf64_Shdr); n++) sum = sum * 31 + image[n];
  return sum;
}

CUresult cuModuleLoadData(CUmodule* module, const void* image) {
  if (memcmp(image, ELFMAG, SELFMAG)) return CUDA_ERROR_INVALID_IMAGE;
  *module = (void*)image;
  return NOTE(fprintf(log, "{\"module\": %u}\n", checksum(image)));
}

// The sizes of the parameters come from the cubin's own records, which cuobjdump -elf calls EIATTR_KPARAM_INFO.
CUresult cuModuleGetFunction(CUfunction* function, CUmodule module, const char* name) {
  const char* image = (const char*)module;
  const Elf64_Ehdr* header = (const void*)image;
  const Elf64_Shdr* sections = (const void*)(image + header->e_shoff);
  for (const Elf64_Shdr* section = sections; section < sections + header->e_shnum; section++) {
    const char* title = image + sections[header->e_shstrndx].sh_offset + section->sh_name;
    if (strncmp(title, ".nv.info.", 9) || strcmp(title + 9, name)) continue;
    CUfunction found = *function = calloc(1, sizeof **function);
    *found = (struct CUfunc_st){title + 9, mock_context_id, 48 * 1024};
    const unsigned short* record = (const void*)(image + section->sh_offset);
    for (const void* end = (const char*)record + section->sh_size; (const void*)record < end;) {
      if (record[0] == 0x1704) found->sizes[record[4]] = record[7] >> 2, found->count++;
      record += 2 + ((record[0] & 0xff) == 4 ? record[1] / 2 : 0);
    }
    return CUDA_SUCCESS;
  }
  return CUDA_ERROR_NOT_FOUND;
}

// The words are the address, all bits set, the modes, the box, the shape, the strides, and the first and last byte.
CUresult cuTensorMapEncodeTiled(CUtensorMap* map, CUtensorMapDataType type, cuuint32_t rank, void* address,
                                const cuuint64_t* shape, const cuuint64_t* strides, const cuuint32_t* box,
                                const cuuint32_t* steps, CUtensorMapInterleave interleave, CUtensorMapSwizzle swizzle,
                                CUtensorMapL2promotion promotion, CUtensorMapFloatOOBfill fill) {
  if ((size_t)map % 64 || (size_t)address % 16) return CUDA_ERROR_INVALID_VALUE;
  unsigned char *first = address, *last = first;
  *map = (CUtensorMap){{(size_t)address, -1, type | rank << 4 | interleave << 8 | swizzle << 12 | promotion << 16}};
  for (unsigned axis = 0; axis < rank; axis++) {
    if (steps[axis] != 1 || fill) return CUDA_ERROR_INVALID_VALUE;
    map->opaque[3] = map->opaque[3] * 257 + box[axis];
    map->opaque[4 + axis] = shape[axis];
    if (axis) map->opaque[8 + axis] = strides[axis - 1], last += (shape[axis] - 1) * strides[axis - 1];
  }
  map->opaque[14] = *first, map->opaque[15] = *last;
  return CUDA_SUCCESS;
}

CUresult cuLaunchKernelEx(const CUlaunchConfig* config, CUfunction function, void** parameters, void** extra) {
  if (!current || function->context_id != mock_context_id) return CUDA_ERROR_INVALID_CONTEXT;
  if (config->sharedMemBytes > function->most_shared_bytes) return CUDA_ERROR_INVALID_VALUE;
  const int starts_early = config->numAttrs && config->attrs->value.programmaticStreamSerializationAllowed &&
                           config->attrs->id == CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION;
  char line[1 << 15], *at = line;
  at += sprintf(at, "{\"name\": \"%s\", \"grid\": [%u, %u, %u], \"block\": [%u, %u, %u], \"shared_bytes\": %u, ",
                function->name, config->gridDimX, config->gridDimY, config->gridDimZ, config->blockDimX,
                config->blockDimY, config->blockDimZ, config->sharedMemBytes);
  at += sprintf(at, "\"stream\": %zu, \"starts_early\": %d, \"parameters\": [", (size_t)config->hStream, starts_early);
  for (int n = 0; n < function->count; n++) {
    at += sprintf(at, n ? ", \"" : "\"");
    const unsigned char* bytes = parameters[n];
    for (int byte = 0; byte < function->sizes[n]; byte++) at += sprintf(at, "%02x", bytes[byte]);
    at += sprintf(at, "\"");
  }
  return NOTE(setvbuf(log, NULL, _IOFBF, sizeof line), fprintf(log, "%s]}\n", line));
}
