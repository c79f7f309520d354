/* A harness for the conformance kit: AvgPool3dGrad in float32, on a little-endian machine.
 *
 *   cc -O2 -o harness examples/harness.c
 *   gradkernels cases AvgPool3dGrad --dtypes float32 --output cases
 *   ./harness cases/avg_pool3d_grad-*
 *   gradkernels check cases
 *
 * Put your kernel in the place of avg_pool3d_grad(). The rest only moves bytes.
 */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

typedef struct {
    long dx[5], dy[5]; /* Shapes, in the order of the data format. */
    long kernel[3], stride[3], padding[3], divisor;
    int is_last, counts_padding;
} Pooling;

/* ---- The kernel ---- */

static long offset(const Pooling *p, const long *shape, long n, long c, long d, long h, long w) {
    if (p->is_last) return (((n * shape[1] + d) * shape[2] + h) * shape[3] + w) * shape[4] + c;
    return (((n * shape[1] + c) * shape[2] + d) * shape[3] + h) * shape[4] + w;
}

static long smaller(long a, long b) { return a < b ? a : b; }

/* Shares one window's gradient among its cells. */
static void spread(const Pooling *p, long n, long c, const long at[3], const float *dy, float *dx) {
    const long *sizes = p->dx + (p->is_last ? 1 : 2);
    long from[3], to[3], cells = 1;
    for (int a = 0; a < 3; a++) {
        long start = at[a] * p->stride[a] - p->padding[a];
        long end = smaller(start + p->kernel[a], sizes[a] + p->padding[a]);
        from[a] = start < 0 ? 0 : start;
        to[a] = smaller(end, sizes[a]);
        cells *= p->counts_padding ? end - start : to[a] - from[a];
    }
    float share = dy[offset(p, p->dy, n, c, at[0], at[1], at[2])] / (p->divisor ? p->divisor : cells);
    for (long d = from[0]; d < to[0]; d++)
        for (long h = from[1]; h < to[1]; h++)
            for (long w = from[2]; w < to[2]; w++) dx[offset(p, p->dx, n, c, d, h, w)] += share;
}

/* dx starts as zeros. */
static void avg_pool3d_grad(const Pooling *p, const float *dy, float *dx) {
    const long *windows = p->dy + (p->is_last ? 1 : 2);
    long at[3];
    for (long n = 0; n < p->dy[0]; n++)
        for (long c = 0; c < p->dy[p->is_last ? 4 : 1]; c++)
            for (at[0] = 0; at[0] < windows[0]; at[0]++)
                for (at[1] = 0; at[1] < windows[1]; at[1]++)
                    for (at[2] = 0; at[2] < windows[2]; at[2]++) spread(p, n, c, at, dy, dx);
}

/* ---- The files ---- */

static const char *folder;

static void require(int holds, const char *complaint, const char *what) {
    if (holds) return;
    fprintf(stderr, "%s: %s %s\n", folder, complaint, what);
    exit(1);
}

static FILE *opened(const char *name, const char *mode) {
    char path[4096];
    snprintf(path, sizeof path, "%s/%s", folder, name);
    FILE *file = fopen(path, mode);
    require(file != NULL, "cannot open", name);
    return file;
}

/* What follows a key. That is enough for the case.json that `gradkernels cases` writes. */
static const char *value(const char *json, const char *key) {
    char quoted[64];
    int length = snprintf(quoted, sizeof quoted, "\"%s\": ", key);
    const char *found = strstr(json, quoted);
    require(found != NULL, "case.json has no", key);
    return found + length;
}

static int is(const char *text, const char *word) { return !strncmp(text, word, strlen(word)); }

/* Reads a list of integers, and returns their product. */
static size_t integers(const char *list, long *into, int count) {
    size_t product = 1;
    for (char *at = (char *)list; count--; product *= *into++) *into = strtol(at + 1, &at, 10);
    return product;
}

static void answer(void) {
    char json[4096] = {0};
    FILE *file = opened("case.json", "rb");
    require(fread(json, 1, sizeof json - 1, file) > 0, "cannot read", "case.json");
    fclose(file);
    require(is(value(json, "operator"), "\"avg_pool3d_grad\""), "is not", "avg_pool3d_grad");
    require(is(value(json, "dtype"), "\"float32\""), "is not", "float32");

    Pooling p;
    size_t given = integers(value(value(json, "inputs"), "shape"), p.dy, 5);
    size_t wanted = integers(value(value(json, "outputs"), "shape"), p.dx, 5);
    integers(value(json, "kernel_size"), p.kernel, 3);
    integers(value(json, "stride"), p.stride, 3);
    integers(value(json, "padding"), p.padding, 3);
    p.divisor = atol(value(json, "divisor_override")); /* 0 for null. */
    p.counts_padding = is(value(json, "count_include_pad"), "true");
    p.is_last = is(value(json, "data_format"), "\"NDHWC\"");

    float *dy = malloc(given * sizeof *dy), *dx = calloc(wanted, sizeof *dx);
    require(dy && dx, "is too large for", "the memory");
    file = opened("input/grad_output.bin", "rb");
    require(fread(dy, sizeof *dy, given, file) == given, "cannot read", "the input");
    fclose(file);

    avg_pool3d_grad(&p, dy, dx);

    file = opened("actual/dx.bin", "wb");
    require(fwrite(dx, sizeof *dx, wanted, file) == wanted && !fclose(file), "cannot write", "dx");
    free(dy);
    free(dx);
}

int main(int count, char **folders) {
    if (count < 2) return fprintf(stderr, "usage: %s CASE_FOLDER...\n", folders[0]), 2;
    for (int i = 1; i < count; i++) {
        folder = folders[i];
        answer();
    }
    return 0;
}
