"""From a graph to a plan: layouts, fusion, schedules and memory."""
