"""The C header of a library."""

import string
from collections.abc import Sequence

from firesteel.export import abi
from firesteel.export.abi import Status
from firesteel.export.description import Library, Port

_HARMLESS = frozenset((string.ascii_letters + string.digits + " _.,:;=<>+-()[]&|~%").encode())
_MEANINGS = {
    Status.OK: "success",
    Status.BAD_ARGUMENT: "a null pointer, a wrong count or dtype, or too small, misaligned or overlapping memory",
    Status.BAD_SHAPE: "the model was not exported for these shapes",
    Status.BAD_VALUE: "an index is out of range, or the model refuses another value in a tensor",
    Status.BAD_WEIGHTS: "the file is missing, truncated or from another export",
    Status.UNSUPPORTED_CPU: "this CPU runs none of the library's targets",
    Status.OUT_OF_MEMORY: "the system has refused memory",
}

_TEMPLATE = string.Template("""\
/* The interface of lib$name.so, which firesteel has written. Link with -l$name.
 *
 * Inputs:
$inputs * Outputs:
$outputs * Shapes: $shapes
 * Targets: $targets
 */
#ifndef FIRESTEEL_MODEL_${name}_H
#define FIRESTEEL_MODEL_${name}_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#ifndef FIRESTEEL_INTERFACE
#define FIRESTEEL_INTERFACE $version
#define FIRESTEEL_MAX_RANK $most_axes

typedef enum firesteel_status {
$statuses
} firesteel_status;

typedef enum firesteel_dtype {
$dtypes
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
#elif FIRESTEEL_INTERFACE != $version
#error "The headers of two models have different versions of firesteel's interface."
#endif

enum { ${name}_input_count = $input_count, ${name}_output_count = $output_count };

typedef struct ${name}_model ${name}_model;

/* The FIRESTEEL_INTERFACE of the library. */
int ${name}_version(void);

/* Describe up to `count` tensors, and return how many there are. A size that varies is -1, and `bytes` is then 0. */
size_t ${name}_inputs(firesteel_tensor *inputs, size_t count);
size_t ${name}_outputs(firesteel_tensor *outputs, size_t count);

/* JSON that says how those make up the Python function's arguments and result. */
const char *${name}_signature(void);

/* Map $name.weights. With 0 threads, it takes one for each core that the process may use. */
firesteel_status ${name}_load(const char *weights_path, int64_t threads, ${name}_model **model);

/* The build that was picked for this CPU. */
const char *${name}_target(const ${name}_model *model);

/* Set all of each output but its `data`, for inputs of these shapes. */
firesteel_status ${name}_output_shapes(
    ${name}_model *model, const firesteel_tensor *inputs, size_t input_count,
    firesteel_tensor *outputs, size_t output_count);

/* Each output needs its `data` and `bytes`, and gets the rest. Any number of threads may call this at once. */
firesteel_status ${name}_run(
    ${name}_model *model, const firesteel_tensor *inputs, size_t input_count,
    firesteel_tensor *outputs, size_t output_count);

/* The message of this thread's last error in this library. The next one overwrites it. */
const char *${name}_error(void);

/* No call may be running. A null pointer is ignored. */
void ${name}_free(${name}_model *model);

#ifdef __cplusplus
}
#endif
#endif
""")


def header_of(name: str, library: Library) -> str:
    return _TEMPLATE.substitute(
        name=name,
        version=abi.VERSION,
        most_axes=abi.MOST_AXES,
        statuses="\n".join(f"    FIRESTEEL_{x.name} = {x:d}, /* {meaning} */" for x, meaning in _MEANINGS.items()),
        dtypes="\n".join(f"    FIRESTEEL_{x.upper()} = {abi.dtype_code(x)}," for x in abi.DTYPES),
        inputs=_listed(library.inputs, ", written in place"),
        outputs=_listed(library.outputs, ""),
        input_count=len(library.inputs),
        output_count=len(library.outputs),
        shapes=_as_text(library.shapes),
        targets=library.targets,
    )


def _listed(ports: Sequence[Port], if_written: str) -> str:
    return "".join(
        f' *   {at}: "{_as_text(x.name)}", {x.dtype_name}{x.shape}{if_written * x.is_written}\n'
        for at, x in enumerate(ports)
    )


def _as_text(text: str) -> str:
    """With an escape for each byte that could end a comment or a line, or form a trigraph."""
    return "".join(chr(x) if x in _HARMLESS else f"\\x{x:02x}" for x in text.encode(errors="backslashreplace"))
