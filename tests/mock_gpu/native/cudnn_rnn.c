// cuDNN's recurrent layers. Torch asks where each matrix lies in the one block of weights, and checks the answers.
//
// A cell is one direction of one layer. The block holds every cell's matrices, and after them every cell's biases.
// A cell's matrices are numbered: one for each gate on the input, one for each gate on the state, then the projection.
#include "mock.h"

#include <cudnn.h>

struct cudnnTensorStruct {
    cudnnDataType_t dtype;
    int rows, columns;
};

struct cudnnRNNStruct {
    cudnnDataType_t dtype;
    int gates, directions, cells;
    int input, hidden, output; // widths; the output is narrower than the hidden state if there is a projection
};

typedef const struct cudnnRNNStruct *Rnn;

cudnnStatus_t cudnnCreateTensorDescriptor(cudnnTensorDescriptor_t *tensor) {
    *tensor = calloc(1, sizeof **tensor);
    return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnDestroyTensorDescriptor(cudnnTensorDescriptor_t tensor) {
    free(tensor);
    return CUDNN_STATUS_SUCCESS;
}

// Torch reads back only the descriptors that cudnnGetRNNWeightParams has filled in.
cudnnStatus_t cudnnGetTensorNdDescriptor(cudnnTensorDescriptor_t tensor, int wanted, cudnnDataType_t *dtype, int *rank,
                                         int sizes[], int strides[]) {
    const int all_sizes[] = {1, tensor->rows, tensor->columns};
    const int all_strides[] = {tensor->rows * tensor->columns, tensor->columns, 1};
    *dtype = tensor->dtype;
    *rank = 3;
    for (int axis = 0; axis < *rank && axis < wanted; axis++) {
        sizes[axis] = all_sizes[axis];
        strides[axis] = all_strides[axis];
    }
    return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnCreateRNNDescriptor(cudnnRNNDescriptor_t *rnn) {
    *rnn = calloc(1, sizeof **rnn);
    return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnDestroyRNNDescriptor(cudnnRNNDescriptor_t rnn) {
    free(rnn);
    return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnSetRNNDescriptor_v8(cudnnRNNDescriptor_t rnn, cudnnRNNAlgo_t algorithm, cudnnRNNMode_t kind,
                                       cudnnRNNBiasMode_t bias, cudnnDirectionMode_t direction,
                                       cudnnRNNInputMode_t input_mode, cudnnDataType_t dtype,
                                       cudnnDataType_t math_dtype, cudnnMathType_t math, int32_t input, int32_t hidden,
                                       int32_t output, int32_t layers, cudnnDropoutDescriptor_t dropout,
                                       uint32_t flags) {
    int gates = kind == CUDNN_LSTM ? 4 : kind == CUDNN_GRU ? 3 : 1;
    int directions = direction == CUDNN_BIDIRECTIONAL ? 2 : 1;
    *rnn = (struct cudnnRNNStruct){dtype, gates, directions, layers * directions, input, hidden, output};
    return CUDNN_STATUS_SUCCESS;
}

static size_t element_size(Rnn rnn) {
    return rnn->dtype == CUDNN_DATA_DOUBLE ? 8 : rnn->dtype == CUDNN_DATA_FLOAT ? 4 : 2;
}

static int biases_per_cell(Rnn rnn) { return 2 * rnn->gates; }

static int matrices_per_cell(Rnn rnn) { return 2 * rnn->gates + (rnn->output != rnn->hidden); }

static struct cudnnTensorStruct matrix_of(Rnn rnn, int cell, int number) {
    int input = cell < rnn->directions ? rnn->input : rnn->directions * rnn->output;
    if (number == 2 * rnn->gates)
        return (struct cudnnTensorStruct){rnn->dtype, rnn->output, rnn->hidden};
    return (struct cudnnTensorStruct){rnn->dtype, rnn->hidden, number < rnn->gates ? input : rnn->output};
}

static size_t matrix_offset(Rnn rnn, int cell, int number) {
    size_t elements = 0;
    int per_cell = matrices_per_cell(rnn);
    for (int earlier = 0; earlier < cell * per_cell + number; earlier++) {
        struct cudnnTensorStruct matrix = matrix_of(rnn, earlier / per_cell, earlier % per_cell);
        elements += (size_t)matrix.rows * matrix.columns;
    }
    return elements * element_size(rnn);
}

static size_t bias_offset(Rnn rnn, int cell, int number) {
    size_t earlier = cell * biases_per_cell(rnn) + number;
    return matrix_offset(rnn, rnn->cells, 0) + earlier * rnn->hidden * element_size(rnn);
}

cudnnStatus_t cudnnGetRNNWeightSpaceSize(cudnnHandle_t handle, cudnnRNNDescriptor_t rnn, size_t *size) {
    *size = bias_offset(rnn, rnn->cells, 0);
    return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnGetRNNWeightParams(cudnnHandle_t handle, cudnnRNNDescriptor_t rnn, int32_t cell, size_t size,
                                      const void *block, int32_t number, cudnnTensorDescriptor_t matrix,
                                      void **matrix_address, cudnnTensorDescriptor_t bias, void **bias_address) {
    if (matrix)
        *matrix = matrix_of(rnn, cell, number);
    if (matrix_address)
        *matrix_address = (char *)block + matrix_offset(rnn, cell, number);
    if (bias)
        *bias = (struct cudnnTensorStruct){rnn->dtype, rnn->hidden, 1};
    if (bias_address)
        *bias_address = (char *)block + bias_offset(rnn, cell, number);
    return CUDNN_STATUS_SUCCESS;
}

// The real library keeps the gates' activations for backward in the reserve, whose size it does not publish.
cudnnStatus_t cudnnGetRNNTempSpaceSizes(cudnnHandle_t handle, cudnnRNNDescriptor_t rnn, cudnnForwardMode_t mode,
                                        cudnnRNNDataDescriptor_t x, size_t *workspace, size_t *reserve) {
    if (workspace)
        *workspace = 0;
    if (reserve)
        *reserve = 0;
    return CUDNN_STATUS_SUCCESS;
}
