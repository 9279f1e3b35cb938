"""The operators that a program has applied so far: which of them made each value, and what that depends on."""

from firesteel.capture.application import Application
from firesteel.capture.examples import Examples
from firesteel.capture.handles import Memory
from firesteel.ir.graph import Value
from firesteel.ir.index import Formula
from firesteel.ops.builder import GraphBuilder

# What a value depends on.
WEIGHT, ARGUMENT, SIZES, RANDOM = 1, 2, 4, 8


class Dataflow:
    def __init__(self, builder: GraphBuilder) -> None:
        self.builder, self.memory = builder, Memory()
        self.applications: list[Application] = []
        self.makers: dict[Value, Application] = {}
        self.depends: dict[Value, int] = {}  # for each value that eager can compute
        self.examples = Examples(self.makers, builder.hints, self.memory.is_live)

    def add(self, application: Application) -> None:
        application.last = len(self.builder.values)
        self.applications.append(application)
        if self.builder.hints and not application.symbolic:
            arrays = application.operands + [x for x in application.results if x is not None]
            sizes = [size for x in arrays for size in (*x.shape, *x.strides, x.offset)]
            application.symbolic = Formula in map(type, sizes)
        if all(x.value in self.depends for x in application.operands):
            depends = self.dependence(application)
            for value in application.made():
                if value not in self.makers:  # otherwise the rule got it from another operator
                    self.makers[value], self.depends[value] = application, depends

    def dependence(self, application: Application) -> int:
        depends = SIZES * application.symbolic | RANDOM * (application.random or not application.operator.builtin)
        for x in application.operands:
            depends |= self.depends[x.value]
        return depends

    def forget(self, values: int, applications: int) -> None:
        """Go back to when there were this many of each."""
        self.builder.required.difference_update(self.builder.values[values:])
        del self.applications[applications:]
