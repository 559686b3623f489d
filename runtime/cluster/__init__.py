"""Run plans on replicas and stages, with Ray. The front and the worker themselves do not import it."""
