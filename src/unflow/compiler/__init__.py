"""From a graph to a plan: evaluation on staged values, rewrites, partitioning and code generation."""
