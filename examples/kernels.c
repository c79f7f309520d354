/* Plain kernels for the four gradients, which harness.c includes and calls.
 *
 * Replace the body of one by yours. Inputs of every type arrive as floats with the same values,
 * and the harness rounds each output once. Outputs start as NaN, so a kernel must write them whole.
 * These kernels need no library. If yours calls the likes of expf, link with -lm.
 */
#include <math.h>
#include <stdint.h>
#include <stdlib.h>

enum { N, C, D, H, W };

/* A dense array. `size` and `step` are indexed by N, C, D, H and W in any layout, and an axis that
 * the array lacks has size 1. In a filter, N is the output channel and C a group's input channel. */
typedef struct {
    float *data;       /* NULL if the case has no such array. */
    int64_t size[5];
    int64_t step[5];   /* Elements from one index to the next. */
    int64_t elements;
    const char *dtype; /* The type in the case's files, such as "bfloat16". */
} Tensor;

static float *at(const Tensor *t, int64_t n, int64_t c, int64_t d, int64_t h, int64_t w) {
    int64_t offset = n * t->step[N] + c * t->step[C];
    offset += d * t->step[D] + h * t->step[H] + w * t->step[W];
    return t->data + offset;
}

static void clear(const Tensor *t) {
    for (int64_t i = 0; i < t->elements; i++) t->data[i] = 0;
}

static int64_t smaller(int64_t a, int64_t b) { return a < b ? a : b; }
static int64_t larger(int64_t a, int64_t b) { return a > b ? a : b; }

/* ---- Conv3DBackpropFilterV2 ---- */

typedef struct {
    int64_t stride[5], dilation[5], before[5], after[5]; /* Indexed by D, H and W. */
    int64_t groups;
} Convolution;

/* The sum for one element of dw: output channel o, input channel c of its group, and one tap. */
static float correlate(const Convolution *p, const Tensor *x, const Tensor *dy, int64_t o,
                       int64_t c, int64_t kd, int64_t kh, int64_t kw) {
    int64_t group = o / (dy->size[C] / p->groups);
    int64_t channel = group * (x->size[C] / p->groups) + c;
    float sum = 0;
    for (int64_t n = 0; n < dy->size[N]; n++) {
        for (int64_t od = 0; od < dy->size[D]; od++) {
            int64_t d = od * p->stride[D] + kd * p->dilation[D] - p->before[D];
            if (d < 0 || d >= x->size[D]) continue;
            for (int64_t oh = 0; oh < dy->size[H]; oh++) {
                int64_t h = oh * p->stride[H] + kh * p->dilation[H] - p->before[H];
                if (h < 0 || h >= x->size[H]) continue;
                for (int64_t ow = 0; ow < dy->size[W]; ow++) {
                    int64_t w = ow * p->stride[W] + kw * p->dilation[W] - p->before[W];
                    if (w < 0 || w >= x->size[W]) continue;
                    sum += *at(dy, n, o, od, oh, ow) * *at(x, n, channel, d, h, w);
                }
            }
        }
    }
    return sum;
}

static void conv3d_backprop_filter(const Convolution *p, const Tensor *x, const Tensor *dy,
                                   const Tensor *dw) {
    for (int64_t o = 0; o < dw->size[N]; o++)
        for (int64_t c = 0; c < dw->size[C]; c++)
            for (int64_t kd = 0; kd < dw->size[D]; kd++)
                for (int64_t kh = 0; kh < dw->size[H]; kh++)
                    for (int64_t kw = 0; kw < dw->size[W]; kw++)
                        *at(dw, o, c, kd, kh, kw) = correlate(p, x, dy, o, c, kd, kh, kw);
}

/* ---- AvgPool3dGrad ---- */

typedef struct {
    int64_t kernel[5], stride[5], padding[5]; /* Indexed by D, H and W. */
    int64_t divisor_override;                 /* 0 if there is none. */
    int count_include_pad, ceil_mode;
} Pooling;

/* Shares the gradient of the window with this index among its cells. */
static void spread(const Pooling *p, const int64_t *window, const Tensor *dy, const Tensor *dx) {
    int64_t n = window[N], c = window[C], from[5], to[5], cells = 1;
    for (int a = D; a <= W; a++) {
        int64_t start = window[a] * p->stride[a] - p->padding[a];
        int64_t end = smaller(start + p->kernel[a], dx->size[a] + p->padding[a]);
        from[a] = larger(start, 0);
        to[a] = smaller(end, dx->size[a]);
        cells *= p->count_include_pad ? end - start : to[a] - from[a];
    }
    float divisor = (float)(p->divisor_override ? p->divisor_override : cells);
    float share = *at(dy, n, c, window[D], window[H], window[W]) / divisor;
    for (int64_t d = from[D]; d < to[D]; d++)
        for (int64_t h = from[H]; h < to[H]; h++)
            for (int64_t w = from[W]; w < to[W]; w++) *at(dx, n, c, d, h, w) += share;
}

static void avg_pool3d_grad(const Pooling *p, const Tensor *dy, const Tensor *dx) {
    int64_t i[5];
    clear(dx);
    for (i[N] = 0; i[N] < dy->size[N]; i[N]++)
        for (i[C] = 0; i[C] < dy->size[C]; i[C]++)
            for (i[D] = 0; i[D] < dy->size[D]; i[D]++)
                for (i[H] = 0; i[H] < dy->size[H]; i[H]++)
                    for (i[W] = 0; i[W] < dy->size[W]; i[W]++) spread(p, i, dy, dx);
}

/* ---- ResizeBicubicV2Grad ---- */

typedef struct {
    double scale[5]; /* Indexed by H and W. 0 if there is none. */
    int align_corners, antialias;
} Resizing;

/* Along one axis, the forward adds `weight` times the cell `input` to the cell `output`. */
typedef struct {
    int64_t output, input;
    float weight;
} Tap;

static double cubic(double t, double a) {
    t = t < 0 ? -t : t;
    if (t <= 1) return ((a + 2) * t - (a + 3)) * t * t + 1;
    return t < 2 ? a * (((t - 5) * t + 8) * t - 4) : 0;
}

/* Lists the taps of an axis that the forward resizes from `in` cells to `out`. Returns how many. */
static int64_t list_taps(const Resizing *p, double scale, int64_t in, int64_t out, Tap **list) {
    double ratio = scale > 0 ? 1 / scale : (double)in / out;
    if (p->align_corners) ratio = out > 1 ? (double)(in - 1) / (out - 1) : 0;
    double width = ratio > 1 ? ratio : 1;
    Tap *tap = *list = (Tap *)malloc(out * (size_t)(4 * width + 4) * sizeof *tap);
    if (!tap) abort();
    for (int64_t j = 0; j < out; j++) {
        if (p->antialias) {
            double centre = ratio * (j + 0.5), total = 0;
            int64_t from = larger((int64_t)(centre - 2 * width), 0);
            int64_t to = smaller((int64_t)(centre + 2 * width) + 1, in);
            for (int64_t i = from; i < to; i++) total += cubic((i + 0.5 - centre) / width, -0.5);
            for (int64_t i = from; i < to && total; i++)
                *tap++ = (Tap){j, i, (float)(cubic((i + 0.5 - centre) / width, -0.5) / total)};
        } else {
            double u = p->align_corners ? ratio * j : ratio * (j + 0.5) - 0.5;
            int64_t left = (int64_t)u - (u < 0); /* The floor, since u > -1. */
            for (int64_t i = left - 1; i <= left + 2; i++)
                *tap++ = (Tap){j, smaller(larger(i, 0), in - 1), (float)cubic(u - i, -0.75)};
        }
    }
    return tap - *list;
}

static void resize_bicubic_grad(const Resizing *p, const Tensor *dy, const Tensor *dx) {
    Tap *rows, *columns;
    int64_t row_taps = list_taps(p, p->scale[H], dx->size[H], dy->size[H], &rows);
    int64_t column_taps = list_taps(p, p->scale[W], dx->size[W], dy->size[W], &columns);
    clear(dx);
    for (int64_t n = 0; n < dx->size[N]; n++)
        for (int64_t c = 0; c < dx->size[C]; c++)
            for (const Tap *h = rows; h < rows + row_taps; h++)
                for (const Tap *w = columns; w < columns + column_taps; w++) {
                    float gradient = *at(dy, n, c, 0, h->output, w->output);
                    *at(dx, n, c, 0, h->input, w->input) += h->weight * w->weight * gradient;
                }
    free(rows);
    free(columns);
}

/* ---- GroupNormSwishGrad ---- */

/* dy, x and dx have all their spatial axes joined into W. */
typedef struct {
    const float *mean, *rstd;  /* One for each sample and group. */
    const float *gamma, *beta; /* One for each channel, or NULL for ones and zeros. */
    int64_t groups;
    float swish_scale;
    int activate;
} Normalisation;

/* e to the power of x, as the 1,024th power of a short series. */
static float exponential(double x) {
    double t = (x < -200 ? -200 : x) / 1024, power = 1;
    for (int n = 12; n; n--) power = 1 + power * t / n;
    for (int n = 10; n; n--) power *= power;
    return x > 88 ? INFINITY : (float)power;
}

/* The gradient of z = gamma * normalised + beta in channel c, from that of Swish's result. */
static float before_swish(const Normalisation *p, int64_t c, float normalised, float dy) {
    if (!p->activate) return dy;
    float z = (p->gamma ? p->gamma[c] : 1) * normalised + (p->beta ? p->beta[c] : 0);
    float sigmoid = 1 / (1 + exponential(-p->swish_scale * z));
    return dy * sigmoid * (1 + p->swish_scale * z * (1 - sigmoid));
}

/* dgamma and dbeta have one element for each channel, or are NULL if they are not wanted. */
static void group_norm_swish_grad(const Normalisation *p, const Tensor *dy, const Tensor *x,
                                  const Tensor *dx, float *dgamma, float *dbeta) {
    int64_t channels = x->size[C] / p->groups, positions = x->size[W];
    for (int64_t c = 0; c < x->size[C]; c++) {
        if (dgamma) dgamma[c] = 0;
        if (dbeta) dbeta[c] = 0;
    }
    for (int64_t n = 0; n < x->size[N]; n++)
        for (int64_t group = 0; group < p->groups; group++) {
            float mean = p->mean[n * p->groups + group], rstd = p->rstd[n * p->groups + group];
            float plain = 0, weighted = 0, count = (float)(channels * positions);
            int64_t first = group * channels;
            for (int64_t c = first; c < first + channels; c++) {
                float gamma = p->gamma ? p->gamma[c] : 1, sum = 0, products = 0;
                for (int64_t i = 0; i < positions; i++) {
                    float normalised = (*at(x, n, c, 0, 0, i) - mean) * rstd;
                    float g = before_swish(p, c, normalised, *at(dy, n, c, 0, 0, i));
                    *at(dx, n, c, 0, 0, i) = gamma * g;
                    sum += g;
                    products += g * normalised;
                }
                if (dgamma) dgamma[c] += products;
                if (dbeta) dbeta[c] += sum;
                plain += gamma * sum;
                weighted += gamma * products;
            }
            for (int64_t c = first; c < first + channels; c++)
                for (int64_t i = 0; i < positions; i++) {
                    float normalised = (*at(x, n, c, 0, 0, i) - mean) * rstd;
                    float *result = at(dx, n, c, 0, 0, i);
                    *result = rstd * (*result - plain / count - normalised * weighted / count);
                }
        }
}
