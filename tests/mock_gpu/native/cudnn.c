// cuDNN's convolutions, batch norm and dropout. None asks for workspace, where the real library's choice varies.
#include "mock.h"

#include <cudnn.h>

size_t cudnnGetVersion(void) { return CUDNN_VERSION; }

cudnnStatus_t cudnnCreate(cudnnHandle_t *handle) {
    *handle = new_handle();
    return CUDNN_STATUS_SUCCESS;
}

// The search for a convolution's algorithm, by cuDNN 7's interface, which launch.py selects. Each finds just one.

#define ONE_ALGORITHM(Result)                                                                                          \
    results[0] = (Result){.status = CUDNN_STATUS_SUCCESS, .determinism = CUDNN_DETERMINISTIC};                         \
    *found = 1;                                                                                                        \
    return CUDNN_STATUS_SUCCESS

cudnnStatus_t cudnnGetConvolutionForwardAlgorithm_v7(cudnnHandle_t handle, cudnnTensorDescriptor_t x,
                                                     cudnnFilterDescriptor_t weight, cudnnConvolutionDescriptor_t conv,
                                                     cudnnTensorDescriptor_t y, int wanted, int *found,
                                                     cudnnConvolutionFwdAlgoPerf_t *results) {
    ONE_ALGORITHM(cudnnConvolutionFwdAlgoPerf_t);
}

cudnnStatus_t cudnnGetConvolutionBackwardDataAlgorithm_v7(cudnnHandle_t handle, cudnnFilterDescriptor_t weight,
                                                          cudnnTensorDescriptor_t dy, cudnnConvolutionDescriptor_t conv,
                                                          cudnnTensorDescriptor_t dx, int wanted, int *found,
                                                          cudnnConvolutionBwdDataAlgoPerf_t *results) {
    ONE_ALGORITHM(cudnnConvolutionBwdDataAlgoPerf_t);
}

cudnnStatus_t cudnnGetConvolutionBackwardFilterAlgorithm_v7(cudnnHandle_t handle, cudnnTensorDescriptor_t x,
                                                            cudnnTensorDescriptor_t dy,
                                                            cudnnConvolutionDescriptor_t conv,
                                                            cudnnFilterDescriptor_t dweight, int wanted, int *found,
                                                            cudnnConvolutionBwdFilterAlgoPerf_t *results) {
    ONE_ALGORITHM(cudnnConvolutionBwdFilterAlgoPerf_t);
}

// Torch leaves these sizes uninitialised, so they have to be answered.

static cudnnStatus_t no_bytes(size_t *size) {
    *size = 0;
    return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnGetBatchNormalizationForwardTrainingExWorkspaceSize(
    cudnnHandle_t handle, cudnnBatchNormMode_t mode, cudnnBatchNormOps_t fused, cudnnTensorDescriptor_t x,
    cudnnTensorDescriptor_t z, cudnnTensorDescriptor_t y, cudnnTensorDescriptor_t weight,
    cudnnActivationDescriptor_t activation, size_t *size) {
    return no_bytes(size);
}

cudnnStatus_t cudnnGetBatchNormalizationTrainingExReserveSpaceSize(cudnnHandle_t handle, cudnnBatchNormMode_t mode,
                                                                   cudnnBatchNormOps_t fused,
                                                                   cudnnActivationDescriptor_t activation,
                                                                   cudnnTensorDescriptor_t x, size_t *size) {
    return no_bytes(size);
}

cudnnStatus_t cudnnGetBatchNormalizationBackwardExWorkspaceSize(
    cudnnHandle_t handle, cudnnBatchNormMode_t mode, cudnnBatchNormOps_t fused, cudnnTensorDescriptor_t x,
    cudnnTensorDescriptor_t y, cudnnTensorDescriptor_t dy, cudnnTensorDescriptor_t dz, cudnnTensorDescriptor_t dx,
    cudnnTensorDescriptor_t dweight, cudnnActivationDescriptor_t activation, size_t *size) {
    return no_bytes(size);
}

cudnnStatus_t cudnnDropoutGetStatesSize(cudnnHandle_t handle, size_t *size) {
    *size = 1; // torch takes an empty state for a missing one
    return CUDNN_STATUS_SUCCESS;
}
