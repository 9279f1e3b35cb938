/* Usage: driver WEIGHTS THREADS CALLERS. It uses the library called `model`.
 *
 * For each call, standard input has each input as its shape and then its data. Standard output gets the target on a
 * line, and then each output likewise. CALLERS threads make each call at once, and must agree. The exit status is the
 * library's. */
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "model.h"

enum { MOST_CALLERS = 8, DISAGREED = 100 };

static model_model *model;
static firesteel_tensor inputs[model_input_count], outputs[MOST_CALLERS][model_output_count];

static void check(firesteel_status status) {
    if (status != FIRESTEEL_OK) {
        fprintf(stderr, "%s\n", model_error());
        exit(status);
    }
}

static void *call(void *own) {
    firesteel_tensor *results = own;
    check(model_output_shapes(model, inputs, model_input_count, results, model_output_count));
    for (int at = 0; at < model_output_count; at++) results[at].data = realloc(results[at].data, results[at].bytes);
    check(model_run(model, inputs, model_input_count, results, model_output_count));
    return NULL;
}

static int read_inputs(void) {
    for (firesteel_tensor *x = inputs; x < inputs + model_input_count; x++) {
        if (fread(&x->bytes, 8, 1, stdin) != 1 || fread(x->shape, 8, x->rank, stdin) != (size_t)x->rank) return 0;
        x->data = realloc(x->data, x->bytes);
        if (fread(x->data, 1, x->bytes, stdin) != x->bytes) return 0;
    }
    return 1;
}

int main(int count, char **words) {
    if (count != 4 || model_version() != FIRESTEEL_INTERFACE) abort();
    int callers = atoi(words[3]);
    check(model_load(words[1], atoi(words[2]), &model));
    puts(model_target(model));
    if (model_inputs(inputs, model_input_count) != model_input_count) abort();
    while (read_inputs()) {
        pthread_t threads[MOST_CALLERS];
        for (int at = 1; at < callers; at++) pthread_create(&threads[at], NULL, call, outputs[at]);
        call(outputs[0]);
        for (int at = 1; at < callers; at++) pthread_join(threads[at], NULL);
        for (int at = 0; at < model_output_count; at++) {
            firesteel_tensor *x = &outputs[0][at];
            for (int other = 1; other < callers; other++)
                if (memcmp(x->data, outputs[other][at].data, x->bytes)) return DISAGREED;
            fwrite(&x->rank, 8, 1 + x->rank, stdout);
            fwrite(x->data, 1, x->bytes, stdout);
        }
    }
    model_free(model);
    return 0;
}
