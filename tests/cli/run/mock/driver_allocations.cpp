// The mock driver's other ways to allocate. Each takes one byte of the card, whatever is asked for.
#include <cuda.h>

namespace {

template <typename Handle>
CUresult allocate(Handle* handle) {
  return cuMemAlloc(reinterpret_cast<CUdeviceptr*>(handle), 1);
}

CUresult destroy(void* handle) { return cuMemFree(reinterpret_cast<CUdeviceptr>(handle)); }

}  // namespace

CUresult cuMemAllocManaged(CUdeviceptr* start, size_t /*size*/, unsigned /*flags*/) { return allocate(start); }

CUresult cuMemAllocPitch(CUdeviceptr* start, size_t* /*pitch*/, size_t /*width*/, size_t /*height*/,
                         unsigned /*elementBytes*/) {
  return allocate(start);
}

CUresult cuMemAllocAsync(CUdeviceptr* start, size_t /*size*/, CUstream /*stream*/) { return allocate(start); }

CUresult cuMemAllocFromPoolAsync(CUdeviceptr* start, size_t /*size*/, CUmemoryPool /*pool*/, CUstream /*stream*/) {
  return allocate(start);
}

CUresult cuMemFreeAsync(CUdeviceptr start, CUstream /*stream*/) { return cuMemFree(start); }

// NOLINTBEGIN(readability-identifier-naming)
extern "C" CUresult cuMemAllocAsync_ptsz(CUdeviceptr* start) { return allocate(start); }
extern "C" CUresult cuMemFreeAsync_ptsz(CUdeviceptr start) { return cuMemFree(start); }
// NOLINTEND(readability-identifier-naming)

CUresult cuArrayCreate(CUarray* array, const CUDA_ARRAY_DESCRIPTOR* /*shape*/) { return allocate(array); }
CUresult cuArray3DCreate(CUarray* array, const CUDA_ARRAY3D_DESCRIPTOR* /*shape*/) { return allocate(array); }
CUresult cuArrayDestroy(CUarray array) { return destroy(array); }

CUresult cuMipmappedArrayCreate(CUmipmappedArray* array, const CUDA_ARRAY3D_DESCRIPTOR* /*shape*/,
                                unsigned /*levels*/) {
  return allocate(array);
}

CUresult cuMipmappedArrayDestroy(CUmipmappedArray array) { return destroy(array); }

CUresult cuGraphAddMemAllocNode(CUgraphNode* /*node*/, CUgraph /*graph*/, const CUgraphNode* /*after*/,
                                size_t /*count*/, CUDA_MEM_ALLOC_NODE_PARAMS* parameters) {
  return parameters->poolProps.location.id == 0 ? allocate(&parameters->dptr) : CUDA_ERROR_INVALID_DEVICE;
}

CUresult cuGraphAddMemFreeNode(CUgraphNode* /*node*/, CUgraph /*graph*/, const CUgraphNode* /*after*/, size_t /*count*/,
                               CUdeviceptr start) {
  return cuMemFree(start);
}
