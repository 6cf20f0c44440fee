/* Exports the header's inline functions, so that test_header.py can call them. */
#include "eshkol_qllm.h"

const char *write_file(const char *path, const eshkol_qllm_config *config,
                       const eshkol_tensor *tensors, size_t count) {
    return eshkol_write(path, config, tensors, count);
}

const char *read_file(const char *path, const eshkol_tensor *tensors, size_t count) {
    return eshkol_read(path, tensors, count);
}

void dense(eshkol_tensor *tensor, size_t dims, const size_t *shape) {
    *tensor = eshkol_dense("w", tensor, ESHKOL_UINT8, dims, shape);
}

void to_float16(const float *values, uint16_t *halves, size_t count) {
    for (size_t i = 0; i < count; i++) halves[i] = eshkol_to_float16(values[i]);
}

void from_float16(const uint16_t *halves, float *values, size_t count) {
    for (size_t i = 0; i < count; i++) values[i] = eshkol_from_float16(halves[i]);
}
