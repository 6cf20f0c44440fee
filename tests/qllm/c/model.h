/* A stand-in for qLLM: the forward pass that docs/qllm.md defines, in plain loops. */
#ifndef MODEL_H
#define MODEL_H

#include "eshkol_qllm.h"

#ifndef REAL
#define REAL float
#endif
typedef REAL real;
#define REAL_DTYPE (sizeof(real) == sizeof(double) ? ESHKOL_FLOAT64 : ESHKOL_FLOAT32)

typedef struct {
    real *gamma, *beta;
} norm;

/* `bias` and `splines` are NULL where the options leave them out. */
typedef struct {
    size_t in, out;
    real *weights, *bias, *splines;
} layer;

typedef struct {
    const eshkol_qllm_block *options;
    real curvature; /* the options hold only a float */
    norm attn_norm, ff_norm;
    layer query, key, value, output, up, gate, down;
    real *score_weights;
} block;

typedef struct {
    eshkol_qllm_config config;
    eshkol_qllm_block *block_options;
    block *blocks;
    real *embedding_weights, *position_weights, *output_weights;
    norm final_norm;
    eshkol_tensor *tensors; /* every weight; owns its name and data */
    size_t count;
    uint64_t random;
} model;

/* Builds a model from `key=value` and `N.key=value` words, which must outlive it, and then carries
 * out the `read=` and `write=` words in order. Returns NULL or a message; free it either way. */
const char *model_create(model *m, char *const *words, size_t count);
void model_free(model *m);

bool model_accepts(const model *m, const int64_t *ids, size_t seq);
/* Both return memory that the caller frees: `[seq dim]` before the final norm, and the logits. */
real *model_hidden(const model *m, const int64_t *ids, size_t seq);
real *model_logits(const model *m, const int64_t *ids, size_t seq);

/* Layer norm of one row, before gamma and beta. */
void standardize(real *x, size_t dim);
/* Zeroed memory; exits if there is none. */
void *allocate(size_t count, size_t width);

#endif
