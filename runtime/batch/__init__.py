"""Answer a file of prompts: read it as jobs, run them together, and keep each record as soon as it is finished."""
