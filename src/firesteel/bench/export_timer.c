/* Times one engine from C, for export.py, which writes call.h. With -DONNX it is ONNX Runtime.
 *
 * Usage: timer MODEL THREADS SECONDS. It reads inputs.bin, and writes the first answer to outputs.bin. Then it prints
 * the clock at that answer, the median seconds of a call, and its peak resident bytes. */
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

typedef struct {
    const char *name;
    int onnx_dtype;
    size_t bytes, rank;
    int64_t shape[8];
    void *data;
} tensor;

#include "call.h" /* `inputs` and `outputs` */

enum { INPUTS = sizeof inputs / sizeof *inputs, OUTPUTS = sizeof outputs / sizeof *outputs, MOST_SAMPLES = 1 << 14 };

static void require(int holds, const char *message) {
    if (!holds) fprintf(stderr, "%s\n", message), exit(1);
}

#ifdef ONNX
/* The wheel has the library and no header. These are the positions in `OrtApi`, which only grows. */
enum { MESSAGE = 2, ENV = 3, NO_TELEMETRY = 6, SESSION = 7, RUN = 9, OPTIONS = 10, THREADS = 24, TENSOR = 49, CPU = 69 };
enum { API_VERSION = 16, LOG_ERRORS = 3 };
typedef void *(*function)();
extern const function *OrtGetApiBase(void);
static const function *api;
static void *session, *given[INPUTS], *made[OUTPUTS];
static const char *input_names[INPUTS], *output_names[OUTPUTS];

static void check(void *status) {
    if (status) require(0, api[MESSAGE](status));
}

static void wrap(void *memory, tensor *tensors, int count, void **values, const char **names) {
    for (tensor *x = tensors; x < tensors + count; x++) {
        check(api[TENSOR](memory, x->data, x->bytes, x->shape, x->rank, x->onnx_dtype, values++));
        *names++ = x->name;
    }
}

static void load(const char *path, int threads) {
    void *env, *options, *memory;
    api = OrtGetApiBase()[0](API_VERSION);
    check(api[ENV](LOG_ERRORS, "timer", &env));
    check(api[NO_TELEMETRY](env));
    check(api[OPTIONS](&options));
    check(api[THREADS](options, threads));
    check(api[SESSION](env, path, options, &session));
    check(api[CPU](0, 0, &memory));
    wrap(memory, inputs, INPUTS, given, input_names);
    wrap(memory, outputs, OUTPUTS, made, output_names);
}

static void call(void) {
    check(api[RUN](session, NULL, input_names, given, (size_t)INPUTS, output_names, (size_t)OUTPUTS, made));
}
#else
#include "model.h"
static model_model *model;
static firesteel_tensor given[INPUTS], made[OUTPUTS];

static void check(firesteel_status status) {
    if (status) require(0, model_error());
}

static void load(const char *path, int threads) {
    check(model_load(path, threads, &model));
    model_inputs(given, INPUTS), model_outputs(made, OUTPUTS);
    for (int at = 0; at < INPUTS; at++) given[at].data = inputs[at].data;
    for (int at = 0; at < OUTPUTS; at++) made[at].data = outputs[at].data;
}

static void call(void) { check(model_run(model, given, INPUTS, made, OUTPUTS)); }
#endif

static double now(void) {
    struct timespec moment;
    clock_gettime(CLOCK_MONOTONIC, &moment);
    return moment.tv_sec + moment.tv_nsec * 1e-9;
}

static int by_value(const void *a, const void *b) { return (*(double *)a > *(double *)b) - (*(double *)a < *(double *)b); }

/* A sample is as many calls as last a millisecond, so that reading the clock does not count. */
static double median_call(double seconds) {
    static double samples[MOST_SAMPLES];
    long calls = 1, count = 0;
    for (double end = now() + seconds; count < MOST_SAMPLES && (count < 3 || now() < end);) {
        double start = now();
        for (long at = 0; at < calls; at++) call();
        double spent = now() - start;
        if (spent < 1e-3 && !count) calls *= 2;
        else samples[count++] = spent / calls;
    }
    qsort(samples, count, sizeof *samples, by_value);
    return samples[count / 2];
}

static long peak_bytes(void) {
    char line[256];
    long kilobytes = 0;
    for (FILE *file = fopen("/proc/self/status", "r"); fgets(line, sizeof line, file);) sscanf(line, "VmHWM: %ld", &kilobytes);
    return kilobytes << 10;
}

static void *memory_for(tensor *x) { return x->data = aligned_alloc(64, (x->bytes / 64 + 1) * 64); }

int main(int count, char **words) {
    FILE *file = fopen("inputs.bin", "r");
    require(count == 4 && file, "Usage: timer MODEL THREADS SECONDS, in a folder with inputs.bin");
    for (tensor *x = inputs; x < inputs + INPUTS; x++) require(fread(memory_for(x), 1, x->bytes, file) == x->bytes, "short");
    for (tensor *x = outputs; x < outputs + OUTPUTS; x++) memory_for(x);
    load(words[1], atoi(words[2]));
    call();
    double answered = now();
    file = fopen("outputs.bin", "w");
    for (tensor *x = outputs; x < outputs + OUTPUTS; x++) fwrite(x->data, 1, x->bytes, file);
    fclose(file);
    double latency = median_call(atof(words[3]));
    printf("%.9f %.12f %ld\n", answered, latency, peak_bytes());
}
