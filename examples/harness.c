/* A harness for the conformance kit: the four gradients in every type, layout and kind of case.
 *
 *   cc -O2 -o harness examples/harness.c
 *   gradkernels cases Conv3DBackpropFilterV2 --output cases
 *   ./harness cases/conv3d*
 *   gradkernels check cases
 *
 * Your kernel goes into kernels.c. This file only moves bytes, and needs no change.
 */
#include <stdio.h>
#include <string.h>

#include "kernels.c"

static const char *folder, *inputs, *outputs, *attributes;

static void require(int holds, const char *complaint, const char *what) {
    if (holds) return;
    fprintf(stderr, "%s: %s %s\n", folder, complaint, what);
    exit(1);
}

static const char *path(const char *part, const char *name, const char *ending) {
    static char joined[4096];
    snprintf(joined, sizeof joined, "%s/%s%s%s", folder, part, name, ending);
    return joined;
}

/* ---- JSON. A value is a pointer to its first character, and NULL if it is absent or null. ---- */

static const char *next_token(const char *text) { return text + strspn(text, " \t\r\n,:"); }

/* The token after a whole value. */
static const char *after(const char *value) {
    if (*value == '"') {
        for (value++; *value && *value != '"'; value++) value += *value == '\\' && value[1];
    } else if (*value == '[' || *value == '{') {
        for (value = next_token(value + 1); !strchr("]}", *value);) value = after(value);
    } else {
        value += strcspn(value, " \t\r\n,]}") - 1;
    }
    require(*value, "cannot parse", "case.json");
    return next_token(value + 1);
}

static int is(const char *value, const char *word) {
    size_t length = strlen(word);
    return value && *value == '"' && !strncmp(value + 1, word, length) && value[length + 1] == '"';
}

static const char *member(const char *object, const char *key) {
    if (!object || *object != '{') return NULL;
    for (const char *name = next_token(object + 1); *name == '"'; name = after(after(name)))
        if (is(name, key)) return *after(name) == 'n' ? NULL : after(name);
    return NULL;
}

/* An element of a list, or NULL past its end. A single number stands for every element. */
static const char *element(const char *list, int index) {
    if (!list || *list != '[') return list;
    for (list = next_token(list + 1); index-- && !strchr("]}", *list);) list = after(list);
    return strchr("]}", *list) ? NULL : list;
}

static double number(const char *value, double otherwise) {
    return !value ? otherwise : *value == 't' ? 1 : strtod(value, NULL);
}

static const char *attribute(const char *key) { return member(attributes, key); }

/* An attribute that every drawn case has. A case written by hand must spell it out too. */
static const char *needed(const char *key) {
    require(attribute(key) != NULL, "case.json lacks the attribute", key);
    return attribute(key);
}

static int64_t integer(const char *key, int index) {
    const char *value = element(needed(key), index);
    require(value != NULL, "case.json has too few numbers in", key);
    return (int64_t)number(value, 0);
}

/* ---- Types ---- */

enum { FLOAT32, FLOAT16, BFLOAT16, HIFLOAT8, TYPES };
static const char *const type_names[] = {"float32", "float16", "bfloat16", "hifloat8"};
static const int type_bytes[] = {4, 2, 2, 1};

static int type_of(const char *entry) {
    int type = 0;
    while (type < TYPES && !is(member(entry, "dtype"), type_names[type])) type++;
    require(type < TYPES, "a dtype must be", "float32, float16, bfloat16 or hifloat8");
    return type;
}

/* The magnitude of a HiFloat8. A prefix says how many bits its exponent and mantissa have. */
static float hifloat8(int bits) {
    if (bits == 0x6F) return INFINITY;
    if (bits < 8) return bits ? ldexpf(1, bits - 23) : 0;
    if (bits < 16) return bits / 8.0f;
    int wide = bits >= 96 ? 3 : bits >= 64 ? 2 : bits >= 32, fine = wide < 2 ? 3 : 4 - wide;
    int exponent = 1 << wide | (bits >> fine & ((1 << wide) - 1));
    float mantissa = 1 + ldexpf((float)(bits & ((1 << fine) - 1)), -fine);
    return ldexpf(mantissa, bits >> (fine + wide) & 1 ? -exponent : exponent);
}

static float decoded(uint32_t bits, int type) {
    float value;
    if (type == HIFLOAT8) return bits == 0x80 ? NAN : (bits >> 7 ? -1 : 1) * hifloat8(bits & 127);
    if (type == FLOAT16) {
        int exponent = bits >> 10 & 31, mantissa = bits & 1023;
        value = exponent ? ldexpf(1024.0f + mantissa, exponent - 25) : ldexpf(1.0f * mantissa, -24);
        return (bits >> 15 ? -1 : 1) * (exponent < 31 ? value : mantissa ? NAN : INFINITY);
    }
    bits <<= type == BFLOAT16 ? 16 : 0;
    memcpy(&value, &bits, sizeof value);
    return value;
}

/* Rounds to the nearest, and a tie to even. */
static uint32_t encoded(float value, int type) {
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    if (type == FLOAT32) return bits;
    if (isnan(value)) return 0x7FFF;
    if (type == BFLOAT16) return (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
    uint32_t sign = bits >> 31 << 15;
    if (value >= 65520 || value <= -65520) return sign | 0x7C00;
    int exponent = (int)larger((int)(bits >> 23 & 255) - 127, -14);
    float steps = ldexpf(sign ? -value : value, 10 - exponent), rest = steps - (int)steps;
    int rounded = (int)steps + (rest > 0.5f || (rest == 0.5f && (int)steps & 1));
    return sign | (((exponent + 14) << 10) + rounded);
}

/* ---- Arrays ---- */

/* The place among N, C, D, H and W of an axis's letter. */
static int axis_of(char letter) {
    const char *letters = "NCDHW", *found = strchr(letters, letter);
    require(letter && found, "a format in case.json does not fit", "an array's shape");
    return (int)(found - letters);
}

/* Zeros with the shape in an entry of "inputs" or "outputs". `letters` names its axes; "NC*" and
 * "N*C" join all spatial ones into W. */
static Tensor allocated(const char *entry, const char *letters) {
    Tensor t = {NULL, {1, 1, 1, 1, 1}, {0}, 1, NULL};
    const char *shape = member(entry, "shape");
    if (!shape || *shape != '[') return t;
    int rank = 0, joins = letters[1] == '*' || letters[2] == '*';
    while (element(shape, rank)) rank++;
    letters += !joins && letters[0] == 'N' && letters[rank + 1] == '"'; /* No batch axis. */
    for (int i = rank - 1; i >= 0; i--) {
        int is_channel = i == (letters[1] == '*' ? rank - 1 : 1);
        int axis = !joins ? axis_of(letters[i]) : is_channel ? C : i ? W : N;
        int64_t size = (int64_t)number(element(shape, i), 0);
        if (t.size[axis] == 1) t.step[axis] = t.elements;
        t.size[axis] *= size;
        t.elements *= size;
    }
    t.dtype = type_names[type_of(entry)];
    t.data = (float *)calloc(t.elements + 1, sizeof *t.data);
    require(t.data != NULL, "is too large for", "the memory");
    return t;
}

/* Reads or writes an array's file: all of it, or the "stored_samples" of a huge case. */
static void transfer(const Tensor *t, const char *name, int writes) {
    const char *entry = member(writes ? outputs : inputs, name);
    const char *samples = member(entry, "stored_samples");
    const char *place = path(writes ? "actual/" : "input/", name, ".bin");
    FILE *file = fopen(place, writes ? "wb" : "rb");
    if (!file) perror(place), exit(1);
    int type = type_of(entry), bytes = type_bytes[type];
    int64_t run = samples ? t->elements / t->size[N] : t->elements;
    for (int s = 0; samples ? element(samples, s) != NULL : !s; s++) {
        int64_t first = run * (int64_t)number(element(samples, s), 0);
        require(first >= 0 && first + run <= t->elements, "has a sample outside", name);
        for (float *value = t->data + first; value < t->data + first + run; value++) {
            uint32_t bits = writes ? encoded(*value, type) : 0;
            for (int shift = 0; shift < 8 * bytes; shift += 8) {
                if (writes) putc(bits >> shift & 255, file);
                else bits |= (uint32_t)getc(file) << shift;
            }
            if (!writes) *value = decoded(bits, type);
        }
    }
    int is_whole = !feof(file) && !ferror(file);
    require(!fclose(file) && is_whole, writes ? "cannot write" : "cannot read all of", name);
}

static Tensor input(const char *name, const char *letters, int is_optional) {
    Tensor t = allocated(member(inputs, name), letters);
    require(t.data || is_optional, "case.json lacks the input", name);
    if (t.data) transfer(&t, name, 0);
    return t;
}

static Tensor output(const char *name, const char *letters, int is_optional) {
    Tensor t = allocated(member(outputs, name), letters);
    require(t.data || is_optional, "case.json lacks the output", name);
    for (int64_t i = 0; t.data && i < t.elements; i++) t.data[i] = NAN;
    return t;
}

static void save(Tensor t, const char *name) {
    if (t.data) transfer(&t, name, 1);
    free(t.data);
}

/* ---- The operators ---- */

static void answer_convolution(const char *format) {
    Convolution p = {.groups = integer("groups", 0)};
    for (int a = D; a <= W; a++) {
        int place = format[1] == 'C' ? a : a - 1;
        p.stride[a] = integer("strides", place);
        p.dilation[a] = integer("dilations", place);
        p.before[a] = integer("pads", 2 * (a - D));
        p.after[a] = integer("pads", 2 * (a - D) + 1);
    }
    Tensor x = input("x", format, 0), dy = input("out_backprop", format, 0);
    Tensor dw = output("dw", needed("filter_format") + 1, 0);
    conv3d_backprop_filter(&p, &x, &dy, &dw);
    save(dw, "dw");
    free(x.data), free(dy.data);
}

static void answer_pooling(const char *format) {
    Pooling p = {.divisor_override = (int64_t)number(attribute("divisor_override"), 0)};
    p.count_include_pad = (int)number(attribute("count_include_pad"), 1);
    p.ceil_mode = (int)number(attribute("ceil_mode"), 0);
    for (int a = D; a <= W; a++) {
        p.kernel[a] = integer("kernel_size", a - D);
        p.stride[a] = integer("stride", a - D);
        p.padding[a] = integer("padding", a - D);
    }
    Tensor dy = input("grad_output", format, 0), dx = output("dx", format, 0);
    avg_pool3d_grad(&p, &dy, &dx);
    save(dx, "dx");
    free(dy.data);
}

static void answer_resizing(const char *format) {
    Resizing p = {.align_corners = (int)number(attribute("align_corners"), 0)};
    p.antialias = (int)number(attribute("antialias"), 0);
    for (int a = H; a <= W; a++) p.scale[a] = number(element(attribute("scales"), a - H), 0);
    Tensor dy = input("grads", format, 0), dx = output("dx", format, 0);
    resize_bicubic_grad(&p, &dy, &dx);
    save(dx, "dx");
    free(dy.data);
}

static void answer_normalisation(const char *format) {
    format = format[strcspn(format, "\"") - 1] == 'C' ? "N*C" : "NC*";
    Tensor dy = input("dy", format, 0), x = input("x", format, 0), dx = output("dx", format, 0);
    Tensor mean = input("mean", "NC*", 0), rstd = input("rstd", "NC*", 0);
    Tensor gamma = input("gamma", "NC*", 1), beta = input("beta", "NC*", 1);
    Tensor dgamma = output("dgamma", "NC*", 1), dbeta = output("dbeta", "NC*", 1);
    Normalisation p = {.mean = mean.data, .rstd = rstd.data};
    p.gamma = gamma.data, p.beta = beta.data;
    p.groups = integer("num_groups", 0);
    p.swish_scale = (float)number(attribute("swish_scale"), 1);
    p.activate = (int)number(attribute("activate"), 1);
    group_norm_swish_grad(&p, &dy, &x, &dx, dgamma.data, dbeta.data);
    save(dx, "dx"), save(dgamma, "dgamma"), save(dbeta, "dbeta");
    free(dy.data), free(x.data), free(mean.data), free(rstd.data);
    free(gamma.data), free(beta.data);
}

typedef void Answer(const char *format);

/* Reads the case.json in a folder, and returns the function that answers it. */
static Answer *opened(const char *case_folder) {
    static char text[1 << 16];
    folder = case_folder;
    FILE *file = fopen(path("", "case", ".json"), "rb");
    require(file != NULL, "is no case's folder: it has no", "case.json");
    text[fread(text, 1, sizeof text - 1, file)] = 0;
    fclose(file);
    const char *json = strchr(text, '{'), *name = member(json, "operator");
    require(name != NULL, "case.json is not JSON in UTF-8 with", "an operator");
    inputs = member(json, "inputs"), outputs = member(json, "outputs");
    attributes = member(json, "attributes");
    if (is(name, "conv3d_backprop_filter")) return answer_convolution;
    if (is(name, "avg_pool3d_grad")) return answer_pooling;
    if (is(name, "resize_bicubic_grad")) return answer_resizing;
    require(is(name, "group_norm_swish_grad"), "is a case of none of", "kernels.c's operators");
    return answer_normalisation;
}

int main(int count, char **folders) {
    const char *const names[] = {"dw", "dx", "dgamma", "dbeta"};
    if (count < 2) return fprintf(stderr, "usage: %s CASE_FOLDER...\n", folders[0]), 2;
    for (int i = 1; i < count; i++) opened(folders[i]); /* A refusal leaves all answers alone. */
    /* If a kernel crashes, an earlier run's answers must not stand for this one's. */
    for (int i = 1; i < count; i++)
        for (int j = 0; j < 4; j++) folder = folders[i], remove(path("actual/", names[j], ".bin"));
    for (int i = 1; i < count; i++) {
        Answer *answer = opened(folders[i]);
        puts(folder);
        fflush(stdout);
        const char *format = needed("data_format") + 1;
        require(format[0] == 'N', "data_format must be", "in upper case");
        answer(format);
    }
    return 0;
}
