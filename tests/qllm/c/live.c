/* A stand-in for qLLM's tensor library. With -DDESCRIBE it also describes its tensors to us. */
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>

enum { DENSE, SPARSE };

typedef struct qllm_tensor {
    size_t dims;
    size_t *shape, *strides;
    size_t size;
    struct {
        int dtype, device, memory_strategy;
    } options;
    int type;
    void *data;
    bool owns_data, is_view;
    size_t capacity; /* not in qLLM's struct */
} qllm_tensor_t;

static size_t *copy_sizes(const size_t *sizes, size_t count) {
    size_t *copy = malloc((count ? count : 1) * sizeof *copy);
    if (!copy) abort();
    if (count) memcpy(copy, sizes, count * sizeof *copy);
    return copy;
}

/* The caller frees `*shape`. */
void qllm_tensor_get_shape(const qllm_tensor_t *tensor, size_t *dims, size_t **shape) {
    *dims = tensor->dims;
    *shape = copy_sizes(tensor->shape, tensor->dims);
}

void *qllm_tensor_get_data(qllm_tensor_t *tensor) { return tensor->data; }

const void *qllm_tensor_get_data_const(const qllm_tensor_t *tensor) { return tensor->data; }

size_t qllm_tensor_get_size(const qllm_tensor_t *tensor) { return tensor->size; }

/* A tensor over the test's own memory. It is row-major if `strides` is NULL. */
qllm_tensor_t *test_wrap(void *data, int dtype, size_t dims, const size_t *shape,
                         const size_t *strides, size_t capacity, int is_sparse) {
    qllm_tensor_t *tensor = malloc(sizeof *tensor);
    if (!tensor) abort();
    *tensor = (qllm_tensor_t){
        .dims = dims,
        .shape = copy_sizes(shape, dims),
        .strides = copy_sizes(strides ? strides : shape, dims),
        .size = 1,
        .options = {.dtype = dtype},
        .type = is_sparse ? SPARSE : DENSE,
        .data = data,
        .is_view = strides != NULL,
        .capacity = capacity,
    };
    for (size_t axis = dims; axis-- > 0;) {
        if (!strides) tensor->strides[axis] = tensor->size;
        tensor->size *= shape[axis];
    }
    return tensor;
}

void test_free(qllm_tensor_t *tensor) {
    free(tensor->shape);
    free(tensor->strides);
    free(tensor);
}

#ifdef DESCRIBE
#include "eshkol_qllm.h"

ESHKOL_LIBRARY;

int eshkol_describe(const void *qllm_tensor, eshkol_tensor *description) {
    const qllm_tensor_t *tensor = qllm_tensor;
    if (!tensor) return 1;
    *description = eshkol_view(NULL, tensor->data, tensor->options.dtype, tensor->dims,
                               tensor->shape, tensor->strides, tensor->capacity);
    description->is_sparse = tensor->type != DENSE;
    return 0;
}
#endif
