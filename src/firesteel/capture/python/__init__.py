"""The Python side of a trace: the values that a program reads become guards, and those that it writes effects."""
