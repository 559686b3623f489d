"""The build cache. It lies below the stages, since each of them keeps its results there."""
