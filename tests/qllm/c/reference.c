/* The model as a reference for `verify`. Build it with model.c and -DOPTIONS='"key=value ..."'. */
#include "model.h"

#ifndef OPTIONS
#define OPTIONS ""
#endif

ESHKOL_LIBRARY;
eshkol_pass eshkol_forward, eshkol_backward;

enum { OK, BAD_INPUT, BAD_OPTIONS };

typedef int model_pass(const model *m, const eshkol_tensor *inputs, size_t count, eshkol_put *put);

/* Each call builds its own model, so the library has no state and `read=` sees a changed file. */
static int with_model(model_pass *pass, const eshkol_tensor *inputs, size_t count,
                      eshkol_put *put) {
    char text[] = OPTIONS, *words[sizeof text];
    size_t length = 0;
    for (char *word = strtok(text, " "); word; word = strtok(NULL, " ")) words[length++] = word;
    model m;
    const char *error = model_create(&m, words, length);
    if (error) fprintf(stderr, "%s\n", error);
    int status = error ? BAD_OPTIONS : pass(&m, inputs, count, put);
    model_free(&m);
    return status;
}

static const int64_t *row_of(const eshkol_tensor *ids, size_t row) {
    return (const int64_t *)ids->data + row * ids->shape[1];
}

static const eshkol_tensor *valid_ids(const model *m, const eshkol_tensor *inputs, size_t count) {
    const eshkol_tensor *ids = eshkol_find(inputs, count, "input_ids");
    if (!ids || ids->dtype != ESHKOL_INT64 || ids->dims != 2) return NULL;
    for (size_t row = 0; row < ids->shape[0]; row++)
        if (!model_accepts(m, row_of(ids, row), ids->shape[1])) return NULL;
    return ids;
}

static void put_and_free(eshkol_put *put, const char *name, real *data, size_t dims,
                         const size_t *shape) {
    eshkol_tensor result = eshkol_dense(name, data, REAL_DTYPE, dims, shape);
    put(&result);
    free(data);
}

static int forward(const model *m, const eshkol_tensor *inputs, size_t count, eshkol_put *put) {
    const eshkol_tensor *ids = valid_ids(m, inputs, count);
    if (!ids) return BAD_INPUT;
    size_t batch = ids->shape[0], seq = ids->shape[1], vocab = m->config.vocab_size;
    real *logits = allocate(batch * seq * vocab, sizeof *logits);
    for (size_t row = 0; row < batch; row++) {
        real *one = model_logits(m, row_of(ids, row), seq);
        memcpy(logits + row * seq * vocab, one, seq * vocab * sizeof *one);
        free(one);
    }
    put_and_free(put, "logits", logits, 3, (size_t[]){batch, seq, vocab});
    return OK;
}

typedef struct {
    real *output_weights, *gamma, *beta;
} gradients;

/* Adds one position's share. `x` enters the final norm, and `upstream` is for its logits. */
static void accumulate(const model *m, real *x, const real *upstream, const gradients *sums) {
    size_t dim = m->config.dim, vocab = m->config.vocab_size;
    standardize(x, dim);
    for (size_t i = 0; i < dim; i++) {
        real normed = m->final_norm.gamma[i] * x[i] + m->final_norm.beta[i], normed_gradient = 0;
        for (size_t id = 0; id < vocab; id++) {
            sums->output_weights[i * vocab + id] += normed * upstream[id];
            normed_gradient += m->output_weights[i * vocab + id] * upstream[id];
        }
        sums->beta[i] += normed_gradient;
#ifdef WRONG_BACKWARD
        /* Takes the norm's output for the standardized input: right at gamma = 1 and beta = 0. */
        sums->gamma[i] += normed_gradient * normed;
#else
        sums->gamma[i] += normed_gradient * x[i];
#endif
    }
}

static int backward(const model *m, const eshkol_tensor *inputs, size_t count, eshkol_put *put) {
    const eshkol_tensor *ids = valid_ids(m, inputs, count);
    const eshkol_tensor *upstream = eshkol_find(inputs, count, "logits");
    size_t dim = m->config.dim, vocab = m->config.vocab_size;
    if (m->config.tied_output || !m->config.final_norm) return BAD_OPTIONS;
    if (!ids || !upstream || upstream->dtype != REAL_DTYPE ||
        eshkol_size(upstream) != eshkol_size(ids) * vocab)
        return BAD_INPUT;
    gradients sums = {allocate(dim * vocab, sizeof(real)), allocate(dim, sizeof(real)),
                      allocate(dim, sizeof(real))};
    for (size_t row = 0, seq = ids->shape[1]; row < ids->shape[0]; row++) {
        real *x = model_hidden(m, row_of(ids, row), seq);
        for (size_t t = 0; t < seq; t++)
            accumulate(m, x + t * dim, (real *)upstream->data + (row * seq + t) * vocab, &sums);
        free(x);
    }
    put_and_free(put, "output_weights", sums.output_weights, 2, (size_t[]){dim, vocab});
    put_and_free(put, "final_norm_gamma", sums.gamma, 1, &dim);
    put_and_free(put, "final_norm_beta", sums.beta, 1, &dim);
    return OK;
}

int eshkol_forward(const eshkol_tensor *inputs, size_t count, eshkol_put *put) {
    return with_model(forward, inputs, count, put);
}

int eshkol_backward(const eshkol_tensor *inputs, size_t count, eshkol_put *put) {
    return with_model(backward, inputs, count, put);
}
