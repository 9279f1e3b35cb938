"""How a kernel is cut into the blocks of a GPU.

| algorithm | one block does |
| --- | --- |
| `tiles` | `rows` points of the first `task_axes` axes; it takes `lanes` at once of the other axes and of long sums |
| `products` | `rows` by `lanes` of a contraction whose column is `vector_axis`, in steps of `depth_block` |
| `flash` | attention for `rows` queries, in steps of `depth_block` keys |
| `library` | the epilogue, as `tiles` does it, of a contraction that cuBLAS or cuDNN computes |

`rows`, `lanes` and `depth_block` are powers of two. A `packed` weight has each column's elements side by side.
"""

from firesteel.ir.index import Index, ceildiv
from firesteel.ir.kernel import Kernel, Schedule

TILES, PRODUCTS, FLASH, LIBRARY = ALGORITHMS = ("tiles", "products", "flash", "library")
