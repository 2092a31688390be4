// cuBLAS. Its workspace is torch's own allocation, and so is the same as on a real GPU.
#include "mock.h"

// The headers of the half-precision types need others that torch's wheels lack. Their guards keep them out.
#define __CUDA_FP16_H__
#define __CUDA_BF16_H__
#include <cublasLt.h>

cublasStatus_t cublasCreate_v2(cublasHandle_t *handle) {
    *handle = new_handle();
    return CUBLAS_STATUS_SUCCESS;
}

// Without an algorithm, torch would fall back from the product with a fused bias to a copy and a plain product.
cublasStatus_t cublasLtMatmulAlgoGetHeuristic(cublasLtHandle_t handle, cublasLtMatmulDesc_t product,
                                              cublasLtMatrixLayout_t a, cublasLtMatrixLayout_t b,
                                              cublasLtMatrixLayout_t c, cublasLtMatrixLayout_t d,
                                              cublasLtMatmulPreference_t preference, int wanted,
                                              cublasLtMatmulHeuristicResult_t results[], int *found) {
    results[0] = (cublasLtMatmulHeuristicResult_t){.state = CUBLAS_STATUS_SUCCESS};
    *found = 1;
    return CUBLAS_STATUS_SUCCESS;
}
