/* Arrays, which only take memory: nothing can be copied to or from one. A handle is a device address. */
#include "driver.h"

CUresult cuMipmappedArrayCreate(CUmipmappedArray *array, const CUDA_ARRAY3D_DESCRIPTOR *shape, unsigned levels) {
    if (shape->Format != CU_AD_FORMAT_FLOAT) return CUDA_ERROR_NOT_SUPPORTED;
    size_t elements = 0;
    for (unsigned level = 0; level < levels; level++) {
        elements += (shape->Width >> level ?: 1) * (shape->Height >> level ?: 1) * (shape->Depth >> level ?: 1);
    }
    return cuMemAlloc((CUdeviceptr *)array, elements * shape->NumChannels * sizeof(float));
}

CUresult cuArray3DCreate(CUarray *array, const CUDA_ARRAY3D_DESCRIPTOR *shape) {
    return cuMipmappedArrayCreate((CUmipmappedArray *)array, shape, 1);
}

CUresult cuArrayCreate(CUarray *array, const CUDA_ARRAY_DESCRIPTOR *shape) {
    CUDA_ARRAY3D_DESCRIPTOR in_3d = {shape->Width, shape->Height, 0, shape->Format, shape->NumChannels};
    return cuArray3DCreate(array, &in_3d);
}

CUresult cuArrayDestroy(CUarray array) { return cuMemFree((CUdeviceptr)array); }
CUresult cuMipmappedArrayDestroy(CUmipmappedArray array) { return cuMemFree((CUdeviceptr)array); }
