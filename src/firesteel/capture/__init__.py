"""Running a program symbolically, into a graph and the conditions under which it holds."""
