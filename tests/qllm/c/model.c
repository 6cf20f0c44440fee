#include "model.h"

#include <tgmath.h>

/* Keeps a constant from widening float arithmetic to double. */
#define R(x) ((real)(x))

void *allocate(size_t count, size_t width) {
    void *memory = calloc(count ? count : 1, width);
    if (!memory) {
        fputs("out of memory\n", stderr);
        exit(2);
    }
    return memory;
}

static real *reals(size_t count) { return allocate(count, sizeof(real)); }

/* ---- Options ---- */

/* The value of `word` if its key is `key`, or NULL. */
static const char *value_of(const char *word, const char *key) {
    size_t length = strlen(key);
    return strncmp(word, key, length) == 0 && word[length] == '=' ? word + length + 1 : NULL;
}

static bool set_size(const char *word, const char *key, size_t *field) {
    const char *value = value_of(word, key);
    if (!value || !*value || value[strspn(value, "0123456789")]) return false;
    *field = strtoul(value, NULL, 10);
    return true;
}

static bool set_number(const char *word, const char *key, double *field) {
    const char *value = value_of(word, key);
    char *end;
    if (!value) return false;
    *field = strtod(value, &end);
    return end != value && !*end;
}

static bool set_choice(const char *word, const char *key, int *field, const char *const *names) {
    const char *value = value_of(word, key);
    for (int i = 0; value && names[i]; i++) {
        if (strcmp(value, names[i]) != 0) continue;
        *field = i;
        return true;
    }
    return false;
}

#define NAMES(...) ((const char *const[]){__VA_ARGS__, NULL})

static bool set_flag(const char *word, const char *key, bool *field) {
    int value;
    if (!set_choice(word, key, &value, NAMES("false", "true"))) return false;
    *field = value;
    return true;
}

static bool set_block_option(const char *word, eshkol_qllm_block *o, real *curvature) {
    double number;
    if (set_number(word, "curvature", &number)) {
        o->curvature = (float)number;
        *curvature = R(number);
        return true;
    }
    if (set_number(word, "dropout_rate", &number)) {
        o->dropout_rate = (float)number;
        return true;
    }
    return set_choice(word, "type", &o->type, NAMES("standard", "geometric", "sparse")) ||
           set_choice(word, "scoring", &o->scoring, NAMES("dot_product", "additive", "geodesic")) ||
           set_choice(word, "activation", &o->activation,
                      NAMES("gelu", "relu", "swish", "gelu_tanh")) ||
           set_choice(word, "ff_type", &o->ff_type, NAMES("standard", "gated", "kan")) ||
           set_size(word, "hidden_dim", &o->hidden_dim) ||
           set_size(word, "num_heads", &o->num_heads) || set_size(word, "window", &o->window) ||
           set_size(word, "kan_grid", &o->kan_grid) || set_flag(word, "causal", &o->causal) ||
           set_flag(word, "pre_norm", &o->pre_norm) || set_flag(word, "ff_bias", &o->ff_bias) ||
           set_flag(word, "unprojected", &o->unprojected) ||
           set_flag(word, "additive_weights", &o->additive_weights);
}

static bool set_model_option(const char *word, eshkol_qllm_config *c) {
    if (value_of(word, "alphabet")) {
        c->alphabet = value_of(word, "alphabet");
        return true;
    }
    return set_size(word, "dim", &c->dim) || set_size(word, "num_layers", &c->num_layers) ||
           set_size(word, "vocab_size", &c->vocab_size) ||
           set_size(word, "max_seq_len", &c->max_seq_len) ||
           set_flag(word, "final_norm", &c->final_norm) ||
           set_flag(word, "tied_output", &c->tied_output) ||
           set_choice(word, "positional_encoding", &c->positional_encoding,
                      NAMES("none", "sinusoidal", "learned"));
}

static bool is_for_one_block(const char *word) { return *word >= '0' && *word <= '9'; }

static bool set_one_block(const char *word, model *m) {
    char *rest;
    size_t n = strtoul(word, &rest, 10);
    m->config.blocks = m->block_options;
    return *rest == '.' && n < m->config.num_layers &&
           set_block_option(rest + 1, &m->block_options[n], &m->blocks[n].curvature);
}

static const char *bad_word(const char *word) {
    static char message[256];
    snprintf(message, sizeof message, "unknown option or value: %s", word);
    return message;
}

static const eshkol_qllm_config defaults = {
    .dim = 16, .num_layers = 2, .vocab_size = 11, .max_seq_len = 32, .final_norm = true,
    .block = {.hidden_dim = 24, .num_heads = 2, .curvature = -1, .window = 3, .kan_grid = 5,
              .causal = true, .pre_norm = true, .ff_bias = true},
};

static void create_blocks(model *m, real curvature) {
    m->block_options = allocate(m->config.num_layers, sizeof *m->block_options);
    m->blocks = allocate(m->config.num_layers, sizeof *m->blocks);
    for (size_t n = 0; n < m->config.num_layers; n++) {
        m->block_options[n] = m->config.block;
        m->blocks[n] = (block){.options = &m->block_options[n], .curvature = curvature};
    }
}

/* A block's own words win, wherever they stand. */
static const char *set_options(model *m, char *const *words, size_t count) {
    real curvature = defaults.block.curvature;
    size_t seed = 0;
    for (size_t i = 0; i < count; i++) {
        const char *word = words[i];
        if (is_for_one_block(word) || value_of(word, "read") || value_of(word, "write")) continue;
        if (!set_size(word, "seed", &seed) && !set_model_option(word, &m->config) &&
            !set_block_option(word, &m->config.block, &curvature))
            return bad_word(word);
    }
    m->random = seed;
    create_blocks(m, curvature);
    for (size_t i = 0; i < count; i++)
        if (is_for_one_block(words[i]) && !set_one_block(words[i], m)) return bad_word(words[i]);
    return NULL;
}

static const char *check_block(const block *b, size_t dim) {
    const eshkol_qllm_block *o = b->options;
    if (!o->num_heads || dim % o->num_heads) return "num_heads must divide dim";
    if (!(b->curvature < 0)) return "curvature must be negative";
    if (o->type == ESHKOL_BLOCK_SPARSE && !o->window) return "window must be positive";
    if (o->ff_type == ESHKOL_FF_KAN && !o->kan_grid) return "kan_grid must be positive";
    return NULL;
}

/* ---- Weights ---- */

/* Uniform, with mean 0 and variance 1. */
static double noise(model *m) {
    m->random = m->random * 6364136223846793005u + 1442695040888963407u;
    return ((double)(m->random >> 11) / 9007199254740992.0 * 2 - 1) * sqrt(3.0);
}

/* A shape ends at its first zero. */
#define SHAPE(...) ((const size_t[]){__VA_ARGS__, 0})

static real *add_weight(model *m, const char *stem, const char *suffix, const size_t *shape,
                        double mean, double deviation) {
    size_t dims = 0, length = strlen(stem) + strlen(suffix) + 1;
    char *name = allocate(length, 1);
    snprintf(name, length, "%s%s", stem, suffix);
    while (shape[dims]) dims++;
    eshkol_tensor tensor = eshkol_dense(name, NULL, REAL_DTYPE, dims, shape);
    real *data = tensor.data = reals(tensor.capacity);
    for (size_t i = 0; i < tensor.capacity; i++) data[i] = R(mean + deviation * noise(m));
    m->tensors[m->count++] = tensor;
    return data;
}

static const char *in_block(size_t n, const char *name) {
    static char stem[64];
    snprintf(stem, sizeof stem, "blocks.%zu.%s", n, name);
    return stem;
}

static norm add_norm(model *m, const char *stem) {
    real *gamma = add_weight(m, stem, "_gamma", SHAPE(m->config.dim), 1, 0.1);
    return (norm){gamma, add_weight(m, stem, "_beta", SHAPE(m->config.dim), 0, 0.1)};
}

static layer add_layer(model *m, const char *stem, size_t in, size_t out, double gain) {
    real *weights = add_weight(m, stem, "_weights", SHAPE(in, out), 0, gain / sqrt((double)in));
    return (layer){.in = in, .out = out, .weights = weights};
}

static layer add_ff_layer(model *m, size_t n, const char *name, size_t in, size_t out) {
    const eshkol_qllm_block *o = m->blocks[n].options;
    const char *stem = in_block(n, name);
    layer l = add_layer(m, stem, in, out, 1);
    if (o->ff_type == ESHKOL_FF_KAN)
        l.splines = add_weight(m, stem, "_splines", SHAPE(in, o->kan_grid + 3, out), 0,
                               1 / sqrt((double)in));
    else if (o->ff_bias)
        l.bias = add_weight(m, stem, "_bias", SHAPE(out), 0, 0.1);
    return l;
}

static bool uses_ball(const eshkol_qllm_block *o) {
    return o->type == ESHKOL_BLOCK_GEOMETRIC || o->scoring == ESHKOL_SCORING_GEODESIC;
}

static void add_attention(model *m, size_t n) {
    block *b = &m->blocks[n];
    size_t dim = m->config.dim, width = dim / b->options->num_heads;
    /* Makes a head's query about as long as the ball's radius, so only some are projected. */
    double gain = uses_ball(b->options) ? 1 / sqrt(-(double)b->curvature * (double)width) : 1;
    b->query = add_layer(m, in_block(n, "attention.query"), dim, dim, gain);
    b->key = add_layer(m, in_block(n, "attention.key"), dim, dim, gain);
    b->value = add_layer(m, in_block(n, "attention.value"), dim, dim, 1);
    b->output = add_layer(m, in_block(n, "attention.output"), dim, dim, 1);
    if (b->options->scoring == ESHKOL_SCORING_ADDITIVE && b->options->additive_weights)
        b->score_weights =
            add_weight(m, in_block(n, "attention.score"), "_weights", SHAPE(dim), 0, 0.7);
}

static void add_block(model *m, size_t n) {
    block *b = &m->blocks[n];
    size_t dim = m->config.dim, hidden = b->options->hidden_dim;
    b->attn_norm = add_norm(m, in_block(n, "attn_norm"));
    b->ff_norm = add_norm(m, in_block(n, "ff_norm"));
    add_attention(m, n);
    b->up = add_ff_layer(m, n, "feedforward.up", dim, hidden);
    if (b->options->ff_type == ESHKOL_FF_GATED)
        b->gate = add_ff_layer(m, n, "feedforward.gate", dim, hidden);
    b->down = add_ff_layer(m, n, "feedforward.down", hidden, dim);
}

enum { MOST_TENSORS_OUTSIDE_BLOCKS = 5, MOST_TENSORS_IN_A_BLOCK = 15 };

static void add_weights(model *m) {
    const eshkol_qllm_config *c = &m->config;
    m->tensors = allocate(MOST_TENSORS_OUTSIDE_BLOCKS + MOST_TENSORS_IN_A_BLOCK * c->num_layers,
                          sizeof *m->tensors);
    m->embedding_weights =
        add_weight(m, "embedding", "_weights", SHAPE(c->vocab_size, c->dim), 0, 1);
    if (c->positional_encoding == ESHKOL_POSITIONS_LEARNED)
        m->position_weights =
            add_weight(m, "position", "_weights", SHAPE(c->max_seq_len, c->dim), 0, 0.5);
    for (size_t n = 0; n < c->num_layers; n++) add_block(m, n);
    if (c->final_norm) m->final_norm = add_norm(m, "final_norm");
    if (!c->tied_output)
        m->output_weights = add_layer(m, "output", c->dim, c->vocab_size, 1).weights;
}

const char *model_create(model *m, char *const *words, size_t count) {
    *m = (model){.config = defaults};
    const char *error = set_options(m, words, count);
    for (size_t n = 0; !error && n < m->config.num_layers; n++)
        error = check_block(&m->blocks[n], m->config.dim);
    if (!error) add_weights(m);
    for (size_t i = 0; !error && i < count; i++) {
        const char *source = value_of(words[i], "read"), *target = value_of(words[i], "write");
        if (source) error = eshkol_read(source, m->tensors, m->count);
        if (target) error = eshkol_write(target, &m->config, m->tensors, m->count);
    }
    return error;
}

void model_free(model *m) {
    for (size_t i = 0; i < m->count; i++) {
        free((char *)m->tensors[i].name);
        free(m->tensors[i].data);
    }
    free(m->tensors);
    free(m->blocks);
    free(m->block_options);
}

/* ---- Layers ---- */

static real dot(const real *a, const real *b, size_t width) {
    real sum = 0;
    for (size_t i = 0; i < width; i++) sum += a[i] * b[i];
    return sum;
}

void standardize(real *x, size_t dim) {
    real mean = 0;
    for (size_t i = 0; i < dim; i++) mean += x[i];
    mean /= R(dim);
    for (size_t i = 0; i < dim; i++) x[i] -= mean;
    real deviation = sqrt(dot(x, x, dim) / R(dim) + R(1e-5));
    for (size_t i = 0; i < dim; i++) x[i] /= deviation;
}

static void normalize(const norm *n, real *x, size_t seq, size_t dim) {
    for (real *row = x; row < x + seq * dim; row += dim) {
        standardize(row, dim);
        for (size_t i = 0; i < dim; i++) row[i] = n->gamma[i] * row[i] + n->beta[i];
    }
}

static real *linear(const layer *l, const real *x, size_t seq) {
    real *y = reals(seq * l->out);
    for (size_t t = 0; t < seq; t++) {
        for (size_t j = 0; j < l->out; j++) {
            real sum = 0;
            for (size_t i = 0; i < l->in; i++) sum += x[t * l->in + i] * l->weights[i * l->out + j];
            y[t * l->out + j] = l->bias ? sum + l->bias[j] : sum;
        }
    }
    return y;
}

static real activate(int activation, real x) {
    const real root_two_over_pi = R(0.79788456080286535588);
    switch (activation) {
    case ESHKOL_ACTIVATION_RELU: return x > 0 ? x : 0;
    case ESHKOL_ACTIVATION_SWISH: return x / (1 + exp(-x));
    case ESHKOL_ACTIVATION_GELU_TANH:
        return x / 2 * (1 + tanh(root_two_over_pi * (x + R(0.044715) * x * x * x)));
    default: return x / 2 * (1 + erf(x / sqrt(R(2))));
    }
}

/* ---- Feed-forward ---- */

static real knot(size_t k, size_t grid) { return (R(k) - 3) * 2 / R(grid) - 1; }

/* Cox-de Boor: the B-spline of `degree` that starts at knot `k`. */
static real b_spline(real x, size_t k, size_t degree, size_t grid) {
    real start = knot(k, grid), end = knot(k + degree + 1, grid);
    if (x < start || x >= end) return 0;
    if (degree == 0) return 1;
    real rising = (x - start) / (knot(k + degree, grid) - start);
    real falling = (end - x) / (end - knot(k + 1, grid));
    return rising * b_spline(x, k, degree - 1, grid) +
           falling * b_spline(x, k + 1, degree - 1, grid);
}

static real *kan_layer(const layer *l, const eshkol_qllm_block *o, const real *x, size_t seq) {
    size_t bases = o->kan_grid + 3;
    real *activated = reals(seq * l->in), *basis = reals(seq * l->in * bases);
    for (size_t i = 0; i < seq * l->in; i++) {
        activated[i] = activate(o->activation, x[i]);
        for (size_t k = 0; k < bases; k++) basis[i * bases + k] = b_spline(x[i], k, 3, o->kan_grid);
    }
    layer splines = {.in = l->in * bases, .out = l->out, .weights = l->splines};
    real *y = linear(l, activated, seq), *curves = linear(&splines, basis, seq);
    for (size_t i = 0; i < seq * l->out; i++) y[i] += curves[i];
    free(activated);
    free(basis);
    free(curves);
    return y;
}

static real *activated_hidden(const block *b, const real *x, size_t seq) {
    int f = b->options->activation;
    real *up = linear(&b->up, x, seq);
    real *gate = b->options->ff_type == ESHKOL_FF_GATED ? linear(&b->gate, x, seq) : NULL;
    for (size_t i = 0; i < seq * b->up.out; i++)
        up[i] = gate ? activate(f, gate[i]) * up[i] : activate(f, up[i]);
    free(gate);
    return up;
}

static real *feed_forward(const block *b, const real *x, size_t seq) {
    bool kan = b->options->ff_type == ESHKOL_FF_KAN;
    real *hidden = kan ? kan_layer(&b->up, b->options, x, seq) : activated_hidden(b, x, seq);
    real *y = kan ? kan_layer(&b->down, b->options, hidden, seq) : linear(&b->down, hidden, seq);
    free(hidden);
    return y;
}

/* ---- Attention ---- */

static void project(real *x, size_t width, real curvature) {
    real margin = R(0.01) + R(0.005) * sqrt(R(width));
    if (width >= 100) margin += R(0.02);
    if (width >= 1000) margin += R(0.05);
    real limit = 1 / sqrt(-curvature) * (1 - margin), length = sqrt(dot(x, x, width));
    if (length < limit) return;
    for (size_t i = 0; i < width; i++) x[i] *= limit / length;
}

/* qLLM's, which is not the ball's true distance: it is doubled, damped, and uses the unit ball. */
static real qllm_distance(const real *q, const real *k, size_t width, real curvature) {
    real gap = 0;
    for (size_t i = 0; i < width; i++) gap += (q[i] - k[i]) * (q[i] - k[i]);
    real margin = R(1e-6) + R(1e-8) * sqrt(R(width)), most = (1 - margin) * (1 - margin);
    real room = (1 - fmin(dot(q, q, width), most)) * (1 - fmin(dot(k, k, width), most));
    real damping = 1 / (1 + R(0.001) * log(R(width)));
    real stretch = 1 + 2 * gap / fmax(room, margin) * damping;
    return 2 * acosh(fmax(stretch, R(1))) / sqrt(-curvature);
}

/* `v` is NULL for weights of 1. */
static real additive_score(const real *q, const real *k, const real *v, size_t width) {
    real sum = 0;
    for (size_t i = 0; i < width; i++) sum += (v ? v[i] : 1) * tanh(q[i] + k[i]);
    return sum;
}

/* One head's columns in `[seq dim]` matrices. */
typedef struct {
    const real *queries, *keys, *values, *score_weights;
    size_t seq, dim, width;
} head;

static real score(const block *b, const head *h, size_t query, size_t key) {
    const real *q = h->queries + query * h->dim, *k = h->keys + key * h->dim;
    switch (b->options->scoring) {
    case ESHKOL_SCORING_ADDITIVE: return additive_score(q, k, h->score_weights, h->width);
    case ESHKOL_SCORING_GEODESIC: return -qllm_distance(q, k, h->width, b->curvature);
    default: return dot(q, k, h->width) * (1 / sqrt(R(h->dim)));
    }
}

static bool sees(const eshkol_qllm_block *o, size_t query, size_t key) {
    if (o->causal && key > query) return false;
    return o->type != ESHKOL_BLOCK_SPARSE || (key > query ? key - query : query - key) < o->window;
}

static void softmax(real *x, size_t count) {
    real top = -INFINITY, total = 0;
    for (size_t i = 0; i < count; i++) top = fmax(top, x[i]);
    for (size_t i = 0; i < count; i++) total += x[i] = exp(x[i] - top);
    for (size_t i = 0; i < count; i++) x[i] /= total;
}

static void attend(const block *b, const head *h, real *mixed) {
    real *weights = reals(h->seq);
    for (size_t query = 0; query < h->seq; query++) {
        for (size_t key = 0; key < h->seq; key++)
            weights[key] = sees(b->options, query, key) ? score(b, h, query, key) : -INFINITY;
        softmax(weights, h->seq);
        for (size_t key = 0; key < h->seq; key++)
            for (size_t i = 0; i < h->width; i++)
                mixed[query * h->dim + i] += weights[key] * h->values[key * h->dim + i];
    }
    free(weights);
}

static real *attention(const block *b, const real *x, size_t seq) {
    size_t dim = b->query.out, width = dim / b->options->num_heads;
    real *q = linear(&b->query, x, seq), *k = linear(&b->key, x, seq);
    real *v = linear(&b->value, x, seq), *mixed = reals(seq * dim);
    if (uses_ball(b->options) && !b->options->unprojected) {
        for (size_t at = 0; at < seq * dim; at += width) {
            project(q + at, width, b->curvature);
            project(k + at, width, b->curvature);
        }
    }
    for (size_t at = 0; seq && at < dim; at += width) {
        const real *score_weights = b->score_weights ? b->score_weights + at : NULL;
        attend(b, &(head){q + at, k + at, v + at, score_weights, seq, dim, width}, mixed + at);
    }
    real *y = linear(&b->output, mixed, seq);
    free(q);
    free(k);
    free(v);
    free(mixed);
    return y;
}

/* ---- The model ---- */

typedef real *sublayer(const block *b, const real *x, size_t seq);

static void add_residual(const block *b, sublayer *g, const norm *n, real *x, size_t seq) {
    size_t dim = b->query.in;
    real *input = memcpy(reals(seq * dim), x, seq * dim * sizeof *x);
    if (b->options->pre_norm) normalize(n, input, seq, dim);
    real *change = g(b, input, seq);
    for (size_t i = 0; i < seq * dim; i++) x[i] += change[i];
    if (!b->options->pre_norm) normalize(n, x, seq, dim);
    free(input);
    free(change);
}

static real position(const model *m, size_t t, size_t i) {
    size_t dim = m->config.dim;
    if (m->config.positional_encoding == ESHKOL_POSITIONS_NONE) return 0;
    if (m->position_weights) return m->position_weights[t * dim + i];
    real angle = R(t) / pow(R(10000), R(i - i % 2) / R(dim));
    return i % 2 ? cos(angle) : sin(angle);
}

bool model_accepts(const model *m, const int64_t *ids, size_t seq) {
    for (size_t t = 0; t < seq; t++)
        if (ids[t] < 0 || (uint64_t)ids[t] >= m->config.vocab_size) return false;
    return seq <= m->config.max_seq_len;
}

real *model_hidden(const model *m, const int64_t *ids, size_t seq) {
    size_t dim = m->config.dim;
    real *x = reals(seq * dim);
    for (size_t t = 0; t < seq; t++)
        for (size_t i = 0; i < dim; i++)
            x[t * dim + i] = m->embedding_weights[(size_t)ids[t] * dim + i] + position(m, t, i);
    for (const block *b = m->blocks; b < m->blocks + m->config.num_layers; b++) {
        add_residual(b, attention, &b->attn_norm, x, seq);
        add_residual(b, feed_forward, &b->ff_norm, x, seq);
    }
    return x;
}

static real *tied_logits(const model *m, const real *x, size_t seq) {
    size_t dim = m->config.dim, vocab = m->config.vocab_size;
    real *logits = reals(seq * vocab);
    for (size_t t = 0; t < seq; t++)
        for (size_t id = 0; id < vocab; id++)
            logits[t * vocab + id] = dot(x + t * dim, m->embedding_weights + id * dim, dim);
    return logits;
}

real *model_logits(const model *m, const int64_t *ids, size_t seq) {
    const eshkol_qllm_config *c = &m->config;
    layer output = {.in = c->dim, .out = c->vocab_size, .weights = m->output_weights};
    real *x = model_hidden(m, ids, seq);
    if (c->final_norm) normalize(&m->final_norm, x, seq, c->dim);
    real *logits = c->tied_output ? tied_logits(m, x, seq) : linear(&output, x, seq);
    free(x);
    return logits;
}
