"""From calls to variants: when to compile, the pipeline that does it, and builds in the background."""
