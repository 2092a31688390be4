// cuFFT, whose plans ask for no workspace.
#include "mock.h"

#include <cufftXt.h>

cufftResult cufftXtMakePlanMany(cufftHandle plan, int rank, long long *sizes, long long *input_sizes,
                                long long input_stride, long long input_distance, cudaDataType input_dtype,
                                long long *output_sizes, long long output_stride, long long output_distance,
                                cudaDataType output_dtype, long long batch, size_t *workspace,
                                cudaDataType math_dtype) {
    *workspace = 0;
    return CUFFT_SUCCESS;
}
