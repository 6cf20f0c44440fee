/* Moves tensors between a C program and eshkol-port, as safetensors files or through calls.
 *
 * C99 or C++; needs only libc. Names that start with `esk_` are private.
 */
#ifndef ESHKOL_QLLM_H
#define ESHKOL_QLLM_H

#include <errno.h>
#include <stdarg.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* ---- Tensors ---- */

#define ESHKOL_MAX_DIMS 16

/* The first nine are numbered as qllm_dtype_t. */
enum {
    ESHKOL_FLOAT32,
    ESHKOL_FLOAT16,
    ESHKOL_INT32,
    ESHKOL_INT16,
    ESHKOL_INT8,
    ESHKOL_UINT8,
    ESHKOL_BOOL,
    ESHKOL_COMPLEX64,
    ESHKOL_BF16,
    ESHKOL_FLOAT64 = 64,
    ESHKOL_INT64
};

/* Describes memory that the caller owns. */
typedef struct {
    const char *name;
    void *data; /* the first element */
    int dtype;
    int is_sparse; /* refused by name */
    size_t dims;
    size_t shape[ESHKOL_MAX_DIMS];
    size_t strides[ESHKOL_MAX_DIMS]; /* in elements */
    size_t capacity;                 /* elements that the buffer holds, from data on */
} eshkol_tensor;

/* A row-major tensor. Mistakes, such as too many dimensions, are reported when it is used. */
static inline eshkol_tensor eshkol_dense(const char *name, const void *data, int dtype,
                                         size_t dims, const size_t *shape);
/* A tensor with any strides, over a buffer of `capacity` elements. */
static inline eshkol_tensor eshkol_view(const char *name, const void *data, int dtype, size_t dims,
                                        const size_t *shape, const size_t *strides,
                                        size_t capacity);
/* The number of elements, or SIZE_MAX if that overflows. */
static inline size_t eshkol_size(const eshkol_tensor *tensor);
/* The first tensor of that name, or NULL. */
static inline const eshkol_tensor *eshkol_find(const eshkol_tensor *tensors, size_t count,
                                               const char *name);
/* Exact. */
static inline float eshkol_from_float16(uint16_t half);
/* As qLLM's: rounds toward zero, flushes subnormals and overflows to infinity. NaN stays NaN. */
static inline uint16_t eshkol_to_float16(float value);

/* ---- The configuration ---- */

enum { ESHKOL_BLOCK_STANDARD, ESHKOL_BLOCK_GEOMETRIC, ESHKOL_BLOCK_SPARSE };
enum { ESHKOL_SCORING_DOT_PRODUCT, ESHKOL_SCORING_ADDITIVE, ESHKOL_SCORING_GEODESIC };
enum {
    ESHKOL_ACTIVATION_GELU,
    ESHKOL_ACTIVATION_RELU,
    ESHKOL_ACTIVATION_SWISH,
    ESHKOL_ACTIVATION_GELU_TANH
};
enum { ESHKOL_FF_STANDARD, ESHKOL_FF_GATED, ESHKOL_FF_KAN };
enum { ESHKOL_POSITIONS_NONE, ESHKOL_POSITIONS_SINUSOIDAL, ESHKOL_POSITIONS_LEARNED };

/* Every field is written as it stands: zero does not mean the default. */
typedef struct {
    int type, scoring, activation, ff_type;
    size_t hidden_dim, num_heads;
    float dropout_rate, curvature;
    bool causal, pre_norm, unprojected, additive_weights, ff_bias;
    size_t window, kan_grid;
} eshkol_qllm_block;

typedef struct {
    size_t dim, num_layers, vocab_size, max_seq_len;
    int positional_encoding;
    bool final_norm, tied_output;
    const char *alphabet;            /* UTF-8, or NULL */
    eshkol_qllm_block block;         /* for every block, unless */
    const eshkol_qllm_block *blocks; /* num_layers of them, or NULL */
} eshkol_qllm_config;

/* ---- Files ----
 *
 * Both functions return NULL, or a message that names the tensor and the cause. The message is in
 * a static buffer, which the next failure overwrites, on any thread.
 */

/* Writes a safetensors file. `config` may be NULL, for weights only. A failure leaves whatever was
 * at `path` as it was. */
static inline const char *eshkol_write(const char *path, const eshkol_qllm_config *config,
                                       const eshkol_tensor *tensors, size_t count);

/* Fills each tensor from the one of its name in a safetensors file, which may hold others too.
 * Shapes must be equal, and dtypes too, except among FLOAT64, FLOAT32, FLOAT16 and BF16. FLOAT16
 * comes from eshkol_to_float16, and the others round to nearest. The whole file is held in memory,
 * so that a failure changes no tensor. */
static inline const char *eshkol_read(const char *path, const eshkol_tensor *tensors, size_t count);

/* ---- Shared libraries ---- */

#if defined(_WIN32)
#define ESK_VISIBLE __declspec(dllexport)
#elif defined(__GNUC__)
#define ESK_VISIBLE __attribute__((visibility("default")))
#else
#define ESK_VISIBLE
#endif

/* Goes before a function that eshkol-port calls, in C++ or where symbols are hidden by default. */
#ifdef __cplusplus
#define ESHKOL_EXPORT extern "C" ESK_VISIBLE
#else
#define ESHKOL_EXPORT ESK_VISIBLE
#endif

/* A library that eshkol-port loads writes `ESHKOL_LIBRARY;` once. */
#define ESHKOL_LIBRARY ESHKOL_EXPORT const int eshkol_abi_version = 1

/* A custom call. All tensors are contiguous, `output` is allocated, and a number is a tensor of
 * rank 0. It returns 0 for success. */
typedef int eshkol_function(const eshkol_tensor *inputs, size_t count, eshkol_tensor *output);

/* A reference for `verify` exports eshkol_forward, and perhaps eshkol_backward, as an eshkol_pass.
 * It calls `put`, which copies, with each named result, and returns 0 for success.
 *
 * eshkol_forward gets the model's inputs and puts its outputs. eshkol_backward gets the inputs,
 * then the gradient of each float output under that output's name, and puts gradients under the
 * weights' names. */
typedef void eshkol_put(const eshkol_tensor *result);
typedef int eshkol_pass(const eshkol_tensor *inputs, size_t count, eshkol_put *put);

/* A library with live tensors may also export this, which returns 0 for success:
 *
 *     int eshkol_describe(const void *qllm_tensor, eshkol_tensor *description);
 */

/* ==== The implementation ==== */

#define ESK_COUNT(array) (sizeof(array) / sizeof((array)[0]))
#define ESK_MAX_HEADER 100000000u /* the format's own limit, in bytes */
#define ESK_MAX_NESTING 64

#ifdef __GNUC__
#define ESK_PRINTF(at) __attribute__((format(printf, at, at + 1)))
#else
#define ESK_PRINTF(at)
#endif

ESK_PRINTF(1) static inline const char *esk_fail(const char *format, ...) {
    static char message[1024];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(message, sizeof message, format, arguments);
    va_end(arguments);
    return message;
}

/* Sizes saturate, so one comparison with SIZE_MAX finds an overflow at any step. */
static inline size_t esk_add(size_t a, size_t b) { return a > SIZE_MAX - b ? SIZE_MAX : a + b; }

static inline size_t esk_multiply(size_t a, size_t b) {
    return b && a > SIZE_MAX / b ? SIZE_MAX : a * b;
}

/* ---- Elements ---- */

typedef struct {
    int dtype;
    const char *code;
    size_t width;
    bool converts;
} esk_dtype;

/* Looks a dtype up by its safetensors `code`, or by its number if that is NULL. */
static inline const esk_dtype *esk_find_dtype(int dtype, const char *code) {
    static const esk_dtype table[] = {
        {ESHKOL_FLOAT32, "F32", 4, true}, {ESHKOL_FLOAT16, "F16", 2, true},
        {ESHKOL_INT32, "I32", 4, false},  {ESHKOL_INT16, "I16", 2, false},
        {ESHKOL_INT8, "I8", 1, false},    {ESHKOL_UINT8, "U8", 1, false},
        {ESHKOL_BOOL, "BOOL", 1, false},  {ESHKOL_COMPLEX64, "C64", 8, false},
        {ESHKOL_BF16, "BF16", 2, true},   {ESHKOL_FLOAT64, "F64", 8, true},
        {ESHKOL_INT64, "I64", 8, false},
    };
    for (size_t i = 0; i < ESK_COUNT(table); i++)
        if (code ? strcmp(code, table[i].code) == 0 : dtype == table[i].dtype) return &table[i];
    return NULL;
}

static inline const esk_dtype *esk_dtype_of(const eshkol_tensor *tensor) {
    return esk_find_dtype(tensor->dtype, NULL);
}

static inline uint32_t esk_bits(float value) {
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

static inline float esk_float(uint32_t bits) {
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

static inline float eshkol_from_float16(uint16_t half) {
    uint32_t sign = (uint32_t)(half & 0x8000) << 16, magnitude = half & 0x7fffu;
    if (magnitude >= 0x7c00) return esk_float(sign | 0x7f800000 | magnitude << 13);
    if (magnitude >= 0x0400) return esk_float(sign | ((magnitude << 13) + 0x38000000));
    return esk_float(sign | esk_bits((float)magnitude / 16777216.0f));
}

static inline uint16_t eshkol_to_float16(float value) {
    uint32_t sign = esk_bits(value) >> 16 & 0x8000, magnitude = esk_bits(value) & 0x7fffffff;
    uint32_t payload = magnitude >> 13 & 0x3ff;
    /* A NaN whose payload is all in the dropped bits would become an infinity. */
    if (magnitude > 0x7f800000) return (uint16_t)(sign | 0x7c00 | (payload ? payload : 0x200));
    if (magnitude >= 0x47800000) return (uint16_t)(sign | 0x7c00); /* 2^16 */
    if (magnitude < 0x38800000) return (uint16_t)sign;             /* 2^-14 */
    return (uint16_t)(sign | (magnitude - 0x38000000) >> 13);
}

static inline uint16_t esk_to_bfloat16(float value) {
    uint32_t bits = esk_bits(value);
    if ((bits & 0x7fffffff) > 0x7f800000) return (uint16_t)(bits >> 16 | 0x40);
    return (uint16_t)((bits + 0x7fff + (bits >> 16 & 1)) >> 16);
}

/* Elements go through memcpy because a file need not align them. */
static inline double esk_load(const char *from, int dtype) {
    double wide;
    float single;
    uint16_t half;
    if (dtype == ESHKOL_FLOAT64) {
        memcpy(&wide, from, sizeof wide);
        return wide;
    }
    if (dtype == ESHKOL_FLOAT32) {
        memcpy(&single, from, sizeof single);
        return single;
    }
    memcpy(&half, from, sizeof half);
    return dtype == ESHKOL_BF16 ? esk_float((uint32_t)half << 16) : eshkol_from_float16(half);
}

static inline void esk_store(char *to, int dtype, double wide) {
    float single = (float)wide;
    if (dtype == ESHKOL_FLOAT64) {
        memcpy(to, &wide, sizeof wide);
    } else if (dtype == ESHKOL_FLOAT32) {
        memcpy(to, &single, sizeof single);
    } else {
        uint16_t half = dtype == ESHKOL_BF16 ? esk_to_bfloat16(single) : eshkol_to_float16(single);
        memcpy(to, &half, sizeof half);
    }
}

/* ---- Layout ---- */

/* How many of `dims` dimensions a description has room for. */
static inline size_t esk_kept(size_t dims) {
    return dims < ESHKOL_MAX_DIMS ? dims : ESHKOL_MAX_DIMS;
}

static inline eshkol_tensor eshkol_dense(const char *name, const void *data, int dtype,
                                         size_t dims, const size_t *shape) {
    eshkol_tensor tensor = {name, (void *)(uintptr_t)data, dtype, 0, dims, {0}, {0}, 1};
    for (size_t axis = esk_kept(dims); axis-- > 0;) {
        tensor.shape[axis] = shape[axis];
        tensor.strides[axis] = tensor.capacity;
        tensor.capacity = esk_multiply(tensor.capacity, shape[axis]);
    }
    return tensor;
}

static inline eshkol_tensor eshkol_view(const char *name, const void *data, int dtype, size_t dims,
                                        const size_t *shape, const size_t *strides,
                                        size_t capacity) {
    eshkol_tensor tensor = eshkol_dense(name, data, dtype, dims, shape);
    for (size_t axis = 0; strides && axis < esk_kept(dims); axis++)
        tensor.strides[axis] = strides[axis];
    tensor.capacity = capacity;
    return tensor;
}

static inline size_t eshkol_size(const eshkol_tensor *tensor) {
    size_t size = 1;
    for (size_t axis = 0; axis < esk_kept(tensor->dims); axis++)
        size = esk_multiply(size, tensor->shape[axis]);
    return size;
}

static inline const eshkol_tensor *eshkol_find(const eshkol_tensor *tensors, size_t count,
                                               const char *name) {
    for (size_t i = 0; i < count; i++)
        if (tensors[i].name && strcmp(tensors[i].name, name) == 0) return &tensors[i];
    return NULL;
}

/* The elements from the first to the last of a tensor that is not empty, gaps included. */
static inline size_t esk_span(const eshkol_tensor *tensor) {
    size_t span = 1;
    for (size_t axis = 0; axis < tensor->dims; axis++)
        span = esk_add(span, esk_multiply(tensor->shape[axis] - 1, tensor->strides[axis]));
    return span;
}

/* How many elements at a time are adjacent both in memory and in row-major order. */
static inline size_t esk_run(const eshkol_tensor *tensor) {
    size_t run = 1;
    for (size_t axis = tensor->dims; axis-- > 0;) {
        if (tensor->shape[axis] != 1 && tensor->strides[axis] != run) break;
        run *= tensor->shape[axis];
    }
    return run;
}

/* Where the element of a row-major `index` lies, in elements from `data`. */
static inline size_t esk_offset(const eshkol_tensor *tensor, size_t index) {
    size_t offset = 0;
    for (size_t axis = tensor->dims; axis-- > 0; index /= tensor->shape[axis])
        offset += index % tensor->shape[axis] * tensor->strides[axis];
    return offset;
}

/* ---- Checks of the caller's tensors ---- */

static inline bool esk_is_utf8(const char *text) {
    static const uint32_t least[] = {0, 0x80, 0x800, 0x10000};
    for (const unsigned char *at = (const unsigned char *)text; *at;) {
        uint32_t point = *at++;
        if (point < 0x80) continue;
        if (point < 0xc0 || point >= 0xf8) return false;
        int more = 1 + (point >= 0xe0) + (point >= 0xf0);
        point &= 0x3fu >> more;
        for (int i = 0; i < more; i++, at++) {
            if (*at >> 6 != 2) return false;
            point = point << 6 | (*at & 0x3fu);
        }
        if (point < least[more] || point > 0x10ffff || point >> 11 == 0xd800 >> 11) return false;
    }
    return true;
}

static inline const char *esk_check_name(const eshkol_tensor *tensors, size_t index) {
    const char *name = tensors[index].name;
    if (!name) return esk_fail("tensor %zu has no name", index);
    if (!esk_is_utf8(name)) return esk_fail("the name of tensor %zu is not UTF-8", index);
    if (strcmp(name, "__metadata__") == 0)
        return esk_fail("tensor '%s' has a name that safetensors reserves", name);
    if (eshkol_find(tensors, index, name))
        return esk_fail("tensor '%s' has a duplicate name", name);
    return NULL;
}

static inline const char *esk_check_layout(const eshkol_tensor *tensor) {
    const char *name = tensor->name;
    const esk_dtype *dtype = esk_dtype_of(tensor);
    if (tensor->is_sparse) return esk_fail("tensor '%s' is sparse; make it dense first", name);
    if (tensor->dims > ESHKOL_MAX_DIMS)
        return esk_fail("tensor '%s' has %zu dimensions, and the limit is %d", name, tensor->dims,
                        ESHKOL_MAX_DIMS);
    if (!dtype) return esk_fail("tensor '%s' has the unknown dtype %d", name, tensor->dtype);
    size_t size = eshkol_size(tensor);
    if (size == 0) return NULL;
    if (!tensor->data) return esk_fail("tensor '%s' has NULL data", name);
    if (esk_multiply(size, dtype->width) > (size_t)PTRDIFF_MAX)
        return esk_fail("tensor '%s' is too large: its size overflows", name);
    size_t span = esk_span(tensor);
    if (span > tensor->capacity || esk_multiply(span, dtype->width) > (size_t)PTRDIFF_MAX)
        return esk_fail("tensor '%s' has strides that leave its capacity of %zu elements", name,
                        tensor->capacity);
    return NULL;
}

static inline const char *esk_check_call(const char *path, const eshkol_tensor *tensors,
                                         size_t count) {
    const uint16_t one = 1;
    if (*(const unsigned char *)&one != 1)
        return esk_fail("this host is big-endian, and safetensors files are little-endian");
    if (!path) return esk_fail("the path is NULL");
    if (count && !tensors) return esk_fail("the list of %zu tensors is NULL", count);
    for (size_t i = 0; i < count; i++) {
        const char *error = esk_check_name(tensors, i);
        if (!error) error = esk_check_layout(&tensors[i]);
        if (error) return error;
    }
    return NULL;
}

/* ---- Text that grows ---- */

/* A failed allocation sticks, so callers check once, at the end. A zero follows the last byte. */
typedef struct {
    char *bytes;
    size_t length, room;
    bool failed;
} esk_text;

static inline bool esk_reserve(esk_text *text, size_t more) {
    size_t needed = esk_add(esk_add(text->length, more), 1);
    if (!text->failed && needed > text->room) {
        size_t room = esk_add(needed, text->room / 2);
        char *bytes = room <= (size_t)PTRDIFF_MAX ? (char *)realloc(text->bytes, room) : NULL;
        text->failed = !bytes;
        if (bytes) {
            text->bytes = bytes;
            text->room = room;
        }
    }
    return !text->failed;
}

static inline void esk_append(esk_text *text, const void *bytes, size_t length) {
    if (!esk_reserve(text, length)) return;
    memcpy(text->bytes + text->length, bytes, length);
    text->length += length;
    text->bytes[text->length] = 0;
}

static inline void esk_print(esk_text *text, const char *string) {
    esk_append(text, string, strlen(string));
}

static inline void esk_print_size(esk_text *text, size_t value) {
    char digits[24];
    snprintf(digits, sizeof digits, "%zu", value);
    esk_print(text, digits);
}

static inline void esk_print_float(esk_text *text, float value) {
    char digits[48];
    /* The digits must survive a reader that goes through double, as Python does. */
    for (int precision = 1; precision <= 9; precision++) {
        snprintf(digits, sizeof digits, "%.*g", precision, (double)value);
        if (esk_bits(strtof(digits, NULL)) == esk_bits(value) &&
            esk_bits((float)strtod(digits, NULL)) == esk_bits(value))
            break;
    }
    /* The locale's decimal point can be any bytes. */
    size_t whole = strspn(digits, "+-0123456789e");
    esk_append(text, digits, whole);
    if (!digits[whole]) return;
    esk_print(text, ".");
    esk_print(text, digits + whole + strcspn(digits + whole, "0123456789"));
}

static inline void esk_print_string(esk_text *text, const char *string) {
    esk_print(text, "\"");
    for (; *string; string++) {
        char piece[8] = {*string, 0};
        if (*string == '"' || *string == '\\') snprintf(piece, sizeof piece, "\\%c", *string);
        if ((unsigned char)*string < 0x20)
            snprintf(piece, sizeof piece, "\\u%04x", (unsigned)(unsigned char)*string);
        esk_print(text, piece);
    }
    esk_print(text, "\"");
}

static inline void esk_print_sizes(esk_text *text, const size_t *sizes, size_t count) {
    esk_print(text, "[");
    for (size_t i = 0; i < count; i++) {
        if (i) esk_print(text, ",");
        esk_print_size(text, sizes[i]);
    }
    esk_print(text, "]");
}

/* Starts a member of the JSON object that is open, and returns `text` for its value. */
static inline esk_text *esk_key(esk_text *text, const char *key) {
    if (text->length && text->bytes[text->length - 1] != '{') esk_print(text, ",");
    esk_print_string(text, key);
    esk_print(text, ":");
    return text;
}

/* ---- Writing ---- */

static inline void esk_put_flag(esk_text *text, const char *key, bool value) {
    esk_print(esk_key(text, key), value ? "true" : "false");
}

/* `names` ends with NULL. `owner` says in a message where the value is. */
static inline const char *esk_put_choice(esk_text *text, const char *owner, const char *key,
                                         int value, const char *const *names) {
    for (int i = 0; names[i]; i++) {
        if (i != value) continue;
        esk_print_string(esk_key(text, key), names[i]);
        return NULL;
    }
    return esk_fail("%s has the unknown %s %d", owner, key, value);
}

static inline const char *esk_put_float(esk_text *text, const char *owner, const char *key,
                                        float value) {
    if ((esk_bits(value) & 0x7fffffff) >= 0x7f800000)
        return esk_fail("%s has a %s that is not finite", owner, key);
    esk_print_float(esk_key(text, key), value);
    return NULL;
}

static inline const char *esk_put_block(esk_text *text, const char *owner,
                                        const eshkol_qllm_block *block) {
    static const char *const types[] = {"standard", "geometric", "sparse", NULL};
    static const char *const scorings[] = {"dot_product", "additive", "geodesic", NULL};
    static const char *const activations[] = {"gelu", "relu", "swish", "gelu_tanh", NULL};
    static const char *const ff_types[] = {"standard", "gated", "kan", NULL};
    esk_print_size(esk_key(text, "hidden_dim"), block->hidden_dim);
    esk_print_size(esk_key(text, "num_heads"), block->num_heads);
    const char *error = esk_put_choice(text, owner, "type", block->type, types);
    if (!error) error = esk_put_choice(text, owner, "scoring", block->scoring, scorings);
    if (!error) error = esk_put_choice(text, owner, "activation", block->activation, activations);
    if (!error) error = esk_put_choice(text, owner, "ff_type", block->ff_type, ff_types);
    if (!error) error = esk_put_float(text, owner, "dropout_rate", block->dropout_rate);
    if (!error) error = esk_put_float(text, owner, "curvature", block->curvature);
    esk_put_flag(text, "causal", block->causal);
    esk_put_flag(text, "pre_norm", block->pre_norm);
    esk_put_flag(text, "unprojected", block->unprojected);
    esk_put_flag(text, "additive_weights", block->additive_weights);
    esk_put_flag(text, "ff_bias", block->ff_bias);
    esk_print_size(esk_key(text, "window"), block->window);
    esk_print_size(esk_key(text, "kan_grid"), block->kan_grid);
    return error;
}

static inline const char *esk_put_blocks(esk_text *text, const eshkol_qllm_config *config) {
    const char *error = NULL;
    if (!config->blocks) return esk_put_block(text, "the configuration", &config->block);
    esk_print(esk_key(text, "blocks"), "[");
    for (size_t i = 0; !error && i < config->num_layers; i++) {
        char owner[32];
        snprintf(owner, sizeof owner, "block %zu", i);
        esk_print(text, i ? ",{" : "{");
        error = esk_put_block(text, owner, &config->blocks[i]);
        esk_print(text, "}");
    }
    esk_print(text, "]");
    return error;
}

static inline const char *esk_print_config(esk_text *text, const eshkol_qllm_config *config) {
    static const char *const positions[] = {"none", "sinusoidal", "learned", NULL};
    if (config->alphabet && !esk_is_utf8(config->alphabet))
        return esk_fail("the configuration has an alphabet that is not UTF-8");
    esk_print(text, "{");
    esk_print_size(esk_key(text, "dim"), config->dim);
    esk_print_size(esk_key(text, "num_layers"), config->num_layers);
    esk_print_size(esk_key(text, "vocab_size"), config->vocab_size);
    esk_print_size(esk_key(text, "max_seq_len"), config->max_seq_len);
    const char *error = esk_put_choice(text, "the configuration", "positional_encoding",
                                       config->positional_encoding, positions);
    esk_put_flag(text, "final_norm", config->final_norm);
    esk_put_flag(text, "tied_output", config->tied_output);
    if (config->alphabet) esk_print_string(esk_key(text, "alphabet"), config->alphabet);
    if (!error) error = esk_put_blocks(text, config);
    esk_print(text, "}");
    return error;
}

/* Metadata values can only be strings, so the configuration is JSON inside JSON. */
static inline const char *esk_put_metadata(esk_text *header, const eshkol_qllm_config *config) {
    esk_text json = {NULL, 0, 0, false};
    const char *error = esk_print_config(&json, config);
    esk_print(esk_key(header, "__metadata__"), "{");
    if (json.failed) header->failed = true;
    else if (!error) esk_print_string(esk_key(header, "qllm"), json.bytes);
    esk_print(header, "}");
    free(json.bytes);
    return error;
}

/* Returns the offset at which the next tensor starts. */
static inline size_t esk_put_entry(esk_text *header, const eshkol_tensor *tensor, size_t begin) {
    const esk_dtype *dtype = esk_dtype_of(tensor);
    size_t offsets[] = {begin, esk_add(begin, eshkol_size(tensor) * dtype->width)};
    esk_print(esk_key(header, tensor->name), "{");
    esk_print_string(esk_key(header, "dtype"), dtype->code);
    esk_print_sizes(esk_key(header, "shape"), tensor->shape, tensor->dims);
    esk_print_sizes(esk_key(header, "data_offsets"), offsets, 2);
    esk_print(header, "}");
    return offsets[1];
}

/* The widest elements go first, after padding, so a reader that maps the file finds all aligned. */
static inline const char *esk_print_header(esk_text *header, const eshkol_qllm_config *config,
                                           const eshkol_tensor *tensors, size_t count) {
    size_t offset = 0;
    esk_print(header, "{");
    const char *error = config ? esk_put_metadata(header, config) : NULL;
    if (error) return error;
    for (size_t width = 8; width; width /= 2)
        for (size_t i = 0; i < count; i++)
            if (esk_dtype_of(&tensors[i])->width == width)
                offset = esk_put_entry(header, &tensors[i], offset);
    esk_print(header, "}");
    esk_append(header, "       ", (8 - header->length % 8) % 8);
    if (offset == SIZE_MAX || header->length > ESK_MAX_HEADER)
        return esk_fail("the tensors are too large, or too many, for one file");
    return NULL;
}

static inline void esk_write_elements(FILE *file, const eshkol_tensor *tensor, size_t width) {
    size_t size = eshkol_size(tensor), run = esk_run(tensor);
    for (size_t i = 0; i < size && !ferror(file); i += run)
        fwrite((const char *)tensor->data + esk_offset(tensor, i) * width, width, run, file);
}

static inline bool esk_write_file(const char *path, const esk_text *header,
                                  const eshkol_tensor *tensors, size_t count) {
    uint64_t length = header->length;
    FILE *file = fopen(path, "wb");
    if (!file) return false;
    fwrite(&length, sizeof length, 1, file);
    fwrite(header->bytes, 1, header->length, file);
    for (size_t width = 8; width; width /= 2)
        for (size_t i = 0; i < count; i++)
            if (esk_dtype_of(&tensors[i])->width == width)
                esk_write_elements(file, &tensors[i], width);
    bool written = !ferror(file);
    return fclose(file) == 0 && written;
}

static inline const char *eshkol_write(const char *path, const eshkol_qllm_config *config,
                                       const eshkol_tensor *tensors, size_t count) {
    esk_text header = {NULL, 0, 0, false}, partial = {NULL, 0, 0, false};
    const char *error = esk_check_call(path, tensors, count);
    if (error) return error;
    esk_print(&partial, path);
    esk_print(&partial, ".eshkol-partial");
    error = esk_print_header(&header, config, tensors, count);
    if (!error && (header.failed || partial.failed))
        error = esk_fail("cannot write %s: out of memory", path);
    if (!error && (!esk_write_file(partial.bytes, &header, tensors, count) ||
                   rename(partial.bytes, path) != 0)) {
        error = esk_fail("cannot write %s: %s", path, strerror(errno));
        remove(partial.bytes);
    }
    free(header.bytes);
    free(partial.bytes);
    return error;
}

/* ---- Parsing JSON ----
 *
 * Each function advances `*at` through text that ends with a zero, and returns false at a mistake.
 */

static inline char esk_peek(char **at) {
    *at += strspn(*at, " \t\r\n");
    return **at;
}

static inline bool esk_take(char **at, const char *token) {
    esk_peek(at);
    if (strncmp(*at, token, strlen(token)) != 0) return false;
    *at += strlen(token);
    return true;
}

static inline bool esk_parse_hex(char **at, uint32_t *unit) {
    char digits[5] = {0};
    for (int i = 0; i < 4; i++) {
        if (!**at || !strchr("0123456789abcdefABCDEF", **at)) return false;
        digits[i] = *(*at)++;
    }
    *unit = (uint32_t)strtoul(digits, NULL, 16);
    return true;
}

/* What follows `\u`: one UTF-16 unit, or a surrogate pair. */
static inline bool esk_parse_code_point(char **at, uint32_t *point) {
    uint32_t low;
    if (!esk_parse_hex(at, point)) return false;
    if (*point < 0xd800 || *point > 0xdfff) return true;
    if (*point > 0xdbff || strncmp(*at, "\\u", 2) != 0) return false;
    *at += 2;
    if (!esk_parse_hex(at, &low) || low < 0xdc00 || low > 0xdfff) return false;
    *point = 0x10000 + ((*point & 0x3ff) << 10 | (low & 0x3ff));
    return true;
}

/* U+0000 takes two bytes, so that it cannot end a name early or match a caller's name. */
static inline void esk_encode(char **to, uint32_t point) {
    static const uint32_t marks[] = {0, 0xc0, 0xe0, 0xf0};
    int more = (point == 0 || point >= 0x80) + (point >= 0x800) + (point >= 0x10000);
    *(*to)++ = (char)(marks[more] | point >> 6 * more);
    while (more--) *(*to)++ = (char)(0x80 | (point >> 6 * more & 0x3f));
}

static inline bool esk_parse_escape(char **at, char **to) {
    static const char letters[] = "\"\\/bfnrt", meanings[] = "\"\\/\b\f\n\r\t";
    uint32_t point;
    if (!**at) return false;
    char letter = *(*at)++;
    const char *found = strchr(letters, letter);
    if (found) point = (uint32_t)meanings[found - letters];
    else if (letter != 'u' || !esk_parse_code_point(at, &point)) return false;
    esk_encode(to, point);
    return true;
}

/* Decodes in place: no escape is shorter than what it stands for. */
static inline bool esk_parse_string(char **at, const char **string) {
    if (!esk_take(at, "\"")) return false;
    char *to = *at;
    *string = to;
    while (**at != '"') {
        if ((unsigned char)**at < 0x20) return false;
        char next = *(*at)++;
        if (next != '\\') *to++ = next;
        else if (!esk_parse_escape(at, &to)) return false;
    }
    ++*at;
    *to = 0;
    return true;
}

static inline bool esk_parse_size(char **at, size_t *value) {
    char first = esk_peek(at);
    size_t digits = strspn(*at, "0123456789");
    if (digits == 0 || (first == '0' && digits > 1)) return false;
    for (*value = 0; digits--; ++*at)
        *value = esk_add(esk_multiply(*value, 10), (size_t)(**at - '0'));
    return *value != SIZE_MAX;
}

typedef struct {
    size_t count, product, first[ESHKOL_MAX_DIMS];
} esk_sizes;

static inline bool esk_parse_sizes(char **at, esk_sizes *sizes) {
    sizes->count = 0;
    sizes->product = 1;
    if (!esk_take(at, "[")) return false;
    if (esk_take(at, "]")) return true;
    do {
        size_t value;
        if (!esk_parse_size(at, &value)) return false;
        if (sizes->count < ESHKOL_MAX_DIMS) sizes->first[sizes->count] = value;
        sizes->count++;
        sizes->product = esk_multiply(sizes->product, value);
    } while (esk_take(at, ","));
    return esk_take(at, "]");
}

static inline bool esk_parse_key(char **at, const char **key) {
    return esk_parse_string(at, key) && esk_take(at, ":");
}

static inline bool esk_skip_digits(char **at) {
    size_t digits = strspn(*at, "0123456789");
    *at += digits;
    return digits > 0;
}

static inline bool esk_skip_one(char **at, const char *choices) {
    if (!**at || !strchr(choices, **at)) return false;
    ++*at;
    return true;
}

static inline bool esk_skip_number(char **at) {
    esk_skip_one(at, "-");
    if (!esk_skip_one(at, "0") && !esk_skip_digits(at)) return false;
    if (esk_skip_one(at, ".") && !esk_skip_digits(at)) return false;
    if (!esk_skip_one(at, "eE")) return true;
    esk_skip_one(at, "+-");
    return esk_skip_digits(at);
}

static inline bool esk_skip_value(char **at, int depth) {
    const char *ignored;
    if (esk_peek(at) == '"') return esk_parse_string(at, &ignored);
    if (esk_take(at, "null") || esk_take(at, "true") || esk_take(at, "false")) return true;
    bool object = esk_take(at, "{");
    if (!object && !esk_take(at, "[")) return esk_skip_number(at);
    const char *closer = object ? "}" : "]";
    if (depth == ESK_MAX_NESTING) return false;
    if (esk_take(at, closer)) return true;
    do {
        if (object && !esk_parse_key(at, &ignored)) return false;
        if (!esk_skip_value(at, depth + 1)) return false;
    } while (esk_take(at, ","));
    return esk_take(at, closer);
}

/* ---- Reading ---- */

typedef struct {
    const char *name, *code;
    esk_sizes shape;
    size_t begin, end;
} esk_entry;

typedef struct {
    const char *path;
    esk_text header, entries, data; /* `entries` holds esk_entry values, which point to `header` */
} esk_file;

static inline esk_entry *esk_entries(const esk_file *file) {
    return (esk_entry *)(void *)file->entries.bytes;
}

static inline size_t esk_entry_count(const esk_file *file) {
    return file->entries.length / sizeof(esk_entry);
}

static inline bool esk_parse_entry(char **at, esk_entry *entry) {
    esk_sizes offsets = {0, 0, {0}};
    bool has_shape = false;
    if (!esk_take(at, "{")) return false;
    do {
        const char *key;
        bool parsed;
        if (!esk_parse_key(at, &key)) return false;
        if (strcmp(key, "dtype") == 0) parsed = esk_parse_string(at, &entry->code);
        else if (strcmp(key, "shape") == 0) parsed = has_shape = esk_parse_sizes(at, &entry->shape);
        else if (strcmp(key, "data_offsets") == 0) parsed = esk_parse_sizes(at, &offsets);
        else parsed = esk_skip_value(at, 0);
        if (!parsed) return false;
    } while (esk_take(at, ","));
    entry->begin = offsets.first[0];
    entry->end = offsets.first[1];
    return entry->code && has_shape && offsets.count == 2 && esk_take(at, "}");
}

static inline bool esk_parse_header(char **at, esk_text *entries) {
    if (!esk_take(at, "{")) return false;
    if (esk_take(at, "}")) return true;
    do {
        esk_entry entry = {NULL, NULL, {0, 0, {0}}, 0, 0};
        if (!esk_parse_key(at, &entry.name)) return false;
        bool is_tensor = strcmp(entry.name, "__metadata__") != 0;
        if (!(is_tensor ? esk_parse_entry(at, &entry) : esk_skip_value(at, 0))) return false;
        if (is_tensor) esk_append(entries, &entry, sizeof entry);
    } while (esk_take(at, ","));
    return esk_take(at, "}");
}

static inline int esk_by_name(const void *a, const void *b) {
    return strcmp(((const esk_entry *)a)->name, ((const esk_entry *)b)->name);
}

static inline int esk_by_offset(const void *a, const void *b) {
    const esk_entry *left = (const esk_entry *)a, *right = (const esk_entry *)b;
    if (left->begin != right->begin) return left->begin < right->begin ? -1 : 1;
    return (left->end > right->end) - (left->end < right->end);
}

static inline void esk_sort(esk_file *file, int (*order)(const void *, const void *)) {
    if (esk_entry_count(file))
        qsort(esk_entries(file), esk_entry_count(file), sizeof(esk_entry), order);
}

/* The tensors must tile the data, whose length goes to `total`. */
static inline const char *esk_check_offsets(esk_file *file, size_t *total) {
    esk_sort(file, esk_by_offset);
    *total = 0;
    for (size_t i = 0; i < esk_entry_count(file); i++) {
        const esk_entry *entry = &esk_entries(file)[i];
        const esk_dtype *dtype = esk_find_dtype(0, entry->code);
        if (entry->begin != *total || entry->end < entry->begin)
            return esk_fail("tensor '%s' in %s has offsets that overlap or leave a gap",
                            entry->name, file->path);
        if (dtype && entry->end - entry->begin != esk_multiply(entry->shape.product, dtype->width))
            return esk_fail("tensor '%s' in %s has offsets that do not fit its shape and dtype",
                            entry->name, file->path);
        *total = entry->end;
    }
    return NULL;
}

/* Leaves the entries sorted for esk_find_entry. */
static inline const char *esk_check_unique(esk_file *file) {
    const esk_entry *entries = esk_entries(file);
    esk_sort(file, esk_by_name);
    for (size_t i = 1; i < esk_entry_count(file); i++)
        if (esk_by_name(&entries[i - 1], &entries[i]) == 0)
            return esk_fail("tensor '%s' is in %s twice", entries[i].name, file->path);
    return NULL;
}

static inline const esk_entry *esk_find_entry(const esk_file *file, const char *name) {
    esk_entry key = {name, NULL, {0, 0, {0}}, 0, 0};
    size_t count = esk_entry_count(file);
    if (count == 0) return NULL;
    return (const esk_entry *)bsearch(&key, esk_entries(file), count, sizeof key, esk_by_name);
}

static inline const char *esk_short_read(FILE *stream, const char *path) {
    if (ferror(stream)) return esk_fail("cannot read %s: %s", path, strerror(errno));
    return esk_fail("%s is truncated, or is not a safetensors file", path);
}

/* Grows as bytes arrive, so a damaged length cannot ask for more memory than the file fills. */
static inline const char *esk_read_bytes(FILE *stream, const char *path, esk_text *text,
                                         size_t length) {
    do {
        size_t left = length - text->length, piece = left < 0x100000 ? left : 0x100000;
        if (!esk_reserve(text, piece)) return esk_fail("cannot read %s: out of memory", path);
        if (fread(text->bytes + text->length, 1, piece, stream) != piece)
            return esk_short_read(stream, path);
        text->length += piece;
    } while (text->length < length);
    text->bytes[length] = 0;
    return NULL;
}

static inline const char *esk_read_header(FILE *stream, esk_file *file) {
    uint64_t length;
    if (fread(&length, sizeof length, 1, stream) != 1) return esk_short_read(stream, file->path);
    if (length > ESK_MAX_HEADER) return esk_fail("%s is not a safetensors file", file->path);
    const char *error = esk_read_bytes(stream, file->path, &file->header, (size_t)length);
    if (error) return error;
    char *start = file->header.bytes, *at = start;
    if (!esk_is_utf8(start))
        return esk_fail("%s has a malformed header: it is not UTF-8", file->path);
    if (!esk_parse_header(&at, &file->entries) || esk_peek(&at) || at != start + length)
        return esk_fail("%s has a malformed header, at byte %zu", file->path,
                        sizeof length + (size_t)(at - start));
    return file->entries.failed ? esk_fail("cannot read %s: out of memory", file->path) : NULL;
}

static inline const char *esk_read_file(esk_file *file) {
    size_t total = 0;
    FILE *stream = fopen(file->path, "rb");
    if (!stream) return esk_fail("cannot read %s: %s", file->path, strerror(errno));
    const char *error = esk_read_header(stream, file);
    if (!error) error = esk_check_offsets(file, &total);
    if (!error) error = esk_check_unique(file);
    if (!error) error = esk_read_bytes(stream, file->path, &file->data, total);
    if (!error && fgetc(stream) != EOF)
        error = esk_fail("%s is malformed: it has bytes after its last tensor", file->path);
    fclose(stream);
    return error;
}

static inline const char *esk_check_shape(const eshkol_tensor *tensor, const esk_sizes *shape,
                                          const char *path) {
    if (shape->count == tensor->dims &&
        memcmp(shape->first, tensor->shape, tensor->dims * sizeof(size_t)) == 0)
        return NULL;
    esk_text shapes = {NULL, 0, 0, false};
    esk_print_sizes(&shapes, tensor->shape, tensor->dims);
    esk_print(&shapes, " here but ");
    esk_print_sizes(&shapes, shape->first, esk_kept(shape->count));
    esk_print(&shapes, shape->count > ESHKOL_MAX_DIMS ? "..." : "");
    const char *error = esk_fail("tensor '%s' has the shape %s in %s", tensor->name,
                                 shapes.failed ? "of no tensor" : shapes.bytes, path);
    free(shapes.bytes);
    return error;
}

/* Elements that share an address cannot each take their own value. */
static inline const char *esk_check_overlap(const eshkol_tensor *tensor) {
    size_t size = eshkol_size(tensor), i = 0;
    if (size == 0 || esk_run(tensor) == size) return NULL;
    unsigned char *seen = (unsigned char *)calloc(esk_span(tensor) / 8 + 1, 1);
    if (!seen) return esk_fail("tensor '%s' cannot be checked: out of memory", tensor->name);
    for (; i < size; i++) {
        size_t offset = esk_offset(tensor, i);
        if (seen[offset / 8] >> offset % 8 & 1) break;
        seen[offset / 8] |= (unsigned char)(1 << offset % 8);
    }
    free(seen);
    if (i == size) return NULL;
    return esk_fail("tensor '%s' is a view whose elements overlap", tensor->name);
}

static inline const char *esk_check_target(const esk_file *file, const eshkol_tensor *tensor) {
    const esk_entry *entry = esk_find_entry(file, tensor->name);
    if (!entry) return esk_fail("tensor '%s' is missing from %s", tensor->name, file->path);
    const esk_dtype *from = esk_find_dtype(0, entry->code), *to = esk_dtype_of(tensor);
    if (from != to && !(from && from->converts && to->converts))
        return esk_fail("tensor '%s' has the dtype %s here but %s in %s", tensor->name, to->code,
                        entry->code, file->path);
    const char *error = esk_check_shape(tensor, &entry->shape, file->path);
    return error ? error : esk_check_overlap(tensor);
}

static inline void esk_copy(char *target, const esk_dtype *to, const char *source,
                            const esk_dtype *from, size_t count) {
    if (from == to) {
        memcpy(target, source, count * to->width);
        return;
    }
    for (size_t i = 0; i < count; i++, target += to->width, source += from->width)
        esk_store(target, to->dtype, esk_load(source, from->dtype));
}

static inline void esk_fill(const esk_file *file, const eshkol_tensor *tensor) {
    const esk_entry *entry = esk_find_entry(file, tensor->name);
    const esk_dtype *from = esk_find_dtype(0, entry->code), *to = esk_dtype_of(tensor);
    size_t size = eshkol_size(tensor), run = esk_run(tensor);
    for (size_t i = 0; i < size; i += run)
        esk_copy((char *)tensor->data + esk_offset(tensor, i) * to->width, to,
                 file->data.bytes + entry->begin + i * from->width, from, run);
}

static inline const char *eshkol_read(const char *path, const eshkol_tensor *tensors,
                                      size_t count) {
    const esk_text empty = {NULL, 0, 0, false};
    esk_file file = {path, empty, empty, empty};
    const char *error = esk_check_call(path, tensors, count);
    if (!error) error = esk_read_file(&file);
    for (size_t i = 0; !error && i < count; i++) error = esk_check_target(&file, &tensors[i]);
    for (size_t i = 0; !error && i < count; i++) esk_fill(&file, &tensors[i]);
    free(file.header.bytes);
    free(file.entries.bytes);
    free(file.data.bytes);
    return error;
}

#endif
