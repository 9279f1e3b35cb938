/* The interface of libmodel.so, which firesteel has written. Link with -lmodel.
 *
 * Inputs:
 *   0: "input", int64[5]
 * Outputs:
 *   0: "output", float32[5, 8]
 * Shapes: input[5]
 * Targets: avx512
 */
#ifndef FIRESTEEL_MODEL_model_H
#define FIRESTEEL_MODEL_model_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#ifndef FIRESTEEL_INTERFACE
#define FIRESTEEL_INTERFACE 1
#define FIRESTEEL_MAX_RANK 8

typedef enum firesteel_status {
    FIRESTEEL_OK = 0, /* success */
    FIRESTEEL_BAD_ARGUMENT = 1, /* a null pointer, a wrong count or dtype, or memory that is too small, misaligned or overlapping */
    FIRESTEEL_BAD_SHAPE = 2, /* the model was not exported for these shapes */
    FIRESTEEL_BAD_VALUE = 3, /* an index is out of range, or the model refuses another value in a tensor */
    FIRESTEEL_BAD_WEIGHTS = 4, /* the file is missing, truncated or from another export */
    FIRESTEEL_UNSUPPORTED_CPU = 5, /* this CPU runs none of the library's targets */
    FIRESTEEL_OUT_OF_MEMORY = 6, /* the system has refused memory */
} firesteel_status;

typedef enum firesteel_dtype {
    FIRESTEEL_FLOAT32 = 1,
    FIRESTEEL_FLOAT64 = 2,
    FIRESTEEL_FLOAT16 = 3,
    FIRESTEEL_BFLOAT16 = 4,
    FIRESTEEL_INT64 = 5,
    FIRESTEEL_INT32 = 6,
    FIRESTEEL_INT16 = 7,
    FIRESTEEL_INT8 = 8,
    FIRESTEEL_UINT8 = 9,
    FIRESTEEL_BOOL = 10,
} firesteel_dtype;

/* Row-major, with no gaps. The caller owns the memory. */
typedef struct firesteel_tensor {
    const char *name; /* the library sets it, and never reads it */
    void *data;       /* aligned to the size of one element */
    size_t bytes;     /* how many there are at data */
    int64_t dtype;    /* a firesteel_dtype */
    int64_t rank;
    int64_t shape[FIRESTEEL_MAX_RANK];
} firesteel_tensor;
#elif FIRESTEEL_INTERFACE != 1
#error "The headers of two models have different versions of firesteel's interface."
#endif

enum { model_input_count = 1, model_output_count = 1 };

typedef struct model_model model_model;

/* The FIRESTEEL_INTERFACE of the library. */
int model_version(void);

/* Describe up to `count` tensors, and return how many there are. A size that varies is -1, and `bytes` is then 0. */
size_t model_inputs(firesteel_tensor *inputs, size_t count);
size_t model_outputs(firesteel_tensor *outputs, size_t count);

/* JSON that says how those make up the Python function's arguments and result. */
const char *model_signature(void);

/* Map model.weights. With 0 threads, it takes one for each core that the process may use. */
firesteel_status model_load(const char *weights_path, int64_t threads, model_model **model);

/* The build that was picked for this CPU. */
const char *model_target(const model_model *model);

/* Set all of each output but its `data`, for inputs of these shapes. */
firesteel_status model_output_shapes(
    model_model *model, const firesteel_tensor *inputs, size_t input_count,
    firesteel_tensor *outputs, size_t output_count);

/* Each output needs its `data` and `bytes`, and gets the rest. Any number of threads may call this at once. */
firesteel_status model_run(
    model_model *model, const firesteel_tensor *inputs, size_t input_count,
    firesteel_tensor *outputs, size_t output_count);

/* The message of this thread's last error in this library. The next one overwrites it. */
const char *model_error(void);

/* No call may be running. A null pointer is ignored. */
void model_free(model_model *model);

#ifdef __cplusplus
}
#endif
#endif
