/* libqllm_geometric.so: custom calls on the Poincare ball of curvature K = -c, radius 1/sqrt(c).
 *
 * Tensors are FLOAT32, with points on the last axis. The arithmetic is in double.
 */
#include <math.h>

#include "eshkol_qllm.h"

ESHKOL_LIBRARY;
eshkol_function hyperbolic_distance, hyperbolic_distance_backward;
eshkol_function poincare_exp_map, poincare_log_map, project_to_tangent;

enum { OK, BAD_CURVATURE, BAD_ARGUMENTS };

/* Every function takes two tensors and then K. */
static int read_curvature(const eshkol_tensor *inputs, size_t count, size_t expected, double *c) {
    if (count != expected || inputs[2].dims != 0) return BAD_ARGUMENTS;
    const void *number = inputs[2].data;
    switch (inputs[2].dtype) {
    case ESHKOL_FLOAT32: *c = -*(const float *)number; break;
    case ESHKOL_FLOAT64: *c = -*(const double *)number; break;
    case ESHKOL_INT32: *c = -(double)*(const int32_t *)number; break;
    case ESHKOL_INT64: *c = -(double)*(const int64_t *)number; break;
    default: return BAD_ARGUMENTS;
    }
    return *c > 0 ? OK : BAD_CURVATURE;
}

static bool is_shaped(const eshkol_tensor *tensor, size_t dims, const size_t *shape) {
    return tensor->dtype == ESHKOL_FLOAT32 && tensor->dims == dims &&
           memcmp(tensor->shape, shape, dims * sizeof *shape) == 0;
}

static double dot(const float *x, const float *y, size_t dim) {
    double sum = 0;
    for (size_t i = 0; i < dim; i++) sum += (double)x[i] * y[i];
    return sum;
}

static double squared_gap(const float *x, const float *y, size_t dim) {
    double sum = 0;
    for (size_t i = 0; i < dim; i++) sum += ((double)x[i] - y[i]) * ((double)x[i] - y[i]);
    return sum;
}

/* Two over the conformal factor. */
static double room(const float *x, size_t dim, double c) { return 1 - c * dot(x, x, dim); }

/* sinh(sqrt(c) d / 2), which stays accurate for near points, where acosh would not. */
static double half_sinh(const float *x, const float *y, size_t dim, double c) {
    return sqrt(c * squared_gap(x, y, dim) / (room(x, dim, c) * room(y, dim, c)));
}

static double distance(const float *x, const float *y, size_t dim, double c) {
    return 2 / sqrt(c) * asinh(half_sinh(x, y, dim, c));
}

/* ---- Every point of p1 with every point of p2 ---- */

typedef struct {
    const float *p1, *p2;
    size_t batch, n, m, dim;
} pairs;

/* `matrix` is `[batch n m]`: the distances, or their gradient. */
static bool read_pairs(const eshkol_tensor *inputs, const eshkol_tensor *matrix, pairs *p) {
    const size_t *shape = inputs[0].shape;
    *p = (pairs){inputs[0].data, inputs[1].data, shape[0], shape[1], inputs[1].shape[1], shape[2]};
    return is_shaped(&inputs[0], 3, shape) &&
           is_shaped(&inputs[1], 3, (size_t[]){p->batch, p->m, p->dim}) &&
           is_shaped(matrix, 3, (size_t[]){p->batch, p->n, p->m});
}

/* Point `j` of p2, in the batch of p1's point `row`. */
static const float *partner(const pairs *p, size_t row, size_t j) {
    return p->p2 + (row / p->n * p->m + j) * p->dim;
}

/* (p1 [batch n dim], p2 [batch m dim], K) -> [batch n m] */
int hyperbolic_distance(const eshkol_tensor *inputs, size_t count, eshkol_tensor *output) {
    double c;
    pairs p;
    int status = read_curvature(inputs, count, 3, &c);
    if (status != OK) return status;
    if (!read_pairs(inputs, output, &p)) return BAD_ARGUMENTS;
    float *result = output->data;
    for (size_t row = 0; row < p.batch * p.n; row++)
        for (size_t j = 0; j < p.m; j++)
            *result++ = (float)distance(p.p1 + row * p.dim, partner(&p, row, j), p.dim, c);
    return OK;
}

/* The derivative of the distance by x[i]. Where the points meet it has none, and this gives 0. */
static double slope(const float *x, const float *y, size_t i, size_t dim, double c) {
    double gap = squared_gap(x, y, dim), s = half_sinh(x, y, dim, c);
    if (gap == 0) return 0;
    double log_slope = ((double)x[i] - y[i]) / gap + c * x[i] / room(x, dim, c);
    return 2 / sqrt(c) * s / sqrt(1 + s * s) * log_slope;
}

/* (p1, p2, K, g [batch n m]) -> the gradient for p1 */
int hyperbolic_distance_backward(const eshkol_tensor *inputs, size_t count, eshkol_tensor *output) {
    double c;
    pairs p;
    int status = read_curvature(inputs, count, 4, &c);
    if (status != OK) return status;
    if (!read_pairs(inputs, &inputs[3], &p) || !is_shaped(output, 3, inputs[0].shape))
        return BAD_ARGUMENTS;
    const float *g = inputs[3].data;
    float *result = output->data;
    for (size_t row = 0; row < p.batch * p.n; row++) {
        for (size_t i = 0; i < p.dim; i++) {
            double sum = 0;
            for (size_t j = 0; j < p.m; j++)
                sum += g[row * p.m + j] *
                       slope(p.p1 + row * p.dim, partner(&p, row, j), i, p.dim, c);
            *result++ = (float)sum;
        }
    }
    return OK;
}

/* ---- Point by point ---- */

typedef void point_map(const float *a, const float *b, size_t dim, double c, float *result);

static int map_points(point_map *map, const eshkol_tensor *inputs, size_t count,
                      eshkol_tensor *output) {
    double c;
    int status = read_curvature(inputs, count, 3, &c);
    if (status != OK) return status;
    size_t dims = inputs[0].dims;
    const size_t *shape = inputs[0].shape;
    if (dims == 0 || !is_shaped(&inputs[0], dims, shape) || !is_shaped(&inputs[1], dims, shape) ||
        !is_shaped(output, dims, shape))
        return BAD_ARGUMENTS;
    const float *a = inputs[0].data, *b = inputs[1].data;
    for (size_t at = 0, size = eshkol_size(output); at < size; at += shape[dims - 1])
        map(a + at, b + at, shape[dims - 1], c, (float *)output->data + at);
    return OK;
}

/* The Mobius sum of x and step * v. */
static void exp_map(const float *x, const float *v, size_t dim, double c, float *result) {
    double speed = sqrt(c * dot(v, v, dim));
    double step = speed == 0 ? 0 : tanh(speed / room(x, dim, c)) / speed;
    double xx = c * dot(x, x, dim), xy = c * step * dot(x, v, dim);
    double yy = step * speed * step * speed;
    for (size_t i = 0; i < dim; i++)
        result[i] = (float)(((1 + 2 * xy + yy) * x[i] + (1 - xx) * step * v[i]) /
                            (1 + 2 * xy + xx * yy));
}

/* Minus the Riemannian gradient of half the squared distance. */
static void log_map(const float *x, const float *y, size_t dim, double c, float *result) {
    double scale = -distance(x, y, dim, c) * pow(room(x, dim, c) / 2, 2);
    for (size_t i = 0; i < dim; i++) result[i] = (float)(scale * slope(x, y, i, dim, c));
}

static void riemannian_gradient(const float *g, const float *x, size_t dim, double c,
                                float *result) {
    double inverse_metric = pow(room(x, dim, c) / 2, 2);
    for (size_t i = 0; i < dim; i++) result[i] = (float)(inverse_metric * g[i]);
}

/* (x, v, K) */
int poincare_exp_map(const eshkol_tensor *inputs, size_t count, eshkol_tensor *output) {
    return map_points(exp_map, inputs, count, output);
}

/* (x, y, K) */
int poincare_log_map(const eshkol_tensor *inputs, size_t count, eshkol_tensor *output) {
    return map_points(log_map, inputs, count, output);
}

/* (gradient, x, K): a Euclidean gradient as a tangent vector at x. */
int project_to_tangent(const eshkol_tensor *inputs, size_t count, eshkol_tensor *output) {
    return map_points(riemannian_gradient, inputs, count, output);
}
